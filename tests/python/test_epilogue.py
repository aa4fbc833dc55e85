"""What a matmul does around its sums: the epilogue, the slice node, and quantizing its input."""

import functools
import json
import math

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import graph_oracle
import oracle

BF16 = ml_dtypes.bfloat16
GATED = ("swiglu", "swiglu_oss")


def normal(rng, *shape):
    return oracle.family("normal", shape, rng)


def operands(target, rng, m, n, k, form="mxfp4"):
    """Their sums are about 3, so that gpt-oss's clamps act on some."""
    sizes = np.exp2(rng.integers(-1, 2, (n, 1))).astype(np.float32)
    w = bs.prepare(target.quantize(normal(rng, n, k) * sizes * 3 / math.sqrt(k), form))
    return target.quantize(normal(rng, m, k), "mxfp8"), w


def assert_close(result, exact):
    """As a whole, and in each element, so that neither drift nor one misplaced value passes."""
    oracle.assert_rms_bound(result, exact)
    np.testing.assert_allclose(oracle.real(result), exact, rtol=2**-7, atol=0.1)


def is_general(step):
    """Whether it is a GPU route for any layout, which leaves the epilogue to another kernel."""
    return "widen" in step or "direct" in step


def run(target, x, w, activation, rng, dtype=BF16, **options):
    """With every stage, and a result that overwrites the residual."""
    sums = -0.7 * oracle.real(x) @ oracle.real(w).T
    bias = target.put(normal(rng, len(w)).astype(np.float16))
    exact = oracle.ACTIVATIONS[activation](sums + oracle.real(bias))
    out = target.put(normal(rng, *exact.shape).astype(dtype))
    exact += oracle.real(out)
    with bs.record_plans() as plans:
        target.linear(
            x, w, bias=bias, activation=activation, alpha=-0.7, residual=out, out=out, **options
        )
    assert_close(out, exact)
    [plan] = plans
    [step] = plan.steps
    return step


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
@pytest.mark.parametrize("m", [3, 50, 300])
def test_each_activation_is_part_of_the_matmul(route, activation, m, rng):
    step = run(route, *operands(route, rng, m, 528, 416), activation, rng)
    assert ("then the epilogue" in step) == is_general(step)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 2, 32),
        (16, 9000, 1056),
        (13, 270, 96),
        (12, 70000, 64),
        (40, 36000, 288),
        (100, 34000, 160),
        (150, 1040, 2080),
        (270, 17008, 256),
        (1100, 4104, 352),
    ],
)
@pytest.mark.parametrize("activation", ["silu", *GATED])
def test_any_shape(route, shape, activation, rng):
    form = "mxfp8" if activation == "swiglu" and shape[0] % 2 == 0 else "mxfp4"
    run(route, *operands(route, rng, *shape, form), activation, rng)


@pytest.mark.parametrize("form", ["nvfp4", "mxfp6_e2m3"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [(5, 96, 8192), (70, 520, 4352), (200, 34000, 64)])
def test_other_types(tuned, form, dtype, shape, rng):
    m, n, k = shape
    x = tuned.put(normal(rng, m, k).astype(np.float16))
    rows = {"global_scale": "row"} if form == "nvfp4" else {}
    w = tuned.quantize(
        normal(rng, n, k) * rng.uniform(1, 4, (n, 1)).astype("f") / k**0.5, form, **rows
    )
    run(tuned, x, w, "swiglu", rng, dtype)


@pytest.mark.parametrize("activation", ["relu", *GATED])
@pytest.mark.parametrize(
    "shape", [(9, 200, 512), (40, 528, 2048), (70, 34000, 64), (300, 520, 1024)]
)
def test_results_that_are_computed_again(route, activation, shape, rng):
    """Some weights have a block far below the others, which no fast route takes."""
    x, w = operands(route, rng, *shape, "mxfp8")
    scales = oracle.to_numpy(w.scales).copy()
    scales[rng.integers(0, len(w), 12), 1] = 3
    run(route, x, bs.prepare(bs.Tensor(w.data, route.put(scales), "mxfp8")), activation, rng)


@pytest.mark.parametrize("activation", ["gelu_tanh", *GATED])
@pytest.mark.parametrize("counts", [[2, 0, 5, 1], [40, 3, 0, 70], [300, 0, 260, 1]])
def test_groups(target, activation, counts, rng):
    if target.engine == "reference" and sum(counts) > 200:
        counts = [count // 8 for count in counts]
    rows = sum(counts) + 3
    x = target.put(normal(rng, rows, 288).astype(BF16))
    w = target.quantize(normal(rng, 4, 300, 288) / 6, "mxfp4")
    bias = target.put(normal(rng, 4, 300))
    sums = np.zeros((rows, 300))
    for row, expert in enumerate(np.repeat(np.arange(4), counts)):
        sums[row] = oracle.real(w[expert]) @ oracle.real(x[row]) + oracle.real(bias[expert])
    exact = oracle.ACTIVATIONS[activation](sums)
    out = target.put(normal(rng, *exact.shape).astype(BF16))
    exact += oracle.real(out)
    offsets = target.put(np.cumsum(counts, dtype=np.int32))
    options = {"bias": bias, "activation": activation, "residual": out, "engine": target.engine}
    assert_close(bs.grouped_linear(x, w, offsets, out=out, **options), exact)


@pytest.mark.parametrize("batch", [(3,), (2, 3)])
@pytest.mark.parametrize("activation", ["silu", "swiglu"])
def test_batches_and_strided_arrays(route, batch, activation, rng):
    a = route.quantize(normal(rng, *batch, 70, 160), "mxfp8")
    b = route.quantize(normal(rng, batch[-1], 136, 160) / 4, "mxfp4").mT
    bias = route.put(normal(rng, 70, 1).astype(BF16))
    exact = oracle.ACTIVATIONS[activation](oracle.real(a) @ oracle.real(b) + oracle.real(bias))
    residual = route.put(normal(rng, *batch, exact.shape[-1], 70)).swapaxes(-1, -2)
    exact += oracle.real(residual)
    options = {"bias": bias, "activation": activation, "residual": residual}
    for out in (None, route.poisoned((*batch, exact.shape[-1], 70), BF16).swapaxes(-1, -2)):
        assert_close(route.matmul(a, b, out_dtype="bfloat16", out=out, **options), exact)
    narrow = oracle.real(route.matmul(a, b, out_dtype="float8_e4m3fn", **options))
    np.testing.assert_allclose(narrow, exact, rtol=2**-4, atol=0.1)


@pytest.mark.parametrize("form", oracle.MX_FORMATS)
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("shape", [(7, 1120), (260, 96), (3, 17024)])
def test_quantizing_the_input_gives_the_same_bits(route, form, dtype, shape, rng):
    values = oracle.family("outliers100", shape, rng)
    values[1, 32:64], values[2, 70] = 0, np.nan
    x = route.put(values.astype(dtype))
    w = bs.prepare(route.quantize(normal(rng, 72, shape[1]), "mxfp4"))
    with bs.record_plans() as plans:
        fused = bs.linear(x, w, quantize_input=form, out_dtype="bfloat16")
    apart = bs.linear(bs.quantize(x, form), w, out_dtype="bfloat16")
    np.testing.assert_array_equal(oracle.real(fused), oracle.real(apart))
    steps = plans[0].steps
    assert len(steps) == (1 if "fold" in steps[-1] or "fused" in steps[-1] else 2)


@pytest.mark.parametrize("m", [5, 60, 300])
def test_a_quantized_input_is_there_for_results_that_are_computed_again(route, m, rng):
    x = route.put(normal(rng, m, 512).astype(BF16))
    w = route.quantize(normal(rng, 200, 512), "mxfp8")
    w.scales[::7, 1] = 3
    fused = bs.linear(x, w, quantize_input="mxfp8")
    assert_close(fused, oracle.real(bs.quantize(x, "mxfp8")) @ oracle.real(w).T)


@pytest.mark.parametrize("form", oracle.FORMATS)
@pytest.mark.parametrize("activation", [None, *GATED])
@pytest.mark.parametrize("shape", [(3, 64), (70, 1088), (2, 300, 448)])
def test_a_quantized_result(route, form, activation, shape, rng):
    """Sums of small integers are exact on every route, so the bytes are those of FP32 results."""
    *batch, m, n = shape
    a = route.quantize(rng.integers(-2, 3, (*batch, m, 96)).astype("f"), "mxfp8")
    sizes = np.exp2(rng.integers(-6, 0, (n, 1)))
    b = route.quantize((rng.integers(-2, 3, (*batch, n, 96)) * sizes).astype("f"), "mxfp4").mT
    a.scales[..., 1, 2] = 255
    options = {"activation": activation, "bias": route.put(normal(rng, n)) if activation else None}
    wanted = bs.quantize(route.matmul(a, b, **options), form)
    out = bs.quantize(route.poisoned(wanted.shape, np.float32), form)
    out.data[...] = 0xAA
    with bs.record_plans() as plans:
        route.matmul(a, b, out=out, **options)
    for have, want in ((out.data, wanted.data), (out.scales, wanted.scales)):
        np.testing.assert_array_equal(oracle.to_numpy(have), oracle.to_numpy(want))
    steps = plans[0].steps
    is_separate = "cuBLASLt" in steps[0] or (is_general(steps[0]) and activation is not None)
    assert (len(steps) == 1) == (form != "nvfp4" and not is_separate)


def assert_quantizes_its_own_results(multiply, form):
    wanted = bs.quantize(multiply(out_dtype="float32"), form)
    out = multiply(out_dtype=form)
    for _ in range(2):  # The second call takes the shortcut.
        out.data[...], out.scales[...] = 0xAA, 0xAA
        multiply(out=out)
        for have, want in ((out.data, wanted.data), (out.scales, wanted.scales)):
            np.testing.assert_array_equal(oracle.to_numpy(have), oracle.to_numpy(want))


def exact_operands(target, rng, x_shape, w_shape, has_suspects):
    """Small integers. A block with a tiny scale makes a GPU compute a weight again."""
    x = target.put(rng.integers(-2, 3, x_shape).astype(BF16))
    values = rng.integers(-2, 3, w_shape) * np.exp2(rng.integers(-6, 0, (*w_shape[:-1], 1)))
    w = target.quantize(values.astype("f"), "mxfp8")
    if has_suspects:
        w.scales[..., :: w_shape[-2] // 7, 1] = 3
    return x, w


@pytest.mark.parametrize("activation", [None, *GATED])
@pytest.mark.parametrize("has_suspects", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (16, 9024, 1056),
        (7, 28672, 256),
        (12, 70016, 64),
        (40, 36032, 288),
        (100, 34048, 160),
        (150, 1088, 2080),
        (270, 17024, 256),
        (1100, 4160, 1376),
    ],
)
def test_a_quantized_result_of_any_shape(route, activation, has_suspects, shape, rng):
    m, n, k = shape
    x, w = exact_operands(route, rng, (m, k), (n, k), has_suspects)
    multiply = functools.partial(route.linear, x, w, activation=activation)
    assert_quantizes_its_own_results(multiply, "mxfp4" if m % 4 == 0 else "mxfp8")


@pytest.mark.parametrize("activation", [None, "swiglu_oss"])
@pytest.mark.parametrize("ends", [[0, 3, 9], [70, 70, 400]])
def test_a_quantized_result_of_groups(tuned, activation, ends, rng):
    x, w = exact_operands(tuned, rng, (ends[-1] + 5, 1024), (3, 576, 1024), True)
    offsets = tuned.put(np.array(ends, np.int32))
    multiply = functools.partial(bs.grouped_linear, x, w, offsets, activation=activation)
    assert_quantizes_its_own_results(multiply, "mxfp6_e2m3")


def test_two_layers_with_quantized_values_between_them(route, rng):
    graph = bs.Graph()
    buffers = {}

    def operand(q):
        data = graph.tensor(q.shape, "fp8_e4m3", dense_strides(q.shape, q.axis))
        scales = graph.tensor(q.scales.shape, "fp8_e8m0", dense_strides(q.scales.shape, q.axis))
        buffers.update({data: q.data, scales: q.scales})
        return graph.block_scale_dequantize(data, scales, 32)

    def dense_strides(shape, axis):
        return (shape[1], 1) if axis == 1 else (1, shape[0])

    x, up, down = (
        route.quantize(rng.integers(-2, 3, shape).astype("f"), "mxfp8")
        for shape in ((130, 64), (160, 64), (48, 160))
    )
    hidden = graph.pointwise("relu_fwd", graph.matmul(operand(x), operand(up.T)))
    codes, scales = graph.block_scale_quantize(hidden, 32)
    codes.set_data_type("fp8_e4m3"), scales.set_data_type("fp8_e8m0")
    result = graph.matmul(graph.block_scale_dequantize(codes, scales, 32), operand(down.T))
    buffers[result.set_output(True).set_data_type("bfloat16")] = route.poisoned((130, 48), BF16)
    plan = graph.build(route.device)
    plan.execute(buffers)
    between = np.maximum(oracle.real(x) @ oracle.real(up).T, 0).astype("f")
    exact = oracle.real(bs.quantize(between, "mxfp8")) @ oracle.real(down).T
    oracle.assert_rms_bound(buffers[result], exact)
    assert sum(step.startswith("matmul") for step in plan.steps) == 2
    assert len(plan.steps) == 2 or is_general(plan.steps[0])


def run_graph(target, build, inputs, rng):
    """`build` maps a graph and random inputs of the given dims to outputs."""
    graph = bs.Graph()
    values = [normal(rng, *dims) for dims in inputs]
    outputs = build(graph, *(graph.tensor(dims, uid=uid) for uid, dims in enumerate(inputs)))
    for uid, output in enumerate(outputs, len(inputs)):
        output.set_output(True).set_uid(uid)
    whole = json.loads(graph.to_json())
    buffers = {uid: x.view(np.uint8).ravel() for uid, x in enumerate(values)}
    found = graph_oracle.execute(target, whole, buffers)
    tensors = {tensor["uid"]: tensor for tensor in whole["tensors"]}
    results = [graph_oracle.read_codes(tensors[uid], found[uid]).view("f") for uid in sorted(found)]
    kinds = [step.partition(":")[0] for step in graph_oracle.build(target, whole).steps]
    return [x.astype(np.float64) for x in values], results, kinds


def assert_near(result, exact):
    np.testing.assert_allclose(result, exact, rtol=1e-5, atol=1e-4)


def test_a_chain_ends_where_its_values_are_needed(target, rng):
    def build(graph, a, b, c):
        kept = graph.pointwise("gelu_fwd", graph.pointwise("add", c, graph.matmul(a, b)))
        twice = graph.pointwise("add", graph.matmul(a, b), kept)
        return kept, graph.pointwise("mul", twice, twice)

    (a, b, c), (kept, last), kinds = run_graph(target, build, [(5, 8), (8, 7), (5, 1)], rng)
    biased = a @ b + c
    exact = biased / 2 * (1 + np.vectorize(math.erf)(biased / math.sqrt(2)))
    assert_near(kept, exact)
    assert_near(last, (a @ b + exact) ** 2)
    assert kinds == ["matmul", "matmul", "pointwise"]


@pytest.mark.parametrize("seed", range(12))
def test_any_chain_of_pointwise_nodes(route, seed, rng):
    """Whichever part of it is fused. Operands are constants, rows, columns or matrices."""
    graph = bs.Graph()
    m, n = [(9, 40), (140, 72)][seed % 2]
    a, b = (route.quantize(rng.integers(-2, 3, (rows, 32)).astype("f"), "mxfp8") for rows in (m, n))
    buffers = {}

    def declare(array, data_type, transposed=False):
        shape, strides = tuple(array.shape), (array.shape[1], 1)
        step = -1 if transposed else 1
        tensor = graph.tensor(shape[::step], data_type, strides[::step])
        buffers[tensor] = array
        return tensor

    left, right = (
        graph.block_scale_dequantize(
            declare(q.data, "fp8_e4m3", q is b), declare(q.scales, "fp8_e8m0", q is b), 32
        )
        for q in (a, b)
    )
    values, exact = graph.matmul(left, right), oracle.real(a) @ oracle.real(b).T
    binary = {"mul": np.multiply, "add": np.add, "max_op": np.maximum, "min_op": np.minimum}
    for mode in ("mul", "add", "max_op", "min_op", "swish_fwd", "add", "mul", "add"):
        if rng.random() < 0.4:
            continue
        if mode not in binary:
            values, exact = graph.pointwise(mode, values, swish_beta=0.7), oracle.silu(exact, 0.7)
            continue
        other = normal(rng, *[(1, 1), (1, 1), (1, n), (m, 1), (m, n)][rng.integers(5)])
        other = (other + {"max_op": -3, "min_op": 3}.get(mode, 0)).astype(np.float16)
        if other.size == 1:
            operand = graph.scalar(other.item())
        else:
            operand = declare(route.put(other), "half")
        values, exact = graph.pointwise(mode, values, operand), binary[mode](exact, other)
    buffers[values.set_output(True).set_data_type("bfloat16")] = route.poisoned((m, n), BF16)
    graph.build(route.device).execute(buffers)
    np.testing.assert_allclose(oracle.real(buffers[values]), exact, rtol=2**-8, atol=1e-4)


def test_a_gate_of_two_matmuls_and_a_chain_too_long_to_fuse(target, rng):
    def build(graph, a, gate, up, *added):
        gated = graph.pointwise("swish_fwd", graph.matmul(a, gate))
        values = graph.pointwise("mul", gated, graph.matmul(a, up))
        for each in added:
            values = graph.pointwise("add", values, each)
        return [values]

    inputs = [(5, 8), (8, 7), (8, 7), (7,), (5, 7), (1, 1)]
    (a, gate, up, *added), [result], kinds = run_graph(target, build, inputs, rng)
    assert_near(result, oracle.silu(a @ gate) * (a @ up) + added[0] + added[1] + added[2])
    assert kinds == ["matmul", "matmul", "pointwise"]


@pytest.mark.parametrize(
    ("first", "second", "is_gate"),
    [
        ((6, 12), (0, 6), True),
        ((1, None, 2), (0, None, 2), True),
        ((0, 6), (3, 9), False),
        ((0, 6), (0, None, 2), False),
        ((0, 4), (4, 8), False),
    ],
)
def test_only_halves_and_neighbours_are_gates(target, first, second, is_gate, rng):
    def build(graph, a, b, c):
        sums = graph.matmul(a, b)
        gate = graph.pointwise("relu_fwd", graph.slice(sums, *first))
        up = graph.pointwise("add", graph.slice(sums, *second), graph.scalar(0.5))
        return [graph.pointwise("mul", c, graph.pointwise("mul", up, gate))]

    columns = len(range(12)[slice(*first)])
    (a, b, c), [result], kinds = run_graph(target, build, [(5, 8), (8, 12), (5, columns)], rng)
    assert_near(
        result, np.maximum(a @ b, 0)[:, slice(*first)] * ((a @ b)[:, slice(*second)] + 0.5) * c
    )
    assert (kinds == ["matmul"]) == is_gate


@pytest.mark.parametrize(
    ("axis", "part"), [(0, (2, 3)), (1, (1, 8, 3)), (2, (3, None)), (2, (9, 10, 7))]
)
def test_slice(target, axis, part, rng):
    [x], [result], _ = run_graph(
        target, lambda graph, x: [graph.slice(x, *part, axis=axis)], [(4, 9, 40)], rng
    )
    assert np.array_equal(result, x.take(range(x.shape[axis])[slice(*part)], axis))


@pytest.mark.parametrize(
    ("data_type", "options", "message"),
    [
        ("float", {"start": 4, "end": 4}, "takes 4 to 4 in steps of 1; expected"),
        ("float", {"end": 9}, "a part of 0 to 8"),
        ("float", {"start": -1}, "takes -1 to 8"),
        ("float", {"step": 0}, "expected a positive step"),
        ("float", {"axis": 2}, "has axis 2; expected 0 to 1"),
        ("fp4_e2m1", {}, "needs elements of whole bytes"),
    ],
)
def test_invalid_slices(data_type, options, message):
    graph = bs.Graph()
    graph.slice(graph.tensor((2, 8), data_type), **options).set_output(True)
    with pytest.raises(bs.Error, match=message):
        graph.validate()
