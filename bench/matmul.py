"""Times matmul beside its peers and the hardware's limit, and checks the results that it timed."""

import argparse
import functools
import subprocess
from typing import Any, NamedTuple

import torch

import blockscale as bs
from blockscale._timing import Call, default_device, device_name, race, read_bandwidth

PLAIN = ("bfloat16", "float16", "float32")
FP8 = torch.float8_e4m3fn


class Case(NamedTuple):
    """X: a plain type or a format. LAYOUT: prepared, raw, or the orders of A and B (col-row)."""

    x: str
    w: str
    layout: str = "prepared"
    out: str = "bfloat16"

    def __str__(self) -> str:
        return f"{self.x} x {self.w}, {self.layout}" + (
            "" if self.out == "bfloat16" else f", {self.out} out"
        )

    def weights(self, plain: list[Any]) -> list[Any]:
        ws = [operand(w, self.w, not self.layout.endswith("-row")) for w in plain]
        return [bs.prepare(w) for w in ws] if self.layout == "prepared" else ws


USUAL = [
    "mxfp8:mxfp8",
    "mxfp8:mxfp4",
    "bfloat16:mxfp4",
    "bfloat16:nvfp4",
    "mxfp8:mxfp8:raw",
    "mxfp8:mxfp8:col-row",
]
SHAPES = {
    "cuda": ["8192,8192,8192", "4096,4096,4096", "1024,8192,8192", "16,8192,8192"],
    "cpu": ["2048,2048,2048", "128,4096,4096", "16,4096,4096", "1,4096,14336"],
}


def operand(values: Any, kind: str, along_k: bool) -> Any:
    """[rows, K], contiguous along K or along the rows."""
    if kind in PLAIN:
        plain = values.to(getattr(torch, kind))
        return plain if along_k else plain.T.contiguous().T
    q = bs.quantize(values, kind)
    if along_k:
        return q
    if q.data.shape != q.shape:
        raise SystemExit(
            f"{kind} is packed along K; only 8-bit formats have the other layouts here"
        )
    return bs.Tensor(q.data.T.contiguous().T, q.scales, kind)


def real(value: Any) -> Any:
    return (value.dequantize() if isinstance(value, bs.Tensor) else value).double()


def relative_errors(out: Any, x: Any, w: Any, bias: Any = 0) -> tuple[float, float]:
    """Of some rows of `out` against float64, and of the correctly rounded result."""
    rows = torch.linspace(0, len(x) - 1, min(len(x), 64), device=out.device).long()
    exact = real(x)[rows] @ real(w).T + bias
    return (
        float((out[rows] - exact).norm() / exact.norm()),
        float((exact.to(out.dtype) - exact).norm() / exact.norm()),
    )


def our_calls(case: Case, x: Any, ws: list[Any]) -> tuple[list[Call], Any]:
    """The calls, and a function that describes what the last of them wrote."""
    a = operand(x, case.x, not case.layout.startswith("col-"))
    dtype = getattr(torch, case.out.replace("exact", "bfloat16"))
    out = torch.full((len(x), len(ws[0])), torch.nan, dtype=dtype, device=x.device)
    calls: list[Call] = [
        functools.partial(bs.linear, a, w, out=out, exact=case.out == "exact") for w in ws
    ]
    with bs.record_plans() as plans:
        calls[0]()
    out.fill_(torch.nan)

    def verdict() -> str:
        error, rounding = relative_errors(out, a, ws[-1])
        if not error <= (2e-5 if dtype == torch.float32 else 1.25 * rounding) or out.isnan().any():
            raise SystemExit(f"{case} is wrong: relative error {error:.2e}")
        route = plans[0].steps[0].removeprefix("matmul: ")
        share = f"; {plans[0].fast_share:.1%} fast" if "fold" in route else ""
        return f"error {error:.2e}  {route}{share}"

    return calls, verdict


def widen(q: Any) -> Any:
    """MXFP8 to BF16 in PyTorch."""
    scales = (q.scales.to(torch.int16) << 7).view(torch.bfloat16)
    return (q.data.view(FP8).bfloat16().unflatten(-1, (-1, 32)) * scales[..., None]).flatten(-2)


def peer_calls(x: Any, weights: list[Any]) -> dict[str, list[Call]]:
    def emulated(a: Any, w: Any) -> Any:
        return widen(a) @ widen(w).T

    a = bs.quantize(x, "mxfp8")
    quantized = [bs.quantize(w, "mxfp8") for w in weights]
    peers: dict[str, list[Call]] = {
        "PyTorch BF16, unquantized": [functools.partial(torch.mm, x, w.T) for w in weights],
        "PyTorch, MXFP8 widened to BF16": [functools.partial(emulated, a, w) for w in quantized],
    }
    if x.is_cuda and torch.cuda.get_device_capability() >= (8, 9) and len(weights[0]) % 16 == 0:
        one = torch.ones((), device=x.device)
        plain = functools.partial(
            torch._scaled_mm, a.data.view(FP8), scale_a=one, scale_b=one, out_dtype=torch.bfloat16
        )
        peers["cuBLASLt FP8, no block scales"] = [
            functools.partial(plain, w.data.view(FP8).T) for w in quantized
        ]
    return peers


def peak_rate(device: str, program: str | None) -> float | None:
    """Operations a second: the data sheet's dense FP8 rate on Hopper, or the CPU's as measured."""
    if device == "cpu":
        return float(subprocess.check_output([program])) if program else None
    properties = torch.cuda.get_device_properties()
    return properties.multi_processor_count * 8192 * 1.83e9 if properties.major == 9 else None


def compare(
    shape: str, cases: list[Case], device: str, rate: float | None, bandwidth: float
) -> None:
    m, n, k = map(int, shape.split(","))
    copies = (
        max(2, min(16, (400 << 20) // (n * k)))
        if device == "cuda"
        else max(1, (64 << 20) // (n * k) // (1 + m // 256))
    )
    x = torch.randn(m, k, device=device).bfloat16()
    weights = [torch.randn(n, k, device=device).bfloat16() for _ in range(copies)]
    contenders, verdicts = peer_calls(x, weights), {}
    for case in cases:
        contenders[str(case)], verdicts[str(case)] = our_calls(case, x, case.weights(weights))
    times = race(contenders, device)
    if rate:
        times["hardware limit, 8-bit weights"] = max(2 * m * n * k / rate, n * k / bandwidth)

    print(f"\nM, N, K = {m}, {n}, {k}\n{'':44}{'us':>10} {'TFLOP/s':>8} {'vs BF16':>8}")
    yardstick = next(iter(times.values()))
    for name, seconds in times.items():
        note = verdicts[name]() if name in verdicts else ""
        speeds = f"{2e-12 * m * n * k / seconds:8.2f} {yardstick / seconds:7.2f}x"
        print(f"{name:44}{seconds * 1e6:10.1f} {speeds}  {note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SHAPES, default=default_device())
    parser.add_argument("--shapes", nargs="+", metavar="M,N,K")
    parser.add_argument(
        "--cases", nargs="+", default=USUAL, metavar="X:W[:LAYOUT[:OUT]]", help=Case.__doc__
    )
    parser.add_argument("--cpu-limits", metavar="PROGRAM", help="the built bench/cpu_limits")
    options = parser.parse_args()
    torch.manual_seed(0)
    bandwidth = read_bandwidth(options.device)
    print(f"{device_name(options.device)}; PyTorch {torch.__version__}")
    print(f"Memory reads at {bandwidth / 1e9:.0f} GB/s")
    rate = peak_rate(options.device, options.cpu_limits)
    cases = [Case(*case.split(":")) for case in options.cases]
    for shape in options.shapes or SHAPES[options.device]:
        compare(shape, cases, options.device, rate, bandwidth)


if __name__ == "__main__":
    main()
