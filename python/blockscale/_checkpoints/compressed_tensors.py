"""Writing the layout of the compressed-tensors package, which vLLM and transformers read."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array
from .._core import Error
from .._tensor import Tensor
from . import extension
from .entries import Entry, json_object
from .roles import HEADS, ONE_EXPERT, role_of

METADATA_KEY = "blockscale"


class _Scheme(NamedTuple):
    name: str
    suffix: str = "_packed"
    codes: str = "uint8"
    scales: str = "uint8"
    strategy: str = "group"


_SCHEMES = {
    "mxfp4": _Scheme("mxfp4-pack-quantized"),
    "mxfp6_e2m3": _Scheme("mxfp6-pack-quantized"),
    "mxfp8_e4m3": _Scheme("mxfp8-quantized", "", "float8_e4m3fn"),
    "nvfp4": _Scheme("nvfp4-pack-quantized", scales="float8_e4m3fn", strategy="tensor_group"),
}


def _reciprocal(value: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.float32(1) / value)


def can_hold(tensor: Tensor) -> bool:
    form, factor = tensor._form, tensor.global_scale
    if form.has_global_scale and (
        factor is None or factor.ndim or not 2.0**-126 <= factor <= 2.0**126
    ):
        return False
    return (
        form.name in _SCHEMES
        and tensor.axis == tensor.ndim - 1 > 0
        and tensor.block == (*(1,) * tensor.axis, form.block_size)
        and tensor.shape[-1] % form.block_size == 0
        and 0 not in tensor.shape
        and tensor.scales.dtype == np.uint8
    )


def parts_of(tensor: Tensor) -> dict[str, Array]:
    """By their suffixes."""
    scheme, tensor = _SCHEMES[tensor.format], tensor.unswizzled()
    parts = {
        scheme.suffix: tensor.data.view(scheme.codes),
        "_scale": tensor.scales.view(scheme.scales),
    }
    if tensor.global_scale is not None:
        parts["_global_scale"] = _reciprocal(tensor.global_scale).reshape(1)
    return parts


def metadata_for(factors: Mapping[str, Array]) -> str:
    """A reciprocal's reciprocal may be another number. The text's length is that of the names."""
    bits = {name: f"{int(value.view(np.uint32)):08x}" for name, value in factors.items()}
    return json.dumps({"version": extension.VERSION, "global_scales": bits})


def exact_factors(metadata: Mapping[str, str]) -> dict[str, Array]:
    if METADATA_KEY not in metadata:
        return {}
    fields = json_object(metadata[METADATA_KEY], f"its {METADATA_KEY} metadata")
    extension.check_version(fields)
    bits = fields.get("global_scales")
    if not isinstance(bits, dict) or not all(
        re.fullmatch("[0-9a-f]{8}", str(text)) for text in bits.values()
    ):
        raise Error(f"its {METADATA_KEY} metadata has no valid global_scales")
    return {
        name: np.array(int(str(text), 16), np.uint32).view(np.float32)
        for name, text in bits.items()
    }


def factor_from(divisor: Array, exact: Array | None) -> Array:
    if exact is not None and not np.array_equal(_reciprocal(exact), divisor):
        raise Error(f"its global scale is {divisor}, but the metadata's is 1 / {exact}")
    return _reciprocal(divisor) if exact is None else exact


def refused_config() -> dict[str, Any]:
    """Loaders that do not know a method pass over it, and leave the weights random. This one they
    know, and they refuse its format."""
    return {
        "quant_method": "compressed-tensors",
        "format": "blockscale",
        "quantization_status": "compressed",
        "config_groups": {"blockscale": {"targets": ["Linear"], "format": "blockscale"}},
    }


def _others_read(layer: str, like: Tensor, config: Mapping[str, Any]) -> bool:
    """They take linear layers alone, and transformers drops an expert's global scale."""
    return (
        like.ndim == 2
        and can_hold(like)
        and role_of(f"{layer}.weight", like.shape, config) in (None, "a head")
        and not (like.global_scale is not None and ONE_EXPERT.search(layer))
    )


def config_for(entries: Mapping[str, Entry], config: Mapping[str, Any]) -> dict[str, Any]:
    """The quantization_config of config.json."""
    layers = {
        name.removesuffix(".weight"): entry.like
        for name, entry in entries.items()
        if name.endswith(".weight")
    }
    tensors = {layer: like for layer, like in layers.items() if isinstance(like, Tensor)}
    if not all(_others_read(layer, like, config) for layer, like in tensors.items()):
        return refused_config()
    forms = {like.format: like._form for like in tensors.values()}
    groups: dict[str, Any] = {}
    for form in forms.values():
        scheme = _SCHEMES[form.name]
        own = [layer for layer, like in tensors.items() if like.format == form.name]
        groups[f"group_{len(groups)}"] = {
            "format": scheme.name,
            "targets": ["Linear"] if len(forms) == 1 else own,
            "input_activations": None,
            "weights": {
                "type": "float",
                "num_bits": form.bits,
                "group_size": form.block_size,
                "strategy": scheme.strategy,
                "symmetric": True,
                "dynamic": False,
                "scale_dtype": f"torch.{scheme.scales}",
            },
        }
    plain = {layer for layer, like in layers.items() if layer not in tensors and like.ndim == 2}
    # Tied heads are not in the checkpoint, and loaders rename routers.
    leaves = {layer.rpartition(".")[2] for layer in tensors}
    leaves |= {"lm_head"} if "embed_out" in leaves else set()
    unlisted = [name for name in (*HEADS.split("|"), "router") if name not in leaves]
    return {
        "quant_method": "compressed-tensors",
        "format": groups["group_0"]["format"] if len(groups) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [*sorted(plain), rf"re:(.*\.)?({'|'.join(unlisted)})$"],
    }
