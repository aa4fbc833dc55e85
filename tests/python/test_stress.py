"""Many threads, many calls, large tensors, and too little of something."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blockscale as bs
import oracle
from test_graphs import mx_graph
from test_plans import run_python

IS_SLOW = bool(os.environ.get("BLOCKSCALE_SLOW_TESTS"))
caps_memory = pytest.mark.skipif(
    "san" in os.environ.get("LD_PRELOAD", ""), reason="sanitizers need much memory"
)


@pytest.mark.parametrize("m", [8, 300])
def test_one_plan_from_16_threads_and_8_streams(route, m, rng):
    torch = pytest.importorskip("torch")
    w = bs.prepare(route.quantize(oracle.family("normal", (1100, 2048), rng), "mxfp4"))
    xs = [route.quantize(oracle.family("normal", (m, 2048), rng), "mxfp8") for _ in range(16)]
    wanted = [oracle.to_numpy(bs.linear(x, w, out_dtype="bfloat16")) for x in xs]
    oracle.assert_rms_bound(wanted[0], oracle.real(xs[0]) @ oracle.real(w).T)
    streams = [torch.cuda.Stream() if route.device == "cuda" else None for _ in range(8)]

    def run(index):
        with torch.cuda.stream(streams[index % 8]):
            results = [bs.linear(xs[index], w, out_dtype="bfloat16") for _ in range(10)]
            return all(np.array_equal(oracle.to_numpy(each), wanted[index]) for each in results)

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(run, range(16)))


@pytest.mark.parametrize("form", ["mxfp8", "nvfp4"])
def test_queued_calls_see_what_the_one_before_wrote(route, form, rng):
    """On a GPU the kernels overlap most in a graph, and small operands stay in its caches."""
    torch = pytest.importorskip("torch")
    sources = [
        torch.from_numpy(rng.standard_normal((2, 192, 256), np.float32)).to(route.device)
        for _ in range(3)
    ]
    factor = 2.0**-8 if form == "nvfp4" else None
    operands = [[bs.quantize(x, form, global_scale=factor) for x in pair] for pair in sources]
    wanted = [bs.linear(*pair, out_dtype="bfloat16") for pair in operands]
    oracle.assert_rms_bound(
        oracle.to_numpy(wanted[0]), oracle.real(operands[0][0]) @ oracle.real(operands[0][1]).T
    )
    results = torch.empty((30, 192, 192), dtype=torch.bfloat16, device=route.device)

    def run():
        for turn, result in enumerate(results):
            for x, q in zip(sources[turn % 3], operands[0], strict=True):
                bs.quantize(x, form, global_scale=q.global_scale, out=q)
            bs.linear(*operands[0], out=result)

    if route.device == "cuda":
        run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
    for _ in range(10):
        results.fill_(torch.nan)
        graph.replay() if route.device == "cuda" else run()
        assert torch.equal(results, torch.stack(wanted * 10))


@caps_memory
def test_memory_stays_flat_while_shapes_change(tuned):
    code = f"""
        calls, device = {1_000_000 if IS_SLOW else 30_000}, {tuned.device!r}
        x, w = np.ones((128, 256), "f"), np.ones((128, 256), "f")
        if device == "cuda":
            import torch
            x, w = torch.tensor(x).cuda().bfloat16(), torch.tensor(w).cuda()
        w, rng, sizes = bs.quantize(w, "mxfp4"), np.random.default_rng(0), []
        for turn in range(calls // 10):
            m, n, k = rng.integers(1, (129, 129, 9)) * (1, 1, 32)
            a, b = x[:m, :k], w[:n, :k]
            results = [bs.linear(a, b) for _ in range(8)]
            assert results[-1][-1, -1] == k == bs.quantize(a, "mxfp8").dequantize()[0].sum()
            if turn in (calls // 20, calls // 10 - 1):
                sizes.append(int(open("/proc/self/statm").read().split()[1]) * 4096)
        print(sizes[1] - sizes[0])
    """
    assert int(run_python(code)) < 8 << 20


@caps_memory
def test_more_than_2_to_the_32_elements(tuned):
    shape = (2**17 + 16, 2**15)
    if tuned.device == "cpu":
        x = np.zeros(shape, oracle.TYPES["bfloat16"])
    else:
        torch = pytest.importorskip("torch")
        x = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    x[-1, -1], x[3, 0] = 6, 2
    w = bs.quantize(x, "mxfp4")
    assert (int(w.scales[-1, -1]), int(w.data[-1, -1])) == (127, 0x70)
    wanted = np.zeros((2, shape[0]))
    wanted[0, 3], wanted[1, -1] = 4, 36
    rows = x[[3, -1]]
    np.testing.assert_array_equal(oracle.real(bs.linear(rows, w)), wanted)
    np.testing.assert_array_equal(
        oracle.real(bs.linear(w, bs.quantize(rows, "mxfp8"), out_dtype="bfloat16")), wanted.T
    )
    if tuned.device == "cuda" or IS_SLOW:
        values = w.dequantize("bfloat16")
        assert (float(values[-1, -1]), float(values[3, 0]), float(values[2**17, 0])) == (6, 2, 0)


CAP = """
    import json, resource
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    def error_of(call):
        try:
            call()
        except (bs.Error, MemoryError) as error:
            return f"{type(error).__name__}: {error}"
"""
FEW_THREADS = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}


@caps_memory
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("text = ' ' * (16 << 20) + text", "limit is 16 MiB"),
        ("text = '[' * (16 << 20)", "limit of 64"),
        ("text = json.dumps(graph | {'nodes': [{}] * 4_000_000})", "limit is 4096"),
        ("graph['nodes'] *= 1400; text = json.dumps(graph)", "limit is 4096"),
        (
            "graph['tensors'][0]['dims'] = graph['tensors'][0]['strides'] = [1] * 2_000_000",
            "limit is 8",
        ),
        ("graph['tensors'][0]['dims'] = [2**24, 2**24 + 1]", "limit is 2^48"),
        ("graph['tensors'][0]['dims'] = [2**62, 2**62]", "limit is 2^48"),
    ],
    ids=range(7),
)
def test_limits_are_refused_within_a_gigabyte(change, message):
    code = f"""{CAP}
    graph = {mx_graph()!r}
    text = original = json.dumps(graph)
    {change}
    text = json.dumps(graph) if text is original else text
    print(error_of(lambda: bs.Graph.from_json(text).build()))
    """
    assert message in run_python(code, **FEW_THREADS)


@caps_memory
def test_running_out_of_host_memory_is_an_error_that_passes():
    code = f"""{CAP}
    q = bs.quantize(np.ones((32768, 32), "f"), "mxfp4")
    print(error_of(lambda: bs.linear(q, q)), bs.linear(q[:2], q)[0, 0])
    """
    output = run_python(code, **FEW_THREADS)
    assert output.startswith("MemoryError: Unable to allocate 4.00 GiB")
    assert output.endswith(" 32.0")


def test_running_out_of_gpu_memory_is_an_error_that_passes(gpu):
    torch = pytest.importorskip("torch")
    q = bs.quantize(torch.ones(2**20, 32, device="cuda"), "mxfp4")
    with pytest.raises(torch.OutOfMemoryError):
        bs.linear(q, q)
    assert bs.linear(q[:2], q)[0, 0] == 32


def test_a_missing_driver_or_gpu_is_named_and_the_cpu_still_works():
    code = f"""
        graph = bs.Graph.from_json({json.dumps(mx_graph())!r})
        try:
            graph.build("cuda")
        except bs.Error as error:
            print(error, graph.build("cpu").engine)
    """
    output = run_python(code, CUDA_VISIBLE_DEVICES="")
    assert output.startswith("device cuda:0 cannot be used: ")
    assert "driver" in output or "no CUDA support" in output
    assert output.endswith(" cpu")


def test_json_as_editors_save_it():
    def reversed_keys(value):
        if isinstance(value, dict):
            return {key: reversed_keys(value[key]) for key in reversed(value)}
        return list(map(reversed_keys, value)) if isinstance(value, list) else value

    graph = mx_graph(epilogue=["add", "relu_fwd"])
    text = json.dumps({"$schema": "x", **reversed_keys(graph), "notes": [{}]}, indent="\t")
    saved = "\ufeff" + text.replace("\n", "\r\n") + "\r\n"
    for each in (saved, saved.encode()):
        assert json.loads(bs.Graph.from_json(each).to_json()) == graph
