"""Factors that leave the values and multiply the sums: FP32 scales of long blocks, global scales,
and the powers of two that bring rows into FP16's range."""

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import oracle

BF16 = ml_dtypes.bfloat16


def check(target, a, b, dtype=np.float32):
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    result = target.matmul(a, b, out=target.poisoned(shape, dtype), exact=True)
    oracle.assert_element_bound(result, oracle.real(a), oracle.real(b))


def normal(rng, *shape):
    return oracle.family("normal", shape, rng)


@pytest.fixture
def fast(target):
    if target.engine == "reference":
        pytest.skip("the reference applies every factor to the values")
    return target


def with_float_scales(target, rng, shape, block, size=1.0):
    codes = (normal(rng, *shape) * 64).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    counts = [-(-extent // each) for extent, each in zip(shape, block, strict=True)]
    scales = (rng.uniform(-2, 2, counts) * size).astype(np.float32)
    scales[-1, -1] = 0
    return bs.Tensor(target.put(codes), target.put(scales), "mxfp8", block=block)


@pytest.mark.parametrize("block", [(128, 128), (1, 128), (96, 96), (3, 4096)])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 300, 1216), (37, 130, 1100), (290, 75, 2240)])
def test_float_scales_beside_every_kind_of_operand(fast, block, m, n, k, rng):
    w = with_float_scales(fast, rng, (n, k), block)
    x = normal(rng, m, k)
    others = [fast.put(x.astype(dtype)) for dtype in (np.float32, np.float16, BF16)]
    others.append(with_float_scales(fast, rng, (m, k), (1, 64)))
    if k % 32 == 0:
        others += [fast.quantize(x, form) for form in ("mxfp4", "nvfp4")]
    for other in others:
        check(fast, other, w.T)
        check(fast, w, other.T)


@pytest.mark.parametrize(("x_size", "scale"), [(2.0**122, 2.0**-40), (2.0**-123, 2.0**40)])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_sums_that_are_in_range_only_with_their_scales(fast, x_size, scale, dtype, rng):
    x = fast.put((normal(rng, 20, 256) * np.float32(x_size)).astype(dtype))
    w = with_float_scales(fast, rng, (140, 256), (128, 128), scale)
    codes = oracle.to_numpy(w.data)
    quiet = bs.Tensor(fast.put(codes & 0x81), w.scales, "mxfp8", block=(128, 128))
    for weights in (w, quiet):
        check(fast, x, weights.T)


@pytest.mark.parametrize("form", oracle.FORMATS)
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("layout", ["C", "F"])
def test_fp16_meets_rows_of_any_size(fast, form, axis, layout, rng):
    """The identity shows each weight alone, so none may lose a bit."""
    w = normal(rng, 2, 192, 160)
    w[0] *= np.exp2(rng.integers(-60, 60, (6, 1))).repeat(32, 0).astype(np.float32)
    w[1, :32, :128] = 0
    w[1, 64:96] *= np.exp2(np.arange(-2, 3) * 14.0).repeat(32).astype(np.float32)
    w[1, 160:, 5] *= 3000
    q = fast.quantize(w, form, axis=axis)
    for rows in (160, 157):
        identity = fast.put(np.eye(rows, 160, dtype=np.float16).copy(layout))
        check(fast, identity, q.mT)
        check(fast, q, identity.T)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_fp16_meets_a_global_scale_for_each_row(fast, dtype, rng):
    w = normal(rng, 136, 9216) * np.exp2(rng.integers(-20, 3, (136, 1))).astype(np.float32)
    q = fast.quantize(w, "nvfp4", global_scale="row")
    check(fast, fast.put(normal(rng, 9216, 70).astype(np.float16)).T, q.T, dtype)


@pytest.mark.parametrize("value", [0.37, -3.0, 0.0, np.inf, np.nan])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("k", [96, 4608])
def test_one_global_scale_of_any_value(fast, value, dtype, k, rng):
    w = fast.quantize(normal(rng, 2, 72, k), "nvfp4")
    w.global_scale[...] = value
    x = normal(rng, 40, k)
    x[3, 7] = np.nan
    for a in (fast.put(x.astype(BF16)), fast.quantize(x, "nvfp4")):
        result = fast.matmul(a, w.mT, out=fast.poisoned((2, 40, 72), dtype))
        oracle.assert_element_bound(result, oracle.real(a), oracle.real(w.mT))
