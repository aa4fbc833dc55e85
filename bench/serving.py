"""Times linear from one token to thousands, and grouped_linear, and checks the results."""

import argparse
import functools
import importlib.util
import json
from pathlib import Path
from typing import Any

import torch

import blockscale as bs
from blockscale._cli.bench import plot_speedups
from blockscale._timing import Call, device_name, race, read_bandwidth
from matmul import Case, our_calls, relative_errors

CASES = [
    "bfloat16:mxfp4",
    "bfloat16:nvfp4",
    "bfloat16:mxfp8",
    "mxfp8:mxfp4",
    "mxfp8:mxfp8",
]
# Both sides of each change of tile.
TOKENS = [1, 8, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 512, 513, 576, 577, 1024, 2048, 4096]
LAYERS = {
    "Llama 8B, QKV": (6144, 4096),
    "Llama 8B, gate and up": (28672, 4096),
    "Llama 8B, down": (4096, 14336),
    "Llama 70B, QKV": (10240, 8192),
    "Llama 70B, down": (8192, 28672),
    "gpt-oss, gate and up": (5760, 2880),
    "gpt-oss, down": (2880, 2880),
    "Qwen3-30B, down": (2048, 768),
}
LAYER_TOKENS = [1, 16, 64, 256, 1024]
ROUNDS = 5
HUMMING = "Humming, bfloat16 x mxfp4"


def humming_layer(q: bs.Tensor) -> Any:
    from humming.layer import HummingLayer

    config = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
    n, k = q.shape
    layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=torch.bfloat16)
    tensors = {
        "weight": q.data.view(torch.int32),
        "weight_scale": q.scales.view(torch.float8_e8m0fnu),
    }
    layer.cuda().load_from_tensors(tensors)
    layer.transform()
    return layer


def sweep(
    n: int, k: int, tokens: list[int], cases: list[Case], peer: bool
) -> dict[str, list[float]]:
    """Prints microseconds and speed-ups over BF16, and returns the speed-ups."""
    copies = max(3, min(24, (500 << 20) // (n * k)))
    weights = [torch.randn(n, k, device="cuda", dtype=torch.bfloat16) for _ in range(copies)]
    stored = {case: case.weights(weights) for case in cases}
    rivals = [humming_layer(bs.quantize(w, "mxfp4")) for w in weights] if peer else []
    names = [*map(str, cases), *([HUMMING] if peer else [])]
    print(f"{'M':>6}{'BF16':>9}", *(f"{name.removesuffix(', prepared'):>18}" for name in names))
    speedups: dict[str, list[float]] = {name: [] for name in names}
    for m in tokens:
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        contenders: dict[str, list[Call]] = {
            "BF16": [functools.partial(torch.mm, x, w.T) for w in weights]
        }
        verdicts, note = [], ""
        for case in cases:
            contenders[str(case)], verdict = our_calls(case, x, stored[case])
            verdicts.append(verdict)
        if peer:
            contenders[HUMMING] = [functools.partial(layer, x) for layer in rivals]
            error, rounding = relative_errors(rivals[0](x), x, bs.quantize(weights[0], "mxfp4"))
            note = f"  (its error is {error / rounding:.2f}x that of rounding)"
        # A graph's launch must not show, and a long one would reach the power limit.
        count = 4 * copies if m <= 512 else max(3, copies * 1024 // m)
        times = race(
            {name: (calls * 4)[-count:] for name, calls in contenders.items()}, "cuda", ROUNDS
        )
        for verdict in verdicts:
            verdict()
        for name in names:
            speedups[name].append(times["BF16"] / times[name])
        cells = (f"{times[name] * 1e6:12.1f} {speedups[name][-1]:4.2f}x" for name in names)
        print(f"{m:6}{times['BF16'] * 1e6:9.1f}", *cells, note, flush=True)
    return speedups


def experts(count: int, n: int, k: int, bandwidth: float) -> None:
    """MXFP4 experts with a bias, of which each token picks four at random."""
    few = bs.quantize(torch.randn(4, n, k, device="cuda", dtype=torch.bfloat16), "mxfp4")
    stacks = [
        bs.Tensor(few.data.repeat(count // 4, 1, 1), few.scales.repeat(count // 4, 1, 1), "mxfp4")
        for _ in range(max(2, 256 // count))
    ]
    bias = torch.randn(count, n, device="cuda", dtype=torch.bfloat16)
    for tokens in (1, 4, 16, 64, 8192):
        x = torch.randn(4 * tokens, k, device="cuda", dtype=torch.bfloat16)
        out = torch.full((len(x), n), torch.nan, device="cuda", dtype=torch.bfloat16)
        calls: list[Call] = []
        hits = 0
        for turn in range(16 if tokens <= 64 else 2):
            picks = torch.rand(tokens, count, device="cuda").topk(4).indices
            rows = picks.flatten().bincount(minlength=count)
            hits += int(rows.count_nonzero())
            w, ends = stacks[turn % len(stacks)], rows.cumsum(0).int()
            calls.append(functools.partial(bs.grouped_linear, x, w, ends, bias=bias, out=out))
        dense = [functools.partial(bs.linear, x, few[0])] * 2
        times = race({"dense": dense, "grouped": calls}, "cuda", ROUNDS)

        expert = int(rows.argmax())
        own = slice(int(ends[expert] - rows[expert]), int(ends[expert]))
        error, rounding = relative_errors(out[own], x[own], w[expert], bias[expert])
        if not error <= 1.25 * rounding or out.isnan().any():
            raise SystemExit(f"grouped_linear is wrong: relative error {error:.2e}")
        seconds = times["grouped"]
        share = (
            f"{hits / len(calls) * few[0].nbytes / seconds / bandwidth:.0%} of read bandwidth"
            if tokens <= 64
            else f"{times['dense'] / seconds:.0%} of the dense rate"
        )
        print(f"{tokens:6} tokens {seconds * 1e6:9.1f} us  {share}", flush=True)


def plot(results: dict[str, Any], path: Path) -> None:
    speedups = {name.removesuffix(", prepared"): each for name, each in results["speedups"].items()}
    plot_speedups(results["title"], "unquantized BF16", results["tokens"], speedups, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["sweep", "layers", "experts"]
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="X:W", help=Case.__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS, help="for the sweep")
    parser.add_argument("--shape", default="8192,8192", metavar="N,K", help="for the sweep")
    parser.add_argument("--json", type=Path, help="written by the sweep, and read without it")
    parser.add_argument("--plot", type=Path, help="an image of the sweep; needs matplotlib")
    options = parser.parse_args()
    if options.parts and not torch.cuda.is_available():
        raise SystemExit("The measurements need a GPU.")
    torch.manual_seed(0)
    cases = [Case(*case.split(":")) for case in options.cases]

    results = None
    if "sweep" in options.parts:
        n, k = map(int, options.shape.split(","))
        title = f"{device_name('cuda')}, N = {n}, K = {k}"
        print(title)
        peer = importlib.util.find_spec("humming") is not None
        speedups = sweep(n, k, options.tokens, cases, peer)
        results = {"title": title, "tokens": options.tokens, "speedups": speedups}
        if options.json:
            options.json.write_text(json.dumps(results))
    if options.plot:
        if results is None and options.json is None:
            parser.error("--plot needs the sweep, or its --json")
        plot(results or json.loads(options.json.read_text()), options.plot)
    if "layers" in options.parts:
        for name, (n, k) in LAYERS.items():
            print(f"\n{name}: N = {n}, K = {k}")
            sweep(n, k, LAYER_TOKENS, cases, peer=False)
    if "experts" in options.parts:
        bandwidth = read_bandwidth("cuda")
        print(f"\nMemory reads at {bandwidth / 1e9:.0f} GB/s")
        for count in (32, 128):
            for n in (5760, 2880):
                print(f"{count} experts of {n} x 2880")
                experts(count, n, 2880, bandwidth)


if __name__ == "__main__":
    main()
