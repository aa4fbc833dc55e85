"""hipDNN's FlatBuffers form of a graph."""

import contextlib
import json
import math

import numpy as np
import pytest

import blockscale as bs
from test_graphs import CASES, mx_graph
from wire_graphs import SCALARS, TYPES, to_wire


def every_setting():
    graph = bs.Graph("näme", "half", "bfloat16")
    x = graph.tensor([4, 64], name="x", alignment=4)
    y = graph.pointwise(
        "relu_fwd", x, relu_lower_clip=0.0, relu_upper_clip=6.0, relu_lower_clip_slope=0.5
    )
    y = graph.pointwise("swish_fwd", graph.pointwise("elu_fwd", y, elu_alpha=2.0), swish_beta=1.5)
    y = graph.pointwise(
        "binary_select", graph.pointwise("softplus_fwd", y, softplus_beta=3.0), graph.scalar(0.1), x
    )
    codes, scales = graph.block_scale_quantize(
        graph.pointwise("tanh_fwd", y), 4, axis=0, transpose=True
    )
    (
        codes.set_output(True).set_data_type("fp6_e3m2"),
        scales.set_output(True).set_data_type("fp8_e8m0"),
    )
    return json.loads(graph.to_json()) | {"preferred_engine_id": 0}


def from_json(graph):
    return bs.Graph.from_json(json.dumps(graph))


def assert_all_agree(graph):
    text = from_json(graph).to_json()
    for data in (to_wire(graph), from_json(graph).to_binary()):
        assert bs.Graph.from_binary(data).to_json() == text


def test_every_setting_has_its_slot():
    assert_all_agree(every_setting())


@pytest.mark.parametrize("case", CASES)
def test_a_graph_is_held_whole_or_refused(case):
    graph = mx_graph(**CASES[case])
    if any(word in json.dumps(graph) for word in ("global_scale", "exact", "mxint8")):
        with pytest.raises(bs.Error, match="binary form cannot hold"):
            from_json(graph).to_binary()
    else:
        assert_all_agree(graph)


@pytest.mark.parametrize("name", TYPES.split())
def test_data_types_have_their_numbers_on_the_wire(name):
    graph = mx_graph()
    graph["tensors"][0]["data_type"] = name
    assert bs.Graph.from_binary(to_wire(graph)).tensors[0].data_type == name


@pytest.mark.parametrize(
    ("kind", "name"),
    list(
        zip(
            SCALARS,
            ["float", "half", "bfloat16", "fp8_e4m3", "int32", "double", "int64", "boolean"],
            strict=True,
        )
    ),
)
def test_each_kind_of_scalar(kind, name):
    graph = every_setting()
    scalar = next(each for each in graph["tensors"] if "value" in each)
    scalar |= {"value_type": kind, "data_type": name, "value": True if name == "boolean" else 0x44}
    assert_all_agree(graph)


@pytest.mark.parametrize("name", ["uint8", "boolean", "int32", "int64"])
@pytest.mark.parametrize("value", [0.1, -1.0, 2.0**70])
def test_a_scalar_that_its_type_cannot_hold_is_stored_whole(name, value):
    graph = every_setting()
    scalar = next(each for each in graph["tensors"] if "value" in each)
    scalar |= {"value_type": "Float64Value", "data_type": name, "value": value}
    first = bs.Graph.from_json(json.dumps(graph))
    for again in (bs.Graph.from_json(first.to_json()), bs.Graph.from_binary(first.to_binary())):
        tensors = json.loads(again.to_json())["tensors"]
        assert [each["value"] for each in tensors if each["uid"] == scalar["uid"]] == [value]


def test_infinity_needs_the_binary_form():
    graph = bs.Graph()
    graph.pointwise("max_op", graph.tensor([2]), graph.scalar(-math.inf)).set_output(True).set_uid(
        9
    )
    x, out = np.float32([-3e38, 1]), np.empty(2, "f")
    bs.Graph.from_binary(graph.to_binary()).build().execute({0: x, 9: out})
    assert (out == x).all()


@pytest.mark.parametrize("options", [{"rule": "floor"}, {"scale_layout": "swizzled"}, None])
def test_our_additions_are_refused(options):
    graph = bs.Graph()
    x = graph.tensor([4, 64])
    if options is None:
        graph.slice(x, 1).set_output(True)
    else:
        codes, scales = graph.block_scale_quantize(x, 32, **options)
        codes.set_output(True).set_data_type("fp8_e4m3"), scales.set_data_type("fp8_e8m0")
    with pytest.raises(bs.Error, match="binary form cannot hold"):
        graph.to_binary()


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        (None, {"is_override_shape_enabled": True}, "at run time"),
        ("tensors", {"data_type": 19}, "unknown data type 19"),
        ("tensors", {"data_type": -1}, "unknown data type -1"),
        ("tensors", {"is_runtime_pass_by_value": True}, "at run time"),
        ("tensors", {"ragged_offset_tensor_uid": 0}, "ragged"),
        ("tensors", {"later": 2}, "unknown field 11"),
        ("tensors", {"uid": 1}, "same uid"),
        ("tensors", {"uid": 99}, "which no tensor has"),
        ("nodes", {"type": "ConvolutionFwdAttributes"}, "of kind 5"),
        ("nodes", {"later": 2}, "unknown field 12"),
        ("inputs", {"operation": 48}, "unknown mode 48"),
    ],
)
def test_nothing_is_passed_over(part, change, message):
    graph = every_setting()
    parts = {None: graph, "inputs": graph["nodes"][0]["inputs"]}
    (parts.get(part) or graph[part][0]).update(change)
    with pytest.raises(bs.Error, match=message):
        bs.Graph.from_binary(to_wire(graph))


def test_damaged_bytes_are_refused_or_read(rng):
    whole = to_wire(every_setting())
    for length in range(len(whole) - 8):
        with pytest.raises(bs.Error, match="not a whole graph"):
            bs.Graph.from_binary(whole[:length])
    read = 0
    for _ in range(5000):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.integers(256)
        with contextlib.suppress(bs.Error):
            bs.Graph.from_binary(damaged).validate()
            read += 1
    assert 0 < read < 4000
    with pytest.raises(bs.Error, match="16 MiB"):
        bs.Graph.from_binary(whole + bytes(16 << 20))
