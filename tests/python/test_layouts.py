"""Operands at every alignment, in both directions, on the routes that take any layout."""

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import graph_oracle
import oracle
import random_graphs
from conftest import make_target

BF16 = ml_dtypes.bfloat16


@pytest.fixture(params=["cpu", "cuda-direct", "cuda-tiled", "cuda-widened", "cuda-unaligned"])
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


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("place", [(0, 0), (31, 32), (32, 33), (48, 65), (48, 66)])
def test_one_subnormal_among_plain_bf16(general, order, place, rng):
    x = np.zeros((49, 67), BF16, order)
    x[place] = 2.0**-130
    w = general.quantize(rng.uniform(1, 2, (67, 64)).astype("f") * 2.0**30, "mxfp8")
    check(general, general.put(x), w)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16, ml_dtypes.float8_e4m3fn])
def test_short_rows_of_results_spare_their_neighbours(general, dtype, rng):
    x = general.put(rng.integers(-1, 2, (5, 8)).astype(BF16))
    for n in (1, 15, 16, 17, 31, 32, 33, 63, 65):
        w = general.put(rng.integers(-1, 2, (8, n)).astype(BF16))
        out = general.put(np.full((5, 72), 9, dtype))
        general.matmul(x, w, out=out[:, 3 : 3 + n])
        wanted = np.full((5, 72), 9.0)
        wanted[:, 3 : 3 + n] = oracle.real(x) @ oracle.real(w)
        np.testing.assert_array_equal(oracle.real(out), wanted)


@pytest.mark.parametrize("order", "CF")
def test_a_small_fp16_result_of_a_long_k(general, order, rng):
    x = general.put(np.abs(rng.standard_normal((114, 70016))).astype(np.float16, order))
    w = general.quantize(rng.uniform(0, 0.1, (16, 70016)).astype("f"), "mxfp8")
    check(general, x, w.T, np.float16)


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


def squares(target, rng, shape, exponents, order):
    """FP8 in 128 x 128 blocks, whose FP32 scales follow `exponents` down the rows."""
    codes = rng.standard_normal(shape).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    counts = [-(-extent // 128) for extent in shape]
    scales = rng.uniform(-2, 2, counts) * np.exp2(np.resize(exponents, (counts[0], 1)))
    scales[-1, 0] = 0
    scales = target.put(scales.astype(np.float32))
    return bs.Tensor(target.put(codes.copy(order)), scales, "mxfp8", block=(128, 128))


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("exponents", [[0, 3, -5], [0, 110, -110], [-130, 0]])
@pytest.mark.parametrize(("m", "n", "k"), [(130, 264, 700), (40, 136, 5000), (2100, 2200, 384)])
def test_squares_on_both_sides(general, m, n, k, exponents, orders, rng):
    a = squares(general, rng, (k, m), exponents, orders[0]).T
    check(
        general, a, squares(general, rng, (k, n), np.minimum(-np.array(exponents), 120), orders[1])
    )


@pytest.fixture
def tiled(monkeypatch):
    yield from make_target("cuda-tiled", monkeypatch)


# fused_test.cpp checks that these get the widest tiles, the last in clusters.
WIDEST = [(1350, 2830, 2080), (1300, 3000, 2080), (700, 2500, 8992)]


@pytest.mark.parametrize(
    ("dtype", "orders"), [(BF16, "CC"), (BF16, "FF"), (np.float16, "CF"), (np.float32, "FC")]
)
@pytest.mark.parametrize(("m", "n", "k"), WIDEST)
def test_squares_in_the_widest_tiles(tiled, m, n, k, dtype, orders, rng):
    x = tiled.put(rng.standard_normal((m, k)).astype(dtype, orders[0]))
    check(tiled, x, squares(tiled, rng, (k, n), [0, 2, -3], orders[1]), dtype)


@pytest.mark.parametrize(("m", "n", "k"), WIDEST)
def test_an_unfit_column_at_the_end_of_a_widest_tile(tiled, m, n, k, rng):
    x = rng.standard_normal((m, k)).astype(BF16) * BF16(2.0**20)
    w = rng.standard_normal((n, k), np.float32)
    w[511] *= 2.0**-132
    check(tiled, tiled.put(x), tiled.quantize(w, "mxfp8").T, BF16)


@pytest.mark.parametrize(("m", "n", "k"), WIDEST)
def test_the_widest_tiles_quantize_their_results(tiled, m, n, k, rng):
    """Sums of small integers are exact."""
    x, w = (rng.integers(-1, 2, shape).astype("f") for shape in ((m, k), (k, n // 32 * 32)))
    result = tiled.matmul(tiled.put(x.astype(BF16)), tiled.quantize(w, "mxfp4"), out_dtype="mxfp8")
    np.testing.assert_array_equal(oracle.real(result), oracle.real(bs.quantize(x @ w, "mxfp8")))


def test_squares_beside_an_operand_with_no_contiguous_axis(general, rng):
    x = general.put(rng.standard_normal((70, 600)).astype(BF16))[:, ::2]
    check(general, x, squares(general, rng, (300, 140), [0, 2], "C"))


@pytest.mark.parametrize("form", oracle.FORMATS)
@pytest.mark.parametrize(("m", "n", "k"), [(32, 32, 2049), (224, 608, 77), (2, 96, 1500)])
def test_blocks_across_k_on_both_sides(target, form, m, n, k, rng):
    a = target.quantize(rng.standard_normal((k, max(m, 32)), np.float32), form).T
    b = target.quantize(rng.standard_normal((k, n), np.float32), form)
    check(target, a if m >= 32 else target.put(rng.standard_normal((m, k)).astype(BF16)), b)


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_parts_of_k_meet_before_the_epilogue(general, activation, rng):
    """Sums of small integers are exact, so a quantized result has the bytes of the FP32 one."""
    a = general.quantize(rng.integers(-1, 2, (3, 45, 6176)).astype("f") / 32, "mxfp8")
    b = general.quantize(rng.integers(-1, 2, (3, 192, 6176)).astype("f"), "mxfp4").mT
    sums = general.matmul(a, b, activation=activation)
    exact = oracle.ACTIVATIONS[activation](oracle.real(a) @ oracle.real(b))
    np.testing.assert_allclose(oracle.real(sums), exact, rtol=1e-4, atol=1e-5)
    quantized = general.matmul(a, b, activation=activation, out_dtype="mxfp4")
    np.testing.assert_array_equal(oracle.real(quantized), oracle.real(bs.quantize(sums, "mxfp4")))


def test_groups_of_one_block_of_rows(target, rng):
    sizes = np.exp2(rng.integers(-4, 4, (96, 2))).repeat(32, 1)
    q = target.quantize((rng.standard_normal((96, 64)) * sizes).astype("f"), "mxfp8")
    scales = target.put(oracle.to_numpy(q.scales).T.copy())
    x = bs.Tensor(q.data.T, scales, "mxfp8", axis=0)
    w = target.put(rng.standard_normal((2, 40, 96)).astype(BF16))
    ends = target.put(np.array([32, 64], np.int32))
    result = bs.grouped_linear(x, w, ends, out_dtype="float32", engine=target.engine)
    exact = oracle.real(x).reshape(2, 32, 96) @ oracle.real(w).transpose(0, 2, 1)
    oracle.assert_rms_bound(result, exact.reshape(64, 40))


def test_grouped_batches_that_become_rows(target, rng):
    """Each of two rows of a meets 32 batches of one b."""
    builder = random_graphs.Builder(rng)
    data = builder.values([2, 1, 64], "fp8_e4m3").set_stride([1, 128, 2])
    scales = builder.input([2, 1, 2], "fp8_e8m0", rng.integers(120, 130, (2, 1, 2)))
    a = builder.graph.block_scale_dequantize(data, scales.set_stride([1, 4, 2]), [1, 1, 32])
    codes = np.broadcast_to(oracle.encode("bfloat16", rng.standard_normal((64, 64))), (64, 64, 64))
    b = builder.input([64, 64, 64], "bfloat16", codes).set_stride([0, 64, 1])
    builder.output(builder.graph.matmul(a, b), [64, 1, 64], "float").set_stride([64, 64, 1])
    graph_oracle.check_on(target, *builder.finish())
