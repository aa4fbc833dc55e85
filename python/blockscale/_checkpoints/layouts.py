"""Finds the block-scaled weights among a safetensors checkpoint's arrays."""

import re
from collections.abc import Mapping

import numpy as np

from .._arrays import Array
from .._core import Error
from .._tensor import Tensor
from . import compressed_tensors, extension
from .entries import Entry, fault
from .model_config import ModelConfig
from .safetensors import Stored

GPT_OSS = "gpt-oss"

_FP8 = {"F8_E4M3": "mxfp8_e4m3", "F8_E5M2": "mxfp8_e5m2"}
_BYTES = ("U8", "I8", "F4")
_E8M0 = ("U8", "F8_E8M0")
_FLOATS = ("F32", "BF16", "F16")
# Arrays that mean nothing without a weight.
_PART = re.compile(
    r"weight_(packed|scale|scale_inv|scale_2|global_scale|codes|block_scale|factor)$"
)


def weight_name(stem: str) -> str:
    """Every Tensor is called <layer>.weight."""
    return stem if stem.rpartition(".")[2] == "weight" else stem.removesuffix("_weight") + ".weight"


def is_activation_scale(name: str) -> bool:
    """What calibration found for a layer's inputs or cache. The weights do not depend on it."""
    return re.search(r"\.(input|output|k|v|kv)_(global_scale|scale|zero_point)$", name) is not None


def _fp8_block(codes: Stored, scales: Stored, config: ModelConfig) -> tuple[int, ...]:
    shape, counts = codes.array.shape, scales.array.shape
    blocks: list[tuple[int, ...]] = [(1, 32), (32, 32), (128, 128)]
    if scales.type in _FLOATS:
        blocks += [(1, shape[-1]), shape[-2:]]
    for block in [config.block] if config.block else blocks:
        sizes = (1,) * (len(shape) - 2) + block
        if (
            len(sizes) == len(shape)
            and 0 not in sizes
            and counts == tuple(-(-n // size) for n, size in zip(shape, sizes, strict=True))
        ):
            return sizes
    expected = config.block or "32, 32x32 or 128x128"
    raise Error(f"it is {codes} with scales {scales}; expected blocks of {expected}")


def _fp8(codes: Stored, scales: Stored, config: ModelConfig) -> Tensor:
    if scales.type in _FLOATS:
        values, rank = scales.array.astype(np.float32, copy=False), codes.array.ndim
        if values.ndim < rank and (
            values.size == 1 or values.shape == codes.array.shape[: values.ndim]
        ):
            values = values.reshape(values.shape + (1,) * (rank - values.ndim))
        scales = scales._replace(array=values)
    elif scales.type not in _E8M0:
        raise Error(f"its scales are {scales}; expected E8M0 or a float type")
    return Tensor(
        codes.array, scales.array, _FP8[codes.type], block=_fp8_block(codes, scales, config)
    )


def _one_each(scale: Stored, shape: tuple[int, ...]) -> Array:
    """A global scale for the tensor, or for each of a stack's matrices."""
    if scale.type != "F32" or (scale.array.size != 1 and scale.array.shape != shape[:-2]):
        raise Error(f"its global scale is {scale}; expected one F32 for each matrix")
    return scale.array.reshape(() if scale.array.size == 1 else (*shape[:-2], 1, 1))


class _Finder:
    def __init__(
        self, stored: Mapping[str, Stored], exact: Mapping[str, Array], config: ModelConfig
    ) -> None:
        self._stored, self._exact, self._config = stored, exact, config
        self.used: set[str] = set()

    def _take(self, *names: str) -> tuple[str, Stored] | None:
        found = [name for name in dict.fromkeys(names) if name in self._stored]
        if len(found) > 1:
            raise Error(f"it is ambiguous, since there are both {found[0]!r} and {found[1]!r}")
        self.used.update(found)
        return (found[0], self._stored[found[0]]) if found else None

    def _need(self, *names: str) -> tuple[str, Stored]:
        if (found := self._take(*names)) is None:
            raise Error(f"{' or '.join(map(repr, names))} is missing")
        return found

    def find(self, name: str) -> tuple[str, Tensor, str] | None:
        """The name and layout of the Tensor that this array leads, if it does."""
        own = self._stored[name]
        if name.endswith("weight" + extension.FORMAT) and own.type == "U8":
            stem = name.removesuffix(extension.FORMAT)
            found = {suffix: self._take(stem + suffix) for suffix in extension.SUFFIXES}
            parts = {suffix: each[1].array for suffix, each in found.items() if each}
            return stem, extension.tensor_from(parts), "blockscale"
        if re.search("[._]blocks$", name) and own.type == "U8":
            return self._gpt_oss(name.removesuffix("blocks"))
        if name.endswith("weight_packed"):
            return self._weights(name.removesuffix("_packed"))
        is_narrow = own.type in (*_FP8, *_BYTES, "F8_E4M3FNUZ", "F8_E5M2FNUZ")
        if is_narrow and any(each in self._stored for each in _scale_names(name)):
            return self._weights(name)
        if own.type == "F4" or (
            is_narrow and name.endswith(".weight") and self._config.quantization
        ):
            raise Error(f"it is {own}, and its scales are missing")
        return None

    def _gpt_oss(self, prefix: str) -> tuple[str, Tensor, str]:
        (_, blocks), (_, scales) = self._need(prefix + "blocks"), self._need(prefix + "scales")
        if (
            blocks.array.shape != (*scales.array.shape, 16)
            or scales.array.ndim < 2
            or scales.type not in _E8M0
        ):
            raise Error(f"it is {blocks} with scales {scales}; expected 16 bytes for each E8M0")
        codes = blocks.array.reshape(*scales.array.shape[:-1], 16 * scales.array.shape[-1])
        return weight_name(prefix[:-1]), Tensor(codes, scales.array, "mxfp4"), GPT_OSS

    def _weights(self, stem: str) -> tuple[str, Tensor, str]:
        codes_name, codes = self._need(stem, stem + "_packed")
        scales_name, scales = self._need(*_scale_names(stem))
        factor = self._take(stem + "_global_scale", stem + "_scale_2")
        if (zeros := self._take(stem + "_zero_point")) and zeros[1].array.any():
            raise Error(f"it has zero points in {zeros[0]!r}, which block scales cannot express")
        if stem + "_g_idx" in self._stored:
            raise Error(f"its blocks are permuted by '{stem}_g_idx'")
        if codes.array.ndim < 2:
            raise Error(f"it is {codes}; expected a matrix or a stack of them")
        maker = {"_scale": "weight_scale", "_scale_inv": "weight_scale_inv"}.get(
            scales_name.removeprefix(stem), "DeepSeek"
        )
        if codes_name != stem:
            maker = "compressed-tensors"
        if codes.type in _BYTES and scales.type == "F8_E4M3":
            tensor = self._nvfp4(stem, codes, scales, factor)
        elif factor is not None:
            raise Error(f"it has the global scale {factor[0]!r}, but its scales are {scales}")
        elif codes.type in _FP8:
            tensor = _fp8(codes, scales, self._config)
        else:
            tensor = Tensor(
                codes.array, scales.array, self._packed_format(stem, codes_name, scales)
            )
        if (shape := self._take(stem + "_shape")) and shape[1].array.tolist() != list(tensor.shape):
            raise Error(f"it has shape {tensor.shape}, but {shape[0]!r} says otherwise")
        return weight_name(stem), tensor, maker

    def _nvfp4(
        self, stem: str, codes: Stored, scales: Stored, factor: tuple[str, Stored] | None
    ) -> Tensor:
        name, stored = factor or self._need(stem + "_global_scale", stem + "_scale_2")
        value = _one_each(stored, codes.array.shape)
        if name.endswith("_global_scale"):
            value = compressed_tensors.factor_from(value, self._exact.get(stem))
        if scales.array.shape[-1:] != (codes.array.shape[-1] / 8,):
            raise Error(f"it is {codes} with scales {scales}; expected 8 bytes for each scale")
        return Tensor(codes.array, scales.array, "nvfp4", global_scale=value)

    def _packed_format(self, stem: str, codes_name: str, scales: Stored) -> str:
        codes = self._stored[codes_name]
        sizes = {(codes.array.shape[-1] / size,): size for size in (16, 24)}
        block_bytes = sizes.get(scales.array.shape[-1:])
        if codes.type not in _BYTES or scales.type not in _E8M0 or block_bytes is None:
            raise Error(f"it is {codes} with scales {scales}, which is no block-scaled layout")
        if codes_name != stem:
            return "mxfp4" if block_bytes == 16 else "mxfp6_e2m3"
        named = self._config.quark_type(stem.removesuffix(".weight"))
        if block_bytes == 16 and named not in ("fp6_e2m3", "fp6_e3m2"):
            return "mxfp4"
        if block_bytes == 16 or codes.type == "F4":
            raise Error(f"it has {block_bytes} bytes a block, but its type is {named or 'F4'}")
        if named not in ("fp6_e2m3", "fp6_e3m2"):
            raise Error(
                f"it is ambiguous: 6-bit, but {self._config.file} does not say fp6_e2m3 or fp6_e3m2"
            )
        return f"mx{named}"


def _scale_names(stem: str) -> tuple[str, ...]:
    beside = (stem.removesuffix("weight") + "scale",) if stem.endswith(".weight") else ()
    return (stem + "_scale", stem + "_scale_inv", *beside)


def _lacks_its_weights(name: str, stored: Mapping[str, Stored]) -> bool:
    if part := _PART.search(name):
        # Beside wide weights, they are only what calibration found.
        return name[: part.start()] + "weight" not in stored or part[1] in ("codes", "packed")
    kind = stored[name].type
    if name.endswith(".scale") and kind == "F8_E8M0":
        return name.removesuffix("scale") + "weight" not in stored
    return kind in _E8M0 and re.search(r"(_proj_|_weight\.)scales$", name) is not None


def recognise(
    stored: Mapping[str, Stored], exact: Mapping[str, Array], config: ModelConfig
) -> dict[str, Entry]:
    """`exact` has the global scales whose reciprocals are stored."""
    finder = _Finder(stored, exact, config)
    led = {}
    for name, own in stored.items():
        try:
            led[name] = finder.find(name)
        except Error as error:
            raise fault(own.file, name, f"cannot be read: {error}") from None
    entries = {}
    for name, own in stored.items():
        if led[name] is None and name in finder.used:
            continue
        if led[name] is None and _lacks_its_weights(name, stored):
            raise fault(own.file, name, "is part of quantized weights whose rest is missing")
        key, value, layout = led[name] or (name, own.array, "")
        if key in entries:
            raise fault(own.file, name, f"is ambiguous: another tensor also gives {key!r}")
        entries[key] = Entry.of(value, own.file, layout)
    return entries
