"""An index into a Tensor, as indices into its arrays."""

from typing import Any, NamedTuple

from ._checks import integer, refusal
from ._core import Error
from ._layout import Shape

Index = tuple[int | slice, ...]


class IndexedView(NamedTuple):
    data: Index
    scales: Index
    global_scale: Index
    axis: int
    block: Shape


def _one_entry_an_axis(index: Any, shape: Shape) -> list[Any]:
    entries = list(index) if isinstance(index, tuple) else [index]
    gap = next((at for at, entry in enumerate(entries) if entry is ...), len(entries))
    del entries[gap : gap + 1]
    if len(entries) > len(shape):
        raise refusal("the index", index, f"at most {len(shape)} entries for shape {shape}")
    return entries[:gap] + [slice(None)] * (len(shape) - len(entries)) + entries[gap:]


def _range_of(entry: slice, extent: int) -> range:
    try:
        selected = range(extent)[entry]
    except (TypeError, ValueError):
        selected = None
    if selected is None or selected.step < 0:
        raise refusal("the index", entry, "a slice of integers with a positive step")
    return selected or range(0)


def plan_index(
    index: Any, shape: Shape, block: Shape, axis: int, bits: int, global_shape: Shape
) -> IndexedView:
    data: list[int | slice] = []
    scales: list[int | slice] = []
    global_scale: list[int | slice] = []
    kept = []
    for at, entry in enumerate(_one_entry_an_axis(index, shape)):
        extent, size = shape[at], block[at]
        is_shared = not global_shape or global_shape[at] == 1
        if not isinstance(entry, slice):
            place = integer("the index", entry)
            if at == axis:
                raise Error(
                    f"the index of axis {at} is {place}; the blocked axis takes only slices"
                )
            if isinstance(entry, bool) or not -extent <= place < extent:
                raise refusal(f"the index of axis {at}", entry, f"one within shape {shape}")
            data.append(place)
            scales.append(place % extent // size)
            global_scale.append(0 if is_shared else place)
            continue
        span = _range_of(entry, extent)
        width = bits if at == axis else 8
        if size > 1 or width < 8:
            whole_blocks = span.start % size == 0 and (span.stop % size == 0 or span.stop == extent)
            if span.step != 1 or not whole_blocks or (span.start * width | span.stop * width) % 8:
                raise refusal(f"the index of axis {at}", entry, f"whole blocks of {size}")
        kept.append(at)
        data.append(slice(span.start * width // 8, span.stop * width // 8, span.step))
        scales.append(slice(span.start // size, -(-span.stop // size), span.step))
        global_scale.append(slice(None) if is_shared else slice(span.start, span.stop, span.step))
    sizes = tuple(block[at] for at in kept)
    return IndexedView(tuple(data), tuple(scales), tuple(global_scale), kept.index(axis), sizes)
