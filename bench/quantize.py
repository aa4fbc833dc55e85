"""Times quantize and dequantize beside a plain copy, in bytes read plus written."""

import argparse
import functools
import itertools
from typing import Any

import torch

import blockscale as bs
from blockscale._timing import Kept, default_device, device_name, race

COLUMNS = ("quantize", "quantize across", "dequantize", "dequantize across")


def check(q: bs.Tensor, x: Any, restored: Any = None) -> None:
    """A corner of `x` quantized, and then dequantized, against the reference engine on the CPU."""
    corner, source = q[-64:, -64:], x[-64:, -64:].cpu()
    given = None if q.global_scale is None else float(q.global_scale)
    wanted = bs.quantize(source, q.format, q.axis, global_scale=given, engine="reference")
    pairs = [(corner.data, wanted.data), (corner.scales, wanted.scales)]
    if restored is not None:
        pairs.append((restored[-64:, -64:], wanted.dequantize("bfloat16", engine="reference")))
    if not all(torch.equal(have.cpu(), want) for have, want in pairs):
        raise SystemExit(f"{q.format} along axis {q.axis} is wrong")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device())
    device = parser.parse_args().device
    size = 8192 if device == "cuda" else 4096
    inputs = [torch.randn(size, size, device=device).bfloat16() for _ in range(2)]
    spare = torch.empty_like(inputs[0])
    copy = race({"copy": [functools.partial(spare.copy_, x) for x in inputs]}, device)["copy"]
    print(f"\n{device_name(device)}; {size} x {size} BF16")
    print(f"A copy moves {2e-9 * spare.nbytes / copy:.0f} GB/s")
    print(f"{'GB/s':12}", *(f"{name:>18}" for name in COLUMNS))
    for form in bs.FORMATS:
        given = 2.0**-8 if form == "nvfp4" else None
        calls: list[list[Kept]] = [[] for _ in COLUMNS]
        for axis, x in itertools.product((1, 0), inputs):
            q = bs.quantize(x, form, axis, global_scale=given)
            calls[1 - axis].append(
                Kept(functools.partial(bs.quantize, x, form, axis, "rceil", q.global_scale, q))
            )
            calls[3 - axis].append(Kept(functools.partial(q.dequantize, "bfloat16")))
        times = race({name: 4 * own for name, own in zip(COLUMNS, calls, strict=True)}, device, 5)
        for across, (at, x) in itertools.product((0, 1), enumerate(inputs)):
            check(calls[across][at].result, x, calls[2 + across][at].result)
        moved = 1e-9 * (spare.nbytes + q.nbytes)
        print(f"{form:12}", *(f"{moved / seconds:18.0f}" for seconds in times.values()))
    searches = [Kept(functools.partial(bs.quantize, x, "nvfp4")) for x in inputs]
    swizzles = [
        Kept(functools.partial(bs.quantize, x, "mxfp8", scale_layout="swizzled")) for x in inputs
    ]
    times = race({"search": 4 * searches, "swizzle": 4 * swizzles}, device, 5)
    check(searches[0].result, inputs[0])
    swizzled = swizzles[0].result
    if not torch.equal(swizzled.dequantize(), bs.quantize(inputs[0], "mxfp8").dequantize()):
        raise SystemExit("mxfp8 with swizzled scales is wrong")
    print(f"NVFP4 that finds its global scale, and so reads twice: {times['search'] * 1e6:.0f} us")
    moved = 1e-9 * (spare.nbytes + swizzled.nbytes)
    print(f"MXFP8 with swizzled scales: {moved / times['swizzle']:.0f} GB/s")


if __name__ == "__main__":
    main()
