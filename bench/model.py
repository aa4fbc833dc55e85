"""Times a Llama-8B-shaped model with random weights, under CUDA graphs, beside itself in BF16."""

import argparse
import copy
import functools
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

import blockscale as bs
from blockscale._timing import device_name, race

HIDDEN, INNER, HEADS, CACHED_HEADS, HEAD, VOCABULARY = 4096, 14336, 32, 8, 128, 128256


def rotated(x: Any, angles: Any) -> Any:
    first, second = x.chunk(2, -1)
    cos, sin = angles
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nn.Module):
    """As serving engines lay it out: one matrix for q, k and v, and one for gate and up."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(HIDDEN) for _ in range(2))
        self.qkv = nn.Linear(HIDDEN, (HEADS + 2 * CACHED_HEADS) * HEAD, bias=False)
        self.out = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.gate_up = nn.Linear(HIDDEN, 2 * INNER, bias=False)
        self.down = nn.Linear(INNER, HIDDEN, bias=False)

    def forward(self, x: Any, angles: Any, keys: Any, values: Any) -> Any:
        """The tokens are the last of the cache."""
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        q, k, v = heads.split([HEADS, CACHED_HEADS, CACHED_HEADS], 1)
        count = x.shape[1]
        keys[:, :, -count:], values[:, :, -count:] = rotated(k, angles), v
        seen = functional.scaled_dot_product_attention(
            rotated(q, angles), keys, values, is_causal=count > 1, enable_gqa=True
        )
        x = x + self.out(seen.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


compiled_block = torch.compile(Block.forward, fullgraph=True, dynamic=False)


class Model(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.norm = nn.RMSNorm(HIDDEN)
        self.head = nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def predict(self, ids: Any, angles: Any, cache: Any, logits: Any) -> None:
        x = self.embedding(ids)
        for block, (keys, values) in zip(self.blocks, cache, strict=True):
            x = compiled_block(block, x, angles, keys, values)
        logits.copy_(self.head(self.norm(x[:, -1])))


class Phase(NamedTuple):
    batch: int
    tokens: int
    context: int
    recipes: list[tuple[str, str | None]]


PHASES = {
    "decode": Phase(1, 1, 512, [("mxfp4", None), ("nvfp4", None), ("mxfp8", None)]),
    "decode16": Phase(16, 1, 512, [("mxfp4", None)]),
    "prefill": Phase(1, 4096, 4096, [("mxfp8", "mxfp8"), ("mxfp4", "mxfp8")]),
}


def emulated(plain: Model, quantized: Model, activations: str | None) -> Model:
    """PyTorch's own layers, with the values that the quantized ones multiply."""

    def round_input(_module: Any, inputs: Any) -> Any:
        return bs.quantize(inputs[0], str(activations)).dequantize("bfloat16")

    model = copy.deepcopy(plain)
    for name, layer in quantized.named_modules():
        if isinstance(layer, bs.torch.Linear):
            model.get_submodule(name).weight.data = layer.weight.dequantize("bfloat16")
            if activations:
                model.get_submodule(name).register_forward_pre_hook(round_input)
    return model


def time_phase(name: str, plain: Model) -> None:
    batch, tokens, context, recipes = PHASES[name]
    ids = torch.randint(VOCABULARY, (batch, tokens)).cuda()
    turns = (
        torch.arange(context - tokens, context).float()[:, None]
        * 5e5 ** -torch.linspace(0, 1, HEAD // 2).float()
    )
    angles = torch.stack([turns.cos(), turns.sin()]).bfloat16().cuda()
    cache = [
        [torch.randn(batch, CACHED_HEADS, context, HEAD, device="cuda") for _ in range(2)]
        for _ in plain.blocks
    ]
    for weights, activations in recipes:
        model = copy.deepcopy(plain)
        bs.torch.quantize_(model, weights, activations)
        logits = torch.full((3, batch, VOCABULARY), torch.nan, device="cuda")
        contenders = {
            key: [functools.partial(each.predict, ids, angles, cache, out)]
            * (4 if tokens == 1 else 1)
            for key, each, out in (("plain", plain, logits[0]), ("ours", model, logits[1]))
        }
        dense, ours = race(contenders, "cuda", rounds=7).values()
        with torch.compiler.set_stance("force_eager"):
            emulated(plain, model, activations).predict(ids, angles, cache, logits[2])
        error, cost = (float((logits[at] - logits[2]).norm() / logits[2].norm()) for at in (1, 0))
        # Quantized inputs turn small differences into whole steps.
        if not error < (0.1 if activations else 0.03):
            raise SystemExit(f"{weights} is wrong: its logits are {error:.1%} off their emulation")
        rates = f"{batch * tokens / dense:10.0f}{batch * tokens / ours:10.0f}{dense / ours:9.2f}x"
        print(
            f"{name:10}{activations or 'bfloat16':>12}{weights:>8}{rates}{error:10.1%}{cost:8.1%}",
            flush=True,
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=list(PHASES))
    parser.add_argument("--layers", type=int, default=32)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("The measurements need a GPU.")
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    torch._dynamo.config.recompile_limit = 32
    with torch.device("cuda"):
        plain = Model(options.layers)
    print(f"{device_name('cuda')}. Tokens a second, and how far the logits are from emulation.")
    print(
        f"{'':10}{'activations':>12}{'weights':>8}{'BF16':>10}{'ours':>10}{'speed-up':>10}{'ours':>10}{'BF16':>8}"
    )
    for name in options.phases:
        time_phase(name, plain)


if __name__ == "__main__":
    main()
