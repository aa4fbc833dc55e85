"""The custom operators. An operand crosses as its arrays, and a form and blocking that say how to
read them. Both are empty for a plain array."""

from typing import Any

import torch

from .. import _matmul, _quantize, _swizzle
from .._arrays import CPU, dtype_name, float_type, is_tracing, torch_kind
from .._checks import axis_of
from .._formats import FORMATS, find_format, format_named
from .._layout import dense, replaced
from .._matmul_plan import GATED, default_dtype
from .._prepare import folded_at
from .._tensor import Tensor

Arrays = list[torch.Tensor]

# Tables, since traced code cannot call the native module.
FORMS = {name: format_named("format", name) for name in (*FORMATS, "mxfp8")}
_KINDS = {device: torch_kind(device) for device in range(CPU, torch.cuda.device_count())}


def arrays_of(operand: Any) -> Arrays:
    if not isinstance(operand, Tensor):
        return [operand]
    return [each for each in (operand._data, operand._scales, operand._global) if each is not None]


def flatten(operand: Any) -> tuple[Arrays, str, list[int]]:
    if not isinstance(operand, Tensor):
        return [operand], "", []
    form = f"{operand.format} {operand.scale_layout}"
    return arrays_of(operand), form, [operand.axis, *operand.block]


def unflatten(arrays: Arrays, form: str, blocking: list[int]) -> Any:
    if not form:
        return arrays[0]
    name, scale_layout = form.split(" ")
    kind = _KINDS[arrays[0].device.index if arrays[0].is_cuda else CPU]
    parts = (*arrays, None)[:3]
    return Tensor._of(
        kind, FORMS[name], blocking[0], tuple(blocking[1:]), *parts, scale_layout=scale_layout
    )


def prepared_from(arrays: Arrays, form: str, blocking: list[int]) -> Any:
    """With their fold table, if they are prepared ones or the transpose of those."""
    weights = unflatten(arrays, form, blocking)
    known = None if is_tracing() else folded_at.get(arrays[0].data_ptr())
    if form and known is not None and known.scales.data_ptr() == arrays[1].data_ptr():
        if known._layout == weights._layout:
            return known
        if known.ndim > 1 and known.mT._layout == weights._layout:
            return known.mT
    return weights


def _shape_of(arrays: Arrays, form: str, blocking: list[int]) -> tuple[int, ...]:
    shape = tuple(arrays[0].shape)
    if not form:
        return shape
    return replaced(shape, blocking[0], shape[blocking[0]] * 8 // FORMS[form.split(" ")[0]].bits)


def _blank(
    like: torch.Tensor, name: str, shape: tuple[int, ...], axis: int, scale_layout: str = "plain"
) -> Arrays:
    """A new Tensor's data and scales, for extents that may be symbolic."""
    form = format_named("format", name)

    def along(extent: int) -> torch.Tensor:
        extents = replaced(shape, axis, extent)
        return like.new_empty_strided(extents, dense("", extents, axis).strides, dtype=torch.uint8)

    data, scales = along(shape[axis] * form.bits // 8), along(shape[axis] // form.block_size)
    if scale_layout != "plain":
        padded = _swizzle.padded_layout("", tuple(scales.shape), axis).shape
        scales = scales.new_empty(_swizzle.stored_shape(padded, axis))
    return [data, scales]


@torch.library.custom_op("blockscale::multiply", mutates_args=())
def multiply(
    a: list[torch.Tensor],
    a_form: str,
    a_blocking: list[int],
    b: list[torch.Tensor],
    b_form: str,
    b_blocking: list[int],
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    is_linear: bool,
    quantize_input: str | None,
    input_rule: str,
    activation: str | None,
    alpha: float,
    out_dtype: str | None,
    exact: bool,
    engine: str | None,
) -> list[torch.Tensor]:
    """matmul, linear or grouped_linear."""
    options = (is_linear, quantize_input, input_rule, activation, alpha, out_dtype, exact, engine)
    operands = unflatten(a, a_form, a_blocking), prepared_from(b, b_form, b_blocking)
    return arrays_of(_matmul._call(options, (*operands, offsets, bias, residual, None)))


@multiply.register_fake
def _multiply_shapes(*arguments: Any) -> Arrays:
    a, b = arguments[:3], arguments[3:6]
    is_linear, _, _, activation, _, out_dtype = arguments[9:15]
    like, a_shape, b_shape = a[0][0], _shape_of(*a), _shape_of(*b)
    if is_linear:
        shape = (*a_shape[:-1], b_shape[-2])
    else:
        columns = b_shape[-1:] if len(b_shape) > 1 else ()
        shape = (*torch.broadcast_shapes(a_shape[:-2], b_shape[:-2]), *a_shape[-2:-1], *columns)
    if activation in GATED:
        shape = (*shape[:-1], shape[-1] // 2)
    if (form := find_format(out_dtype)) is not None:
        factor = [like.new_empty((), dtype=torch.float32)] if form.has_global_scale else []
        return _blank(like, form.name, shape, len(shape) - 1) + factor
    plain = {dtype_name(arrays[0].dtype) for arrays, name, _ in (a, b) if not name}
    dtype = float_type("out_dtype", out_dtype or default_dtype(plain), ", or a format's name")
    return [like.new_empty(shape, dtype=getattr(torch, dtype))]


@torch.library.custom_op("blockscale::quantize", mutates_args=())
def quantize(
    x: torch.Tensor,
    name: str,
    axis: int,
    rule: str,
    scale_layout: str,
    engine: str | None,
    given: torch.Tensor | None,
    how: str | None,
) -> list[torch.Tensor]:
    """The global scale is `given`, or else found as `how` says."""
    factor = how if given is None else given
    return arrays_of(
        _quantize.quantize(x, name, axis, rule, factor, scale_layout=scale_layout, engine=engine)
    )


@quantize.register_fake
def _quantize_shapes(
    x: torch.Tensor,
    name: str,
    axis: int,
    _rule: str,
    scale_layout: str,
    _engine: str | None,
    given: torch.Tensor | None,
    how: str | None,
) -> Arrays:
    shape = tuple(x.shape)
    axis = axis_of(axis, shape)
    arrays = _blank(x, name, shape, axis, scale_layout)
    if not FORMS[name].has_global_scale:
        return arrays
    factor_shape = (
        replaced(shape, axis, 1) if how or (given is not None and given.numel() != 1) else ()
    )
    if given is not None and given.ndim == x.ndim > 1:
        factor_shape = tuple(given.shape)
    return [*arrays, x.new_empty(factor_shape, dtype=torch.float32)]


@torch.library.custom_op("blockscale::dequantize", mutates_args=())
def dequantize(
    arrays: list[torch.Tensor], form: str, blocking: list[int], dtype: str, engine: str | None
) -> torch.Tensor:
    return unflatten(arrays, form, blocking).dequantize(dtype, engine=engine)


@dequantize.register_fake
def _dequantize_shape(
    arrays: Arrays, form: str, blocking: list[int], dtype: str, _engine: str | None
) -> torch.Tensor:
    element = getattr(torch, float_type("dtype", dtype))
    return arrays[0].new_empty(_shape_of(arrays, form, blocking), dtype=element)
