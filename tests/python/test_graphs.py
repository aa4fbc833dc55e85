"""Whole graphs in JSON, on every engine."""

import json
import math

import numpy as np
import pytest

import blockscale as bs
import graph_oracle
import oracle


def strides(dims, order):
    """Dense in the given order of the last two axes; "padded" leaves gaps between rows."""
    *batch, rows, columns = dims
    last = {"row": [columns, 1], "column": [1, rows], "padded": [columns + 5, 1]}[order]
    step = rows * (columns + 5) if order == "padded" else rows * columns
    return [step * math.prod(batch[at + 1 :]) for at in range(len(batch))] + last


def mx_graph(m=32, n=32, k=128, a="fp8_e4m3", b="fp8_e4m3", c="half", **options):
    """Dequantize, dequantize, matmul. An operand whose `*_scale` type is None is plain."""
    graph = bs.Graph()
    size = options.get("block", 32)
    operands = []
    for name, element, dims, block in (("a", a, [m, k], [1, size]), ("b", b, [k, n], [size, 1])):
        dims = [*options.get(f"{name}_batch", []), *dims]
        block = options.get("block_2d", block)
        order = options.get(f"{name}_order", "column" if name == "a" else "row")
        tensor = graph.tensor(dims, element, strides(dims, order), name=name)
        if scale_type := options.get(f"{name}_scale", "fp8_e8m0"):
            scale_dims = dims[:-2] + [-(-d // s) for d, s in zip(dims[-2:], block, strict=True)]
            scale = graph.tensor(scale_dims, scale_type, name=f"{name}_scale")
            global_dims = options.get(f"{name}_global")
            tensor = graph.block_scale_dequantize(
                tensor,
                scale,
                size if options.get("one_entry") else block,
                global_scale=global_dims and graph.tensor(global_dims, name=f"{name}_global"),
            ).set_name(f"{name}_real")
            if real_type := options.get(f"{name}_real"):
                tensor.set_output(True).set_data_type(real_type)
        operands.append(tensor)
    result = graph.matmul(*operands, exact=options.get("exact", False))
    for mode in options.get("epilogue", []):
        extra = [graph.tensor([1, n], name="bias")] if mode == "add" else []
        result = graph.pointwise(mode, result, *extra)
    result.set_output(True).set_data_type(c).set_name("c")
    graph.validate()
    result.set_stride(strides(result.dims, options.get("c_order", "row")))
    return json.loads(graph.to_json())


PLAIN = {"a_scale": None, "b_scale": None}
NVFP4 = {
    "a": "fp4_e2m1",
    "b": "fp4_e2m1",
    "a_scale": "fp8_e4m3",
    "b_scale": "fp8_e4m3",
    "block": 16,
}
ALONG_K = {"a_order": "row", "b_order": "column"}

CASES = {
    "base": {},
    "one_entry_block_size": {"one_entry": True},
    "e5m2_to_bfloat16": {"a": "fp8_e5m2", "b": "fp8_e5m2", "c": "bfloat16"},
    "to_float": {"c": "float"},
    "to_fp8": {"c": "fp8_e4m3"},
    "to_fp4": {"c": "fp4_e2m1", "n": 33, "k": 2},
    "to_fp6_with_gaps": {"c": "fp6_e3m2", "c_order": "padded", "k": 32},
    "row_major_a": {"a_order": "row"},
    "column_major_b": {"b_order": "column"},
    "both_along_k": ALONG_K,
    "column_major_c": {"c_order": "column", "n": 40, "c": "float"},
    "padded": {"a_order": "padded", "b_order": "padded", "c_order": "padded", "c": "float"},
    "fp4_along_k": {"a": "fp4_e2m1", "b": "fp4_e2m1", **ALONG_K},
    "fp4_across_k": {"a": "fp4_e2m1", "b": "fp4_e2m1"},
    "fp4_rows_share_bytes": {"a": "fp4_e2m1", "b": "fp4_e2m1", "m": 33, "n": 31, "k": 65},
    "fp6_times_fp8": {"a": "fp6_e2m3", **ALONG_K},
    "fp6_padded_across_k": {"a": "fp6_e3m2", "b": "fp6_e2m3", "b_order": "padded"},
    "fnuz": {"a": "fp8_e4m3_fnuz", "b": "fp8_e5m2_fnuz"},
    "integers": {"a": "int8", "b": "int4", "b_scale": "half", "c": "float"},
    "mxint8": {"a": "mxint8", "b": "mxint8"},
    "plain_half": {"a": "half", "b": "half", **PLAIN},
    "plain_half_odd": {"a": "half", "b": "half", "m": 5, "n": 7, "k": 9, **PLAIN},
    "plain_bfloat16": {"a": "bfloat16", "b": "bfloat16", "c": "bfloat16", **PLAIN, **ALONG_K},
    "plain_float": {"a": "float", "b": "float", "c": "float", **PLAIN},
    "only_a_scaled": {"b": "bfloat16", "b_scale": None},
    "only_b_scaled": {"a": "float", "a_scale": None, "c": "float"},
    "half_elements": {"a": "half", "b": "half"},
    "float_elements": {"a": "float", "b": "float"},
    "float_scale_a": {"a_scale": "float"},
    "float_scale_b": {"b_scale": "float", "c": "float"},
    "m_33": {"m": 33},
    "n_33": {"n": 33},
    "one_by_one": {"m": 1, "n": 1, "k": 1},
    "k_96": {"k": 96},
    "partial_block": {"k": 100},
    "block_16": {"block": 16},
    "block_7": {"block": 7, **ALONG_K},
    "block_longer_than_k": {"block": 1000},
    "two_axis_blocks": {"block_2d": [32, 32], "m": 70, "n": 72, **ALONG_K},
    "two_axis_float_blocks": {"block_2d": [128, 128], "n": 130, "k": 256, "b_scale": "float"},
    "nvfp4": {**NVFP4, **ALONG_K, "a_global": [1], "b_global": [1], "c": "float"},
    "nvfp4_by_row": {**NVFP4, "a_global": [32, 1], "b_global": [1, 32], "c": "float"},
    "global_scale_varies_along_k": {**NVFP4, "a_global": [128], "b_global": [128, 1], "c": "float"},
    "batch": {"a_batch": [2], "b_batch": [2]},
    "batch_shares_a": {"a_batch": [1], "b_batch": [3], "c": "float"},
    "batch_shares_b": {"a_batch": [2, 3], "b_batch": [1, 1], **ALONG_K},
    "batch_of_single_rows": {"a_batch": [5], "b_batch": [1], "m": 1},
    "batch_in_groups": {"a_batch": [2], "b_batch": [6], "m": 8},
    "batch_crossed": {"a_batch": [2, 1, 4], "b_batch": [1, 3, 2], "m": 3, "n": 9, "k": 32},
    "batch_plain": {
        "a": "bfloat16",
        "b": "bfloat16",
        "a_batch": [3, 1],
        "b_batch": [1, 2],
        **PLAIN,
    },
    "rank_8": {"a_batch": [2, 1, 1, 2, 1, 1], "b_batch": [1, 1, 2, 2, 1, 1], "m": 2, "n": 3},
    "relu": {"epilogue": ["relu_fwd"]},
    "bias_gelu": {"epilogue": ["add", "gelu_approx_tanh_fwd"]},
    "real_a": {"a_real": "float"},
    "real_b_rounds": {"b_real": "fp4_e2m1"},
}


@pytest.mark.parametrize("case", CASES)
def test_graph_runs(target, case, rng):
    graph = mx_graph(**CASES[case])
    rng.shuffle(graph["nodes"])
    graph_oracle.check(target, graph, rng)


@pytest.mark.parametrize("case", CASES)
def test_graph_runs_to_bfloat16(gpu, case, rng):
    """That is the output for which Hopper folds."""
    for exact in (False, True):
        graph_oracle.check(gpu, mx_graph(**CASES[case] | {"c": "bfloat16", "exact": exact}), rng)


def test_dequantized_operands_need_no_step_of_their_own(target):
    for options in ({}, {"a_scale": None}, {"b_scale": None}):
        graph = mx_graph(**options)
        graph["nodes"].reverse()
        plan = bs.Graph.from_json(json.dumps(graph)).build(target.device, target.engine)
        assert [step.split(":")[0] for step in plan.steps] == ["matmul"]


def tensor(name, **changes):
    return lambda graph: next(t for t in graph["tensors"] if t["name"] == name).update(changes)


def node(index, **changes):
    return lambda graph: graph["nodes"][index].update(changes)


FAULTS = [
    (node(2, type="BatchnormInferenceAttributes"), "BatchnormInference"),
    (node(2, compute_data_type="half"), "compute type half"),
    (node(0, block_size=[16]), r"'a_scale'.*\[32, 4\].*\[32, 8\]"),
    (node(0, is_negative_scale=True), "is_negative_scale"),
    (node(0, colour="red"), "unknown key 'colour'"),
    (tensor("c", data_type="fp8_e8m0"), "'c'.*fp8_e8m0"),
    (tensor("c", data_type="fp9"), "'c'.*fp9"),
    (tensor("c", dims=[32, 48], strides=[48, 1]), r"'c'.*\[32, 48\].*\[32, 32\]"),
    (tensor("c", strides=[16, 1]), "'c'.*overlap"),
    (tensor("c", virtual=True), "no real output.*'c'"),
    *(
        (tensor(name, virtual=True), f"'{name}'.*virtual")
        for name in ("a", "a_scale", "b", "b_scale")
    ),
    (tensor("a_scale", dims=[32, 5]), r"'a_scale'.*\[32, 5\]"),
    (tensor("b_scale", dims=[5, 32]), r"'b_scale'.*\[5, 32\]"),
    (tensor("a_scale", dims=[4, 32]), r"'a_scale'.*\[4, 32\]"),
    (tensor("b_scale", dims=[32, 4]), r"'b_scale'.*\[32, 4\]"),
]


@pytest.mark.parametrize(("change", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_faulty_graph_is_named(tuned, change, message):
    graph = mx_graph()
    change(graph)
    with pytest.raises(bs.Error, match=message):
        bs.Graph.from_json(json.dumps(graph)).build(tuned.device)


def test_outside_graphs(target, conformance, rng):
    cases = json.loads((conformance / "graphs.json").read_text())
    assert cases
    for case in cases:
        if case["library"] == "runs":
            graph_oracle.check(target, case["graph"], rng)
        else:
            with pytest.raises(bs.Error):
                bs.Graph.from_json(json.dumps(case["graph"])).build(target.device, target.engine)


@pytest.mark.parametrize("form", ["mxfp8_e4m3", "mxfp6_e2m3", "mxfp4"])
@pytest.mark.parametrize("order", ["row", "column", "padded"])
@pytest.mark.parametrize(("axis", "block"), [(0, 3), (0, 32), (1, 5), (1, 40), (1, 1)])
def test_quantize_node_writes_any_layout(target, form, order, axis, block, rng):
    x = rng.standard_normal((96, 40)).astype(np.float32)
    graph = bs.Graph()
    y, scale = graph.block_scale_quantize(graph.tensor(x.shape, uid=0), block, axis=axis)
    y.set_uid(1).set_output(True).set_data_type(oracle.ELEMENTS[form]).set_stride(
        strides(x.shape, order)
    )
    scale.set_uid(2).set_output(True).set_data_type("fp8_e8m0")
    described = json.loads(graph.to_json())
    outputs = graph_oracle.execute(target, described, {0: x.view(np.uint8).ravel()})
    expected = oracle.quantize(np.moveaxis(x, axis, -1), form, block=block)
    for uid, wanted in zip((1, 2), expected, strict=True):
        got = graph_oracle.read_codes(described["tensors"][uid], outputs[uid])
        assert np.array_equal(np.moveaxis(got, axis, -1), wanted)


@pytest.mark.parametrize("scale_type", ["float", "half", "bfloat16"])
@pytest.mark.parametrize("block", [16, 1200])
def test_float_scales_are_the_smallest_that_clip_nothing(target, scale_type, block, rng):
    x = rng.standard_normal((5, 2400)).astype(np.float32)
    x[0] = 0
    graph = bs.Graph()
    y, scale = graph.block_scale_quantize(graph.tensor(x.shape), block)
    y.set_output(True).set_data_type("fp8_e4m3")
    scale.set_output(True).set_data_type(scale_type)
    outputs = graph_oracle.execute(
        target, json.loads(graph.to_json()), {0: x.view(np.uint8).ravel()}
    )
    codes = outputs[2].view(oracle.code_type(scale_type))
    blocks = x.reshape(-1, block)
    ideal = np.abs(blocks).max(1).astype(np.float64) / 448
    scales = oracle.decode(scale_type, codes)
    assert (scales >= ideal).all()
    assert (codes[ideal == 0] == 0).all()
    assert (oracle.decode(scale_type, codes[ideal > 0] - 1) < ideal[ideal > 0]).all()
    divisors = np.where(scales == 0, 1, scales).astype(np.float32)[:, None]
    assert np.array_equal(outputs[1], oracle.encode("fp8_e4m3", blocks / divisors).ravel())
