"""Scales in the 128x4 tiles of cuBLAS, cuDNN and torchao."""

import json
import pickle

import numpy as np
import pytest

import blockscale as bs
import oracle


def swizzled(plain):
    """By the formula for each byte's offset. Blocks run along the last axis."""
    *batch, rows, columns = plain.shape
    down, across = -(-rows // 128), -(-columns // 4)
    r, c = np.indices((rows, columns))
    offsets = 512 * (r // 128 * across + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    result = np.zeros((*batch, 512 * down * across), np.uint8)
    result[..., offsets] = plain
    return result.reshape(*batch, 32 * down, 16 * across)


def spread(rng, *shape):
    """Neighbouring blocks get different scales."""
    sizes = np.exp2(rng.integers(-3, 4, (*shape[:-1], shape[-1] // 16))).repeat(16, -1)
    return (rng.standard_normal(shape) * sizes).astype(np.float32)


def test_the_formula_places_a_published_example():
    plain = np.zeros((128, 8), np.uint8)
    plain[33, 5] = 1
    assert np.flatnonzero(swizzled(plain)).tolist() == [533]


@pytest.mark.parametrize("form", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(1, 32), (256, 256), (130, 224), (2, 3, 33, 160)])
@pytest.mark.parametrize("axis", [-1, -2])
def test_quantize_writes_them_and_dequantize_reads_them(target, form, shape, axis, rng):
    x = spread(rng, *shape).swapaxes(-1, axis)
    plain = target.quantize(x, form, axis=axis)
    q = target.quantize(np.zeros_like(x), form, axis=axis, scale_layout="swizzled")
    q.scales[...] = 0xAA
    target.quantize(x, form, axis=axis, out=q)
    wanted = swizzled(oracle.to_numpy(plain.scales).swapaxes(-1, axis))
    assert np.array_equal(oracle.to_numpy(q.scales), wanted)
    assert np.array_equal(oracle.to_numpy(q.data), oracle.to_numpy(plain.data))

    flat = target.put(wanted.ravel())
    wrapped = bs.Tensor(plain.data, flat, form, axis, plain.global_scale, scale_layout="swizzled")
    assert np.array_equal(
        oracle.real(wrapped.dequantize(engine=target.engine)), oracle.real(plain.dequantize())
    )
    assert np.array_equal(
        oracle.to_numpy(wrapped.unswizzled().scales), oracle.to_numpy(plain.scales)
    )


@pytest.mark.parametrize("form", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("m", [3, 200])
def test_matmul_reads_and_writes_them(route, form, m, rng):
    x, w = spread(rng, m, 160), spread(rng, 224, 160)
    plain = [route.quantize(each, form) for each in (x, w)]
    a, b = (route.quantize(each, form, scale_layout="swizzled") for each in (x, w))
    exact = oracle.real(plain[0]) @ oracle.real(plain[1]).T
    for result in (
        bs.linear(a, b, out_dtype="bfloat16"),
        bs.matmul(a, b.T, out_dtype="bfloat16"),
        bs.linear(a, bs.prepare(b), out_dtype="bfloat16"),
    ):
        oracle.assert_rms_bound(result, exact)
    out = route.quantize(np.zeros((m, 224), "f"), "mxfp8", scale_layout="swizzled")
    out.scales[...] = 0xAA
    bs.linear(a, b, out=out)
    wanted = bs.linear(*plain, out_dtype="mxfp8")
    assert np.array_equal(oracle.to_numpy(out.scales), swizzled(oracle.to_numpy(wanted.scales)))
    assert np.array_equal(oracle.to_numpy(out.data), oracle.to_numpy(wanted.data))


def test_views_and_copies_keep_the_values(tuned, rng):
    x = spread(rng, 4, 40, 96)
    q, plain = tuned.quantize(x, "mxfp4", scale_layout="swizzled"), tuned.quantize(x, "mxfp4")
    for change in (
        lambda t: t[1],
        lambda t: t[::2],
        lambda t: t.mT,
        lambda t: t[3].T,
        lambda t: t[::2].to("cpu"),
        lambda t: pickle.loads(pickle.dumps(t[1::2])),
    ):
        assert change(q).scale_layout == "swizzled"
        assert np.array_equal(oracle.real(change(q).dequantize()), oracle.real(change(plain)))
    again = tuned.quantize(x, "mxfp4", scale_layout="swizzled")
    assert np.array_equal(oracle.real(again.dequantize()), oracle.real(plain))


X = np.ones((2, 32, 64), np.float32)
Q = bs.quantize(X, "mxfp8", scale_layout="swizzled")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Q[0, :8], "use unswizzled"),
        (lambda: Q.T, "use unswizzled"),
        (lambda: bs.quantize(X[0, 0], "mxfp8", scale_layout="swizzled"), "2 to 5 axes"),
        (lambda: bs.quantize(X.swapaxes(0, 1), "mxfp8", 0, scale_layout="swizzled"), "last two"),
        (lambda: bs.quantize(X, "mxfp8", out=Q, scale_layout="plain"), "scale_layout is 'plain'"),
        (
            lambda: bs.Tensor(Q.data, Q.unswizzled().scales, "mxfp8", scale_layout="swizzled"),
            r"expected \(2, 32, 16\) when swizzled",
        ),
        (lambda: bs.Tensor(Q.data, Q.scales.T, "mxfp8", scale_layout="swizzled"), "contiguous"),
        (
            lambda: bs.Tensor(Q.data, Q.scales, "mxfp8", block=(32, 32), scale_layout="swizzled"),
            "along axis 2 alone",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(bs.Error, match=message):
        call()


def test_a_graph_infers_the_padding_and_keeps_the_layout_in_json(rng):
    graph = bs.Graph()
    x = graph.tensor((5, 96), uid=0)
    codes, scales = graph.block_scale_quantize(x, 32, scale_layout="swizzled")
    codes.set_data_type("fp8_e4m3"), scales.set_data_type("fp8_e8m0").set_output(True).set_uid(1)
    graph.block_scale_dequantize(codes, scales, 32, scale_layout="swizzled").set_output(
        True
    ).set_uid(2)
    text = graph.to_json()
    assert [node["scale_layout"] for node in json.loads(text)["nodes"]] == ["swizzled"] * 2
    assert scales.dims == [128, 4]
    values = spread(rng, 5, 96)
    buffers = {0: values, 1: np.full(512, 0xAA, np.uint8), 2: np.full_like(values, np.nan)}
    bs.Graph.from_json(text).build().execute(buffers)
    plain = bs.quantize(values, "mxfp8")
    assert np.array_equal(buffers[1], swizzled(plain.scales).ravel())
    assert np.array_equal(buffers[2], oracle.real(plain))


@pytest.mark.parametrize(
    ("dims", "data_type", "strides", "block", "message"),
    [
        ((32, 2), "fp8_e8m0", None, 32, r"expected \[128, 4\] or \[4, 128\]"),
        ((128, 4), "float", None, 32, "one byte each"),
        ((128, 4), "fp8_e8m0", (8, 1), 32, "is dense"),
        ((1, 2), "fp8_e8m0", None, (32, 32), "along one of the last two"),
    ],
)
def test_invalid_graphs(dims, data_type, strides, block, message):
    graph = bs.Graph()
    x, scales = graph.tensor((32, 64), "fp8_e4m3"), graph.tensor(dims, data_type, strides)
    graph.block_scale_dequantize(x, scales, block, scale_layout="swizzled").set_output(True)
    with pytest.raises(bs.Error, match=message):
        graph.validate()
