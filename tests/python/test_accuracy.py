"""The accuracy rules of docs/accuracy.md."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import oracle

PLAIN = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def operand(target, x, kind):
    if kind in PLAIN:
        return target.put(x.astype(PLAIN[kind]))
    return bs.quantize(target.put(x), kind)


def run(target, a, w, dtype):
    out = target.poisoned((a.shape[0], w.shape[0]), dtype)
    return target.linear(a, w, out=out)


@pytest.mark.parametrize("name", oracle.FAMILIES)
@pytest.mark.parametrize(
    "kinds",
    [
        "mxfp8 mxfp8",
        "mxfp4 mxfp4",
        "mxint8 mxint8",
        "nvfp4 nvfp4",
        "bfloat16 mxfp8",
        "float16 mxfp6_e2m3",
        "float32 nvfp4",
        "bfloat16 bfloat16",
    ],
)
def test_ordinary_data_at_long_k(target, name, kinds, rng):
    rows = 8 if (target.engine, target.device) == ("reference", "cpu") else 64
    x = oracle.family(name, (rows, 16384), rng)
    w = oracle.family("positive" if name == "positive" else "normal", (rows, 16384), rng) / 8
    a, w = (operand(target, *pair) for pair in zip((x, w), kinds.split(), strict=True))
    real_a, real_b = oracle.real(a), oracle.real(w).T
    folds = all(kind.startswith("mxfp") for kind in kinds.split())
    for dtype in PLAIN.values():
        result = run(target, a, w, dtype)
        oracle.assert_element_bound(result, real_a, real_b, target.e(dtype) if folds else None)
        oracle.assert_rms_bound(result, real_a @ real_b)


@pytest.mark.parametrize(
    "kinds",
    [
        "mxfp8 mxfp8",
        "mxfp6_e2m3 mxfp6_e2m3",
        "mxint8 mxint8",
        "bfloat16 mxfp8",
        "float16 float16",
        "float32 float32",
    ],
)
def test_positive_data_does_not_drift_in_a_large_product(tuned, kinds, rng):
    """At this size a GPU library no longer splits K by itself."""
    rows = 2048 if tuned.device == "cuda" else 128
    x = oracle.family("positive", (rows, 16384), rng)
    a, w = (operand(tuned, x, kind) for kind in kinds.split())
    exact = oracle.real(a[:64]) @ oracle.real(w[64:128]).T
    for dtype in PLAIN.values():
        oracle.assert_rms_bound(run(tuned, a, w, dtype)[:64, 64:128], exact)


def test_every_pair_of_types(target, rng):
    x, w = oracle.family("student3", (9, 96), rng), oracle.family("normal", (24, 96), rng)
    for kinds in itertools.product([*oracle.FORMATS, *PLAIN], repeat=2):
        a, b = operand(target, x, kinds[0]), operand(target, w, kinds[1])
        oracle.assert_element_bound(run(target, a, b, np.float32), oracle.real(a), oracle.real(b).T)


@pytest.mark.parametrize(
    "shape", [(1, 1100, 4160), (1100, 1, 96), (197, 531, 1120), (1030, 70, 64)]
)
@pytest.mark.parametrize("form", ["mxfp8", "nvfp4"])
def test_shapes_of_many_tiles_in_every_layout(target, shape, form, rng):
    if (target.engine, target.device) == ("reference", "cpu"):
        shape = (min(shape[0], 20), min(shape[1], 20), shape[2])
    m, n, k = shape
    x, w = oracle.family("normal", (m, k), rng), oracle.family("normal", (k, n), rng)
    for a_axis, b_axis in itertools.product((0, 1), repeat=2):
        # Blocks along M or N make those the contiguous axes, where they divide.
        if (a_axis == 0 and m % 32) or (b_axis == 1 and n % 32):
            a, b = target.put(np.asfortranarray(x)), target.put(w.astype(ml_dtypes.bfloat16))
            a = a if a_axis == 0 else target.quantize(x, form)
            b = b if b_axis == 1 else target.quantize(w, form, axis=0)
        else:
            a, b = target.quantize(x, form, axis=a_axis), target.quantize(w, form, axis=b_axis)
        result = target.matmul(a, b, out=target.poisoned((m, n), np.float32))
        oracle.assert_element_bound(result, oracle.real(a), oracle.real(b))


def random_tensor(target, form, scales, rng, along_k=True):
    element = oracle.ELEMENTS[form]
    width = oracle.bits(element)
    codes = rng.integers(0, 2**width, (scales.shape[0], scales.shape[1] * 32), np.uint8)
    codes[~np.isfinite(oracle.decode(element, codes))] = 1
    data = oracle.pack(codes, width)
    return target.wrap(data if along_k else np.asfortranarray(data), scales.astype(np.uint8), form)


@pytest.mark.parametrize("form", ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp4", "mxint8"])
@pytest.mark.parametrize("along_k", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_extreme_scales_that_cancel(target, form, along_k, dtype, rng):
    ramp = np.linspace(0, 254, 6).round()
    one_bad_row = np.full((72, 6), 127)
    one_bad_row[70] = 0
    for a_scales, b_scales in [
        (np.zeros((72, 6)), np.full((80, 6), 254)),
        (np.full((72, 6), 254), np.zeros((80, 6))),
        (np.tile(ramp, (72, 1)), np.tile(254 - ramp, (80, 1))),
        (one_bad_row, np.full((80, 6), 180)),
    ]:
        a, w = (random_tensor(target, form, s, rng, along_k) for s in (a_scales, b_scales))
        e = None if form == "mxint8" else target.e(dtype)
        oracle.assert_element_bound(run(target, a, w, dtype), oracle.real(a), oracle.real(w).T, e)


@pytest.mark.parametrize("kind", ["float32", "bfloat16"])
def test_tiny_plain_values_under_huge_scales(target, kind, rng):
    w = random_tensor(target, "mxfp4", np.full((16, 2), 240), rng)
    for size in (2.0**-130, 2.0**-122):
        a = operand(target, oracle.family("normal", (8, 64), rng) * np.float32(size), kind)
        oracle.assert_element_bound(run(target, a, w, np.float32), oracle.real(a), oracle.real(w).T)


@pytest.mark.parametrize(("x_size", "w_size"), [(1e36, 1e-33), (1e-37, 1e35), (1e-19, 1e-15)])
@pytest.mark.parametrize("kind", ["bfloat16", "nvfp4"])
def test_extreme_global_scales(target, x_size, w_size, kind, rng):
    a = operand(target, oracle.family("normal", (8, 64), rng) * np.float32(x_size), kind)
    w = operand(target, oracle.family("normal", (16, 64), rng) * np.float32(w_size), "nvfp4")
    oracle.assert_element_bound(run(target, a, w, np.float32), oracle.real(a), oracle.real(w).T)


@pytest.mark.parametrize("form", ["mxfp8", "mxfp4", "nvfp4"])
def test_nan_stays_in_its_row_and_column(target, form, rng):
    x, w = oracle.family("normal", (70, 96), rng), oracle.family("normal", (67, 96), rng)
    x[3, 95], w[66, 0] = np.nan, np.inf
    a, w = target.quantize(x, form), target.quantize(w, form)
    result = run(target, a, w, np.float32)
    assert np.isnan(oracle.to_numpy(result)).sum() == 70 + 67 - 1
    oracle.assert_element_bound(result, oracle.real(a), oracle.real(w).T)


def test_floats_overflow_and_fp8_saturates(target):
    a = target.quantize(np.full((1, 32), 64, np.float32), "mxfp8")
    w = target.quantize(np.repeat(np.float32([[64], [-64]]), 32, 1), "mxfp8")
    assert oracle.real(run(target, a, w, np.float16)).tolist() == [[np.inf, -np.inf]]
    assert oracle.real(run(target, a, w, ml_dtypes.float8_e4m3fn)).tolist() == [[448, -448]]
    assert oracle.real(run(target, a, w, ml_dtypes.float8_e5m2)).tolist() == [[57344, -57344]]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_plain_activations_are_not_rounded(target, dtype, rng):
    x = oracle.family("normal", (16, 64), rng).astype(dtype)
    identity = target.quantize(np.eye(64, dtype=np.float32), "mxfp4")
    assert np.array_equal(oracle.to_numpy(run(target, target.put(x), identity, np.float32)), x)


def test_the_same_call_gives_the_same_bits(tuned, rng):
    a = tuned.put(oracle.family("normal", (40, 16384), rng).astype(ml_dtypes.bfloat16))
    w = tuned.quantize(oracle.family("normal", (136, 16384), rng), "mxfp4")
    results = {oracle.to_numpy(run(tuned, a, w, np.float32)).tobytes() for _ in range(5)}
    assert len(results) == 1
