"""Times random problems beside dequantizing them and calling PyTorch's dense matmul."""

import argparse
import functools
import json
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

import blockscale as bs
from blockscale._timing import Call, Kept, default_device, device_name, race
from matmul import PLAIN, real

# The most products of a problem, and the most rows of its operands.
LIMITS = {"cuda": (1e11, 8192), "cpu": (2e9, 4096)}


class Operand(NamedTuple):
    """Layouts: blocks and memory along K ("k", "prepared"), both along the rows ("rows"), memory
    alone along the rows ("strided"), and 128x128 blocks with FP32 scales ("squares")."""

    form: str
    layout: str

    def __str__(self) -> str:
        return f"{self.form}/{self.layout}"

    def make(self, shape: tuple[int, ...], device: str) -> Any:
        values = torch.randn(shape, device=device) * shape[-1] ** -0.25
        if self.form in PLAIN:
            plain = values.to(getattr(torch, self.form))
            return plain if self.layout == "k" else plain.mT.contiguous().mT
        if self.layout == "squares":
            counts = (*shape[:-2], *(-(-extent // 128) for extent in shape[-2:]))
            scales = torch.rand(counts, device=device) + 0.5
            return bs.Tensor(values.to(torch.float8_e4m3fn), scales, self.form, block=(128, 128))
        q = bs.quantize(values, self.form, -2 if self.layout == "rows" else -1)
        if self.layout == "strided":
            return bs.Tensor(q.data.mT.contiguous().mT, q.scales, self.form)
        return bs.prepare(q) if self.layout == "prepared" else q


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    out: str

    def __str__(self) -> str:
        return f"{self.batch} x {self.m},{self.n},{self.k} {self.a} x {self.b} -> {self.out}"


def random_operand(dice: random.Random, usual: list[str]) -> Operand:
    layout = dice.choice([*usual * 3, "rows", "rows", "strided", "squares"])
    forms = {"strided": ["mxfp8_e4m3", "mxfp8_e5m2", "mxint8"], "squares": ["mxfp8_e4m3"]}
    return Operand(dice.choice(forms.get(layout, [*bs.FORMATS, "mxfp4", "mxfp8_e4m3"])), layout)


def random_problem(dice: random.Random, device: str) -> Problem:
    most_products, most_rows = LIMITS[device]

    def extent(most: int, is_blocked: bool) -> int:
        size: int = round(most ** dice.random() ** 0.6)
        multiple = 32 if is_blocked else dice.choice([1, 1, 8, 64])
        return -(-size // multiple) * multiple

    out = dice.choice([*PLAIN, "bfloat16", "bfloat16", "bfloat16", "float8_e4m3fn", "mxfp8_e4m3"])
    a, b = random_operand(dice, ["k", "k"]), random_operand(dice, ["k", "prepared"])
    if dice.random() < 0.5:
        a = Operand(out if out in PLAIN else "bfloat16", dice.choice(["k", "k", "k", "strided"]))
    blocks_k = any(
        each.form not in PLAIN and each.layout not in ("rows", "squares") for each in (a, b)
    )
    while True:
        batch = dice.choice([1, 1, 1, 1, round(64 ** dice.random())])
        m = extent(most_rows, a.layout == "rows")
        n = extent(most_rows, b.layout == "rows" or out in bs.FORMATS)
        k = extent(16 * most_rows, blocks_k)
        if batch * max(m, 64) * max(n, 64) * max(k, 64) <= most_products:
            return Problem(batch, m, n, k, a, b, out)


@functools.cache
def dense_type(out: str, device: str) -> Any:
    """The result's type, or else BF16. A CPU with no instructions for that is faster in FP32."""
    name = out if out in PLAIN else "bfloat16"
    flag = {"bfloat16": "bf16", "float16": "avx512_fp16"}.get(name, "")
    is_native = device == "cuda" or flag in Path("/proc/cpuinfo").read_text()
    return getattr(torch, name if is_native else "float32")


def dense_product(a: Any, b: Any, out: str, dtype: Any) -> Any:
    def widened(operand: Any) -> Any:
        if not isinstance(operand, bs.Tensor):
            return operand.to(dtype)
        if operand.data.stride(-1) == 1:
            return operand.dequantize(dtype)
        return operand.mT.dequantize(dtype).mT

    sums = widened(a) @ widened(b)
    return bs.quantize(sums, out) if out in bs.FORMATS else sums.to(getattr(torch, out))


def without_python(call: Call, device: str) -> Call:
    """On the CPU, the same native calls with no checks or allocations of ours round them."""
    if device == "cuda":
        return call  # A CUDA graph replays it.
    steps: list[Call] = []
    kept = []
    run, empty = bs.Plan.run, torch.empty
    multiply, convert = torch.Tensor.__matmul__, torch.Tensor.to

    def note_plan(plan: bs.Plan, kind: Any, addresses: list[int]) -> None:
        workspace = torch.empty(plan.workspace_size, dtype=torch.uint8)
        steps.append(functools.partial(plan._core.run, list(addresses), workspace.data_ptr(), 0))
        run(plan, kind, addresses)

    def note_product(a: Any, b: Any) -> Any:
        steps.append(functools.partial(torch.matmul, a, b, out=(sums := multiply(a, b))))
        return sums

    def note_conversion(values: Any, dtype: Any) -> Any:
        if (converted := convert(values, dtype)) is not values:
            steps.append(functools.partial(converted.copy_, values))
        return converted

    def keep(*extents: Any, **options: Any) -> Any:
        kept.append(empty(*extents, **options))
        return kept[-1]

    with (
        mock.patch.object(bs.Plan, "run", note_plan),
        mock.patch.object(torch.Tensor, "__matmul__", note_product),
        mock.patch.object(torch.Tensor, "to", note_conversion),
        mock.patch.object(torch, "empty", keep),
        bs.record_plans(),
    ):
        result = call()
    return lambda: ([step() for step in steps], result, kept)[1]


def eager_seconds(calls: Mapping[str, Call], repeats: int, wait: Callable[[], Any]) -> list[float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(5):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            wait()
            times[name].append((time.perf_counter() - start) / repeats)
    return [statistics.median(each) for each in times.values()]


def check(problem: Problem, result: Any, exact: Any) -> None:
    error = float((real(result) - exact).abs().max() / exact.abs().max())
    if not error < (2**-7 if problem.out in PLAIN else 2**-3):
        raise SystemExit(
            f"{problem} is wrong: its largest error is {error:.1e} of the largest result"
        )


def measure(problem: Problem, device: str) -> dict[str, Any]:
    batch = (problem.batch,) * (problem.batch > 1)
    a = problem.a.make((*batch, problem.m, problem.k), device)
    b = problem.b.make((*batch, problem.n, problem.k), device).mT
    dtype = dense_type(problem.out, device)
    calls = {
        "dense": Kept(functools.partial(dense_product, a, b, problem.out, dtype)),
        "ours": Kept(functools.partial(bs.matmul, a, b, out_dtype=problem.out)),
    }
    with bs.record_plans() as plans:
        calls["ours"]()
    exact = real(a) @ real(b)

    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    repeats = min(math.ceil(2e-3 / max(eager_seconds(calls, 1, wait))), 20)
    calls["ours"].poison()
    eager = eager_seconds(calls, repeats, wait)
    replays = {name: Kept(without_python(kept.call, device)) for name, kept in calls.items()}
    native = race({name: [call] * repeats for name, call in replays.items()}, device, 5)
    for timed in (calls["ours"], replays["ours"]):
        check(problem, timed.result, exact)
    return {
        "problem": str(problem),
        "route": "; ".join(plans[0].steps).removeprefix("matmul: "),
        "microseconds": 1e6 * native["ours"],
        "C++": native["dense"] / native["ours"],
        "Python": eager[0] / eager[1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=LIMITS, default=default_device())
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--worst", type=int, default=10, help="how many to list")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    dice = random.Random(options.seed)
    torch.manual_seed(options.seed)
    problems = [random_problem(dice, options.device) for _ in range(options.count)]
    rows = [measure(problem, options.device) for problem in problems]
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))

    print(f"{device_name(options.device)}: speed-up over dequantizing and a dense matmul")
    print(
        f"{'':8}{'least':>8}{'5%':>8}{'25%':>8}{'median':>8}{'75%':>8}{'most':>8}{'below 0.9':>11}"
    )
    for way in ("C++", "Python"):
        ratios = sorted(row[way] for row in rows)
        cells = (
            f"{ratios[round(share * (len(ratios) - 1))]:8.2f}"
            for share in (0, 0.05, 0.25, 0.5, 0.75, 1)
        )
        print(f"{way:8}{''.join(cells)}{sum(ratio < 0.9 for ratio in ratios):11}")
    for row in sorted(rows, key=lambda row: min(row["C++"], row["Python"]))[: options.worst]:
        print("{C++:5.2f} {Python:5.2f} {microseconds:9.1f} us  {problem}: {route}".format(**row))


if __name__ == "__main__":
    main()
