"""Operands at every alignment, in both directions, on the routes that take any layout."""

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import oracle
from conftest import make_target

BF16 = ml_dtypes.bfloat16


@pytest.fixture(params=["cpu", "cuda-direct", "cuda-widened"])
def general(request, monkeypatch):
    yield from make_target(request.param, monkeypatch)


def check(target, a, b, dtype=np.float32):
    out = target.poisoned((*a.shape[:-1], b.shape[-1]), dtype)
    target.matmul(a, b, out=out)
    oracle.assert_element_bound(out, oracle.real(a), oracle.real(b))
    oracle.assert_rms_bound(out, oracle.real(a) @ oracle.real(b))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize("form", oracle.FORMATS)
def test_plain_operands_of_every_pitch(general, dtype, form, rng):
    for more in (0, 1, 2, 4):
        m, k = 72 + more, 136 + more
        x = rng.standard_normal((m, k)).astype(dtype)
        w = general.quantize(rng.standard_normal((k, 96), np.float32), form)
        for order in "CF":
            check(general, general.put(x.copy(order)), w, dtype)


@pytest.mark.parametrize("k", [2048, 3072, 41000])
@pytest.mark.parametrize(("m", "n"), [(3, 64), (70, 32), (1500, 1024)])
def test_a_long_k_in_parts(general, m, n, k, rng):
    k = k if m < 1000 else min(k, 9000)
    x = general.put(np.abs(rng.standard_normal((m, k), np.float32)))
    check(general, x, general.quantize(np.abs(rng.standard_normal((k, n), np.float32)), "nvfp4"))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
def test_squares_with_float_scales_and_odd_results(general, dtype, rng):
    codes = rng.standard_normal((2, 301, 133)).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    scales = rng.uniform(0.5, 2, (2, 3, 2)).astype(np.float32)
    w = bs.Tensor(general.put(codes), general.put(scales), "mxfp8", block=(128, 128))
    check(general, general.put(rng.standard_normal((2, 67, 301)).astype(BF16)), w, dtype)
