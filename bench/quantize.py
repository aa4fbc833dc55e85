"""Times quantize and dequantize beside a plain copy, in bytes read plus written."""

import argparse
import functools

import torch

import blockscale as bs
from timing import Call, default_device, device_name, race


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
    print(f"{'GB/s':12}{'quantize':>12}{'across rows':>12}{'dequantize':>12}")
    for form in bs.FORMATS:
        calls: dict[str, list[Call]] = {}
        for name, axis in (("along", 1), ("across", 0)):
            out = bs.quantize(inputs[0], form, axis)
            calls[name] = [functools.partial(bs.quantize, x, form, axis, out=out) for x in inputs]
        quantized = [bs.quantize(x, form) for x in inputs]
        calls["back"] = [functools.partial(q.dequantize, "bfloat16") for q in quantized]
        moved = 1e-9 * (spare.nbytes + quantized[0].nbytes)
        print(f"{form:12}" + "".join(f"{moved / t:12.0f}" for t in race(calls, device, 5).values()))


if __name__ == "__main__":
    main()
