import math
import weakref

from . import _core
from ._arrays import CPU, Array, TorchKind, type_name
from ._core import Error
from ._layout import Shape, replaced
from ._tensor import Tensor

# What prepared weights may take beyond the original's bytes.
_GROWTH = 0.1
_SPARE_BYTES = 64 << 10


# Weights with a fold table, by their data's address. PyTorch's operators are given arrays alone.
folded_at: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


def prepare(w: Tensor) -> Tensor:
    """Lays weights out for their device, once. The values stay the same, for every batch size."""
    if not isinstance(w, Tensor):
        raise Error(f"w is of type {type_name(w)}; expected a Tensor, as quantize returns")
    if w._current_fold() is not None:
        return w
    w, kind = w.unswizzled(), w._kind
    if isinstance(kind, TorchKind) and (table_bytes := _table_bytes(w)):
        with kind.counting_changes():
            return _folded(w, table_bytes)
    data, scales = (
        array if kind.is_dense_along(array, w.axis) else kind.copy_along(array, w.axis)
        for array in (w.data, w.scales)
    )
    return Tensor._of(kind, w._form, w.axis, w.block, data, scales, w.global_scale)


def _rows_and_k(w: Tensor) -> tuple[int, int]:
    return math.prod(replaced(w.shape, w.axis, 1)), w.shape[w.axis]


def _table_bytes(w: Tensor) -> int:
    """0 for weights that get no fold table."""
    size = w._form.block_size
    has_mx_scales = w._layout.scales.dtype == "fp8_e8m0" and w.block[w.axis] % size == 0
    if w._kind.device == CPU or not has_mx_scales:
        return 0
    table = _core.fold_table_size(w._kind.device, w._form.element, *_rows_and_k(w))
    added = table + math.prod(w.shape) // size - w.scales.nbytes
    return table if added <= _GROWTH * w.nbytes + _SPARE_BYTES else 0


def _scales_for(w: Tensor, block: Shape) -> Array:
    """The scales repeated for smaller blocks."""
    scales = w.scales
    for axis, (old, new) in enumerate(zip(w.block, block, strict=True)):
        if old != new:
            count = w.shape[axis] // new
            scales = scales.repeat_interleave(min(old // new, count), axis).narrow(axis, 0, count)
    return scales


def _folded(w: Tensor, table_bytes: int) -> Tensor:
    kind = w._kind
    block = replaced((1,) * w.ndim, w.axis, w._form.block_size)
    data, scales = (kind.copy_along(array, w.axis) for array in (w.data, _scales_for(w, block)))
    table = kind.empty("uint8", (table_bytes,))
    buffers = [kind.address(array) for array in (data, scales, table)]
    _core.fold_weights(kind.device, w._form.element, *_rows_and_k(w), buffers, kind.stream())
    folded = Tensor._of(kind, w._form, w.axis, block, data, scales, None)._with_table(table)
    folded_at[buffers[0]] = folded
    return folded
