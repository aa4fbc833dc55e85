"""grouped_linear, and the matmul node's group offsets."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import oracle

BF16 = ml_dtypes.bfloat16


def ends_of(target, counts):
    return target.put(np.cumsum(counts, dtype=np.int32))


def experts(target, form, rng, count, n, k):
    """Experts differ in size, so that a row given to the wrong one shows."""
    sizes = np.exp2(rng.integers(-3, 4, (count, 1, 1))).astype(np.float32)
    return target.quantize(oracle.family("normal", (count, n, k), rng) * sizes, form)


def tokens(target, rng, rows, k, dtype=BF16):
    return target.put(oracle.family("normal", (rows, k), rng).astype(dtype))


def check_groups(result, x, w, counts, bias=None):
    """Rule 1 for each expert, with its bias as one more product, and zeros in the other rows."""
    result, x, w = oracle.to_numpy(result), oracle.real(x), oracle.real(w)
    if bias is not None:
        x = np.hstack([x, np.ones((len(x), 1))])
        w = np.dstack([w, np.broadcast_to(oracle.real(bias), w.shape[:2])])
    bounds = np.cumsum([0, *counts])
    for expert, (begin, end) in enumerate(itertools.pairwise(bounds)):
        if begin < end:
            oracle.assert_element_bound(result[begin:end], x[begin:end], w[expert].T)
    assert (result[bounds[-1] :].astype(np.float32) == 0).all()


def run(target, x, w, counts, bias=None, dtype=BF16):
    out = target.poisoned((len(x), w.shape[1]), dtype)
    with bs.record_plans() as plans:
        bs.grouped_linear(x, w, ends_of(target, counts), bias=bias, out=out, engine=target.engine)
    check_groups(out, x, w, counts, bias)
    return plans[0].steps[0]


@pytest.mark.parametrize("form", oracle.ELEMENTS)
def test_every_format_with_empty_experts_and_spare_rows(target, form, rng):
    counts = [0, 3, 0, 0, 70, 1, 17, 0]
    w = experts(target, form, rng, len(counts), 37, 192)
    bias = target.put(oracle.family("normal", (len(counts), 37), rng))
    run(target, tokens(target, rng, sum(counts) + 5, 192), w, counts, bias)


@pytest.mark.parametrize("x_type", ["float16", "float32", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
def test_types_of_tokens_and_results(tuned, x_type, dtype, rng):
    counts = [20, 0, 150]
    x = oracle.family("normal", (170, 320), rng)
    x = tuned.put(x.astype(x_type)) if "float" in x_type else tuned.quantize(x, x_type)
    w = bs.prepare(experts(tuned, "mxfp4", rng, 3, 300, 320))
    run(tuned, x, w, counts, tuned.put(oracle.family("normal", (300,), rng).astype(BF16)), dtype)


@pytest.mark.parametrize(
    ("count", "rows"), [(1, 9), (32, 4), (128, 256), (1024, 700), (1500, 90), (5, 2600)]
)
def test_many_experts_and_many_rows(tuned, count, rows, rng):
    counts = rng.multinomial(rows, rng.dirichlet(np.full(count, 0.5)))
    w = experts(tuned, "mxfp4", rng, count, 40 if count > 128 else 520, 288)
    route = run(tuned, tokens(tuned, rng, rows, 288), w, counts)
    assert ("fused" in route) == (tuned.device == "cuda" and count <= 1024)


def test_a_global_scale_for_each_expert_or_row(tuned, rng):
    counts = [5, 0, 40]
    q = experts(tuned, "nvfp4", rng, 3, 70, 256)
    for shape in [(3, 1, 1), (3, 70, 1)]:
        scales = tuned.put(np.exp(rng.uniform(-9, 2, shape)).astype(np.float32))
        w = bs.Tensor(q.data, q.scales, "nvfp4", global_scale=scales)
        run(tuned, tokens(tuned, rng, 45, 256), w, counts)


def test_plain_and_strided_arguments(tuned, rng):
    counts = [4, 9]
    w = tuned.put(oracle.family("normal", (2, 64, 24), rng).astype(BF16)).swapaxes(1, 2)
    x = tokens(tuned, rng, 13, 131)[:, 1:129:2]
    offsets = tuned.put(np.array([4, -1, 13, -1], np.int32))[::2]
    check_groups(bs.grouped_linear(x, w, offsets), x, w, counts)
    w = experts(tuned, "mxfp8", rng, 5, 48, 64)[1::2, 8:40]
    check_groups(bs.grouped_linear(x, w, offsets), x, w, counts)


@pytest.mark.parametrize("alpha", [1, -0.3])
def test_options(tuned, alpha, rng):
    counts = [7, 0, 12]
    x, w = tokens(tuned, rng, 19, 96, np.float32), experts(tuned, "mxfp4", rng, 3, 64, 96)
    bias, residual = (tuned.put(oracle.family("normal", s, rng)) for s in ((3, 64), (19, 32)))
    result = bs.grouped_linear(
        x, w, ends_of(tuned, counts), "mxfp8", bias, "swiglu", alpha, residual, "float32"
    )
    owner = np.repeat(np.arange(3), counts)
    products = np.einsum("mk,mnk->mn", oracle.real(bs.quantize(x, "mxfp8")), oracle.real(w)[owner])
    gate, up = np.split(alpha * products + oracle.real(bias)[owner], 2, 1)
    oracle.assert_rms_bound(result, gate / (1 + np.exp(-gate)) * up + oracle.real(residual))


@pytest.mark.parametrize("shape", [(0, 2, 8, 32), (5, 0, 8, 32), (5, 2, 0, 32), (5, 2, 8, 0)])
def test_zero_sizes(tuned, shape, rng):
    rows, count, n, k = shape
    counts = [rows // 2] * count
    w, bias = (
        experts(tuned, "mxfp4", rng, count, n, k),
        tuned.put(oracle.family("normal", (count, n), rng)),
    )
    x = tokens(tuned, rng, rows, k)
    result = bs.grouped_linear(x, w, ends_of(tuned, counts), bias=bias)
    assert result.shape == (rows, n)
    check_groups(result, x, w, counts, bias)


BAD_OFFSETS = [[9, 4, 12], [-5, 3, 7], [3, 2**31 - 1, 5], [-(2**31)] * 3, [13, 14, 15]]


@pytest.mark.parametrize("ends", BAD_OFFSETS)
@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_offsets_out_of_order(target, ends, dtype, rng):
    x, w = tokens(target, rng, 12, 64, dtype), experts(target, "mxfp4", rng, 3, 16, 64)
    guarded = target.poisoned((40, 16), np.float32)
    arguments = (x, w, target.put(np.array(ends, np.int32)))
    untouched = np.ones(40, bool)
    if target.device == "cpu":
        with pytest.raises(
            bs.Error, match=r"offsets\[\d\] is -?\d+; expected an end row from \d+ to 12"
        ):
            bs.grouped_linear(*arguments, out=guarded[14:26], engine=target.engine)
    else:
        result = bs.grouped_linear(*arguments, out=guarded[14:26], engine=target.engine)
        check_groups(result, x, w, np.diff(np.maximum.accumulate([0, *ends]).clip(0, 12)))
        untouched[14:26] = False
    assert np.isnan(oracle.to_numpy(guarded)[untouched]).all()


def test_refusals(rng):
    x, ends = np.ones((4, 32), np.float32), np.array([1, 4], np.int32)
    w = bs.quantize(oracle.family("normal", (2, 8, 32), rng), "mxfp4")
    for arguments, options, message in [
        ((x, w, ends.astype(np.int64)), {}, "offsets has dtype int64.*expected int32"),
        ((x, w, ends[:1]), {}, r"expected int32 of shape \(2,\)"),
        ((x, w, [1, 4]), {}, "offsets is of type list"),
        ((x, w, None), {}, "offsets is None"),
        ((x, w[0], ends), {}, r"expected \[M, K\] and \[E, N, K\]"),
        ((x[:, :8], w, ends), {}, "the same K"),
        ((x, w, ends), {"bias": np.ones((4, 8), np.float32)}, r"broadcasts to \(2, 8\)"),
    ]:
        with pytest.raises(bs.Error, match=message):
            bs.grouped_linear(*arguments, **options)


def grouped_graph(a=(1, 6, 8), offsets=((2,), "int32"), bias=(2, 1, 3)):
    graph = bs.Graph()
    c = graph.matmul(
        graph.tensor(a, uid=1),
        graph.tensor((2, 8, 3), uid=2),
        group_offsets=offsets and graph.tensor(*offsets, uid=3),
        group_bias=graph.tensor(bias, uid=4),
    )
    c.set_output(True).set_uid(5)
    return graph


def test_the_graph_keeps_its_groups_through_json(rng):
    x, w, bias = (oracle.family("normal", s, rng) for s in ((6, 8), (2, 8, 3), (2, 3)))
    out = np.full((6, 3), np.nan, np.float32)
    plan = bs.Graph.from_json(grouped_graph().to_json()).build()
    plan.execute({1: x, 2: w, 3: np.array([2, 5], np.int32), 4: bias, 5: out})
    check_groups(out, x, w.swapaxes(1, 2), [2, 3], bias)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": (2, 6, 8)}, r"expected dims \[1, M, K\]"),
        ({"offsets": ((3,), "int32")}, "of 2 int32"),
        ({"offsets": ((2,), "float")}, "of 2 int32"),
        ({"offsets": None}, "no group offsets"),
        ({"bias": (2, 6, 3)}, "do not broadcast"),
    ],
)
def test_invalid_graphs(change, message):
    with pytest.raises(bs.Error, match=message):
        grouped_graph(**change).validate()


def test_a_captured_call_reads_new_offsets(gpu, rng):
    torch = pytest.importorskip("torch")
    x, w = tokens(gpu, rng, 200, 512), bs.prepare(experts(gpu, "mxfp4", rng, 16, 600, 512))
    source, offsets = ends_of(gpu, [0] * 16), ends_of(gpu, [0] * 16)
    bs.grouped_linear(x, w, offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.add(source, 0, out=offsets)
        result = bs.grouped_linear(x, w, offsets)
    for rows in (200, 3, 0, 150):
        counts = rng.multinomial(rows, rng.dirichlet(np.full(16, 0.3)))
        source.copy_(ends_of(gpu, counts))
        graph.replay()
        check_groups(result, x, w, counts)


@pytest.mark.parametrize("form", ["mxfp4", "mxfp8"])
def test_a_stack_past_32_bits(gpu, form, rng):
    torch = pytest.importorskip("torch")
    count, used = 600, [0, 301, 599]
    few = experts(gpu, form, rng, len(used), 2048, 4096)
    data, scales = (x.new_zeros((count, *x.shape[1:])) for x in (few.data, few.scales))
    data[used], scales[used] = few.data, few.scales
    counts = np.zeros(count, int)
    counts[used] = [2, 5, 3]
    x = tokens(gpu, rng, 10, 4096)
    result = bs.grouped_linear(x, bs.Tensor(data, scales, form), ends_of(gpu, counts))
    check_groups(result, x, few, counts[used])
    del data, scales
    torch.cuda.empty_cache()
