"""matmul and linear: shapes, options and refusals."""

import concurrent.futures
import itertools

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import oracle


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((64,), (64,)),
        ((64,), (64, 5)),
        ((5, 64), (64,)),
        ((64,), (3, 64, 5)),
        ((2, 4, 64), (64,)),
        ((2, 1, 4, 64), (3, 64, 5)),
        ((4, 64), (2, 64, 5)),
    ],
)
def test_broadcasts_as_numpy_does(tuned, a_shape, b_shape, rng):
    a = tuned.quantize(normal(rng, *a_shape), "nvfp4")
    b = tuned.quantize(normal(rng, *b_shape), "mxfp6_e2m3", axis=max(len(b_shape) - 2, 0))
    oracle.assert_element_bound(bs.matmul(a, b), oracle.real(a), oracle.real(b))


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
@pytest.mark.parametrize("leading", [(), (2, 5)])
def test_epilogue_rounds_once(target, activation, leading, rng):
    x = target.put(normal(rng, *leading, 96).astype(ml_dtypes.bfloat16))
    w = target.quantize(normal(rng, 64, 96), "mxfp4")
    bias = normal(rng, 64).astype(np.float16)
    expected = oracle.ACTIVATIONS[activation](0.5 * oracle.real(x) @ oracle.real(w).T + bias)
    residual = normal(rng, *expected.shape)
    options = {
        "bias": target.put(bias),
        "activation": activation,
        "alpha": 0.5,
        "residual": target.put(residual),
    }

    single = oracle.to_numpy(target.linear(x, w, out_dtype="float32", **options))
    np.testing.assert_allclose(single, expected + residual, rtol=1e-5, atol=1e-4)
    default = oracle.to_numpy(target.linear(x, w, **options))
    assert default.dtype == ml_dtypes.bfloat16
    assert np.array_equal(default, single.astype(ml_dtypes.bfloat16))
    for form in ("mxfp8", "nvfp4"):
        result = target.linear(x, w, out_dtype=form, **options)
        assert np.array_equal(oracle.real(result), oracle.real(target.quantize(single, form)))


@pytest.mark.parametrize("form", oracle.FORMATS)
def test_quantize_input_is_quantize_then_linear(tuned, form, rng):
    x = tuned.put(normal(rng, 96, 3, 2).transpose(2, 1, 0))
    w = tuned.quantize(normal(rng, 10, 96), "mxfp4")
    with bs.record_plans() as plans:
        fused = bs.linear(x, w, quantize_input=form)
    assert [plan.engine for plan in plans] == [tuned.engine]
    oracle.assert_element_bound(fused, oracle.real(bs.quantize(x, form)), oracle.real(w).T)


def test_result_types(tuned, rng):
    w = tuned.quantize(normal(rng, 4, 32), "mxfp8")
    half = tuned.put(normal(rng, 4, 32).astype(np.float16))
    assert type(bs.linear(half, w)) is type(half)
    for result, dtype in [
        (bs.linear(w, w), "float32"),
        (bs.linear(half, w), "float16"),
        (bs.linear(w, half), "float16"),
        (bs.linear(half, tuned.put(normal(rng, 4, 32))), "float32"),
        (bs.linear(w, w, out_dtype=half.dtype), "float16"),
        (bs.linear(w, w, out_dtype=ml_dtypes.bfloat16), "bfloat16"),
    ]:
        assert oracle.to_numpy(result).dtype == dtype


def test_out_may_be_a_view_or_the_residual(tuned, rng):
    x, w = tuned.put(normal(rng, 8, 32)), tuned.quantize(normal(rng, 32, 32), "mxfp8")
    expected = oracle.real(bs.linear(x, w))
    halves = tuned.put(np.concatenate([oracle.to_numpy(x), np.zeros((8, 32), "f")], 1))
    bs.linear(halves[:, :32], w, out=halves[:, 32:])
    np.testing.assert_allclose(
        oracle.real(halves), np.hstack([oracle.real(x), expected]), atol=1e-5
    )
    total = tuned.put(np.ones((8, 32), np.float32))
    assert bs.linear(x, w, residual=total, out=total) is total
    np.testing.assert_allclose(oracle.real(total), expected + 1, atol=1e-5)
    quantized = tuned.quantize(np.zeros((8, 32), np.float32), "nvfp4")
    assert bs.linear(x, w, out=quantized) is quantized
    assert np.array_equal(
        oracle.real(quantized), oracle.real(bs.quantize(bs.linear(x, w), "nvfp4"))
    )


def test_unaligned_and_broadcast_views(tuned, rng):
    x = tuned.put(normal(rng, 9, 65).astype(ml_dtypes.bfloat16))[:, 1:]
    whole = tuned.quantize(normal(rng, 16, 96), "mxfp8")
    w = bs.Tensor(whole.data[:, 3:67], whole.scales[:, 1:], "mxfp8")
    out = tuned.poisoned((9, 17), np.float32)[:, 1:]
    oracle.assert_element_bound(bs.linear(x, w, out=out), oracle.real(x), oracle.real(w).T)
    same = np.broadcast_to(x[0], (5, 64)) if tuned.device == "cpu" else x[0].expand(5, 64)
    oracle.assert_element_bound(bs.linear(same, w), oracle.real(same), oracle.real(w).T)


def test_reversed_views(rng):
    x, w = normal(rng, 5, 64)[::-1, ::-1], bs.quantize(normal(rng, 7, 64)[::-1], "mxfp4")
    out = np.full((5, 7), np.nan, np.float32)[::-1, ::-1]
    oracle.assert_element_bound(bs.linear(x, w, out=out), oracle.real(x), oracle.real(w).T)


def test_zero_sizes(tuned):
    def ones(*shape):
        return tuned.quantize(np.ones(shape, np.float32), "nvfp4")

    assert bs.linear(ones(0, 32), ones(4, 32)).shape == (0, 4)
    assert bs.linear(ones(2, 3, 32), ones(0, 32)).shape == (2, 3, 0)
    assert bs.linear(ones(0, 32), ones(32, 32), out_dtype="mxfp4").shape == (0, 32)
    assert ones(0, 32).dequantize().shape == (0, 32)
    out = tuned.poisoned((2, 3), np.float32)
    assert bs.linear(ones(2, 0), ones(3, 0), out=out).tolist() == [[0, 0, 0]] * 2
    bias = tuned.put(np.float32([-1, 2]))
    assert bs.linear(ones(1, 0), ones(2, 0), bias=bias, activation="relu").tolist() == [[0, 2]]
    gated = bs.linear(ones(1, 0), ones(2, 0), bias=bias, activation="swiglu")
    assert float(gated[0, 0]) == pytest.approx(2 * oracle.silu(-1))


def test_one_plan_serves_many_threads(tuned, rng):
    w = tuned.quantize(normal(rng, 96, 256), "mxfp4")
    inputs = [tuned.quantize(normal(rng, 64, 256), "mxfp8") for _ in range(32)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: bs.linear(x, w, activation="relu"), inputs))
    for x, result in zip(inputs, results, strict=True):
        assert (result == bs.linear(x, w, activation="relu")).all()


X = np.ones((4, 64), np.float32)
W = bs.quantize(np.ones((6, 64), np.float32), "mxfp4")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X.tolist()}, "x is of type list"),
        ({"x": X.astype(np.float64)}, "x has dtype float64"),
        ({"x": X.astype(">f4")}, "x has dtype >f4"),
        ({"x": X[:, :32]}, r"x has shape \(4, 32\) and w has shape \(6, 64\).*same K"),
        ({"w": W[0]}, r"w has shape \(64,\)"),
        ({"w": W[:5], "activation": "swiglu"}, "even N, not 5"),
        ({"bias": X[0, :5]}, r"bias has shape \(5,\).*\(4, 6\)"),
        ({"bias": W}, "bias is of type blockscale.Tensor"),
        ({"residual": X}, r"residual has shape \(4, 64\)"),
        ({"activation": "gelu"}, "activation is 'gelu'.*gelu_tanh"),
        ({"alpha": "2"}, "alpha is '2'"),
        ({"alpha": np.nan}, "alpha is nan"),
        ({"exact": "no"}, "exact is 'no'"),
        ({"engine": "cuda"}, "engine 'cuda' declines"),
        ({"engine": "fastest"}, "fastest.*reference"),
        ({"engine": ["cpu"]}, r"engine is \['cpu'\]"),
        ({"quantize_input": "mxfp5"}, "quantize_input is 'mxfp5'"),
        ({"x": W[:4], "quantize_input": "mxfp8"}, "x is a Tensor already"),
        ({"out_dtype": "int8", "out": None}, "out_dtype is 'int8'"),
        ({"out_dtype": "mxfp8", "out": None}, r"shape \(4, 6\).*divisible"),
        ({"out_dtype": "float16"}, "out is a float32 array.*expected a float16"),
        ({"out": np.zeros((6, 4), "f")}, r"out is .* shape \(6, 4\)"),
        ({"out": np.broadcast_to(X[0, :6], (4, 6))}, "out is read-only"),
        ({"out": X[:, :6]}, "'out'.*overlaps.*'x'"),
    ],
)
def test_refusals_name_the_argument_and_write_nothing(changes, message):
    out = np.full((4, 6), 7, np.float32)
    with pytest.raises(bs.Error, match=message):
        bs.linear(**{"x": X, "w": W, "out": out, **changes})
    assert (out == 7).all()
    assert (X == 1).all()


def test_batches_must_broadcast():
    with pytest.raises(bs.Error, match=r"\(2, 4, 64\).*\(6, 64, 4\).*broadcast"):
        bs.matmul(np.ones((2, 4, 64), "f"), np.ones((6, 64, 4), "f"))


def test_devices_must_agree(gpu):
    with pytest.raises(bs.Error, match="w is on cpu; expected cuda:0"):
        bs.linear(gpu.put(X), W)
    with pytest.raises(bs.Error, match="engine 'cpu' declines"):
        bs.linear(gpu.put(X), W.to("cuda"), engine="cpu")


def test_a_repeated_call_sees_what_changed(tuned, rng):
    whole = tuned.put(normal(rng, 12, 72).astype(ml_dtypes.bfloat16))
    weights = [
        bs.prepare(tuned.quantize(normal(rng, 32, 64), form))
        for form in ("mxfp4", "mxfp4", "nvfp4")
    ]
    inputs = (whole[:6, :64], whole[6:, :64], whole[6:, 1:65], whole[::2, :64])
    results = []
    for _ in range(2):
        for x, w in itertools.product(inputs, weights):
            exact = oracle.real(x) @ oracle.real(w).T
            q = bs.quantize(x, "nvfp4", global_scale="row")
            results += [(bs.linear(x, w), exact), (bs.linear(x, w, alpha=2), 2 * exact)]
            results += [(bs.linear(q, w), oracle.real(q) @ oracle.real(w).T)]
            again = bs.linear(x, w, out_dtype="mxfp8")
            np.testing.assert_allclose(oracle.real(again), exact, rtol=2**-4, atol=0.01)
    for result, exact in results:
        oracle.assert_rms_bound(result, exact)
    for options in ({"exact": 0}, {"alpha": [1]}, {"activation": ["relu"]}):
        with pytest.raises(bs.Error):
            bs.linear(inputs[0], weights[0], **options)
