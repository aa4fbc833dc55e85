"""Quantizes a real model's weights in every format, and multiplies them on each device.

Needs: pip install torch safetensors huggingface_hub
"""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import blockscale as bs


def load_weights(model: str) -> list[Any]:
    """The weights of the linear layers, as [N, K]."""
    path = model
    if not Path(model).is_file():
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(model, "model.safetensors")
    weights = [
        w.T if ".c_" in name else w  # GPT-2's Conv1D layers store [K, N].
        for name, w in load_file(path).items()
        if w.ndim == 2 and ("proj" in name or ".c_" in name)
    ]
    if not weights:
        raise SystemExit(f"{model} has no linear layers under the names of Llama or GPT-2")
    return [w.to(torch.bfloat16).contiguous() for w in weights]


def seconds_of(layers: list[tuple[Any, Any]], multiply: Any, device: str) -> float:
    """The best of three passes over all layers."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        for x, w in layers:
            multiply(x, w)
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def relative_error(pairs: list[tuple[Any, Any]]) -> float:
    error = sum(float((got.double() - want.double()).square().sum()) for got, want in pairs)
    return math.sqrt(error / sum(float(want.double().square().sum()) for _, want in pairs))


def report(weights: list[Any], device: str, tokens: int) -> None:
    weights = [w.to(device) for w in weights]
    widths = {w.shape[1] for w in weights}
    inputs = {k: torch.randn(tokens, k, dtype=torch.bfloat16, device=device) for k in widths}
    layers = [(inputs[w.shape[1]], w) for w in weights]
    operations = 2e-9 * tokens * sum(w.numel() for w in weights)
    print(f"\n{device}: {len(weights)} layers, {tokens} tokens of random BF16 activations")
    print(f"{'weights':12} {'weight error':>12} {'matmul error':>12} {'GFLOP/s':>9}  route")
    rate = operations / seconds_of(layers, torch.nn.functional.linear, device)
    print(f"{'bfloat16':12} {'':25} {rate:9.0f}  PyTorch")
    for form in bs.FORMATS:
        quantized = [(x, bs.prepare(bs.quantize(w, form))) for x, w in layers]
        values = [q.dequantize() for _, q in quantized]
        with bs.record_plans() as plans:
            results = [bs.linear(x, q)[:16].clone() for x, q in quantized]
        exact = [x[:16].double() @ w.double().T for (x, _), w in zip(layers, values, strict=True)]
        weight_error = relative_error(list(zip(values, weights, strict=True)))
        matmul_error = relative_error(list(zip(results, exact, strict=True)))
        rate = operations / seconds_of(quantized, bs.linear, device)
        print(
            f"{form:12} {weight_error:12.2e} {matmul_error:12.2e} {rate:9.0f}  {plans[0].steps[0]}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M",
        help="a Hugging Face name or a safetensors file",
    )
    parser.add_argument("--tokens", type=int, help="default: 512 on the CPU, 32768 on a GPU")
    options = parser.parse_args()
    weights = load_weights(options.model)
    print("Weight error is what quantizing costs. Matmul error is against the float64 product of")
    print("the quantized weights; rounding to BF16 alone gives 1.66e-03.")
    report(weights, "cpu", options.tokens or 512)
    if bs.cuda_device_count() > 0 and torch.cuda.is_available():
        report(weights, "cuda", options.tokens or 32768)


if __name__ == "__main__":
    main()
