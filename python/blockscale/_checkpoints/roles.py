"""What a matrix is to its model, as far as its name and the shapes tell."""

import re
from collections.abc import Mapping
from typing import Any

from .entries import Entry

# A tied head is not in the checkpoint, so those that transformers ties are all named here.
HEADS = (
    "lm_head|head|decoder|proj_out|embed_out|output_projection|generator_lm_head|vocab_projector"
)
_HEAD = re.compile(rf"(^|\.)({HEADS})\.weight$|^output\.weight$")
_TABLE = re.compile(r"(^|\.)(\w*(embed|embd)\w*|wte|wpe|shared|relative_attention_bias)\.weight$")
_ROUTER = re.compile(r"(^|\.)(router(\.\w+)?|gate|shared_expert_gate|ffn_gate_inp)\.weight$")
_IN_A_LAYER = re.compile(r"(^|\.)\d+\.")
EXPERTS = re.compile(r"(.*\bexperts)\.(gate_up_proj|down_proj)(\.weight)?")
ONE_EXPERT = re.compile(r"\bexperts\.\d+\.")


def role_of(name: str, shape: tuple[int, ...], config: Mapping[str, Any]) -> str | None:
    """None for an ordinary layer."""
    is_outside = not _IN_A_LAYER.search(name)
    if is_outside and _HEAD.search(name):
        return "a head"
    if _TABLE.search(name) or (is_outside and shape[0] == config.get("vocab_size")):
        return "an embedding"
    return "a router" if _ROUTER.search(name) else None


def has_inputs_first(experts: str, entries: Mapping[str, Entry]) -> bool:
    """Whether plain stacks are [E, K, N]. No pair of shapes fits both ways."""
    gate_up, down = (entries.get(f"{experts}.{name}") for name in ("gate_up_proj", "down_proj"))
    if gate_up is None or down is None or down.like.ndim != 3:
        return False
    count, inner, hidden = down.like.shape
    return bool(gate_up.like.shape == (count, hidden, 2 * inner))


def plain_name(name: str) -> str:
    """A stack of experts is a parameter of its own, not a layer's weight."""
    return name.removesuffix(".weight") if EXPERTS.fullmatch(name) else name


def plain_bias_name(name: str) -> str:
    layer = name.removesuffix(".bias")
    return f"{layer}_bias" if layer != name and EXPERTS.fullmatch(layer) else name
