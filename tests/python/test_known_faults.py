"""Kinds of fault that block-scaled libraries have shipped, on every engine."""

import os

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import oracle

ONE = 0x38  # In E4M3.


def filled(shape, value):
    return np.full(shape, value, np.uint8)


def values(target, q):
    return oracle.to_numpy(q.dequantize(engine=target.engine))


def test_extreme_scale_bytes(target):
    q = target.wrap(filled((2, 32), 0x40), np.uint8([[0], [255]]), "mxfp8")
    assert (values(target, q)[0] == 2.0**-126).all()
    assert np.isnan(values(target, q)[1]).all()


def test_extreme_scale_bytes_inside_matmul(target):
    a, w = (target.wrap(filled((1, 32), ONE), filled((1, 1), scale), "mxfp8") for scale in (0, 254))
    assert target.linear(a, w).tolist() == [[32]]


def test_tiny_input(target):
    q = target.quantize(np.float32([2.0**-130] + [0] * 31), "mxfp8")
    assert q.scales.tolist() == [0]
    assert q.data.tolist() == [0x20] + [0] * 31


@pytest.mark.parametrize("form", oracle.FORMATS)
def test_zero_block(target, form):
    q = target.quantize(np.zeros((1, 32), np.float32), form)
    assert not q.scales.any()
    assert not q.data.any()
    assert target.linear(q, q).tolist() == [[0]]


def test_subnormal_nvfp4_scale(target):
    q = target.wrap(filled((1, 8), 0x66), filled((1, 1), 0x02), "nvfp4", global_scale=1)
    assert (values(target, q) == 2.0**-6).all()
    assert target.linear(q, q).tolist() == [[16 * 2.0**-12]]


def zeros(target, shape):
    """BF16 zeros. On the host they take memory only where they are written."""
    if target.device == "cpu":
        return np.zeros(shape, np.uint16).view(ml_dtypes.bfloat16)
    torch = pytest.importorskip("torch")
    return torch.zeros(shape, dtype=torch.bfloat16, device=target.device)


def test_more_than_2_to_the_31_elements(target):
    if target.device == "cpu" and not os.environ.get("BLOCKSCALE_SLOW_TESTS"):
        pytest.skip("takes minutes; set BLOCKSCALE_SLOW_TESTS=1")
    x = zeros(target, (65537, 32768))
    x[-1, -1] = 6
    q = bs.quantize(x, "mxfp4", engine=target.engine)
    assert (int(q.scales[-1, -1]), int(q.data[-1, -1])) == (127, 0x70)
    assert not q.scales[:-1].any()
    assert not q.data[:-1].any()


def test_offsets_past_2_to_the_31(target):
    x = zeros(target, (2, 2**31 + 64))[:, :32]
    x[1, :] = 6
    q = bs.quantize(x, "mxfp4", engine=target.engine)
    assert q.scales.tolist() == [[0], [127]]
    assert oracle.real(target.linear(x, q)).tolist() == [[0, 0], [0, 32 * 36]]


def test_strided_view(target):
    x = target.put(np.repeat(np.float32([[6, 1536], [6, 1536]]), 32, 1))
    q = bs.quantize(x[:, :32], "mxfp4", engine=target.engine)
    assert q.scales.tolist() == [[127], [127]]
    assert (q.data == 0x77).all()


def test_padding_is_not_read_as_scales(target):
    data, scales = filled((1, 128), 0xFF), filled((1, 4), 0xFF)
    data[:, :96], scales[:, :3] = ONE, 127
    q = bs.Tensor(target.put(data)[:, :96], target.put(scales)[:, :3], "mxfp8")
    assert target.linear(q, q).tolist() == [[96]]


@pytest.mark.parametrize("k", [32, 288, 2880])
@pytest.mark.parametrize("form", ["mxfp8", "mxfp4"])
def test_k_off_the_tile(target, k, form):
    a, w = (target.quantize(np.full((3, k), value, np.float32), form) for value in (1, 1.5))
    assert (target.linear(a, w) == 1.5 * k).all()


def test_empty_expert(target):
    x = target.put(np.ones((3, 32), np.float32))
    w = target.quantize(
        np.ones((3, 1, 32), np.float32) * np.float32([1, 2, 3])[:, None, None], "mxfp4"
    )
    out = target.poisoned((3, 1), np.float32)
    for expert, rows in enumerate([slice(0, 1), slice(1, 1), slice(1, 3)]):
        target.linear(x[rows], w[expert], out=out[rows])
    assert out.tolist() == [[32], [96], [96]]


@pytest.mark.parametrize("engine", ["cuda", "reference"])
@pytest.mark.parametrize("form", ["mxfp8", "nvfp4"])
def test_graph_capture(gpu, engine, form):
    torch = pytest.importorskip("torch")
    x = gpu.put(np.ones((1, 32), np.float32))
    w = gpu.quantize(np.ones((1, 32), np.float32), "mxfp8")

    def layer():
        return bs.linear(bs.quantize(x, form, engine=engine), w, activation="relu", engine=engine)

    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        result = layer()
    x.fill_(2)
    graph.replay()
    assert result.item() == pytest.approx(64, rel=1e-6)


def test_nibble_order(target):
    data = filled(16, 0)
    data[0] = 0x72
    assert values(target, target.wrap(data, filled(1, 127), "mxfp4"))[:2].tolist() == [1, 6]

    # In a GGUF block the scale comes first, and byte j holds elements j and j + 16.
    graph = bs.Graph()
    codes = graph.tensor([2, 16], "fp4_e2m1", strides=[1, 2], alignment=1)
    scale = graph.tensor([1, 1], "fp8_e8m0")
    y = graph.block_scale_dequantize(codes, scale, [2, 16]).set_output(True).set_stride([16, 1])
    block, x = target.put(np.uint8([127, *data])), target.poisoned(32, np.float32)
    graph.build(target.device, target.engine).execute({codes: block[1:], scale: block[:1], y: x})
    assert x.tolist() == [1] + [0] * 15 + [6] + [0] * 15
