"""The 128x4 swizzled scales of cuBLAS, cuDNN and torchao.

Each matrix of scales is padded with zeros to 128 rows by 4 blocks, and stored in such tiles.
Its array has torchao's shape: 32 rows and 16 columns for each tile.
"""

import math

from ._arrays import Array, Kind
from ._core import Error
from ._layout import Layout, Shape, dense

LAYOUTS = ("plain", "swizzled")


def padded_layout(dtype: str, plain: Shape, axis: int) -> Layout:
    """How a graph declares them, from the shape that they would have if plain."""
    if axis < len(plain) - 2 or not 2 <= len(plain) <= 5:
        raise Error(
            f"scale_layout is 'swizzled' for axis {axis} of {len(plain)};"
            " expected 2 to 5 axes, with blocks along one of the last two"
        )
    steps = (128, 4) if axis == len(plain) - 1 else (4, 128)
    padded = (-(-extent // step) * step for extent, step in zip(plain[-2:], steps, strict=True))
    return dense(dtype, (*plain[:-2], *padded), axis)


def _tiles(padded: Shape, axis: int) -> tuple[int, int]:
    rows, columns = padded[-2:] if axis == len(padded) - 1 else padded[:-3:-1]
    return rows // 128, columns // 4


def stored_shape(padded: Shape, axis: int) -> Shape:
    down, across = _tiles(padded, axis)
    return (*padded[:-2], 32 * down, 16 * across)


def as_stored(scales: Array, kind: Kind, padded: Shape, axis: int) -> Array:
    """A view of the caller's bytes, whatever shape their library gives them."""
    wanted = stored_shape(padded, axis)
    if math.prod(scales.shape) != math.prod(wanted):
        raise Error(f"scales has shape {tuple(scales.shape)}; expected {wanted} when swizzled")
    layout = kind.layout("scales", scales)
    if 0 not in wanted and not layout.is_dense():
        raise Error(f"scales has strides {layout.strides}; expected swizzled ones to be contiguous")
    return scales.reshape(wanted)


def unswizzled(scales: Array, kind: Kind, plain: Shape, axis: int) -> Array:
    """A copy."""
    down, across = _tiles(padded_layout("", plain, axis).shape, axis)
    tiles = scales.reshape(math.prod(plain[:-2]), down, across, 32, 4, 4)
    rows = kind.permute(tiles, (0, 1, 4, 3, 2, 5)).reshape(*plain[:-2], 128 * down, 4 * across)
    rows = rows if axis == len(plain) - 1 else rows.swapaxes(-1, -2)
    return kind.copy_along(rows[..., : plain[-2], : plain[-1]], axis)
