"""What a plan needs to know of an array. Layouts are the keys of the plan caches."""

from typing import NamedTuple

from ._core import Error

Shape = tuple[int, ...]

# What GPU kernels can use of an address's alignment; every allocator gives at least this.
ALIGNMENT = 16


class Layout(NamedTuple):
    dtype: str  # As NumPy and PyTorch name it, or the graph's name for packed elements.
    shape: Shape
    strides: Shape  # In elements.
    alignment: int = ALIGNMENT

    def with_axis(self, axis: int) -> "Layout":
        """With a new axis of extent 1."""
        return self._replace(
            shape=inserted(self.shape, axis, 1), strides=inserted(self.strides, axis, 0)
        )

    def transposed(self) -> "Layout":
        """With the last two axes swapped."""
        return self._replace(shape=swapped(self.shape), strides=swapped(self.strides))

    def is_dense(self, innermost: int | None = None) -> bool:
        wanted = dense(self.dtype, self.shape, innermost).strides
        axes = zip(self.shape, self.strides, wanted, strict=True)
        return all(extent == 1 or have == want for extent, have, want in axes)

    def with_rank(self, rank: int) -> "Layout":
        """With leading axes of extent 1, up to `rank`."""
        return self if len(self.shape) >= rank else self.with_axis(0).with_rank(rank)

    def broadcast(self, name: str, shape: Shape) -> "Layout":
        layout = self.with_rank(len(shape))
        pairs = list(zip(layout.shape, shape, strict=False))
        if len(layout.shape) > len(shape) or any(have not in (1, want) for have, want in pairs):
            raise Error(f"{name} has shape {self.shape}; expected one that broadcasts to {shape}")
        strides = zip(layout.shape, layout.strides, strict=True)
        return self._replace(shape=shape, strides=tuple(0 if n == 1 else s for n, s in strides))


def inserted(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis:])


def replaced(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def swapped(values: Shape) -> Shape:
    return (*values[:-2], values[-1], values[-2])


def dense(dtype: str, shape: Shape, innermost: int | None = None) -> Layout:
    """Row-major, but for the axis `innermost`, which is contiguous."""
    strides = [0] * len(shape)
    step = 1
    for axis in sorted(range(len(shape)), key=lambda axis: (axis != innermost, -axis)):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return Layout(dtype, shape, tuple(strides))
