"""The engines for MX hardware, and the hipDNN plugin. Test doubles stand in for that hardware."""

import ctypes
import itertools
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path

import numpy as np
import pytest

import blockscale as bs
import graph_oracle
from plugin_host import (
    BAD_PARAM,
    INVALID_VALUE,
    NOT_APPLICABLE,
    Data,
    Plugin,
    PluginError,
    Session,
    data_of,
    engine_id,
)
from test_graphs import ALONG_K, NVFP4, PLAIN, mx_graph
from wire_graphs import engine_config, to_wire

BUILD = Path(os.environ.get("BLOCKSCALE_BUILD", Path(__file__).parents[2] / "build"))
ELEMENTS = ["fp8_e4m3", "fp8_e5m2", "fp6_e2m3", "fp6_e3m2", "fp4_e2m1"]
ORDERS = ["row", "column"]


def built(name):
    if not (BUILD / name).exists():
        pytest.skip(f"{BUILD} has no {name}")
    return str(BUILD / name)


@pytest.fixture
def rocm(monkeypatch):
    file = built("tests/doubles/librocm_double.so")
    monkeypatch.setenv("BLOCKSCALE_HIP_RUNTIME", file)
    monkeypatch.setenv("BLOCKSCALE_HIPBLASLT", file)
    return ctypes.CDLL(file)


@pytest.fixture
def plugin(rocm, tmp_path):
    before = rocm.double_live_objects()
    yield Plugin(built("libblockscale_hipdnn_plugin.so"), tmp_path)
    assert rocm.double_live_objects() == before


def new_stream(rocm, device):
    rocm.hipSetDevice(device)
    rocm.hipStreamCreateWithFlags(byref(stream := c_void_p()), 0)
    rocm.hipSetDevice(0)
    return stream


def changed(graph, tensor, **changes):
    next(each for each in graph["tensors"] if each["name"] == tensor).update(changes)
    return graph


DECLINED = {
    "no block scales": mx_graph(a="half", b="half", **PLAIN),
    "elements are half": mx_graph(a="half"),
    "elements are fp8_e4m3_fnuz": mx_graph(b="fp8_e4m3_fnuz"),
    "not E8M0": mx_graph(b_scale="float"),
    "E8M0 alone": mx_graph(**NVFP4),
    "32 along K": mx_graph(block=16),
    "blocks are not 32": mx_graph(block_2d=[32, 32]),
    "result is fp8_e4m3": mx_graph(c="fp8_e4m3"),
    "are 33, 32 and 128": mx_graph(m=33),
    "are 32, 40 and 128": mx_graph(n=40),
    "are 32, 32 and 96": mx_graph(k=96),
    "batches": mx_graph(a_batch=[2], b_batch=[2]),
    "epilogue": mx_graph(epilogue=["relu_fwd"]),
    "dequantize step": mx_graph(a_real="float"),
    "padded": mx_graph(a_order="padded"),
    "leading dimension": mx_graph(b_order="padded"),
    "not dense": mx_graph(c_order="padded"),
    "scales are not dense": changed(mx_graph(), "a_scale", strides=[8, 1]),
    "alignment": changed(mx_graph(), "b", alignment=4),
    "B is FP6": mx_graph(b="fp6_e2m3"),
}


def reason_on_the_cpu(graph, engine="hipblaslt"):
    return bs.Graph.from_json(json.dumps(graph)).build("cpu").declined[engine]


@pytest.mark.parametrize("reason", DECLINED)
def test_the_rules_need_no_device(reason):
    assert reason in reason_on_the_cpu(DECLINED[reason])
    assert "rules allow" not in reason_on_the_cpu(DECLINED[reason], "cublaslt")
    with pytest.raises(bs.Error, match=reason):
        bs.Graph.from_json(json.dumps(DECLINED[reason])).build("cpu", "hipblaslt")


def test_what_the_rules_allow_still_needs_its_device():
    assert "needs an AMD GPU" in reason_on_the_cpu(mx_graph())
    assert "needs an NVIDIA GPU" in reason_on_the_cpu(mx_graph(), "cublaslt")


def test_what_the_plugin_says_of_itself(plugin):
    texts = [
        plugin.get(c_char_p, f"hipdnnPluginGet{name}").decode()
        for name in ("Name", "Version", "ApiVersion")
    ]
    assert texts == ["blockscale", bs.__version__, "1.0.0"]
    assert plugin.get(c_int, "hipdnnPluginGetType") == 1
    assert plugin.get(c_uint32, "GetAllEngineIds", None, 0) == 1
    assert (
        engine_id(plugin.get(c_char_p, "GetEngineName", c_int64(plugin.engine)).decode())
        == plugin.engine
    )
    assert (
        plugin.library.hipdnnEnginePluginGetEngineName(c_int64(1), byref(c_char_p()))
        == NOT_APPLICABLE
    )
    symbols = subprocess.check_output(
        ["nm", "-D", "--defined-only", "-j", plugin.library._name], text=True
    )
    assert all(name.startswith("hipdnn") for name in symbols.split())


def life_cycle(session, graph, verdict, seed):
    """`verdict` is "accepts", "declines" or "either". Returns whether the graph ran."""
    plugin, wire = session.plugin, to_wire(graph)
    if session.applicable(wire):
        assert verdict != "declines"
        graph_oracle.check(session, graph, np.random.default_rng(seed))
        return True
    assert verdict != "accepts", plugin.messages[-1]
    config = data_of(engine_config(plugin.engine))
    for name, arguments, result in (
        ("GetWorkspaceSize", (config,), c_size_t()),
        ("GetEngineDetails", (c_int64(plugin.engine),), Data(b"x", 1)),
        ("CreateExecutionContext", (config,), c_void_p(1)),
    ):
        with pytest.raises(PluginError):
            plugin.call(name, session.handle, *arguments, data_of(wire), byref(result))
        assert not any(bytes(result))
    return False


def in_threads(plugin, rocm, cases):
    """Four threads, each with a stream of its own on one of the two devices, take every case."""

    def run(index):
        session = Session(plugin, new_stream(rocm, index % 2))
        ran = [life_cycle(session, graph, verdict, index) for graph, verdict in cases]
        session.close()
        return ran

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(run, range(4))
    assert all(each == first for each in others)
    return first


def test_our_graphs_through_the_plugin(plugin, rocm):
    taken = [mx_graph(m=48, k=256, c=c) for c in ("half", "bfloat16", "float")]
    taken += [mx_graph(c_order="column", n=64), mx_graph(a_batch=[1, 1], b_batch=[1, 1])]
    taken += [changed(changed(mx_graph(), "a_scale", strides=[1, 32]), "b_scale", strides=[1, 4])]
    declined = [graph for graph in DECLINED.values() if "global" not in json.dumps(graph)]
    in_threads(
        plugin,
        rocm,
        [(each, "accepts") for each in taken] + [(each, "declines") for each in declined],
    )


def test_outside_graphs_through_the_plugin(plugin, rocm, conformance):
    cases = json.loads((conformance / "graphs.json").read_text())
    assert any(
        in_threads(plugin, rocm, [(case["graph"], case["hipblaslt_engine"]) for case in cases])
    )


@pytest.mark.parametrize(("a_order", "b_order"), list(itertools.product(ORDERS, ORDERS)))
def test_every_layout_and_type(plugin, a_order, b_order):
    for at, a in enumerate(ELEMENTS):
        b = ELEMENTS[(at + 2 * ORDERS.index(a_order) + ORDERS.index(b_order)) % 5]
        is_missing = (a_order, a[:3], b[:3]) == ("column", "fp8", "fp6")
        graph = mx_graph(48, 16, 256, a, b, "bfloat16", a_order=a_order, b_order=b_order)
        life_cycle(Session(plugin), graph, "declines" if is_missing else "accepts", at)


def test_one_context_serves_many_streams_with_their_own_scales(plugin, rocm):
    graph = mx_graph(c="float")
    context = Session(plugin).build(graph)

    def run(byte):
        session = Session(plugin, new_stream(rocm, 0))
        buffers = {
            each["uid"]: session.put(
                np.full(
                    graph_oracle.byte_size(each),
                    byte if "scale" in each["name"] else 0x38,
                    np.uint8,
                )
            )
            for each in graph["tensors"]
            if not each["virtual"]
        }
        for _ in range(30):
            context.execute(buffers, session)
            assert (buffers[max(buffers)].view("f") == 128 * 4.0 ** (byte - 127)).all()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(120, 128)))
    with pytest.raises(PluginError, match="no buffer"):
        context.execute({0: np.zeros(4096)})


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ("transposed_scales", "known problem is wrong"),
        ("tiled_scales", "known problem is wrong"),
        ("zero_scale", "known problem is wrong"),
        ("short_sums", "known problem is wrong|too few bits"),
        ("no_mx_units", "HIPBLAS_STATUS_NOT_SUPPORTED"),
    ],
)
@pytest.mark.parametrize("layout", [{}, ALONG_K])
def test_a_flawed_vendor_is_caught(plugin, flaw, reason, layout, monkeypatch):
    monkeypatch.setenv("LT_DOUBLE_FLAW", flaw)
    session, graph = Session(plugin), mx_graph(c="float", **layout)
    life_cycle(session, graph, "declines", 0)
    with pytest.raises(PluginError, match=reason):
        plugin.get(
            c_size_t,
            "GetWorkspaceSize",
            session.handle,
            data_of(engine_config(plugin.engine)),
            data_of(to_wire(graph)),
        )
    # A verdict stands for the process, but the heuristic is asked each time.
    monkeypatch.delenv("LT_DOUBLE_FLAW")
    assert bool(session.applicable(to_wire(graph))) == (flaw == "no_mx_units")


@pytest.mark.parametrize("variable", ["BLOCKSCALE_HIP_RUNTIME", "BLOCKSCALE_HIPBLASLT"])
def test_without_rocm_the_plugin_declines(plugin, variable, monkeypatch):
    monkeypatch.setenv(variable, "no-such-library.so")
    assert Session(plugin).applicable(to_wire(mx_graph())) == []
    assert "did not load" in plugin.messages[-1]


def test_bad_calls_get_a_status_and_a_reason(plugin):
    handle, wire, size = Session(plugin).handle, to_wire(mx_graph()), byref(c_size_t())
    config, graph = data_of(engine_config(plugin.engine)), data_of(wire)
    for status, message, name, *arguments in (
        (BAD_PARAM, "handle is null", "Create", None),
        (BAD_PARAM, "handle is null", "Destroy", None),
        (BAD_PARAM, "handle is null", "SetStream", None, None),
        (BAD_PARAM, "engine_ids is null", "GetAllEngineIds", None, 1, size),
        (BAD_PARAM, "op_graph is null", "GetApplicableEngineIds", handle, None, None, 0, size),
        (
            BAD_PARAM,
            "not a whole graph",
            "GetApplicableEngineIds",
            handle,
            data_of(wire[:99]),
            None,
            0,
            size,
        ),
        (
            BAD_PARAM,
            "not a whole EngineConfig",
            "GetWorkspaceSize",
            handle,
            data_of(b"\xff" * 32),
            graph,
            size,
        ),
        (
            BAD_PARAM,
            "no engine with id 7",
            "GetWorkspaceSize",
            handle,
            data_of(engine_config(7)),
            graph,
            size,
        ),
        (
            INVALID_VALUE,
            "no knob 'tile'",
            "GetWorkspaceSize",
            handle,
            data_of(engine_config(plugin.engine, ["tile"])),
            graph,
            size,
        ),
        (BAD_PARAM, "workspace_size is null", "GetWorkspaceSize", handle, config, graph, None),
        (BAD_PARAM, "did not come from", "DestroyEngineDetails", handle, graph),
        (BAD_PARAM, "execution_context is null", "ExecuteOpGraph", handle, None, None, graph, 0),
    ):
        with pytest.raises(PluginError, match=message) as caught:
            plugin.call(name, *arguments)
        assert caught.value.args[0] == status


def verify_native(**environment):
    run = subprocess.run(
        [built("examples/verify_native"), "128"],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    return run.returncode, run.stdout


def test_the_owners_check(rocm):
    code, output = verify_native(CUDA_VISIBLE_DEVICES="")
    assert (code, output.splitlines()[-1][:33]) == (0, "276 cases are right and 0 are wro")
    code, output = verify_native(CUDA_VISIBLE_DEVICES="", LT_DOUBLE_FLAW="no_mx_units")
    assert code == 2
    assert "NOT_SUPPORTED" in output


def test_the_ported_example():
    assert subprocess.check_output([built("examples/ported_from_hipdnn")]) == b"c[0][0] = 64\n"


@pytest.mark.parametrize("layout", [{}, ALONG_K])
@pytest.mark.parametrize("result", ["half", "bfloat16"])
def test_before_blackwell_cublaslt_declines_and_the_next_engine_runs(gpu, layout, result, rng):
    import torch

    if torch.cuda.get_device_capability() >= (10, 0):
        pytest.skip("this GPU has MX units")
    graph = mx_graph(c=result, **layout)
    plan = bs.Graph.from_json(json.dumps(graph)).build("cuda")
    assert plan.engine == "cuda"
    assert (
        "cuBLASLt could not choose an algorithm: CUBLAS_STATUS_NOT_SUPPORTED"
        in plan.declined["cublaslt"]
    )
    graph_oracle.check(gpu, graph, rng)


def test_the_blackwell_route_against_a_double(gpu):
    double = built("tests/doubles/libcublaslt_double.so")
    code, output = verify_native(BLOCKSCALE_CUBLASLT=double)
    assert (code, output.splitlines()[-1][:33]) == (0, "108 cases are right and 0 are wro")
    code, output = verify_native(BLOCKSCALE_CUBLASLT=double, LT_DOUBLE_FLAW="transposed_scales")
    assert code == 2
    assert "known problem is wrong" in output
