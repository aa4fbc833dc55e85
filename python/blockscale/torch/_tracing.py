"""The package's functions as torch.compile sees them. As ever, their results carry no gradient."""

from typing import Any

import torch

from .._arrays import dtype_name
from .._layout import replaced
from .._tensor import Tensor
from . import _operators
from ._operators import FORMS, Arrays, arrays_of, flatten, unflatten


def _tensor(arrays: Arrays, name: str, axis: int, scale_layout: str = "plain") -> Any:
    rank = arrays[0].ndim
    block = replaced((1,) * rank, axis % rank, FORMS[name].block_size)
    return unflatten(arrays, f"{name} {scale_layout}", [axis % rank, *block])


def _delivered(result: Any, out: Any) -> Any:
    if out is None:
        return result
    for target, source in zip(arrays_of(out), arrays_of(result), strict=True):
        torch._check(target.shape == source.shape, lambda: "out has another shape than the result")
        target.copy_(source)
    return out


@torch.no_grad()
def multiply(options: tuple[Any, ...], arrays: tuple[Any, ...]) -> Any:
    is_linear, quantize_input, input_rule, activation, alpha, out_dtype, exact, engine = options
    a, b, offsets, bias, residual, out = arrays
    if out_dtype is None and out is not None:
        out_dtype = out.format if isinstance(out, Tensor) else out.dtype
    name = None if out_dtype is None else dtype_name(out_dtype)
    results = _operators.multiply(
        *flatten(a),
        *flatten(b),
        offsets,
        bias,
        residual,
        is_linear,
        quantize_input,
        input_rule,
        activation,
        alpha,
        name,
        exact,
        engine,
    )
    return _delivered(_tensor(results, name, -1) if name in FORMS else results[0], out)


@torch.no_grad()
def quantize(x: torch.Tensor, options: tuple[Any, ...], global_scale: Any, out: Any) -> Any:
    name, axis, rule, scale_layout, engine = options
    scale_layout = scale_layout or ("plain" if out is None else out.scale_layout)
    if isinstance(global_scale, (int, float)):
        torch._check(global_scale > 0, lambda: "global_scale is not positive")
        global_scale = x.new_full((), global_scale, dtype=torch.float32)
    how = (None, global_scale) if isinstance(global_scale, str) else (global_scale, None)
    arrays = _operators.quantize(x, name, axis, rule, scale_layout, engine, *how)
    return _delivered(_tensor(arrays, name, axis, scale_layout), out)


def dequantize(tensor: Tensor, dtype: object, engine: str | None) -> Any:
    return _operators.dequantize(*flatten(tensor), dtype_name(dtype), engine)
