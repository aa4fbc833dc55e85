import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import oracle


def values(q):
    return oracle.to_numpy(q.dequantize())


@pytest.mark.parametrize(
    ("form", "data_columns", "scale_columns"),
    [("mxfp8", 64, 2), ("mxfp6_e3m2", 48, 2), ("mxfp4", 32, 2), ("nvfp4", 32, 4)],
)
def test_attributes(tuned, form, data_columns, scale_columns):
    q = tuned.quantize(np.ones((3, 64), np.float32), form)
    assert (q.shape, q.axis, len(q), q.ndim) == ((3, 64), 1, 3, 2)
    assert q.format == {"mxfp8": "mxfp8_e4m3"}.get(form, form)
    assert q.device.startswith(tuned.device)
    assert (q.data.shape, q.scales.shape) == ((3, data_columns), (3, scale_columns))
    assert oracle.to_numpy(q.data).dtype == oracle.to_numpy(q.scales).dtype == np.uint8
    assert (q.global_scale is None) == (form != "nvfp4")
    assert q.nbytes == 3 * (data_columns + scale_columns) + 4 * (form == "nvfp4")


@pytest.mark.parametrize("form", ["mxfp8", "mxfp6_e2m3", "nvfp4"])
def test_views_agree_with_numpy(tuned, form, rng):
    x = rng.standard_normal((3, 64, 5)).astype(np.float32)
    q = tuned.quantize(x, form, axis=1, global_scale="row" if form == "nvfp4" else None)
    whole = values(q)
    for index in (
        1,
        -1,
        np.s_[1:],
        np.s_[::2],
        np.s_[:, 32:],
        np.s_[..., 2],
        np.s_[2, :32, 1:4],
        np.s_[2:1],
    ):
        assert np.array_equal(values(q[index]), whole[index]), index
    assert np.array_equal(values(q.T), whole.T)
    assert np.array_equal(values(q.mT), whole.swapaxes(1, 2))
    assert [part.shape for part in q] == [(64, 5)] * 3
    for index in (3, np.s_[:, 0], np.s_[:, 8:], np.s_[::-1], (0, 0, 0, 0), "a", None):
        with pytest.raises(bs.Error, match="index"):
            q[index]


def test_wrapping_does_not_copy(rng):
    data, scales = rng.integers(0, 256, (4, 16), np.uint8), np.full((4, 1), 127, np.uint8)
    q = bs.Tensor(data, scales, "mxfp4")
    before = q.dequantize()
    scales += 1
    assert np.array_equal(q.dequantize(), 2 * before)
    assert np.shares_memory(q[1:].T.data, data)


@pytest.mark.parametrize("form", ["mxfp8_e4m3", "mxfp6_e2m3", "mxfp4"])
def test_bytes_in_any_arrangement(tuned, form, rng):
    x = rng.standard_normal((64, 6)).astype(np.float32)
    q = bs.quantize(x, form, axis=0)
    padded = tuned.put(np.pad(q.data.T, ((0, 0), (0, 1))))[:, :-1].T
    for data in (tuned.put(np.ascontiguousarray(q.data)), padded):
        other = bs.Tensor(data, tuned.put(q.scales.copy()), form, axis=0)
        assert np.array_equal(values(other), values(q))
        prepared = bs.prepare(other)
        assert np.array_equal(values(prepared), values(q))
        assert prepared.nbytes <= 1.1 * q.nbytes + 65536
        oracle.assert_element_bound(bs.matmul(tuned.put(x.T), prepared), x.T, oracle.real(q))
        assert np.array_equal(values(tuned.quantize(-x, form, axis=0, out=other)), -values(q))


def test_two_axis_blocks_and_float_scales(tuned, rng):
    data = rng.standard_normal((200, 300)).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.uniform(0.5, 2, (2, 3)).astype(np.float32)
    q = tuned.wrap(data, scales, "mxfp8", block=(128, 128))
    expected = data.astype(np.float32) * oracle.expand(scales, (128, 128), data.shape)
    assert np.array_equal(values(q), expected)
    assert np.array_equal(values(q[128:, 256:]), expected[128:, 256:])
    assert np.array_equal(values(q[130]), expected[130])


def test_a_given_global_scale_is_copied(tuned, rng):
    x, given = (
        rng.standard_normal((3, 32)).astype(np.float32),
        tuned.put(np.float32([1, 0.5, 0.25])),
    )
    q = tuned.quantize(x, "nvfp4", global_scale=given)
    given[0] = 9
    assert q.global_scale.tolist() == [[1], [0.5], [0.25]]
    assert np.abs(values(q) - x).max() < 0.7


def test_copies_keep_every_bit(tuned, rng):
    q = bs.quantize(rng.standard_normal((32, 3)).astype(np.float32), "nvfp4", axis=0)
    moved = q.to(tuned.device)
    for other in (moved, moved.to("cpu"), pickle.loads(pickle.dumps(moved)), copy.deepcopy(moved)):
        assert np.array_equal(values(other), values(q))


def test_pytorch_on_the_cpu(rng):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(64, 8, dtype=torch.bfloat16)
    x = torch.from_numpy(rng.standard_normal((64, 3))).bfloat16().T
    w = bs.quantize(layer.weight, "mxfp8")
    assert w.data.dtype == torch.uint8
    result = bs.linear(x, w)
    assert result.dtype == torch.bfloat16
    oracle.assert_element_bound(result, oracle.real(x), oracle.real(w).T)
    typed = bs.Tensor(
        w.data.view(torch.float8_e4m3fn), w.scales.view(torch.float8_e8m0fnu), "mxfp8"
    )
    assert torch.equal(typed.dequantize(torch.float32), w.dequantize())
    assert isinstance(bs.linear(oracle.to_numpy(x), w), np.ndarray)
    for bad, message in (
        (torch.ones(32, device="meta"), "meta"),
        (torch.ones(32).to_sparse(), "dense"),
    ):
        with pytest.raises(bs.Error, match=message):
            bs.quantize(bad, "mxfp8")


X = np.ones((2, 32), np.float32)
DATA, SCALES = np.zeros((2, 16), np.uint8), np.zeros((2, 1), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bs.quantize(X, "fp4"), "format is 'fp4'.*mxfp4"),
        (lambda: bs.quantize(X, "mxfp4", axis=2), r"axis is 2.*\(2, 32\)"),
        (lambda: bs.quantize(X, "mxfp4", axis=0), r"x has shape \(2, 32\).*axis 0.*32"),
        (lambda: bs.quantize(X, "mxfp4", rule="up"), "rule is 'up'"),
        (lambda: bs.quantize(X, "nvfp4", rule="floor"), "rule is 'floor'"),
        (lambda: bs.quantize(X, "mxfp4", global_scale=2), "mxfp4 has no global scale"),
        (lambda: bs.quantize(X, "nvfp4", global_scale="column"), "global_scale is 'column'"),
        *(
            (lambda g=g: bs.quantize(X, "nvfp4", global_scale=g), "global_scale is")
            for g in (0, -1, np.nan, np.inf, 1e39, 1e-50)
        ),
        (
            lambda: bs.quantize(X, "nvfp4", global_scale=np.ones(3, "f")),
            r"global_scale has shape \(3,\)",
        ),
        (lambda: bs.quantize(X.astype(int), "mxfp4"), "x has dtype int64"),
        (lambda: bs.quantize(X.reshape((1,) * 7 + X.shape), "mxfp4"), "rank 9"),
        (lambda: bs.quantize(X, "mxfp4", out=X), "out is of type ndarray"),
        (lambda: bs.quantize(X, "mxfp4", out=bs.quantize(X, "mxfp8")), "out has format mxfp8_e4m3"),
        (
            lambda: bs.quantize(X, "mxfp4", out=bs.quantize(X[:1], "mxfp4")),
            r"out has shape \(1, 32\)",
        ),
        (
            lambda: bs.Tensor(DATA, SCALES.T, "mxfp4"),
            r"scales has shape \(1, 2\); expected \(2, 1\)",
        ),
        (lambda: bs.Tensor(DATA, SCALES, "mxfp6_e2m3"), "whole 6-bit"),
        (lambda: bs.Tensor(X, SCALES, "mxfp8"), "data has dtype float32"),
        (lambda: bs.Tensor(DATA, SCALES, "mxfp4", block=0), "block is 0"),
        (lambda: bs.Tensor(DATA, SCALES, "mxfp4", scale_layout="tiled"), "scale_layout is 'tiled'"),
        (lambda: bs.Tensor(DATA, SCALES, "mxfp4").dequantize("int8"), "dtype is 'int8'"),
        (lambda: bs.Tensor(DATA, SCALES, "mxfp4").to("tpu"), "device is 'tpu'"),
        (lambda: bs.Tensor(DATA, SCALES, "mxfp4").to("cuda:99"), "cuda:99"),
        (lambda: np.asarray(bs.Tensor(DATA, SCALES, "mxfp4")), "dequantize"),
        (lambda: bs.prepare(X), "w is of type ndarray"),
        (lambda: bs.set_num_threads(0), "thread count is 0"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(bs.Error, match=message):
        call()
