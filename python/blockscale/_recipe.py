"""Turns layouts into graphs. The package's functions cache the plans that result."""

import functools
from typing import NamedTuple

from ._arrays import FLOAT_TYPES, device_name
from ._core import Error, GraphTensor
from ._formats import Format
from ._graph import Graph
from ._layout import Layout, Shape, dense, inserted, replaced, swapped
from ._plan import Plan
from ._swizzle import padded_layout

cache_plans = functools.lru_cache(maxsize=1024)


class Quantized(NamedTuple):
    """The layouts of a Tensor's buffers, all of one rank."""

    data: Layout  # Counts elements, not bytes.
    scales: Layout
    global_scale: Layout | None
    block: Shape
    fold_table: Layout | None = None  # A list of bytes, whatever the rank.
    scale_layout: str = "plain"

    @property
    def shape(self) -> Shape:
        return self.data.shape

    def with_axis(self, axis: int) -> "Quantized":
        return Quantized(
            self.data.with_axis(axis),
            self.scales.with_axis(axis),
            self.global_scale and self.global_scale.with_axis(axis),
            inserted(self.block, axis, 1),
            self.fold_table,
            self.scale_layout,
        )

    def transposed(self) -> "Quantized":
        return Quantized(
            self.data.transposed(),
            self.scales.transposed(),
            self.global_scale and self.global_scale.transposed(),
            swapped(self.block),
            self.fold_table,
            self.scale_layout,
        )


def quantized_layout(
    name: str,
    form: Format,
    shape: Shape,
    axis: int,
    per_row: bool = False,
    scale_layout: str = "plain",
) -> Quantized:
    """The layout of a new Tensor: dense, with the blocked axis contiguous."""
    if not shape or shape[axis] % form.block_size:
        raise Error(
            f"{name} has shape {shape}; expected the extent of axis {axis} to be divisible by"
            f" {form.name}'s block size, {form.block_size}"
        )
    ones = (1,) * len(shape)
    global_shape = replaced(shape, axis, 1) if per_row else ones
    scales_of = dense if scale_layout == "plain" else padded_layout
    return Quantized(
        dense(form.element, shape, axis),
        scales_of(form.scale, replaced(shape, axis, shape[axis] // form.block_size), axis),
        dense("float32", global_shape) if form.has_global_scale else None,
        replaced(ones, axis, form.block_size),
        scale_layout=scale_layout,
    )


class Recipe(Graph):
    """A graph whose plan takes its buffers in the order in which they are declared here."""

    def __init__(self) -> None:
        super().__init__()
        self._count = 0

    def declare(self, name: str, layout: Layout, tensor: GraphTensor | None = None) -> GraphTensor:
        """A new real tensor, or a node's output `tensor` made real."""
        tensor = (tensor or GraphTensor()).set_name(name).set_uid(self._count).set_output(True)
        self._count += 1
        tensor.set_data_type(FLOAT_TYPES.get(layout.dtype, layout.dtype))
        return (
            tensor.set_dim(layout.shape).set_stride(layout.strides).set_alignment(layout.alignment)
        )

    def operand(self, name: str, layout: Layout | Quantized) -> GraphTensor:
        """The real values of a plain or quantized input."""
        if isinstance(layout, Layout):
            return self.declare(name, layout)
        data = self.declare(f"{name}.data", layout.data)
        scales = self.declare(f"{name}.scales", layout.scales)
        found = layout.global_scale and self.declare(f"{name}.global_scale", layout.global_scale)
        table = layout.fold_table and self.declare(f"{name}.fold_table", layout.fold_table)
        return self._core.dequantize(
            "", data, scales, layout.block, layout.scale_layout, found, table
        )

    def quantize_into(
        self,
        name: str,
        x: GraphTensor,
        layout: Quantized,
        *,
        rule: str = "rceil",
        global_is_given: bool = False,
    ) -> tuple[GraphTensor, GraphTensor, GraphTensor | None]:
        """Declares the buffers of `layout`, and quantizes x into them."""
        size = max(layout.block)
        global_scale = layout.global_scale and GraphTensor()
        data, scales = self.block_scale_quantize(
            x,
            size,
            axis=layout.block.index(size),
            rule=rule,
            scale_layout=layout.scale_layout,
            global_scale=global_scale if global_is_given else None,
            computed_global_scale=None if global_is_given else global_scale,
        )
        self.declare(f"{name}.data", layout.data, data)
        self.declare(f"{name}.scales", layout.scales, scales)
        if layout.global_scale is not None:
            self.declare(f"{name}.global_scale", layout.global_scale, global_scale)
        return data, scales, global_scale

    def requantize(self, name: str, x: GraphTensor, layout: Quantized, rule: str) -> GraphTensor:
        """The real values of x once quantized, through virtual tensors."""
        data, scales, global_scale = self.quantize_into(name, x, layout, rule=rule)
        for tensor in filter(None, (data, scales, global_scale)):
            tensor.set_output(False)
        return self.block_scale_dequantize(data, scales, layout.block, global_scale=global_scale)

    def compile(self, device: int, engine: str | None) -> Plan:
        return self.build(device_name(device), engine)
