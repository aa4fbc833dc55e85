"""Hopper's FP8 route; see docs/fold.md."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import hostile
import oracle

E = 2.0**-5
FOLDED = ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4"]


@pytest.fixture
def hopper(gpu, prefer_route):
    if pytest.importorskip("torch").cuda.get_device_capability() != (9, 0):
        pytest.skip("needs compute capability 9.0")
    prefer_route("fold")
    return gpu


def folded(target, a, b, dtype=ml_dtypes.bfloat16):
    """a @ b, checked against rule 1, and the plan that ran."""
    real_a, real_b = oracle.real(a), oracle.real(b)
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    with bs.record_plans() as plans:
        result = bs.matmul(a, b, out=target.poisoned(shape, dtype))
    assert "fold" in plans[0].steps[0]
    oracle.assert_element_bound(result, real_a, real_b, E)
    return result, plans[0]


def ordinary(target, a, b):
    """The same, and against rule 2."""
    result, plan = folded(target, a, b)
    oracle.assert_rms_bound(result, oracle.real(a) @ oracle.real(b))
    return plan


def normal(target, form, rng, *shape):
    """Rows differ in size, so that a scale from the wrong row shows."""
    sizes = np.exp2(rng.integers(-2, 3, (*shape[:-1], 1))).astype(np.float32)
    return target.quantize(oracle.family("normal", shape, rng) * sizes, form)


@pytest.mark.parametrize(("a_form", "w_form"), list(itertools.product(FOLDED, repeat=2)))
def test_every_pair_of_formats(hopper, a_form, w_form, rng):
    a, w = normal(hopper, a_form, rng, 1030, 416), normal(hopper, w_form, rng, 328, 416)
    assert ordinary(hopper, a, w.T).fast_share == 1
    plan = ordinary(hopper, a, bs.prepare(w).T)
    assert ("prepared" in plan.steps[0]) == ("fp6" not in w_form)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 32),
        (5, 3, 96),
        (1024, 1, 64),
        (257, 129, 288),
        (1025, 1001, 2880),
        (300, 520, 20_000),
        (1024, 5120, 2048),
        (4200, 4304, 160),
        (2304, 3072, 4096),
    ],
)
@pytest.mark.parametrize("form", ["mxfp8", "mxfp4"])
def test_any_shape(hopper, shape, form, rng):
    m, n, k = shape
    a, w = normal(hopper, "mxfp8", rng, m, k), normal(hopper, form, rng, n, k)
    check = ordinary if m * n > 10_000 else folded
    check(hopper, a, w.T)
    check(hopper, a, bs.prepare(w).T)


@pytest.mark.parametrize("rows", [1024, 1027])
def test_four_layouts(hopper, rows, rng):
    def across_k(q):
        return bs.Tensor(q.data.T.contiguous().T, q.scales.T.contiguous().T, q.format)

    a, w = (
        normal(hopper, "mxfp8", rng, rows, 352),
        normal(hopper, "mxfp8_e5m2", rng, rows - 760, 352),
    )
    results = [folded(hopper, x, y.T)[0] for x in (a, across_k(a)) for y in (w, across_k(w))]
    assert all((result == results[0]).all() for result in results)
    out = hopper.poisoned((len(w), rows), ml_dtypes.bfloat16).T
    oracle.assert_element_bound(
        bs.linear(a, bs.prepare(w), out=out), oracle.real(a), oracle.real(w).T, E
    )


@pytest.mark.parametrize(
    ("a_batch", "w_batch", "n"),
    [((3,), (3,), 136), ((3,), (3,), 33), ((), (2,), 256), ((4,), (), 40), ((2, 1), (1, 3), 72)],
)
@pytest.mark.parametrize("form", ["mxfp8", "mxfp4"])
def test_batches(hopper, a_batch, w_batch, n, form, rng):
    a, w = (
        normal(hopper, "mxfp8", rng, *a_batch, 301, 160),
        normal(hopper, form, rng, *w_batch, n, 160),
    )
    ordinary(hopper, a, w.mT)
    ordinary(hopper, a, bs.prepare(w).mT)


@pytest.mark.parametrize("block", [(32, 32), (128, 128), (1, 64)])
def test_larger_blocks(hopper, block, rng):
    def tensor(rows):
        data = oracle.encode("fp8_e4m3", 100 * rng.standard_normal((rows, 416)))
        scales = rng.integers(120, 124, (-(-rows // block[0]), -(-416 // block[1])), np.uint8)
        return hopper.wrap(data, scales, "mxfp8", block=block)

    a, w = tensor(1030), tensor(300)
    ordinary(hopper, a, w.T)
    assert "prepared" in ordinary(hopper, a, bs.prepare(w).T).steps[0]
    assert np.array_equal(oracle.real(bs.prepare(w)), oracle.real(w))


@pytest.mark.parametrize("name", oracle.FAMILIES)
@pytest.mark.parametrize("form", ["mxfp8", "mxfp4"])
@pytest.mark.parametrize("k", [4096, 16384])
def test_ordinary_data_stays_fast(hopper, name, form, k, rng):
    a = hopper.quantize(oracle.family(name, (1024, k), rng), "mxfp8")
    for weights in {"normal", name}:
        w = bs.prepare(hopper.quantize(oracle.family(weights, (256, k), rng), form))
        # Blocks with outliers are multiplied one by one: 8 channels a side are 1/8 of K = 4096.
        assert ordinary(hopper, a, w.T).fast_share > (0.98 if weights == "normal" else 0.8)


def from_values(target, values, scales, form):
    return target.wrap(*hostile.encoded(values, scales, form), form)


@pytest.mark.parametrize("case", hostile.CASES)
@pytest.mark.parametrize(
    "forms",
    ["mxfp8_e4m3 mxfp8_e4m3", "mxfp8_e4m3 mxfp4", "mxfp4 mxfp6_e3m2", "mxfp8_e5m2 mxfp8_e5m2"],
)
def test_hostile_input(hopper, case, forms, rng):
    sides = hostile.CASES[case](520, 300, 1024, rng)
    a, w = (
        from_values(hopper, *side, form) for side, form in zip(sides, forms.split(), strict=True)
    )
    folded(hopper, a, w.T)
    folded(hopper, a, bs.prepare(w).T)


@pytest.mark.parametrize("case", hostile.DEFEATING)
def test_hostile_input_does_defeat_a_plain_fold(case, rng):
    def real_and_folded(values, scales):
        real = values * np.exp2(np.repeat(scales, 32, 1) - 127.0)
        unit = np.abs(real).max(1, keepdims=True)
        unit = np.exp2(np.ceil(np.log2(unit / 448)))
        return real, oracle.decode("fp8_e4m3", oracle.encode("fp8_e4m3", real / unit)) * unit

    (a, a_folded), (w, w_folded) = (
        real_and_folded(*side) for side in hostile.CASES[case](40, 30, 1024, rng)
    )
    with pytest.raises(AssertionError, match="wrong"):
        oracle.assert_element_bound((a_folded @ w_folded.T).astype(np.float32), a, w.T, E)


def test_one_bad_token_slows_little_else(hopper, rng):
    sides = hostile.CASES["one bad token"](2048, 256, 1024, rng)
    a, w = (from_values(hopper, *side, "mxfp8_e4m3") for side in sides)
    assert folded(hopper, a, w.T)[1].fast_share > 0.85


@pytest.mark.parametrize("form", FOLDED)
@pytest.mark.parametrize("spread", [2, 12, 30, 70])
def test_random_codes_and_scales(hopper, form, spread, rng):
    def tensor(rows, form):
        element = oracle.ELEMENTS[form]
        codes = rng.integers(0, 2 ** oracle.bits(element), (rows, 640), np.uint8)
        codes[~np.isfinite(oracle.decode(element, codes))] = 1
        codes *= rng.random(codes.shape) < rng.choice([0, 0.02, 0.5, 1, 1], (rows, 1))
        width = rng.integers(1, spread + 1, (rows, 1))
        scales = 120 - spread // 2 + rng.integers(0, width, (rows, 20))
        return hopper.wrap(oracle.pack(codes, oracle.bits(element)), scales.astype(np.uint8), form)

    w = tensor(200, form)
    folded(hopper, tensor(600, "mxfp8_e4m3"), w.T)
    assert np.array_equal(oracle.real(bs.prepare(w)), oracle.real(w))


def test_the_accumulators_worst_case(hopper):
    """It aligns a subnormal code as if it were normal, and so drops eight times as much."""
    for lead in (2.0**-9, 2.0**-6):
        a, w = np.full((256, 256), 2.0**-6 * 1.375), np.full((128, 256), 2.0**-6 * 1.375)
        a[:, 32:128] = a[:, 160:] = 2.0**-9 if lead < 2.0**-6 else a[0, 0]
        w[:, 32:128] = w[:, 160:] = 2.0**-6 * 1.875 if lead < 2.0**-6 else w[0, 0]
        # The second half cancels the large product, so that no unit in the last place helps.
        a[:, ::128], w[:, 0], w[:, 128] = lead, 256, -256
        a, w = (
            hopper.wrap(oracle.encode("fp8_e4m3", x), np.full((len(x), 8), 127, np.uint8), "mxfp8")
            for x in (a, w)
        )
        folded(hopper, a, w.T)
        folded(hopper, w, a.T)


def test_nan_and_infinite_elements(hopper, rng):
    for form, code in (("mxfp8_e4m3", 0x7F), ("mxfp8_e5m2", 0x7F), ("mxfp8_e5m2", 0x7C)):
        a, w = (
            hopper.quantize(1 + oracle.family("positive", (n, 256), rng), form) for n in (300, 140)
        )
        a.data[3, 200], w.data[139, 5] = code, code
        a.scales[3, 6] -= 3
        w.scales[139, 0] -= 3
        result = oracle.real(bs.linear(a, bs.prepare(w), out_dtype="bfloat16"))
        is_hit = np.isinf(result) if code == 0x7C else np.isnan(result)
        assert is_hit[3].all() and is_hit[:, 139].all()
        assert np.isfinite(result).sum() == 299 * 139


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_fp8_results(hopper, dtype, rng):
    folded(
        hopper,
        normal(hopper, "mxfp8", rng, 300, 512),
        normal(hopper, "mxfp4", rng, 77, 512).T,
        dtype,
    )


def test_only_results_of_few_bits_are_folded(hopper, rng):
    a, w = normal(hopper, "mxfp8", rng, 1024, 128), normal(hopper, "mxfp8", rng, 64, 128)
    bias = hopper.put(oracle.family("normal", (64,), rng))
    for options, folds in [
        ({"out_dtype": "bfloat16", "exact": True}, False),
        ({"out_dtype": "float16"}, False),
        ({"out_dtype": "float32", "bias": bias}, False),
        ({"out_dtype": "mxfp8"}, True),
        ({"out_dtype": "bfloat16", "bias": bias, "activation": "relu"}, True),
    ]:
        with bs.record_plans() as plans:
            result = bs.linear(a, w, **options)
        assert ("fold" in plans[0].steps[0]) == folds, options
    exact = np.maximum(oracle.real(a) @ oracle.real(w).T + oracle.real(bias), 0)
    oracle.assert_rms_bound(result, exact)


@pytest.mark.parametrize("form", ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp4"])
@pytest.mark.parametrize("shape", [(2048, 4096), (40000, 32), (3, 130, 2880), (1, 1 << 20)])
def test_prepare_loses_no_bit_and_stays_small(hopper, form, shape, rng):
    x = oracle.family("student3", shape, rng)
    x[..., 7] *= 3000
    x[0, ..., -32:], x.flat[40] = -0.0, np.nan
    w = hopper.quantize(x, form)
    before = w.data.clone()
    prepared = bs.prepare(w)
    assert (
        oracle.to_numpy(prepared.dequantize()).tobytes()
        == oracle.to_numpy(w.dequantize()).tobytes()
    )
    assert prepared.nbytes <= 1.1 * w.nbytes + 65536
    assert (w.data == before).all()


def test_changed_weights_leave_their_table_behind(hopper, rng):
    torch = pytest.importorskip("torch")
    a = normal(hopper, "mxfp8", rng, 256, 256)
    for change in (
        lambda w: w.scales[:, 1].add_(9),
        lambda w: hopper.quantize(
            oracle.family("normal", (8, 256), rng) * 500, "mxfp8", out=w[8:16]
        ),
    ):
        with torch.inference_mode():
            w = bs.prepare(normal(hopper, "mxfp8", rng, 128, 256)).T
            assert "prepared" in ordinary(hopper, a, w).steps[0]
            change(w.T)
            assert "prepared" not in ordinary(hopper, a, w).steps[0]


def test_a_captured_call_proves_each_new_input(hopper, rng):
    torch = pytest.importorskip("torch")
    sides = hostile.CASES["one-hot tokens"](1024, 512, 1024, rng)
    hot, w = (from_values(hopper, *side, "mxfp8_e4m3") for side in sides)
    a, w = normal(hopper, "mxfp8", rng, 1024, 1024), bs.prepare(w)
    bs.linear(a, w, out_dtype="bfloat16")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = bs.linear(a, w, out_dtype="bfloat16")
    for _ in range(2):
        graph.replay()
        oracle.assert_element_bound(result, oracle.real(a), oracle.real(w).T, E)
        a.data.copy_(hot.data)
        a.scales.copy_(hot.scales)


def test_the_same_bits_each_time_whatever_the_workspace_held(hopper, rng):
    torch = pytest.importorskip("torch")
    a = hopper.quantize(oracle.family("outliers3000", (3, 601, 8192), rng), "mxfp8")
    w = normal(hopper, "mxfp4", rng, 3, 1101, 8192).mT
    results = set()
    for fill in (0, 255, 37):
        junk = torch.full((200 << 20,), fill, dtype=torch.uint8, device="cuda")
        del junk
        results.add(oracle.to_numpy(bs.matmul(a, w, out_dtype="bfloat16")).tobytes())
    assert len(results) == 1
