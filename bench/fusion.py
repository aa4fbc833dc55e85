"""Times what surrounds a matmul: quantizing its input, epilogues, a whole MLP, and the call."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import blockscale as bs
from blockscale._timing import Call, Kept, default_device, device_name, race
from matmul import real

ROUNDS = 5
BETWEEN = ("bfloat16", "mxfp8")
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": functional.relu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "swiglu": lambda sums: functional.silu(sums.chunk(2, -1)[0]) * sums.chunk(2, -1)[1],
}


def random(device: str, *shape: int) -> Any:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def random_weights(device: str, n: int, k: int) -> list[Any]:
    return [random(device, n, k) / k**0.5 for _ in range(max(3, (400 << 20) // (n * k)))]


def prepared(weights: list[Any], form: str) -> list[bs.Tensor]:
    return [bs.prepare(bs.quantize(w, form)) for w in weights]


def in_turn(function: Callable[[Any], Any], weights: list[Any], m: int) -> list[Any]:
    """The last call is on the first weights, and keeps its result."""
    turns = weights * 4 if m <= 512 else weights[:3]
    first, *others = (functools.partial(function, w) for w in turns)
    return [*others, Kept(first)]


def check(name: str, result: Any, exact: Any) -> None:
    """`exact` covers the first rows. Its rounding to the result's type is the yardstick."""
    if isinstance(result, bs.Tensor):
        rounded = real(bs.quantize(exact.float(), result.format))
    else:
        rounded = exact.to(result.dtype)
    error = (real(result[: len(exact)]) - exact).norm() / (rounded - exact).norm()
    if not error <= 1.25:
        raise SystemExit(f"{name} is wrong: its error is {error:.2f}x that of rounding")


def quantized_inputs(device: str, size: int, tokens: list[int]) -> None:
    weights = random_weights(device, size, size)
    ws = prepared(weights, "mxfp8")
    print(f"\nMXFP8 x MXFP8, N = K = {size}, in us")
    print(f"{'M':>6}{'BF16':>10}{'quantized':>12}{'quantize_input':>16}")
    for m in tokens:
        x = random(device, m, size)
        q = bs.quantize(x, "mxfp8")
        fused = functools.partial(bs.linear, x, quantize_input="mxfp8")
        contenders = {
            "plain": in_turn(functools.partial(functional.linear, x), weights, m),
            "before": in_turn(functools.partial(bs.linear, q, out_dtype="bfloat16"), ws, m),
            "fused": in_turn(fused, ws, m),
        }
        plain, before, ours = (1e6 * each for each in race(contenders, device, ROUNDS).values())
        check("quantize_input", contenders["fused"][-1].result, real(q[:64]) @ real(ws[0]).T)
        print(f"{m:6}{plain:10.1f}{before:12.1f}{ours:16.1f} {plain / ours:4.2f}x", flush=True)


def epilogues(device: str, size: int, tokens: list[int]) -> None:
    ws = prepared(random_weights(device, size, size), "mxfp4")
    bias = random(device, size)
    names = [*ACTIVATIONS, "residual", "mxfp8 out"]
    print(f"\nMXFP4 weights, N = K = {size}: what a bias and each of these add to the time")
    print(f"{'x':>9}{'M':>6}{'bare, us':>10}", *(f"{name:>10}" for name in names))
    for form in ("mxfp8", "bfloat16"):
        for m in tokens:
            x, residual = random(device, m, size), random(device, m, size)
            a = x if form == "bfloat16" else bs.quantize(x, form)
            bare = functools.partial(bs.linear, a, out_dtype="bfloat16")
            sums = real(a[:64]) @ real(ws[0]).T + bias
            variants: list[tuple[dict[str, Any], Any]] = [
                *(({"activation": name}, each(sums)) for name, each in ACTIVATIONS.items()),
                ({"residual": residual}, sums + residual[:64]),
                ({"out_dtype": "mxfp8"}, sums),
            ]
            contenders = {"bare": in_turn(bare, ws, m)}
            for name, (options, _) in zip(names, variants, strict=True):
                contenders[name] = in_turn(functools.partial(bare, bias=bias, **options), ws, m)
            times = race(contenders, device, ROUNDS)
            for name, (_, exact) in zip(names, variants, strict=True):
                check(name, contenders[name][-1].result, exact)
            shares = (f"{times[name] / times['bare'] - 1:10.1%}" for name in names)
            print(f"{form:>9}{m:6}{times['bare'] * 1e6:10.1f}", *shares, flush=True)


def plain_mlp(x: Any, layer: tuple[Any, Any]) -> Any:
    return functional.linear(ACTIVATIONS["swiglu"](functional.linear(x, layer[0])), layer[1])


def our_hidden(x: Any, w: bs.Tensor, between: str) -> Any:
    return bs.linear(x, w, quantize_input="mxfp8", activation="swiglu", out_dtype=between)


def our_mlp(x: Any, between: str, layer: tuple[bs.Tensor, bs.Tensor]) -> Any:
    hidden = our_hidden(x, layer[0], between)
    form = "mxfp8" if between == "bfloat16" else None
    return bs.linear(hidden, layer[1], quantize_input=form, out_dtype="bfloat16")


def mlp(device: str, tokens: list[int]) -> None:
    ups, downs = random_weights(device, 2 * 14336, 4096), random_weights(device, 4096, 14336)
    plain = list(zip(ups, downs, strict=False))
    ours = list(zip(prepared(ups, "mxfp4"), prepared(downs, "mxfp4"), strict=False))
    print("\nSwiGLU MLP, 4096 -> 2 x 14336 -> 4096, MXFP8 x MXFP4, by the type between the layers")
    print(f"{'M':>6}{'BF16, us':>10}{'bfloat16':>16}{'mxfp8':>16}")
    for m in tokens:
        x = random(device, m, 4096)
        contenders = {"plain": in_turn(functools.partial(plain_mlp, x), plain, m)}
        for between in BETWEEN:
            contenders[between] = in_turn(functools.partial(our_mlp, x, between), ours, m)
        first, *others = race(contenders, device, ROUNDS).values()
        up, down = ours[0]
        for between in BETWEEN:
            hidden = our_hidden(x, up, between)
            sums = real(bs.quantize(x[:64], "mxfp8")) @ real(up).T
            check("the first layer", hidden, ACTIVATIONS["swiglu"](sums))
            hidden = hidden if between == "mxfp8" else bs.quantize(hidden, "mxfp8")
            check("the MLP", contenders[between][-1].result, real(hidden[:64]) @ real(down).T)
        cells = (f"{each * 1e6:9.1f} {first / each:4.2f}x" for each in others)
        print(f"{m:6}{first * 1e6:10.1f} ", *cells, flush=True)


def host_times(device: str) -> None:
    x, plain, bias = random(device, 8, 256), random(device, 256, 256), random(device, 256)
    w, q = prepared([plain], "mxfp4")[0], bs.quantize(x, "mxfp8")
    calls: dict[str, Call] = {
        "PyTorch's linear": lambda: functional.linear(x, plain),
        "linear": lambda: bs.linear(x, w),
        "with a bias and SiLU": lambda: bs.linear(x, w, bias=bias, activation="silu"),
        "with quantize_input": lambda: bs.linear(x, w, quantize_input="mxfp8"),
        "of a Tensor": lambda: bs.linear(q, w, out_dtype="bfloat16"),
        "quantize": lambda: bs.quantize(x, "mxfp8"),
        "dequantize": lambda: q.dequantize("bfloat16"),
    }
    print("\nHost time of an eager call on a small problem, in us")
    for name, call in calls.items():
        rounds = []
        for _ in range(21):
            # Few enough that the queue of launches never fills.
            start = time.perf_counter()
            for _ in range(100):
                call()
            rounds.append((time.perf_counter() - start) * 1e4)
            if device == "cuda":
                torch.cuda.synchronize()
        print(f"{name:24}{sorted(rounds)[len(rounds) // 2]:6.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["input", "epilogues", "mlp", "host"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device())
    options = parser.parse_args()
    device = options.device
    size, large = (8192, [256, 1024, 4096]) if device == "cuda" else (4096, [256])
    torch.manual_seed(0)
    print(device_name(device))
    if "input" in options.parts:
        quantized_inputs(device, size, [1, 16, 64, *large])
    if "epilogues" in options.parts:
        epilogues(device, size, [8, 64, *large])
    if "mlp" in options.parts:
        mlp(device, [8, 64, *large])
    if "host" in options.parts:
        host_times(device)


if __name__ == "__main__":
    main()
