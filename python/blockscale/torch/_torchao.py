"""To and from torchao's MXTensor and NVFP4Tensor. The bytes are shared, except FP6's."""

import math
from typing import Any

import torch

from .._core import Error
from .._tensor import Tensor
from ._weights import as_torch

ELEMENTS = {
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}


def _regrouped(codes: torch.Tensor, old_bits: int, new_bits: int) -> torch.Tensor:
    """torchao gives each FP6 code a byte. Four of them are three of our bytes."""
    old, new = (
        torch.arange(0, 24, bits, dtype=torch.int32, device=codes.device)
        for bits in (old_bits, new_bits)
    )
    words = (codes.unflatten(-1, (-1, len(old))).int() << old).sum(
        -1, keepdim=True, dtype=torch.int32
    )
    return (words >> new & (1 << new_bits) - 1).to(torch.uint8).flatten(-2)


def from_torchao(tensor: Any) -> Tensor:
    """The weights of an MXTensor or NVFP4Tensor, without its settings for activations."""
    kind = type(tensor).__name__
    if kind not in ("MXTensor", "NVFP4Tensor"):
        raise Error(f"tensor is of type {kind}; expected torchao's MXTensor or NVFP4Tensor")
    form = "nvfp4"
    if kind == "MXTensor":
        form = {element: name for name, element in ELEMENTS.items()}[tensor.elem_dtype]
    codes, scales = tensor.qdata.view(torch.uint8), tensor.scale.view(torch.uint8)
    is_transposed = codes.ndim > 1 and codes.stride(-2) < codes.stride(-1)
    if is_transposed:
        codes, scales = codes.mT, scales.mT
    if "fp6" in form:
        codes = _regrouped(codes, 6, 8)
    options = {"format": form, "block": tensor.block_size}
    scale_layout = "plain"
    if tensor.is_swizzled_scales and codes.ndim == 2:
        scale_layout = "swizzled"
    elif tensor.is_swizzled_scales:
        # torchao swizzles a stack as one matrix.
        rows = Tensor(codes.flatten(0, -2), scales, scale_layout="swizzled", **options)
        scales = rows.unswizzled().scales
    if scale_layout == "plain":
        scales = scales.reshape(
            *codes.shape[:-1], scales.numel() // max(math.prod(codes.shape[:-1]), 1)
        )
    factor = getattr(tensor, "per_tensor_scale", None)
    result = Tensor(codes, scales, global_scale=factor, scale_layout=scale_layout, **options)
    return result.mT if is_transposed else result


def to_torchao(tensor: Tensor, dtype: torch.dtype = torch.bfloat16) -> Any:
    """An MXTensor or NVFP4Tensor that stands for values of `dtype`."""
    q = as_torch("tensor", tensor, getattr(tensor, "ndim", 2))
    if q.ndim == 2 and q.axis == 0:
        return to_torchao(q.T, dtype).t()
    q = q if q.ndim == 2 else q.unswizzled()
    size, factor = q.block[-1], q.global_scale
    is_plain = q.axis == q.ndim - 1 and math.prod(q.block) == size and q.shape[-1] % size == 0
    has_factor_rows = (
        factor is not None and factor.ndim > 0 and (q.ndim, *factor.shape[1:]) != (3, 1, 1)
    )
    if q.format == "mxint8" or not is_plain or q.scales.dtype != torch.uint8 or has_factor_rows:
        raise Error(
            f"tensor is {q} in blocks of {q.block}; torchao has no MXINT8, FP32 scales, global"
            " scales for rows, or blocks other than whole ones along a matrix's rows"
        )
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.quantization.quantize_.common import KernelPreference

    codes, scales, is_swizzled = (
        q.data.contiguous(),
        q.scales.contiguous(),
        q.scale_layout != "plain",
    )
    if q.format == "nvfp4":
        scales = scales.view(torch.float8_e4m3fn)
        return NVFP4Tensor(codes, scales, size, dtype, factor, is_swizzled_scales=is_swizzled)
    element = ELEMENTS[q.format]
    if q._form.bits != 4:
        codes = _regrouped(codes, 8, 6) if q._form.bits == 6 else codes.view(element)
    scales = scales.view(torch.float8_e8m0fnu)
    return MXTensor(
        codes, scales, element, size, dtype, KernelPreference.EMULATED, None, is_swizzled
    )
