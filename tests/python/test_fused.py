"""The route that decodes weights in registers; see docs/fused.md."""

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import hostile
import oracle

BF16 = ml_dtypes.bfloat16
MX = [form for form in oracle.ELEMENTS if form != "nvfp4"]


@pytest.fixture(params=["fused", "fused_portable"])
def cuda(request, gpu, prefer_route):
    prefer_route(request.param)
    return gpu


def fused(target, a, b, dtype=BF16, out=None):
    """a @ b, checked against rule 1."""
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    with bs.record_plans() as plans:
        result = bs.matmul(a, b, out=target.poisoned(shape, dtype) if out is None else out)
    assert "fused decode" in plans[0].steps[0]
    oracle.assert_element_bound(result, oracle.real(a), oracle.real(b))
    return result


def normal(target, kind, rng, *shape):
    """Blocks differ in size, so that a scale from the wrong place shows."""
    sizes = np.exp2(rng.integers(-2, 3, (*shape[:-1], -(-shape[-1] // 16))))
    x = oracle.family("normal", shape, rng) * np.repeat(sizes, 16, -1)[..., : shape[-1]]
    return target.put(x.astype(kind)) if "float" in kind else target.quantize(x.astype("f"), kind)


@pytest.mark.parametrize("form", oracle.ELEMENTS)
@pytest.mark.parametrize("kind", ["bfloat16", "float16", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("m", [3, 100])
def test_every_format(cuda, form, kind, m, rng):
    a, w = normal(cuda, kind, rng, m, 832), normal(cuda, form, rng, 330, 832)
    for dtype in (BF16, np.float16, np.float32):
        fused(cuda, a, w.T, dtype)
    fused(cuda, a, bs.prepare(w).T)


@pytest.mark.parametrize("form", oracle.ELEMENTS)
@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_every_code_under_every_scale(cuda, form, dtype):
    """An identity reads the weights back. Row r has the scale byte r, and all finite codes."""
    element = oracle.ELEMENTS[form]
    codes = (np.arange(256) % 2 ** oracle.bits(element)).astype(np.uint8)
    codes[~np.isfinite(oracle.decode(element, codes))] = 0
    scales = np.arange(256, dtype=np.uint8)[:, None].repeat(16 if form == "nvfp4" else 8, 1)
    w = cuda.wrap(oracle.pack(np.tile(codes, (256, 1)), oracle.bits(element)), scales, form)
    result = oracle.to_numpy(bs.linear(cuda.put(np.eye(256, dtype=dtype)), w, out_dtype="float32"))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(result, oracle.real(w).T.astype(np.float32))


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 32),
        (1, 5000, 4096),
        (8, 11001, 1184),
        (16, 257, 288),
        (15, 30000, 2080),
        (17, 2880, 2880),
        (33, 1001, 576),
        (64, 35000, 160),
        (65, 300, 20000),
        (81, 513, 96),
        (128, 520, 1024),
        (129, 64, 2080),
        (257, 1100, 416),
        (250, 8000, 1312),
        (530, 8200, 672),
        (288, 16800, 288),
        (1500, 3100, 352),
    ],
)
@pytest.mark.parametrize("form", ["mxfp8", "mxfp4", "nvfp4"])
def test_any_shape(cuda, shape, form, rng):
    m, n, k = shape
    a, w = normal(cuda, "bfloat16", rng, m, k), normal(cuda, form, rng, n, k)
    fused(cuda, a, w.T)
    fused(cuda, a, w.T, np.float32)


@pytest.mark.parametrize("name", oracle.FAMILIES)
@pytest.mark.parametrize("form", ["mxfp8", "nvfp4"])
def test_long_sums_of_ordinary_data(cuda, name, form, rng):
    """There are enough tiles for some to stay whole."""
    w = cuda.quantize(oracle.family(name, (40, 16384), rng), form)
    x = oracle.family(name, (64, 16384), rng)
    for dtype, out in (
        (BF16, BF16),
        (BF16, np.float32),
        (np.float16, np.float16),
        (np.float16, np.float32),
    ):
        a = cuda.put((x / 64).astype(dtype))
        result = bs.linear(a.repeat(280, 1), w, out_dtype=out)
        for rows in (result[:64], result[-64:]):
            oracle.assert_rms_bound(rows, oracle.real(a) @ oracle.real(w).T)


@pytest.mark.parametrize(
    ("a_batch", "w_batch"), [((3,), (3,)), ((), (2,)), ((4,), ()), ((2, 3), (2, 3))]
)
@pytest.mark.parametrize("kind", ["bfloat16", "mxfp4"])
@pytest.mark.parametrize("m", [1, 70])
def test_batches(cuda, a_batch, w_batch, kind, m, rng):
    a, w = normal(cuda, kind, rng, *a_batch, m, 160), normal(cuda, "mxfp4", rng, *w_batch, 271, 160)
    fused(cuda, a, w.mT)


@pytest.mark.parametrize("form", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("kind", ["bfloat16", "float16"])
def test_views(cuda, form, kind, rng):
    x, w = normal(cuda, kind, rng, 40, 1024), normal(cuda, form, rng, 300, 1024)
    for start in (0, 32, 64, 96):
        fused(cuda, x[:, start : start + 544], w[3:290:2, start : start + 544].T)
    fused(cuda, x[1::3, 1:513], w[:, :512].T)
    fused(cuda, x[:, ::2], w[:, :512].T)
    fused(cuda, x[:1].expand(5, -1), w.T)
    fused(cuda, w, x.T)
    fused(cuda, x, w.T, out=cuda.poisoned((300, 40), BF16).T)
    guarded = cuda.poisoned((42, 603), np.float32)
    fused(cuda, x, w.T, out=guarded[1:-1, 1:-2:2])
    assert np.isnan(oracle.to_numpy(guarded)).sum() == 42 * 603 - 40 * 300


def test_scales_shared_by_rows_and_global_scales_of_rows(cuda, rng):
    data = oracle.encode("fp8_e4m3", 100 * rng.standard_normal((300, 416)))
    w = cuda.wrap(data, rng.integers(118, 124, (10, 13), np.uint8), "mxfp8", block=(32, 32))
    fused(cuda, normal(cuda, "bfloat16", rng, 9, 416), w.T)

    def rows_of(count, low, high):
        x = oracle.family("normal", (count, 416), rng) * np.exp2(rng.uniform(low, high, (count, 1)))
        return cuda.quantize(x.astype(np.float32), "nvfp4", global_scale="row")

    for a in (rows_of(70, -9, 9), normal(cuda, "float16", rng, 5, 416)):
        fused(cuda, a, rows_of(300, -100, 60).T, np.float32)


@pytest.mark.parametrize("case", hostile.CASES)
@pytest.mark.parametrize("form", ["mxfp8_e4m3", "mxfp4"])
@pytest.mark.parametrize("m", [12, 20])
def test_hostile_input(cuda, case, form, m, rng):
    sides = hostile.CASES[case](m, 270, 1024, rng)
    a, w = (cuda.wrap(*hostile.encoded(*side, form), form) for side in sides)
    fused(cuda, a, w.T, np.float32)


@pytest.mark.parametrize("form", MX)
@pytest.mark.parametrize("kind", ["bfloat16", "float16"])
@pytest.mark.parametrize("m", [7, 9000])
def test_scales_that_wander_and_zero_blocks(cuda, form, kind, m, rng):
    q = cuda.quantize(oracle.family("normal", (24, 1280), rng), form)
    q.data[::3, 10 * q.data.shape[1] // 40 : 17 * q.data.shape[1] // 40] = 0
    steps = rng.integers(-12, 13, (24, 40)) * rng.integers(0, 2, (24, 1))
    scales = (110 + np.cumsum(steps, 1)).clip(40, 200).astype(np.uint8)
    scales[::3, 10:17] = rng.choice([0, 254], (8, 7))
    w = bs.Tensor(q.data, cuda.put(scales), form)
    fused(cuda, normal(cuda, kind, rng, m, 1280), w.T, np.float32)


@pytest.mark.parametrize("exponent", [-122, -105, 110])
def test_sums_near_the_ends_of_fp32(cuda, exponent, rng):
    x = cuda.put(np.ldexp(1 + oracle.family("positive", (5, 256), rng), exponent).astype(BF16))
    for form in ("mxfp8", "nvfp4"):
        w = cuda.quantize(1 + oracle.family("positive", (40, 256), rng), form)
        fused(cuda, x, w.T, np.float32)


@pytest.mark.parametrize("kind", ["bfloat16", "float16"])
@pytest.mark.parametrize("m", [6, 20])
def test_nan_and_infinite_elements(cuda, kind, m, rng):
    for form, code in (("mxfp8_e4m3", 0xFF), ("mxfp8_e5m2", 0x7F), ("mxfp8_e5m2", 0x7C)):
        x = cuda.put((1 + oracle.family("positive", (m, 2048), rng)).astype(kind))
        w = normal(cuda, form, rng, 300, 2048)
        x[3, 5], w.data[271, 1001] = np.nan, code
        result = oracle.real(bs.linear(x, w, out_dtype="float32"))
        assert np.isnan(result[3]).all()
        assert (np.isposinf if code == 0x7C else np.isnan)(np.delete(result[:, 271], 3)).all()
        assert np.isfinite(result).sum() == (m - 1) * 299


def test_the_same_bits_each_time_whatever_the_workspace_held(cuda, rng):
    torch = pytest.importorskip("torch")
    a, w = normal(cuda, "mxfp8", rng, 37, 8192), normal(cuda, "mxfp4", rng, 1101, 8192)
    results = set()
    for fill in (0, 255, 1):
        junk = [
            torch.full((1 << size,), fill, dtype=torch.uint8, device="cuda") for size in (19, 26)
        ]
        del junk
        results.add(oracle.to_numpy(bs.linear(a, w)).tobytes())
    assert len(results) == 1


def test_a_captured_chain_sees_each_earlier_result(cuda, rng):
    """The kernels start before those ahead of them end, and must wait for what those write."""
    torch = pytest.importorskip("torch")
    x = normal(cuda, "bfloat16", rng, 12, 2048)
    source = cuda.put((oracle.family("normal", (2048, 2048), rng) / 45).astype(BF16))
    w = bs.quantize(source, "mxfp4")

    def chain(between):
        y = x
        bs.quantize(source, "mxfp4", out=w)
        for layer in range(12):
            between()
            y = bs.linear(y, w, quantize_input="mxfp8" if layer % 3 == 2 else None)
        return y

    chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(5):
        x.normal_()
        source.normal_(std=1 / 45)
        graph.replay()
        assert torch.equal(result, chain(torch.cuda.synchronize))


def test_an_unknown_route_is_refused(gpu, prefer_route, rng):
    prefer_route("fastest")
    with pytest.raises(bs.Error, match="BLOCKSCALE_CUDA_ROUTE is 'fastest'; expected one of"):
        bs.linear(normal(gpu, "bfloat16", rng, 2, 64), normal(gpu, "mxfp4", rng, 8, 64))
