"""Times the cpu engine beside PyTorch and the memory's speed, and checks the results."""

import argparse
import functools
from typing import Any

import torch

import blockscale as bs
from blockscale._timing import Call, Kept, device_name, race
from matmul import Case, our_calls
from quantize import check

CASES = [
    Case("bfloat16", "mxfp4"),
    Case("bfloat16", "nvfp4"),
    Case("mxfp8", "mxfp8"),
    Case("mxint8", "mxfp4"),
]
FLOAT32 = Case("float32", "mxfp4", out="float32")
SHAPES = [(4, 4096, 4096), (16, 4096, 4096), (128, 4096, 4096), (2048, 2048, 2048)]


@functools.cache
def memory() -> Any:
    """Summing it shows the read bandwidth of the moment."""
    return torch.randn(1 << 27)


def random(*shape: int) -> Any:
    return torch.randn(shape).bfloat16()


def copies(w: Any, m: int) -> list[Any]:
    """With few rows, enough that they never come from a cache."""
    count = 1 if m > 64 else max(1, (300 << 20) // w.nbytes)
    if not isinstance(w, bs.Tensor):
        return [w.clone() for _ in range(count)]
    return [
        bs.Tensor(w.data.clone(), w.scales.clone(), w.format, global_scale=w.global_scale)
        for _ in range(count)
    ]


def compare(m: int, n: int, k: int, cases: list[Case], rounds: int = 11) -> dict[Any, float]:
    """Seconds for each case, and for PyTorch in each plain type that a case's result has."""
    x, w = random(m, k), random(n, k)
    contenders: dict[Any, list[Call]] = {"read": [memory().sum]} if m == 1 else {}
    for name in {case.out for case in cases}:
        a, b = (each.to(getattr(torch, name)) for each in (x, w))
        contenders[name] = [functools.partial(torch.mm, a, own.T) for own in copies(b, m)]
    verdicts = []
    for case in cases:
        contenders[case], verdict = our_calls(case, x, copies(case.weights([w])[0], m))
        verdicts.append(verdict)
    times = race(contenders, "cpu", rounds)
    for verdict in verdicts:
        verdict()
    return dict(times)


def one_row() -> None:
    n, k = 4096, 14336
    print(f"\nM = 1, N = {n}, K = {k}: share of read bandwidth, by the activations' type")
    for form in bs.FORMATS:
        cases = [Case(x, form) for x in ("bfloat16", "float32", "mxint8")]
        times = compare(1, n, k, cases, rounds=7)
        bandwidth = memory().nbytes / times["read"]
        size = n * bs.quantize(random(1, k), form).nbytes
        shares = (f"{case.x} {size / times[case] / bandwidth:4.0%}" for case in cases)
        print(f"{form:12}", *shares, f"of {bandwidth / 1e9:.0f} GB/s", sep="   ", flush=True)


def many_rows() -> None:
    print("\nSpeed-up over PyTorch's BF16; for FP32 activations, over its FP32")
    cases = [*CASES, FLOAT32]
    print(f"{'M, N, K':>18}{'BF16, ms':>10}", *(f"{f'{each.x} x {each.w}':>17}" for each in cases))
    for m, n, k in SHAPES:
        times = compare(m, n, k, cases)
        cells = (f"{times[case.out] / times[case]:16.2f}x" for case in cases)
        print(f"{f'{m}, {n}, {k}':>18}{times['bfloat16'] * 1e3:10.2f}", *cells, flush=True)


def threads() -> None:
    size, most = 4096, torch.get_num_threads()
    print(f"\nTFLOP/s at M = N = K = {size}\n{'threads':>8}{'PyTorch BF16':>14}", end=" ")
    print(*(f"{f'{each.x} x {each.w}':>17}" for each in CASES))
    for count in sorted({most, *(1 << at for at in range(most.bit_length()))}):
        torch.set_num_threads(count)
        bs.set_num_threads(count)
        times = compare(size, size, size, CASES, rounds=3 if count < 8 else 11)
        first, *others = (2e-12 * size**3 / times[each] for each in ("bfloat16", *CASES))
        print(f"{count:8}{first:14.2f}", *(f"{rate:17.2f}" for rate in others), flush=True)


def quantizing() -> None:
    print("\nQuantize, 4096 x 4096: input as a share of read bandwidth")
    columns = [(dtype, axis) for axis in (1, 0) for dtype in ("float32", "bfloat16")]
    print(f"{'':12}", *(f"{dtype + ('', ' across')[1 - axis]:>16}" for dtype, axis in columns))
    plain = [random(4096, 4096) for _ in range(4)]
    inputs = {"bfloat16": plain, "float32": [x.float() for x in plain]}
    for form in bs.FORMATS:
        contenders: dict[Any, list[Any]] = {column: [] for column in columns}
        for dtype, axis in columns:
            for x in inputs[dtype]:
                q = bs.quantize(x, form, axis, global_scale=2.0**-8 if form == "nvfp4" else None)
                contenders[dtype, axis].append(
                    Kept(functools.partial(bs.quantize, x, form, axis, "rceil", q.global_scale, q))
                )
        times = race({**contenders, "read": [memory().sum]}, "cpu", 7)
        for (dtype, _), calls in contenders.items():
            check(calls[-1].result, inputs[dtype][-1])
        bandwidth = memory().nbytes / times.pop("read")
        shares = (inputs[key[0]][0].nbytes / each / bandwidth for key, each in times.items())
        print(f"{form:12}", *(f"{share:16.0%}" for share in shares), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["row", "rows", "quantize", "threads"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    chosen = parser.parse_args().parts
    torch.manual_seed(0)
    print(device_name("cpu"))
    if "row" in chosen:
        one_row()
    if "rows" in chosen:
        many_rows()
    if "quantize" in chosen:
        quantizing()
    if "threads" in chosen:
        threads()


if __name__ == "__main__":
    main()
