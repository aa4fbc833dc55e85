"""Plans: engines, buffers, and the process around them."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import blockscale as bs


def doubling_graph():
    graph = bs.Graph()
    x = graph.tensor([2, 4], name="x", uid=1)
    graph.pointwise("mul", x, graph.scalar(2)).set_output(True).set_name("y").set_uid(2)
    return graph


def test_the_default_engine_and_the_reasons_of_the_others(tuned):
    plan = doubling_graph().build(tuned.device)
    assert plan.engine == tuned.engine
    other = "cpu" if tuned.engine == "cuda" else "cuda"
    assert list(plan.declined) == ["cublaslt", "hipblaslt", other]
    assert len(plan.declined[other]) > 10


def test_any_contiguous_array_is_a_buffer():
    y = bytearray(40)
    doubling_graph().build().execute({1: np.arange(8, dtype="f").tobytes(), 2: y})
    assert np.frombuffer(y, "f").tolist() == [0, 2, 4, 6, 8, 10, 12, 14, 0, 0]


X = np.ones(8, np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({1: None}, "'x'.*missing"),
        ({1: X[:7]}, "'x'.*28 bytes; expected at least 32"),
        ({1: np.ones(16, "f")[::2]}, "'x'.*contiguous"),
        ({1: [1.0] * 8}, "'x'.*list"),
        ({2: bytes(32)}, "'y'.*read-only"),
        ({2: np.zeros(8, object)}, "'y'.*objects"),
        ({7: X}, "key 7"),
    ],
)
def test_bad_buffers_are_named_and_nothing_is_written(changes, message):
    y = np.zeros(8, np.float32)
    with pytest.raises(bs.Error, match=message):
        doubling_graph().build().execute({1: X, 2: y, **changes})
    assert not y.any()


def test_gpu_buffers_are_checked(gpu):
    plan, y = doubling_graph().build("cuda"), gpu.put(np.zeros(9, np.float32))
    with pytest.raises(bs.Error, match=r"'x'.*on cpu; expected cuda:0"):
        plan.execute({1: X, 2: y})
    with pytest.raises(bs.Error, match=r"'y'.*4 bytes past a multiple of 16"):
        plan.execute({1: gpu.put(X), 2: y[1:]})


def test_arguments_of_the_wrong_type_are_errors():
    graph = bs.Graph()
    for call in (
        lambda: graph.matmul(X, X),
        lambda: graph.tensor([2.5]),
        lambda: graph.tensor([2], "float128"),
        lambda: graph.pointwise("square", graph.tensor([2])),
        lambda: bs.Graph.from_json({}),
        lambda: bs.Graph.from_json("{"),
        lambda: doubling_graph().build("cuda:99"),
    ):
        with pytest.raises(bs.Error):
            call()


def run_python(code, **environment):
    package = str(Path(bs.__file__).parents[1])
    environment = {**os.environ, "PYTHONPATH": package, **environment}
    command = [
        sys.executable,
        "-c",
        "import numpy as np, blockscale as bs\n" + textwrap.dedent(code),
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def test_numpy_users_never_import_pytorch():
    code = """
        import sys
        q = bs.quantize(np.ones((2, 32), "f"), "mxfp4")
        print(bs.linear(q, q)[0, 0], "torch" in sys.modules)
    """
    assert run_python(code) == "32.0 False"


def test_a_forked_child_can_compute():
    code = """
        import os, warnings
        warnings.simplefilter("ignore")
        bs.set_num_threads(2)
        q = bs.quantize(np.ones((512, 512), "f"), "mxfp4")
        if os.fork() == 0:
            os._exit(0 if (bs.linear(q, q) == 512).all() else 1)
        print(os.wait()[1])
    """
    assert run_python(code) == "0"


def test_a_host_that_flushes_subnormals_changes_nothing():
    torch = pytest.importorskip("torch")
    x = np.full(32, 2.0**-130, np.float32)
    torch.set_flush_denormal(True)
    try:
        results = [
            bs.quantize(x, "mxfp8", engine=name).dequantize(engine=name)
            for name in ("cpu", "reference")
        ]
    finally:
        torch.set_flush_denormal(False)
    assert np.array_equal(results, [x, x])


def test_the_instruction_set_can_be_capped(monkeypatch):
    monkeypatch.setenv("BLOCKSCALE_CPU_ISA", "portable")
    assert doubling_graph().build().steps == ["pointwise: portable"]
    monkeypatch.setenv("BLOCKSCALE_CPU_ISA", "mmx")
    with pytest.raises(bs.Error, match="BLOCKSCALE_CPU_ISA is 'mmx'"):
        doubling_graph().build()


def test_results_do_not_depend_on_the_thread_count(rng):
    x = rng.standard_normal((300, 1280)).astype(np.float32)
    before, results = bs.get_num_threads(), set()
    for count in (1, 3, 7):
        bs.set_num_threads(count)
        assert bs.get_num_threads() == count
        results.add(bs.linear(x, bs.quantize(x, "nvfp4")).tobytes())
    bs.set_num_threads(before)
    assert len(results) == 1


def test_the_gpu_works_without_cublaslt(gpu):
    code = """
        import torch
        x = torch.ones(8, 32, device="cuda")
        w = bs.quantize(x, "mxfp4")
        with bs.record_plans() as plans:
            print(bs.linear(x, w)[0, 0].item(), plans[0].steps[0])
    """
    missing = {"BLOCKSCALE_CUBLASLT": "no-such-library.so", "BLOCKSCALE_CUDA_ROUTE": "widened"}
    assert run_python(code, **missing).startswith("32.0 matmul: direct")
    stepped = code.replace("x, w)", "x[:, ::2], w[:, :32])").replace("8, 32", "8, 64")
    output = run_python(stepped, **missing)
    assert output.startswith("32.0 matmul: ") and "bf16, cuBLASLt" not in output


def test_a_slow_step_names_the_missing_library(gpu):
    code = """
        import torch
        x = torch.ones(2, 1, 8, 64, device="cuda")[..., ::2]
        w = bs.quantize(torch.ones(3, 32, 8, device="cuda"), "mxfp4", axis=1)
        with bs.record_plans() as plans:
            print(bs.matmul(x, w)[1, 2, 7, 7].item(), plans[0].steps[0])
    """
    output = run_python(code, BLOCKSCALE_CUBLASLT="no-such-library.so")
    assert output.startswith("32.0 matmul: general (cuBLASLt did not load")


@pytest.mark.parametrize("shape", [(1, 8, 32), (33, 33, 96), (512, 512, 4096)])
def test_the_gpu_takes_a_tuned_route(gpu, shape):
    m, n, k = shape
    a, w = (gpu.quantize(np.ones((rows, k), np.float32), "mxfp8") for rows in (m, n))
    with bs.record_plans() as plans:
        assert (bs.linear(a, w) == k).all()
    assert "general" not in plans[0].steps[0]


def test_floats_of_the_tensors_shape_are_not_misread_as_bytes(rng):
    graph = bs.Graph()
    x = graph.tensor([8, 64])
    y = graph.pointwise("neg", x).set_output(True)
    plan, values = graph.build(), rng.standard_normal((8, 64), np.float32)
    out = np.zeros_like(values)
    for buffers, message in (
        ({x: np.asfortranarray(values), y: out}, r"strides \(1, 8\), but the tensor's"),
        ({x: values.astype(float), y: out}, "float64, but the tensor's type is float"),
        ({x: values, y: out.astype(float)}, "float64"),
    ):
        with pytest.raises(bs.Error, match=message):
            plan.execute(buffers)
    plan.execute({x: values.view(np.uint8), y: out})
    assert (out == -values).all()
    with pytest.raises(bs.Error, match=r"graph\.scalar"):
        graph.pointwise("mul", x, 2)
