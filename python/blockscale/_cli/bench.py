import argparse
import functools
import importlib
import importlib.util
import json
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import CPU, NUMPY, Array, Kind, parse_device, torch_kind
from .._checks import refusal
from .._core import Error
from .._formats import format_named
from .._matmul import linear
from .._prepare import prepare
from .._quantize import quantize
from .._timing import Call, default_device, device_name, race
from .output import print_json, print_table

_CHECKED_ROWS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu or cuda; default: cuda if there is one")
    parser.add_argument(
        "--formats",
        nargs="+",
        default=["mxfp4", "nvfp4", "mxfp8"],
        metavar="FORMAT",
        help="of the weights",
    )
    parser.add_argument(
        "--activations", metavar="FORMAT", help="quantize the input to this, in the timed call"
    )
    parser.add_argument("--tokens", nargs="+", type=int, metavar="M")
    parser.add_argument(
        "--shape", metavar="N,K", help="default: 8192,8192 on a GPU, else 4096,4096"
    )
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write JSON there, or in place of the table",
    )
    parser.add_argument("--plot", type=Path, metavar="IMAGE", help="needs matplotlib")
    parser.add_argument("--force", action="store_true", help="replace those files if they exist")


def _random(kind: Kind, *shape: int) -> Array:
    if kind is NUMPY:
        return np.random.default_rng().standard_normal(shape, np.float32)
    torch = importlib.import_module("torch")
    return torch.randn(shape, device="cpu" if kind.device == CPU else kind.device).bfloat16()


def _float64(array: Array) -> Array:
    return NUMPY.adopt(array).astype(np.float64)


def _checked_error(out: Array, x: Array, w: Any, activations: str | None) -> float:
    """Of some of the results that the timed calls wrote."""
    values = quantize(x, activations).dequantize() if activations else x
    exact = _float64(values[:_CHECKED_ROWS]) @ _float64(w[:1024].dequantize()).T
    error = float(
        np.linalg.norm(_float64(out[:_CHECKED_ROWS, :1024]) - exact) / np.linalg.norm(exact)
    )
    if not error < 2**-8:
        raise Error(f"the {w.format} results are wrong: their relative error is {error:.2e}")
    return error


def _measure(kind: Kind, options: argparse.Namespace, n: int, k: int) -> list[dict[str, Any]]:
    # Enough weights that no cache holds them.
    copies = min(max((400 << 20 if kind.device != CPU else 128 << 20) // (n * k), 2), 16)
    plain = [_random(kind, n, k) for _ in range(copies)]
    weights = {form: [prepare(quantize(w, form)) for w in plain] for form in options.formats}
    rows = []
    for m in options.tokens:
        x, count = _random(kind, m, k), copies if m <= 64 else 2
        outs = {form: _random(kind, m, n) for form in weights}
        contenders: dict[str, list[Call]] = {
            "": [functools.partial(x.__matmul__, w.T) for w in plain[:count]]
        }
        for form, ws in weights.items():
            call = functools.partial(linear, x, quantize_input=options.activations, out=outs[form])
            contenders[form] = [functools.partial(call, w) for w in ws[:count]]
        # A CUDA graph of few short calls would time its own launch.
        repeats = max(2048 // (m + 512), 1) * copies // count if kind.device != CPU else 1
        times = race({key: calls * repeats for key, calls in contenders.items()}, options.device, 5)
        rows += [
            {
                "tokens": m,
                "weights": form,
                "microseconds": 1e6 * times[form],
                "dense_microseconds": 1e6 * times[""],
                "speedup": times[""] / times[form],
                "error": _checked_error(outs[form], x, ws[count - 1], options.activations),
            }
            for form, ws in weights.items()
        ]
    return rows


def plot_speedups(
    title: str, dense: str, tokens: list[int], speedups: dict[str, list[float]], path: Path
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, values in speedups.items():
        axes.plot(tokens, values, label=name, marker="." if len(tokens) < 16 else "")
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(title=title, xlabel="M", ylabel=f"Speed-up over {dense}", ylim=0)
    axes.legend(title="activations x weights", frameon=False, loc="upper right")
    figure.savefig(path, dpi=110)


def _check_outputs(options: argparse.Namespace) -> None:
    for file in (options.plot, options.json and options.json != "-" and Path(options.json)):
        if file and not file.parent.is_dir():
            raise Error(f"{file.parent}: there is no such folder")
        if file and file.exists() and not options.force:
            raise Error(f"{file}: it exists; --force replaces it")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise Error("--plot needs matplotlib, which is not installed")
    if options.plot and options.plot.suffix not in (".png", ".svg", ".pdf"):
        raise refusal("--plot", str(options.plot), "a name that ends in .png, .svg or .pdf")


def run(options: argparse.Namespace) -> None:
    """Time linear beside the dense matmul of PyTorch, or else NumPy, and check its results."""
    _check_outputs(options)
    options.formats = [format_named("--formats", each).name for each in options.formats]
    has_torch = importlib.util.find_spec("torch") is not None
    options.device = options.device or (default_device() if has_torch else "cpu")
    if options.device not in ("cpu", "cuda"):
        raise refusal("--device", options.device, "cpu or cuda")
    is_gpu = options.device == "cuda"
    kind = torch_kind(parse_device(options.device)) if has_torch or is_gpu else NUMPY
    options.tokens = sorted(set(options.tokens or [1, 16, 64, 256, *[1024, 4096] * is_gpu]))
    shape = (options.shape or ("8192,8192" if is_gpu else "4096,4096")).split(",")
    if len(shape) != 2 or not all(each.strip().isdecimal() and int(each) > 0 for each in shape):
        raise refusal("--shape", options.shape, "N,K")
    if options.tokens[0] < 1:
        raise refusal("--tokens", options.tokens[0], "a positive number")
    n, k = map(int, shape)
    for name in filter(None, [*options.formats, options.activations]):
        if k % (size := format_named("--activations", name).block_size):
            raise refusal("--shape", options.shape, f"a K that is a multiple of {size}, for {name}")

    plain = "float32" if kind is NUMPY else "bfloat16"
    results: dict[str, Any] = {
        "device": "CPU" if kind is NUMPY else device_name(options.device),
        "dense": f"{'NumPy' if kind is NUMPY else 'PyTorch'} {plain}",
        "activations": options.activations or plain,
        "n": n,
        "k": k,
        "results": (rows := _measure(kind, options, n, k)),
    }
    title = f"{results['device']}; N = {n}, K = {k}"
    if options.json == "-":
        print_json(results)
    else:
        print(f"{title}; {results['activations']} activations, against {results['dense']}")
        cells = (
            "{tokens} {weights} {microseconds:.1f} {dense_microseconds:.1f}"
            " {speedup:.2f}x {error:.1e}".format(**row).split()
            for row in rows
        )
        print_table([["M", "weights", "us", "dense us", "speed-up", "error"], *cells], "><>>>>")
    if options.json not in (None, "-"):
        Path(options.json).write_text(json.dumps(results, indent=1) + "\n")
    if options.plot:
        speedups = {
            f"{results['activations']} x {form}": [
                row["speedup"] for row in rows if row["weights"] == form
            ]
            for form in options.formats
        }
        plot_speedups(title, results["dense"], options.tokens, speedups, options.plot)
