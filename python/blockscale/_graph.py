"""The graph API, with hipDNN's nodes and the names of its JSON."""

import functools
import reprlib
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from . import _core
from ._arrays import FLOAT_TYPES, dtype_name, parse_device
from ._checks import integers, one_of, refusal
from ._core import Error, GraphTensor
from ._layout import ALIGNMENT, dense
from ._plan import Plan

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _refusing(method: Callable[_P, _R]) -> Callable[_P, _R]:
    """Reports as an Error the arguments that the native module finds to be of the wrong type."""

    @functools.wraps(method)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return method(*args, **kwargs)
        except TypeError as error:
            given = f"{reprlib.repr(args[1:])} and {reprlib.repr(kwargs)}"
            raise Error(f"Graph.{method.__name__} cannot take {given}: {error}") from None

    return checked


def _graph_type(dtype: object) -> str:
    name = "unset" if dtype is None else dtype_name(dtype)
    return FLOAT_TYPES.get(name, name)


class Graph:
    """Tensors and nodes. A node's outputs are virtual until set_output(True)."""

    @_refusing
    def __init__(
        self,
        name: str = "",
        io_data_type: object = "float",
        intermediate_data_type: object = "float",
        compute_data_type: object = "float",
    ) -> None:
        self._core = _core.Graph()
        types = map(_graph_type, (io_data_type, intermediate_data_type, compute_data_type))
        self._core.configure(name, *types)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Graph":
        """Reads hipDNN's JSON. The graph's meaning is checked when it is built."""
        if not isinstance(text, (str, bytes)):
            raise refusal("text", text, "JSON as str or bytes")
        graph = cls()
        graph._core.read_json(
            text.encode(errors="surrogatepass") if isinstance(text, str) else text
        )
        return graph

    def to_json(self) -> str:
        return self._core.write_json()

    @classmethod
    def from_binary(cls, data: bytes | bytearray | memoryview) -> "Graph":
        """Reads hipDNN's FlatBuffers form."""
        if not isinstance(data, (bytes, bytearray, memoryview)):
            raise refusal("data", data, "bytes")
        graph = cls()
        graph._core.read_binary(bytes(data))
        return graph

    def to_binary(self) -> bytes:
        """It refuses a graph that uses one of blockscale's additions to hipDNN's nodes."""
        return self._core.write_binary()

    @property
    def tensors(self) -> dict[int, GraphTensor]:
        """The nodes' tensors by uid. Those given none get one from build or to_json."""
        return dict(sorted(self._core.tensors()))

    @_refusing
    def tensor(
        self,
        dims: Sequence[int],
        data_type: object = None,
        strides: Sequence[int] | None = None,
        *,
        name: str = "",
        uid: int | None = None,
        alignment: int = ALIGNMENT,
    ) -> GraphTensor:
        """A real tensor: row-major and of the graph's io type, unless told otherwise."""
        shape = integers("dims", dims)
        steps = integers("strides", dense("", shape).strides if strides is None else strides)
        tensor = GraphTensor().set_name(name).set_data_type(_graph_type(data_type))
        tensor.set_dim(shape).set_stride(steps).set_alignment(alignment)
        return tensor if uid is None else tensor.set_uid(uid)

    @_refusing
    def scalar(self, value: float, *, name: str = "") -> GraphTensor:
        """A float that is part of the graph and needs no buffer."""
        return GraphTensor().set_name(name).set_value(value)

    @_refusing
    def block_scale_dequantize(
        self,
        x: GraphTensor,
        scale: GraphTensor,
        block_size: int | Sequence[int],
        *,
        scale_layout: str = "plain",
        global_scale: GraphTensor | None = None,
        name: str = "",
    ) -> GraphTensor:
        sizes = integers("block_size", block_size, bits=32)
        return self._core.dequantize(name, x, scale, sizes, scale_layout, global_scale, None)

    @_refusing
    def block_scale_quantize(
        self,
        x: GraphTensor,
        block_size: int,
        *,
        axis: int | None = None,
        transpose: bool = False,
        rule: str = "rceil",
        scale_layout: str = "plain",
        global_scale: GraphTensor | None = None,
        computed_global_scale: GraphTensor | None = None,
        name: str = "",
    ) -> tuple[GraphTensor, GraphTensor]:
        """Returns the elements and the scales, whose data types the caller sets."""
        y, scale = self._core.quantize(
            name,
            x,
            block_size,
            axis,
            transpose,
            rule,
            scale_layout,
            global_scale,
            computed_global_scale,
        )
        return y, scale

    @_refusing
    def matmul(
        self,
        a: GraphTensor,
        b: GraphTensor,
        *,
        exact: bool = False,
        group_offsets: GraphTensor | None = None,
        group_bias: GraphTensor | None = None,
        name: str = "",
    ) -> GraphTensor:
        return self._core.matmul(name, a, b, exact, group_offsets, group_bias)

    @_refusing
    def pointwise(
        self,
        mode: str,
        *inputs: GraphTensor,
        relu_lower_clip: float | None = None,
        relu_upper_clip: float | None = None,
        relu_lower_clip_slope: float | None = None,
        swish_beta: float | None = None,
        elu_alpha: float | None = None,
        softplus_beta: float | None = None,
        name: str = "",
    ) -> GraphTensor:
        for each in inputs:
            if not isinstance(each, GraphTensor):
                raise refusal("an input", each, "a GraphTensor, such as graph.scalar() gives")
        relu = (relu_lower_clip, relu_upper_clip, relu_lower_clip_slope)
        return self._core.pointwise(
            name, mode, inputs, (*relu, swish_beta, elu_alpha, softplus_beta)
        )

    @_refusing
    def slice(
        self,
        x: GraphTensor,
        start: int = 0,
        end: int | None = None,
        step: int | None = None,
        *,
        axis: int | None = None,
        name: str = "",
    ) -> GraphTensor:
        """x[start:end:step] along `axis`, which is the last by default."""
        return self._core.slice(name, x, axis, start, end, step)

    def validate(self) -> None:
        """Checks the graph, and fills in the types, dims and strides that are not set."""
        self._core.validate()

    @_refusing
    def build(self, device: object = "cpu", engine: str | None = None) -> Plan:
        """Compiles the graph. A named engine that declines it is an error."""
        index = parse_device(device)
        if engine is not None:
            one_of("engine", engine, _core.engine_names())
        return Plan(self._core.build(index, engine), index, self.tensors)
