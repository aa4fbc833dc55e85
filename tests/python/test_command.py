"""The blockscale command."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
import oracle
from blockscale._cli import main
from checkpoint_files import assert_same_bits, write

BF16 = ml_dtypes.bfloat16
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(Path(bs.__file__).parents[1]), *sys.path])
}


@pytest.fixture
def command(capsys):
    """Returns what it printed, or its error if it is meant to fail."""

    def run(*arguments, fails=False):
        code = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert code == fails, printed.err
        return printed.err if fails else printed.out

    return run


@pytest.fixture
def arrays(rng):
    shapes = {
        "embed_tokens.weight": (9, 64),
        "a.weight": (40, 64),
        "a.bias": (40,),
        "b.weight": (8, 96),
        "odd.weight": (8, 40),
        "conv.weight": (4, 4, 32),
    }
    return {
        name: oracle.family("normal", shape, rng).astype(BF16) for name, shape in shapes.items()
    }


@pytest.fixture
def source(arrays, tmp_path):
    return write(tmp_path / "in" / "model.safetensors", arrays, {"model_type": "test"})


@pytest.mark.parametrize("form", oracle.FORMATS)
def test_quantize_inspect_and_dequantize(command, form, arrays, source, tmp_path):
    small, wide, rule = (
        tmp_path / "q.safetensors",
        tmp_path / "d.safetensors",
        "rceil" if form == "nvfp4" else "even",
    )
    summary = command("quantize", source, small, "--format", form, "--rule", rule)
    assert "quantized 2 of 6" in summary
    assert "odd.weight: its 40 inputs" in summary
    command("dequantize", small, wide, "--dtype", "float32")
    rows = json.loads(command("inspect", small, "--against", source, "--json"))["tensors"]
    table = command("inspect", small, "--against", source)
    for row in rows:
        want = array = arrays[name := row["name"]]
        if name in ("a.weight", "b.weight"):
            want = bs.quantize(array, form, rule=rule)
            error = np.linalg.norm(oracle.real(want) - oracle.real(array)) / np.linalg.norm(
                oracle.real(array)
            )
            assert (row["format"], row["relative_error"]) == (form, pytest.approx(error, 1e-5))
            assert f"{error:.2%}" in table
        assert_same_bits(bs.load(small)[name], want)
        assert_same_bits(bs.load(wide)[name], want if want is array else want.dequantize())
        assert row["bytes"] == want.nbytes
    assert len(rows) == len(arrays)


def test_choosing_tensors(command, source, tmp_path):
    command("quantize", source, tmp_path / "q", "--skip", "a", "--include", "embed*")
    quantized = {
        name for name, each in bs.load(tmp_path / "q").items() if isinstance(each, bs.Tensor)
    }
    assert quantized == {"b.weight", "embed_tokens.weight"}
    assert "--skip is 'c'" in command("quantize", source, tmp_path / "r", "--skip", "c", fails=True)
    assert "nothing to quantize" in command(
        "quantize", source, tmp_path / "r", "--skip", "*", fails=True
    )


def test_nothing_is_overwritten_unasked(command, source, tmp_path):
    folder, file, before = tmp_path / "out", tmp_path / "out.safetensors", source.read_bytes()
    (source.parent / "tokenizer.json").write_text("{}")
    (tmp_path / "link").symlink_to(source)
    for given, target in ((source, file), (source.parent, folder)):
        command("quantize", given, target)
        assert "--force" in command("quantize", given, target, "--format", "mxfp8", fails=True)
        assert bs.load(target)["a.weight"].format == "mxfp4"
        command("quantize", given, target, "--format", "nvfp4", "--force")
        assert bs.load(target)["a.weight"].format == "nvfp4"
        for same in (source, source.parent, tmp_path / "link"):
            assert "it is the input" in command("quantize", given, same, "--force", fails=True)
    assert sorted(os.listdir(folder)) == ["config.json", "model.safetensors", "tokenizer.json"]
    (folder / "notes.txt").write_text("mine")
    for target, lost in ((folder, "notes.txt"), (tmp_path, "")):
        assert f"would lose {lost}" in command(
            "quantize", source.parent, target, "--force", fails=True
        )
    assert source.read_bytes() == before
    assert sorted(os.listdir(tmp_path)) == ["in", "link", "out", "out.safetensors"]


def test_files_beside_the_weights(command, source, tmp_path):
    folder, out = source.parent, tmp_path / "out"
    weights = source.rename(folder / "diffusion_pytorch_model.safetensors")
    index = {"weight_map": dict.fromkeys(bs.load(weights), weights.name)}
    (folder / f"{weights.name}.index.json").write_text(json.dumps(index))
    for name in ("tokenizer.bin", "voice.pt", "value_head.safetensors", "pytorch_model.bin"):
        (folder / name).write_text(name)
    (folder / "onnx").mkdir()
    assert "not copied: onnx, pytorch_model.bin" in command("quantize", folder, out)
    assert set(os.listdir(out)) == set(os.listdir(folder)) - {"onnx", "pytorch_model.bin"}
    assert bs.load(out)["a.weight"].format == "mxfp4"
    (out / "adapter.safetensors").write_text("mine")
    assert "would lose adapter" in command("quantize", folder, out, "--force", fails=True)


def test_an_output_that_would_not_load_is_not_written(command, tmp_path):
    arrays = {"a.weight": np.ones((2, 32), "f"), "a.weight_scale_inv": np.ones((1, 1), "f")}
    source = write(tmp_path / "in" / "model.safetensors", arrays)
    error = command("quantize", source, tmp_path / "out", "--format", "mxfp8", fails=True)
    assert "would not load" in error
    assert os.listdir(tmp_path) == ["in"]


def test_a_failure_half_way_leaves_nothing(command, tmp_path):
    bs.save(tmp_path / "q", {"a.weight": bs.quantize(np.full((2, 32), 1e6, "f"), "mxfp8")})
    assert "beyond float16" in command(
        "dequantize", tmp_path / "q", tmp_path / "d", "--dtype", "float16", fails=True
    )
    assert os.listdir(tmp_path) == ["q"]


def test_names_do_not_steer_the_terminal(command, tmp_path):
    assert "\\x1b[2J" in command("inspect", write(tmp_path / "m", {"\x1b[2J": np.ones(1)}))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """600 MB, in tensors of 25 MB."""
    path = tmp_path_factory.mktemp("large") / "m.safetensors"
    values = np.random.default_rng(0).standard_normal((3072, 4096), np.float32).astype(BF16)
    bs.save(path, {f"{at}.weight": values for at in range(24)})
    yield path
    path.unlink()


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "blockscale", *map(str, arguments), "--quiet"],
        env=ENVIRONMENT,
        # A shell starts background jobs with SIGINT ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def test_memory_does_not_grow_with_the_checkpoint(large, tmp_path):
    program = (
        "import sys; from blockscale._cli import main; assert main(sys.argv[1:]) == 0;"
        " print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    for arguments in (
        ("quantize", large, tmp_path / "q"),
        ("dequantize", tmp_path / "q", tmp_path / "d"),
    ):
        kilobytes = subprocess.check_output(
            [sys.executable, "-c", program, *arguments, "-q"], env=ENVIRONMENT
        )
        assert int(kilobytes) < 250_000
    (tmp_path / "d").unlink()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("is_folder", [False, True])
def test_a_kill_leaves_no_output_under_its_name(large, number, is_folder, tmp_path):
    process = start("quantize", large.parent if is_folder else large, tmp_path / "out")
    while not any(each.is_file() and each.stat().st_size for each in tmp_path.rglob("*")):
        assert process.poll() is None
        time.sleep(0.001)
    process.send_signal(number)
    assert process.wait() != 0
    assert [name.endswith(".partial") for name in os.listdir(tmp_path)] == [True] * (
        number == signal.SIGKILL
    )
    assert len(bs.load(large)) == 24


def test_explain(command, tuned, tmp_path):
    graph = bs.Graph()
    a = graph.block_scale_dequantize(
        graph.tensor([8, 64], "fp4_e2m1"), graph.tensor([8, 2], "fp8_e8m0"), 32
    )
    graph.matmul(a, graph.tensor([64, 8])).set_output(True)
    (file := tmp_path / "graph.json").write_text(graph.to_json())
    other = "cpu" if tuned.device == "cuda" else "cuda"
    text = command("explain", file, "--device", tuned.device)
    assert text.startswith(f"{tuned.engine} takes it")
    assert all(
        part in text for part in ("1. matmul", f"{other} declines: ", "reference could also")
    )
    answers = json.loads(
        command("explain", file, "--device", tuned.device, "--json", "--engine", "reference")
    )
    assert answers["reference"]["steps"] == graph.build(tuned.device, "reference").steps
    assert "declines" in command(
        "explain", file, "--device", tuned.device, "--engine", other, fails=True
    )
    file.write_text("{")
    assert str(file) in command("explain", file, fails=True)
    assert "No such file" in command("explain", tmp_path / "none", fails=True)


def test_bench(command, tuned, tmp_path):
    pytest.importorskip("matplotlib")
    small = (
        "bench",
        "--device",
        tuned.device,
        "--shape",
        "64,128",
        "--tokens",
        1,
        20,
        "--formats",
        "mxfp4",
        "nvfp4",
    )
    files = ("--json", tmp_path / "b.json", "--plot", tmp_path / "b.png")
    assert len(command(*small, *files, "--activations", "mxfp8").splitlines()) == 6
    rows = json.loads((tmp_path / "b.json").read_text())["results"]
    assert [(row["tokens"], row["weights"]) for row in rows] == [
        (1, "mxfp4"),
        (1, "nvfp4"),
        (20, "mxfp4"),
        (20, "nvfp4"),
    ]
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(command(*small, "--json"))["k"] == 128
    assert "--force" in command(*small, *files, fails=True)
    assert "--shape" in command("bench", "--shape", "64", fails=True)


def test_arguments_that_cannot_mean_what_they_say(command, source, tmp_path):
    assert "names a folder" in command("quantize", source, f"{tmp_path}/out/", fails=True)
    assert "takes the original" in command("inspect", source, "--against", source, fails=True)
    assert "--shape" in command("bench", "--shape", "64,50", fails=True)
