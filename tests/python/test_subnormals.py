"""Tensor cores line products up by their exponents, and count a subnormal factor as a larger one.
Here such a product outweighs its neighbours, whose last bits then lie too far below to be kept."""

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import oracle
from conftest import CUDA_ROUTES, make_target

DEPTHS = [64, 384, 1024, 4096, 6656]
WEIGHTS = 96


@pytest.fixture(params=["cpu", *CUDA_ROUTES, "cuda-fused_portable"])
def engine(request, monkeypatch):
    yield from make_target(request.param, monkeypatch)


def check(target, x, w):
    result = target.linear(x, w, out=target.poisoned((x.shape[0], w.shape[0]), np.float32))
    oracle.assert_element_bound(result, oracle.real(x), oracle.real(w).T)


def large_beside_small(k, large, period):
    """From row to row, the small ones lie a further half binade below."""
    w = np.full((WEIGHTS, k), 1.75 * large) * np.exp2(-(np.arange(WEIGHTS) // 2))[:, None]
    w[:, np.arange(k) // period % (128 // period if period > 1 else 16) == 0] = large
    return w.astype(np.float32)


def stored(target, w, kind):
    if kind in oracle.FORMATS:
        return target.quantize(w, kind)
    return target.put(w.astype(ml_dtypes.bfloat16 if kind == "bfloat16" else kind))


@pytest.mark.parametrize("kind", ["float16", *oracle.FORMATS])
@pytest.mark.parametrize("m", [8, 136])
@pytest.mark.parametrize("k", DEPTHS)
def test_subnormal_fp16_activations(engine, kind, m, k):
    """The large weights are single ones, or whole blocks, which some kernels mix with others."""
    for period in (1, 32):
        w = large_beside_small(k, 2.0**14 if kind == "float16" else 4, period)
        is_large = w[-1] == w[-1, 0]
        x = np.tile(np.where(is_large, 1, 1023), (m, 1)) * 2.0**-24
        x[1::2, is_large & (np.arange(k) % 32 != 0)] = 0
        check(engine, engine.put(x.astype(np.float16)), stored(engine, w, kind))


@pytest.mark.parametrize("kind", ["bfloat16", "mxfp8_e5m2", "mxfp8_e4m3"])
@pytest.mark.parametrize("k", DEPTHS[:3])
def test_subnormal_bf16_activations(engine, kind, k):
    w = large_beside_small(k, 2.0**60, 1)
    x = np.tile(np.where(w[-1] == w[-1, 0], 1, 127), (24, 1)) * 2.0**-133
    check(engine, engine.put(x.astype(ml_dtypes.bfloat16)), stored(engine, w, kind))


@pytest.mark.parametrize("form", ["mxfp4", "mxfp8_e4m3", "mxfp8_e5m2", "mxint8"])
@pytest.mark.parametrize("m", [8, 136])
@pytest.mark.parametrize("k", DEPTHS)
def test_weights_that_would_be_subnormal_in_fp16(engine, form, m, k):
    """A block of the least elements, further and further below its neighbours, which meet zeros."""
    width = oracle.bits(oracle.ELEMENTS[form])
    scales = np.full((WEIGHTS, k // 32), 127, np.uint8)
    scales[:, 1] -= np.arange(WEIGHTS, dtype=np.uint8) // 2
    w = bs.Tensor(
        engine.put(oracle.pack(np.ones((WEIGHTS, k), np.uint8), width)), engine.put(scales), form
    )
    x = np.zeros((m, k))
    x[:, 32:64] = (2 - 2.0**-10) * np.exp2(-2.0 - np.arange(m) % 8 * 2)[:, None]
    x[:, 32:64:16] = 2.0**10
    check(engine, engine.put(x.astype(np.float16)), w)
