"""Writes each fuzzer's first inputs into a folder of its name, under the given folder."""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np

import blockscale as bs
import random_graphs
from plugin_host import engine_id
from test_binary_graphs import every_setting
from test_graphs import ALONG_K, mx_graph
from wire_graphs import engine_config


def write(name, index, data):
    folder = Path(sys.argv[1], name)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"seed{index}").write_bytes(data)


rng = np.random.default_rng(0)
graphs = [every_setting(), mx_graph(), mx_graph(a="fp4_e2m1", **ALONG_K)]
graphs += [mx_graph(16, 16, c="bfloat16", epilogue=["add"])]
graphs += [random_graphs.matmul(rng, 1e5)[0] for _ in range(60)]
graphs += [make(rng)[0] for make in (random_graphs.quantize, random_graphs.dequantize) * 15]
config = engine_config(engine_id("hipblaslt"))
for index, graph in enumerate(graphs):
    write("json", index, json.dumps(graph, separators=(",", ":")).encode())
    with contextlib.suppress(bs.Error):
        binary = bs.Graph.from_json(json.dumps(graph)).to_binary()
        write("binary", index, binary)
        write("plugin", index, bytes([len(config)]) + config + binary)
