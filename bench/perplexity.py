"""A language model's perplexity in each format and rule, beside torchao's emulation of the same."""

import argparse
import copy
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

import blockscale as bs
from blockscale._formats import format_named
from blockscale._timing import default_device
from blockscale.torch._torchao import ELEMENTS

WINDOW = 1024
PROMPT = "The capital of France is"


def rounded(values: Any, form: str, rule: str) -> Any:
    if form == "nvfp4":
        rows = values.flatten(0, -2).contiguous()
        theirs = NVFP4Tensor.to_nvfp4(rows, per_tensor_scale=rows.abs().max() / 2688)
    else:
        mode = ScaleCalculationMode(rule)
        theirs = MXTensor.to_mx(
            values.contiguous(), ELEMENTS[format_named("format", form).name], scaling_mode=mode
        )
    return theirs.dequantize(values.dtype).view(values.shape)


def emulated(plain: Any, layers: list[str], form: str, activations: str | None, rule: str) -> Any:
    model = copy.deepcopy(plain)
    for layer in map(model.get_submodule, layers):
        is_conv1d = not isinstance(layer, torch.nn.Linear)
        weight = rounded(layer.weight.data.T if is_conv1d else layer.weight.data, form, rule)
        layer.weight.data = weight.T if is_conv1d else weight
        if activations:
            layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], activations, rule))
    return model


def perplexity(model: Any, windows: Any) -> float:
    losses = [
        float(model(ids, labels=ids).loss) * len(ids)
        for ids in windows.split(8 if windows.is_cuda else 1)
    ]
    return math.exp(sum(losses) / len(windows))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--formats", nargs="+", default=bs.FORMATS, choices=bs.FORMATS)
    parser.add_argument("--rules", nargs="+", help="default: all that each format has")
    parser.add_argument("--activations", metavar="FORMAT")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    parser.add_argument("--device", default=default_device())
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32
    ).to(options.device)
    ids = tokenizer(options.text.read_text("utf-8"), return_tensors="pt", verbose=False).input_ids[
        0
    ]
    if len(ids) < WINDOW:
        raise SystemExit(f"{options.text} has fewer than {WINDOW} tokens")
    windows = ids.unfold(0, WINDOW, WINDOW)[: options.windows].to(options.device)
    prompt = tokenizer(PROMPT, return_tensors="pt").to(options.device)

    print(f"{options.model} in FP32 on {windows.numel()} tokens: {perplexity(plain, windows):.3f}")
    print(f"{'weights':12}{'rule':7}{'ours':>9}{'torchao':>9}{'apart':>8}")
    for form in options.formats:
        for rule in options.rules or format_named("format", form).rules:
            model = copy.deepcopy(plain)
            layers = bs.torch.quantize_(model, form, options.activations, rule).quantized
            ours, theirs = perplexity(model, windows), math.nan
            if form != "mxint8":
                theirs = perplexity(
                    emulated(plain, layers, form, options.activations, rule), windows
                )
            words = model.generate(**prompt, max_new_tokens=12, do_sample=False, pad_token_id=0)
            figures = f"{ours:9.3f}{theirs:9.3f}{ours / theirs - 1:8.2%}"
            print(f"{form:12}{rule:7}{figures}  {tokenizer.decode(words[0])!r}", flush=True)


if __name__ == "__main__":
    main()
