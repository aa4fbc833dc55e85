from ._core import Error
from ._tensor import Tensor


def prepare(w: Tensor) -> Tensor:
    """Lays weights out for their device, once. The values stay the same, for every batch size."""
    if not isinstance(w, Tensor):
        raise Error(f"w is of type {type(w).__name__}; expected a Tensor, as quantize returns")
    kind = w._kind
    data, scales = (
        array if kind.is_dense_along(array, w.axis) else kind.copy_along(array, w.axis)
        for array in (w.data, w.scales)
    )
    return Tensor._of(kind, w._form, w.axis, w.block, data, scales, w.global_scale)
