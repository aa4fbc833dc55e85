"""Any Tensor as plain arrays that describe themselves: for files, and for PyTorch's state_dict."""

import json
from collections.abc import Mapping

import numpy as np

from .._arrays import NUMPY, Array
from .._checks import integer, integers, refusal
from .._core import Error
from .._tensor import Tensor
from .entries import json_object

VERSION = 1
# Each follows the Tensor's name. No other tool knows them, so none can misread them.
FORMAT, CODES, SCALES, FACTOR = SUFFIXES = ("_format", "_codes", "_block_scale", "_factor")


def check_version(fields: Mapping[str, object]) -> None:
    if fields.get("version") != VERSION:
        raise refusal(
            "version", fields.get("version"), f"{VERSION}; a newer blockscale may read it"
        )


def _with_last(rank: int, axis: int) -> tuple[int, ...]:
    return (*range(axis), *range(axis + 1, rank), axis)


def parts_of(tensor: Tensor) -> dict[str, Array]:
    """Views with the packed axis last. The description is a NumPy array."""
    fields = {
        "version": VERSION,
        "format": tensor.format,
        "axis": tensor.axis,
        "block": tensor.block,
        "has_factor": tensor.global_scale is not None,
    }
    moved = tensor.unswizzled()._permuted(_with_last(tensor.ndim, tensor.axis))
    parts = {
        FORMAT: np.frombuffer(json.dumps(fields).encode(), np.uint8),
        CODES: moved.data,
        SCALES: moved.scales,
    }
    return parts if moved.global_scale is None else {**parts, FACTOR: moved.global_scale}


def tensor_from(parts: Mapping[str, Array]) -> Tensor:
    for suffix in (FORMAT, CODES, SCALES):
        if suffix not in parts:
            raise Error(f"its {suffix} array is missing")
    fields = json_object(NUMPY.adopt(parts[FORMAT]).tobytes(), f"its {FORMAT} array")
    check_version(fields)
    if fields.get("has_factor") != (FACTOR in parts):
        raise Error(f"its {FACTOR} array is {'unexpected' if FACTOR in parts else 'missing'}")
    block, axis = integers("block", fields.get("block")), integer("axis", fields.get("axis"))
    if not 0 <= axis < len(block) or len(block) != parts[CODES].ndim:
        raise Error(f"its axis {axis} and block {block} do not suit {parts[CODES].ndim} axes")
    order = _with_last(len(block), axis)
    moved = Tensor(
        parts[CODES],
        parts[SCALES],
        fields.get("format", ""),
        global_scale=parts.get(FACTOR),
        block=tuple(block[at] for at in order),
    )
    return moved._permuted(tuple(map(order.index, range(len(order)))))
