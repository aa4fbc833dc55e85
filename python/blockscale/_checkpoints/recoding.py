"""What quantizing or dequantizing a checkpoint makes of its entries. Nothing is read yet."""

import re
from collections.abc import Iterator

import numpy as np

from .._arrays import Array
from .._core import Error
from .._formats import Format
from .._layout import replaced
from .._patterns import NamePatterns
from .._quantize import quantize
from .._tensor import Tensor
from .entries import Entry, fault, hollow, row_slices
from .layouts import GPT_OSS, is_activation_scale
from .opening import Checkpoint
from .roles import EXPERTS, has_inputs_first, plain_bias_name, plain_name, role_of

_WIDE = ("float32", "float16", "bfloat16")
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt")


def _is_gpt_oss(checkpoint: Checkpoint, experts: str) -> bool:
    """transformers keeps that model's experts as [E, K, N] unless they are quantized."""
    kind = checkpoint.config.fields.get("model_type")
    return kind == "gpt_oss" if kind else f"{experts}.gate_up_proj_bias" in checkpoint.entries


def _require_known_scheme(checkpoint: Checkpoint) -> None:
    entries = checkpoint.entries
    for name, entry in entries.items():
        if name.endswith((".pre_quant_scale", ".qweight")):
            raise fault(entry.file, name, "belongs to a scheme that is more than block scales")
    if (
        checkpoint.path.is_dir()
        and checkpoint.config.quantization
        and not any(isinstance(each.like, Tensor) for each in entries.values())
    ):
        raise Error(f"{checkpoint.config.file}: the model is quantized, but not with block scales")


def _quantized(entry: Entry, form: Format, rule: str, axis: int, swaps: bool) -> Entry:
    def oriented(array: Array) -> Array:
        return array.swapaxes(-1, -2) if swaps else array

    shape = oriented(entry.like).shape
    data = hollow(replaced(shape, axis, shape[axis] * form.bits // 8), np.uint8)
    scales = hollow(replaced(shape, axis, shape[axis] // form.block_size), np.uint8)
    like = Tensor(data, scales, form.name, axis, 1 if form.has_global_scale else None)
    return Entry(
        like, lambda: [quantize(oriented(entry.read()), form.name, axis, rule)], entry.file
    )


def quantized(
    checkpoint: Checkpoint, form: Format, rule: str, skip: NamePatterns, include: NamePatterns
) -> tuple[dict[str, Entry], dict[str, str]]:
    """The new entries, and why each other matrix stays as it is."""
    _require_known_scheme(checkpoint)
    skip.require_use("--skip", list(checkpoint.entries))
    include.require_use("--include", list(checkpoint.entries))
    has_conv1d = checkpoint.config.fields.get("model_type") in _CONV1D_MODELS
    entries, kept = {}, {}
    for name, entry in checkpoint.entries.items():
        entries[name], like = entry, entry.like
        if like.ndim < 2:
            continue
        experts = EXPERTS.fullmatch(name) if like.ndim == 3 else None
        swaps = experts is not None and not experts[3] and _is_gpt_oss(checkpoint, experts[1])
        axis = 0 if has_conv1d and re.search(r"\.(c_\w+|q_attn)\.weight$", name) else like.ndim - 1
        inputs = like.shape[axis - swaps]
        new_name = name.removesuffix(".weight") + ".weight" if experts else name
        is_stack = like.ndim == 3 and re.search(r"_exps\.weight$|\bexperts\.", name)
        if isinstance(like, Tensor) or entry.layout:
            kept[name] = "it is quantized already"
        elif not new_name.endswith(".weight") or (like.ndim > 2 and not is_stack):
            kept[name] = "it is not a linear layer's weight"
        elif skip.match(name):
            kept[name] = "it is in --skip"
        elif role_of(name, like.shape, checkpoint.config.fields) and not include.match(name):
            kept[name] = "it is an embedding, a head or a router; see --include"
        elif experts and not swaps and has_inputs_first(experts[1], checkpoint.entries):
            kept[name] = "its experts are stored transposed"
        elif like.dtype.name not in _WIDE:
            kept[name] = f"it is {like.dtype}"
        elif like.size == 0:
            kept[name] = "it is empty"
        elif inputs % form.block_size:
            kept[name] = f"its {inputs} inputs are not whole blocks of {form.block_size}"
        elif new_name != name and new_name in checkpoint.entries:
            raise fault(entry.file, name, f"would take the name of {new_name!r}")
        else:
            del entries[name]
            entries[new_name] = _quantized(entry, form, rule, axis, swaps)
    if all(entry is checkpoint.entries.get(name) for name, entry in entries.items()):
        reason = next((f"; {name!r} stays, since {why}" for name, why in kept.items()), "")
        raise Error(f"{checkpoint.path}: it has nothing to quantize{reason}")
    return entries, kept


def _widened(name: str, entry: Entry, dtype: str, swaps: bool) -> Entry:
    def pieces() -> Iterator[Array]:
        for whole in entry.pieces():
            if isinstance(whole, Tensor):
                parts = (whole[rows] for rows in row_slices(whole.shape, whole.block[0]))
                values = ((part.mT if swaps else part).dequantize(dtype) for part in parts)
            else:
                values = (part.astype(dtype) for part in [whole])
            for piece in values:
                if dtype == "float16" and np.isinf(piece).any():
                    raise fault(entry.file, name, "has values beyond float16; choose another dtype")
                yield piece

    like = hollow(entry.like.shape, dtype)
    return Entry(like.swapaxes(-1, -2) if swaps else like, pieces, entry.file, entry.layout)


def dequantized(checkpoint: Checkpoint, dtype: str) -> dict[str, Entry]:
    """Under the names and in the shapes of the model before it was quantized."""
    _require_known_scheme(checkpoint)
    entries = {}
    for name, entry in checkpoint.entries.items():
        new_name = plain_name(name) if entry.layout else name
        weights = checkpoint.entries.get(name.removesuffix(".bias") + ".weight")
        if weights is not None and weights.layout and weights.like.ndim == 3:
            new_name = plain_bias_name(new_name)
        if new_name in entries or (new_name != name and new_name in checkpoint.entries):
            raise fault(entry.file, name, f"would take the name of {new_name!r}")
        if entry.layout:
            experts = EXPERTS.fullmatch(name) if new_name != name else None
            swaps = experts is not None and (
                entry.layout == GPT_OSS or _is_gpt_oss(checkpoint, experts[1])
            )
            entries[new_name] = _widened(name, entry, dtype, swaps and entry.like.ndim == 3)
        elif not is_activation_scale(name):
            entries[new_name] = entry
    return entries
