"""A block-scaled tensor: packed elements and their scales."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import _shortcuts, _swizzle
from ._arrays import (
    CPU,
    NUMPY,
    Array,
    Kind,
    device_name,
    float_type,
    is_tracing,
    kind_of,
    parse_device,
    require_device,
    torch_kind,
)
from ._checks import axis_of, engine_name, integers, one_of, refusal
from ._core import Error
from ._formats import Format, format_named
from ._indexing import plan_index
from ._layout import Layout, Shape, dense, replaced
from ._plan import Plan
from ._recipe import Quantized, Recipe, cache_plans

# What frameworks call the types whose bytes a Tensor wraps.
_STORED_AS = {
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
    "fp8_e8m0": "float8_e8m0fnu",
    "fp4_e2m1": "float4_e2m1fn_x2",
}


def _as_bytes(name: str, array: Array, kind: Kind, graph_type: str) -> Array:
    require_device(name, own := kind_of(name, array), kind.device)
    dtype = own.layout(name, array).dtype
    allowed = ("uint8", "int8", *filter(None, [_STORED_AS.get(graph_type)]))
    if dtype not in allowed:
        raise Error(f"{name} has dtype {dtype}; expected one of {', '.join(allowed)}")
    view = own.view(array, "uint8")
    return view if own is kind else kind.adopt(view)


def as_global_scale(value: Any, kind: Kind, form: Format, shape: Shape, axis: int) -> Array:
    """A float32 array: with no axes for a whole tensor, else of the tensor's rank."""
    if not form.has_global_scale:
        raise refusal("global_scale", value, f"None, since {form.name} has no global scale")
    if isinstance(value, numbers.Real):
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        if not 2.0**-149 <= number <= float(np.finfo(np.float32).max):
            raise refusal("global_scale", value, "a finite, positive float32")
        return kind.full((), number)
    own = kind_of("global_scale", value)
    require_device("global_scale", own, kind.device)
    layout = own.layout("global_scale", value)
    if layout.dtype != "float32":
        raise Error(f"global_scale has dtype {layout.dtype}; expected float32")
    array = kind.adopt(own.view(value, "float32"))
    # On a GPU, looking at the values would synchronise.
    if kind.device == CPU and not bool(((array > 0) & (array < math.inf)).all()):
        raise refusal("global_scale", value, "finite, positive values")
    rows = replaced(shape, axis, 1)
    if len(layout.shape) == len(shape) and len(shape) > 1:
        layout.broadcast("global_scale", rows)
        return array
    if math.prod(layout.shape) == 1:
        return array.reshape(())
    if layout.shape != shape[:axis] + shape[axis + 1 :]:
        raise Error(f"global_scale has shape {layout.shape}; expected () or {rows}")
    return array.reshape(rows)


def _block_of(block: object, form: Format, rank: int, axis: int) -> Shape:
    sizes = (form.block_size,) if block is None else integers("block", block, bits=32)
    if not 1 <= len(sizes) <= rank or min(sizes) < 1:
        raise refusal("block", block, f"1 to {rank} positive extents")
    if len(sizes) == 1:
        return replaced((1,) * rank, axis, sizes[0])
    return (1,) * (rank - len(sizes)) + sizes


def _scales_shape(shape: Shape, block: Shape) -> Shape:
    return tuple(-(-extent // size) for extent, size in zip(shape, block, strict=True))


@cache_plans
def _signature_of(*_traits: object) -> object:
    """Stands for the traits, and is faster to hash."""
    return object()


class _Fold(NamedTuple):
    """The fold table of prepared weights. The native shortcuts read it by position."""

    table: Array
    layout: Quantized  # The Tensor's, with the table.
    versions: tuple[int, int]  # PyTorch's counts of changes to the data and the scales.


class Tensor:
    """Wraps existing bytes, without copying them.

    `data` has the logical shape with `axis` bit-packed, and `scales` the logical shape divided by
    the block, rounded up. `block` replaces the format's own: one extent along `axis`, or a tuple
    for the trailing axes. Scales may also be float32. With `scale_layout="swizzled"` they are the
    128x4 tiles of cuBLAS, cuDNN and torchao, in a contiguous array of any shape.
    """

    __slots__ = (
        "__weakref__",
        "_axis",
        "_block",
        "_data",
        "_fold",
        "_form",
        "_global",
        "_is_addressable",
        "_kind",
        "_layout",
        "_scale_layout",
        "_scales",
        "_signature",
        "dtype",
    )
    dtype: Any  # Only a module's weight has one: that of the floats that it stands for.
    # NumPy must not treat a Tensor as a sequence of objects.
    __array_ufunc__ = None

    def __init__(
        self,
        data: Array,
        scales: Array,
        format: str,
        axis: int = -1,
        global_scale: float | Array | None = None,
        block: int | Shape | None = None,
        scale_layout: str = "plain",
    ) -> None:
        one_of("scale_layout", scale_layout, _swizzle.LAYOUTS)
        form = format_named("format", format)
        kind = kind_of("data", data)
        data = _as_bytes("data", data, kind, form.element)
        packed = tuple(data.shape)
        axis = axis_of(axis, packed)
        if packed[axis] * 8 % form.bits:
            raise Error(
                f"data has shape {packed};"
                f" expected whole {form.bits}-bit elements along axis {axis}"
            )
        shape = replaced(packed, axis, packed[axis] * 8 // form.bits)
        sizes = _block_of(block, form, len(shape), axis)

        scales_kind = kind_of("scales", scales)
        if scale_layout == "plain" and scales_kind.layout("scales", scales).dtype == "float32":
            require_device("scales", scales_kind, kind.device)
            scales = kind.adopt(scales_kind.view(scales, "float32"))
        else:
            scales = _as_bytes("scales", scales, kind, form.scale)
        wanted = _scales_shape(shape, sizes)
        if scale_layout != "plain":
            if math.prod(sizes) != sizes[axis] or sizes[axis] == 1:
                raise refusal("block", block, f"blocks along axis {axis} alone, if swizzled")
            padded = _swizzle.padded_layout(form.scale, wanted, axis)
            scales = _swizzle.as_stored(scales, kind, padded.shape, axis)
        elif tuple(scales.shape) != wanted:
            raise Error(
                f"scales has shape {tuple(scales.shape)}; expected {wanted} for {form.name} data"
                f" of logical shape {shape} in blocks of {sizes}"
            )
        if global_scale is not None:
            global_scale = as_global_scale(global_scale, kind, form, shape, axis)
        self._assign(kind, form, axis, sizes, (data, scales, global_scale), scale_layout)

    def _assign(
        self,
        kind: Kind,
        form: Format,
        axis: int,
        block: Shape,
        arrays: tuple[Array, ...],
        scale_layout: str,
    ) -> None:
        self._kind, self._form, self._axis = kind, form, axis
        self._data, self._scales, self._global = arrays
        self._block, self._scale_layout = block, scale_layout
        self._fold: _Fold | None = None
        if not is_tracing():
            self._describe()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """A Tensor that a compiled function made is described when it is first used."""
            if name in ("_layout", "_signature", "_is_addressable"):
                self._describe()
            return object.__getattribute__(self, name)

    def _describe(self) -> None:
        kind, form, axis = self._kind, self._form, self._axis
        shape, block, scale_layout = self.shape, self._block, self._scale_layout
        stored = kind.layout("data", self._data)
        # A graph counts strides in elements, which not every arrangement of packed bytes allows.
        strides = stored.strides
        self._is_addressable = True
        if form.bits < 8:
            axes = [at for at, extent in enumerate(stored.shape) if extent > 1]
            self._is_addressable = all(
                strides[at] == 1 if at == axis else strides[at] * 8 % form.bits == 0 for at in axes
            )
            strides = replaced(tuple(step * 8 // form.bits for step in strides), axis, 1)
        data = Layout(form.element, shape, strides, stored.alignment)

        scales = kind.layout("scales", self._scales)
        if scale_layout != "plain":
            padded = _swizzle.padded_layout(form.scale, _scales_shape(shape, block), axis)
            scales = padded._replace(
                alignment=scales.alignment, strides=scales.strides[:-2] + padded.strides[-2:]
            )
        global_scale = None if self._global is None else kind.layout("global_scale", self._global)
        self._layout = Quantized(
            data if self._is_addressable else dense(form.element, shape, axis),
            scales if scales.dtype == "float32" else scales._replace(dtype=form.scale),
            global_scale and global_scale.with_rank(len(shape)),
            block,
            scale_layout=scale_layout,
        )
        # Equal for Tensors that plans treat alike.
        self._signature = (
            _signature_of(kind, form.name, self._layout) if self._is_addressable else None
        )

    @classmethod
    def _of(
        cls,
        kind: Kind,
        form: Format,
        axis: int,
        block: Shape,
        *arrays: Array,
        scale_layout: str = "plain",
    ) -> "Tensor":
        """From arrays that are known to agree."""
        tensor = cls.__new__(cls)
        tensor._assign(kind, form, axis, block, arrays, scale_layout)
        return tensor

    @classmethod
    def _empty(cls, kind: Kind, form: Format, layout: Quantized, global_scale: Array) -> "Tensor":
        """New buffers for a layout from quantized_layout()."""
        axis = layout.block.index(form.block_size)
        packed = replaced(layout.shape, axis, layout.shape[axis] * form.bits // 8)
        data = kind.empty_along("uint8", packed, axis)
        if layout.scale_layout == "plain":
            scales = kind.empty_along("uint8", layout.scales.shape, axis)
        else:
            scales = kind.empty("uint8", _swizzle.stored_shape(layout.scales.shape, axis))
        arrays = (data, scales, global_scale)
        return cls._of(kind, form, axis, layout.block, *arrays, scale_layout=layout.scale_layout)

    def _blank(self) -> Callable[[], "Tensor"]:
        """Makes Tensors like this one from _empty(), with buffers of their own."""
        kind, form, axis, layout = self._kind, self._form, self._axis, self._layout
        signature, block, scale_layout = self._signature, self._block, self._scale_layout
        new_data = kind.maker("uint8", tuple(self._data.shape), axis)
        scales_axis = axis if layout.scale_layout == "plain" else None
        new_scales = kind.maker("uint8", tuple(self._scales.shape), scales_axis)
        new_global = (
            None if self._global is None else kind.maker("float32", tuple(self._global.shape))
        )

        def make() -> Tensor:
            new = Tensor.__new__(Tensor)
            new._kind, new._form, new._axis, new._layout = kind, form, axis, layout
            new._block, new._scale_layout = block, scale_layout
            new._signature, new._fold, new._is_addressable = signature, None, True
            new._data, new._scales, new._global = (
                new_data(),
                new_scales(),
                new_global and new_global(),
            )
            return new

        return make

    def _before_write(self) -> None:
        for array in (self._data, self._scales, self._global):
            if array is not None:
                self._kind.before_write("out", array)

    def _versions(self) -> tuple[int, int]:
        return self._data._version, self._scales._version

    def _with_table(self, table: Array) -> "Tensor":
        layout = self._layout._replace(fold_table=self._kind.layout("table", table))
        self._fold = _Fold(table, layout, self._versions())
        return self

    def _current_fold(self) -> _Fold | None:
        """None also once the bytes have changed, since the table then describes other weights."""
        fold = None if is_tracing() else self._fold
        return fold if fold is not None and fold.versions == self._versions() else None

    def _buffers(self) -> list[Array]:
        """The arrays that `_layout` describes. The caller keeps them until its plan is enqueued."""
        data = self._data if self._is_addressable else self._kind.copy_along(self._data, self._axis)
        return [data, self._scales] if self._global is None else [data, self._scales, self._global]

    @property
    def data(self) -> Array:
        return self._data

    @property
    def scales(self) -> Array:
        return self._scales

    @property
    def scale_layout(self) -> str:
        return self._scale_layout

    def unswizzled(self) -> "Tensor":
        """The same data with plain scales, which are a copy if they were swizzled."""
        if self.scale_layout == "plain":
            return self
        shape = _scales_shape(self.shape, self.block)
        scales = _swizzle.unswizzled(self._scales, self._kind, shape, self._axis)
        arrays = (self._data, scales, self._global)
        return self._of(self._kind, self._form, self._axis, self.block, *arrays)

    def _require_whole_matrices(self, are_whole: bool, view: str) -> None:
        if not are_whole:
            raise Error(f"{view} splits matrices whose scales are swizzled; use unswizzled() first")

    def _with(self, kind: Kind, axis: int, block: Shape, arrays: Sequence[Array]) -> "Tensor":
        return self._of(kind, self._form, axis, block, *arrays, scale_layout=self.scale_layout)

    @property
    def global_scale(self) -> Array | None:
        """NVFP4's float32 factor: 0-d, or one a row (extent 1 along `axis`). None means 1."""
        return self._global

    @property
    def format(self) -> str:
        return self._form.name

    @property
    def shape(self) -> Shape:
        packed = tuple(self._data.shape)
        return replaced(packed, self._axis, packed[self._axis] * 8 // self._form.bits)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def axis(self) -> int:
        return self._axis

    @property
    def block(self) -> Shape:
        """The block's extent along each axis."""
        return self._block

    @property
    def device(self) -> str:
        return device_name(self._kind.device)

    @property
    def nbytes(self) -> int:
        arrays = (self._data, self._scales, self._global, self._fold and self._fold.table)
        return sum(int(array.nbytes) for array in arrays if array is not None)

    @property
    def T(self) -> "Tensor":  # noqa: N802
        """A view with the axes reversed."""
        return self._permuted(tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> "Tensor":  # noqa: N802
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise Error(f"the tensor has shape {self.shape}; mT needs two axes")
        return self._permuted((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def _permuted(self, axes: Shape) -> "Tensor":
        arrays = [
            array if array is None or array.ndim == 0 else self._kind.permute(array, axes)
            for array in (self.data, self.scales, self._global)
        ]
        block = tuple(self.block[axis] for axis in axes)
        if self.scale_layout != "plain":
            self._require_whole_matrices(min(axes[-2:]) == self.ndim - 2, "T")
            arrays[1] = self._scales
        view = self._with(self._kind, axes.index(self._axis), block, arrays)
        fold = self._current_fold()
        return view if fold is None else view._with_table(fold.table)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> "Tensor":
        """A view. Integers and slices select; along a blocked axis, only slices of whole blocks."""
        global_shape = () if self._global is None else tuple(self._global.shape)
        view = plan_index(index, self.shape, self.block, self._axis, self._form.bits, global_shape)
        global_scale = self._global[view.global_scale] if global_shape else self._global
        scales_index = view.scales
        if self.scale_layout != "plain":
            whole = tuple(slice(0, extent, 1) for extent in self.data.shape[-2:])
            self._require_whole_matrices(view.data[-2:] == whole, f"the index {index!r}")
            scales_index = scales_index[:-2]
        arrays = (self.data[view.data], self.scales[scales_index], global_scale)
        return self._with(self._kind, view.axis, view.block, arrays)

    def to(self, device: object) -> "Tensor":
        """The tensor on a device. On a GPU its arrays are PyTorch's."""
        index = parse_device(device)
        return self if index == self._kind.device else self._as_kind(torch_kind(index))

    def _as_kind(self, kind: Kind) -> "Tensor":
        arrays = [a if a is None else kind.adopt(a) for a in (self.data, self.scales, self._global)]
        return self._with(kind, self._axis, self.block, arrays)

    def dequantize(self, dtype: object = "float32", *, engine: str | None = None) -> Array:
        """The real values, rounded to `dtype`, in a row-major array."""
        if is_tracing():
            from .torch import _tracing

            return _tracing.dequantize(self, dtype, engine)
        return _shortcuts.call(_dequantize, (dtype, engine), (self,))

    def __array__(self, *_args: object, **_kwargs: object) -> Any:
        raise Error("a Tensor holds packed codes; call dequantize() for an array of its values")

    def __reduce__(self) -> tuple[Any, ...]:
        scales = self.scales
        if self.scale_layout != "plain":
            scales = self._kind.copy_along(scales, self.ndim - 1)
        return Tensor, (
            self.data,
            scales,
            self.format,
            self._axis,
            self._global,
            self.block,
            self.scale_layout,
        )

    def __repr__(self) -> str:
        library = "numpy" if self._kind is NUMPY else "torch"
        place = f"{library} on {self.device}"
        return f"Tensor({self.format}, shape={self.shape}, axis={self._axis}, {place})"


_shortcuts.watch_tensors(Tensor)


def _dequantize(options: tuple[Any, ...], arrays: tuple[Tensor]) -> Array:
    (dtype, engine), (tensor,) = options, arrays
    kind, name = tensor._kind, float_type("dtype", dtype)
    plan = _dequantize_plan(tensor._layout, name, kind.device, engine_name(engine))
    result = kind.empty(name, tensor.shape)
    if plan is not None:
        buffers = [*tensor._buffers(), result]
        plan.run(kind, [kind.address(buffer) for buffer in buffers])
        _shortcuts.remember(_dequantize, options, arrays, plan, kind, result)
    return result


@cache_plans
def _dequantize_plan(layout: Quantized, dtype: str, device: int, engine: str | None) -> Plan | None:
    if 0 in layout.shape:
        return None
    recipe = Recipe()
    values = recipe.operand("tensor", layout)
    recipe.declare("result", dense(dtype, layout.shape), values)
    return recipe.compile(device, engine)
