"""Hopper's fold on ordinary, hostile and real data: its fast share, and its time beside the BF16
route's on the same input. Run it with PYTHONPATH=python:tests/python."""

import argparse
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import blockscale as bs
import hostile
import oracle
from blockscale._timing import Kept, device_name, race

FORMATS = ("mxfp8_e4m3", "mxfp4")
# Hostile operands are this many rows, repeated.
PERIOD = 512


def measure(a: bs.Tensor, w: bs.Tensor) -> str:
    out = torch.full((len(a), len(w)), torch.nan, dtype=torch.bfloat16, device="cuda")
    call = functools.partial(bs.linear, a, bs.prepare(w), out=out)
    exact = functools.partial(call, exact=True, out=torch.empty_like(out))
    # The setting is read when a plan is built, and the two calls have different plans.
    for route, first_call in (("widened", exact), ("fold", call)):
        os.environ["BLOCKSCALE_CUDA_ROUTE"] = route
        first_call()
    times = race({"exact": [exact], "fold": [Kept(call)]}, "cuda", 3)
    rows = slice(PERIOD // 2 - 8, PERIOD // 2 + 8)
    oracle.assert_element_bound(
        out[rows, :256], oracle.real(a[rows]), oracle.real(w[:256]).T, 2**-5
    )
    with bs.record_plans() as plans:
        call()
    ratio = times["fold"] / times["exact"]
    return f"{plans[0].fast_share:10.1%}{times['fold'] * 1e6:8.0f}{ratio:7.2f}x"


def synthetic(size: int) -> None:
    rng = np.random.default_rng(0)
    print(f"\nM = N = K = {size}. For MXFP8 and then MXFP4 weights:")
    print("fast share, microseconds, and that time over the BF16 route's")
    normal = torch.randn(size, size, device="cuda")
    for name in oracle.FAMILIES:
        a = bs.quantize(torch.from_numpy(oracle.family(name, (size, size), rng)).cuda(), "mxfp8")
        print(f"{name:32}" + "".join(measure(a, bs.quantize(normal, form)) for form in FORMATS))

    def repeated(side: tuple[Any, Any], form: str) -> bs.Tensor:
        arrays = hostile.encoded(*side, form)
        data, scales = (torch.from_numpy(x).cuda().repeat(size // PERIOD, 1) for x in arrays)
        return bs.Tensor(data, scales, form)

    for name, build in hostile.CASES.items():
        tokens, weights = build(PERIOD, PERIOD, size, rng)
        a = repeated(tokens, FORMATS[0])
        print(f"{name:32}" + "".join(measure(a, repeated(weights, form)) for form in FORMATS))


def model_layers(name: str, every: int) -> Iterator[tuple[str, bs.Tensor]]:
    """The quantized inputs and weights of a model's linear layers as it reads these docs."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    text = "".join(page.read_text() for page in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :1024]
    seen = []
    for index, block in list(enumerate(model.model.layers))[::every]:
        # The other layers read the same inputs as one of these.
        for part in ("self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.down_proj"):
            block.get_submodule(part).register_forward_pre_hook(
                lambda layer, x, key=f"{index}.{part}": seen.append((key, x[0][0], layer.weight))
            )
    with torch.no_grad():
        model(tokens)
    for key, x, w in seen:
        yield f"{key}:x", bs.quantize(x, FORMATS[0])
        yield from ((f"{key}:{form}", bs.quantize(w, form)) for form in FORMATS)


def real(layers: dict[str, tuple[Any, Any, str]]) -> None:
    tensors = {key: bs.Tensor(*parts).to("cuda") for key, parts in layers.items()}
    names = [key.removesuffix(":x") for key in tensors if key.endswith(":x")]
    print(f"\n{len(names)} real layers")
    for form in FORMATS:
        shares, sizes, errors = [], [], []
        for name in names:
            a, w = tensors[f"{name}:x"], tensors[f"{name}:{form}"]
            with bs.record_plans() as plans:
                result = bs.linear(a, bs.prepare(w), out_dtype="bfloat16")
            oracle.assert_element_bound(result, oracle.real(a), oracle.real(w).T, 2**-5)
            exact = a.dequantize().double() @ w.dequantize().double().T
            errors.append(float((result - exact).norm() / (exact.bfloat16() - exact).norm()))
            shares.append(plans[0].fast_share or 0)
            sizes.append(np.prod(w.shape))
        print(
            f"{form}: fast share {np.average(shares, weights=sizes):.1%}, least {min(shares):.1%};",
            end=" ",
        )
        print(f"RMS error at most {max(errors):.3f}x that of correct rounding")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096, help=f"a multiple of {PERIOD}")
    parser.add_argument("--model", help="a Llama-style model to take real layers from")
    parser.add_argument("--every", type=int, default=1, help="take every nth of its blocks")
    parser.add_argument("--layers", type=Path, help="written with --model, and read without")
    options = parser.parse_args()
    layers = {}
    if options.model:
        found = model_layers(options.model, options.every)
        layers = {key: (q.data, q.scales, q.format) for key, q in found}
        if options.layers:
            torch.save(layers, options.layers)
    elif options.layers:
        layers = torch.load(options.layers)
    if not torch.cuda.is_available():
        raise SystemExit("The measurements need a Hopper GPU.")
    print(device_name("cuda"))
    synthetic(options.size)
    if layers:
        real(layers)


if __name__ == "__main__":
    main()
