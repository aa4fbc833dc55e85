"""Seeded random graphs on every engine, and the same with one property broken.

BLOCKSCALE_RANDOM_PROBLEMS is the number for each engine, instruction set and route.
"""

import json
import os
import zlib

import numpy as np
import pytest

import blockscale as bs
import graph_oracle
import oracle
import random_graphs
from conftest import TARGETS, make_target

COUNT = int(os.environ.get("BLOCKSCALE_RANDOM_PROBLEMS", 240))
SHARDS = max(COUNT // 1000, 1)


@pytest.fixture(params=[*TARGETS, "cuda-fused_portable"])
def any_target(request, monkeypatch):
    yield from make_target(request.param, monkeypatch)


def check_quantize(target, rng):
    graph, inputs, form = random_graphs.quantize(rng)
    [node], tensors = graph["nodes"], {each["uid"]: each for each in graph["tensors"]}
    buffers = inputs | graph_oracle.execute(target, graph, inputs)

    def read(port, is_decoded=False):
        tensor = tensors[(node["inputs"] | node["outputs"])[f"{port}_tensor_uid"]]
        codes = np.moveaxis(
            graph_oracle.read_codes(tensor, buffers[tensor["uid"]]), node["axis"], -1
        )
        return oracle.decode(tensor["data_type"], codes).astype("f") if is_decoded else codes

    factor = read("global_scale", True).ravel()[0] if form == "nvfp4" else None
    codes, scales = oracle.quantize(
        read("x", True), form, node.get("scale_rule", "rceil"), factor, node["block_size"]
    )
    np.testing.assert_array_equal(read("scale"), scales)
    has_codes = np.repeat(scales != (0x7F if form == "nvfp4" else 255), node["block_size"], -1)
    np.testing.assert_array_equal(read("y")[has_codes], codes[has_codes])


def check_one(target, seed):
    rng = np.random.default_rng(seed)
    kind = rng.random()
    if kind < 0.2:
        check_quantize(target, rng)
    elif kind < 0.3:
        graph_oracle.check_on(target, *random_graphs.dequantize(rng))
    else:
        is_scalar = (target.engine, target.device) == ("reference", "cpu")
        graph_oracle.check_on(target, *random_graphs.matmul(rng, 5e5 if is_scalar else 1e7))


@pytest.mark.parametrize("shard", range(SHARDS))
def test_valid_graphs(any_target, shard, request):
    first = zlib.crc32(request.node.name.encode())
    for seed in range(first, first + -(-COUNT // SHARDS)):
        try:
            check_one(any_target, seed)
        except (AssertionError, bs.Error) as error:
            raise AssertionError(f"check_one fails with seed {seed} in shard {shard}") from error


def parts_of(graph):
    """The matmul, a dequantize node if there is one, and tensors by their roles."""
    tensors = {each["uid"]: each for each in graph["tensors"]}
    nodes = {each["type"].removesuffix("Attributes"): each for each in graph["nodes"]}
    read = {uid for node in graph["nodes"] for key, uid in node["inputs"].items() if "uid" in key}
    matmul, scaled = nodes["Matmul"], nodes.get("BlockScaleDequantize")
    parts = {"graph": graph, "matmul": matmul, "dequantize": scaled}
    parts["result"] = next(each for uid, each in tensors.items() if uid not in read)
    parts["sums"] = tensors[matmul["outputs"]["c_tensor_uid"]]
    for port in ("x", "scale") if scaled else ():
        parts[port] = tensors[scaled["inputs"][f"{port}_tensor_uid"]]
    return parts


def longer(values, more=1):
    return [*values[:-1], values[-1] + more]


# The part to change, its new fields, and what the error must say.
FAULTS = {
    "scale shape": ("scale", lambda t: {"dims": longer(t["dims"])}, "expected .* and block_size"),
    "zero block": ("dequantize", lambda n: {"block_size": [0, 32]}, "block"),
    "negative scale": ("dequantize", lambda n: {"is_negative_scale": True}, "is_negative_scale"),
    "virtual input": ("x", lambda t: {"virtual": True}, "no node writes it"),
    "zero extent": ("x", lambda t: {"dims": [*t["dims"][:-1], 0]}, "must be positive"),
    "stride count": ("x", lambda t: {"strides": t["strides"][1:]}, "one stride an axis"),
    "rank 9": ("x", lambda t: {"dims": [1] * 9, "strides": [1] * 9}, "limit is 8"),
    "volume": ("x", lambda t: {"dims": [2**25] * len(t["dims"])}, r"2\^48"),
    "span": ("scale", lambda t: {"strides": [2**62] * len(t["dims"])}, r"2\^48"),
    "alignment": ("scale", lambda t: {"alignment": 0}, "alignment"),
    "unknown type": ("x", lambda t: {"data_type": "fp5"}, "fp5"),
    "double": ("x", lambda t: {"data_type": "double"}, "double"),
    "unknown key": ("matmul", lambda n: {"transpose": True}, "unknown key 'transpose'"),
    "unknown node": ("matmul", lambda n: {"type": "SdpaAttributes"}, "SdpaAttributes"),
    "compute type": ("matmul", lambda n: {"compute_data_type": "half"}, "compute type half"),
    "missing tensor": ("matmul", lambda n: {"outputs": {"c_tensor_uid": 9999}}, "9999"),
    "cycle": (
        "matmul",
        lambda n: {"inputs": n["inputs"] | {"a_tensor_uid": n["outputs"]["c_tensor_uid"]}},
        "cycle",
    ),
    "sums' shape": ("sums", lambda t: {"dims": longer(t["dims"], 2)}, "dims"),
    "E8M0 sums": ("sums", lambda t: {"data_type": "fp8_e8m0"}, "e8m0"),
    "no output": ("result", lambda t: {"virtual": True}, "no real output"),
    "overlap": (
        "result",
        lambda t: max(t["dims"]) > 1 and {"strides": [0] * len(t["dims"])},
        "overlap",
    ),
    "same uid": ("graph", lambda g: {"tensors": g["tensors"] * 2}, "same uid"),
    "written twice": ("graph", lambda g: {"nodes": g["nodes"] * 2}, "written twice"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_one_broken_property_is_named(fault, rng):
    role, change, message = FAULTS[fault]
    tried = 0
    while tried < 20:
        graph, _ = random_graphs.matmul(rng, 1e5)
        if (part := parts_of(graph).get(role)) and (fields := change(part)):
            part.update(fields)
            with pytest.raises(bs.Error, match=message):
                bs.Graph.from_json(json.dumps(graph)).build()
            tried += 1
