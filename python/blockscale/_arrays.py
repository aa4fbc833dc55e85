"""NumPy and PyTorch arrays behind one interface. PyTorch is used only if the caller imported it."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  (gives NumPy the names bfloat16 and float8_*)
import numpy as np

from ._checks import refusal
from ._core import Error
from ._layout import ALIGNMENT, Layout, Shape, dense

Array: TypeAlias = Any  # numpy.ndarray or torch.Tensor

CPU = -1  # A GPU is known by its index.

# The types of plain operands and results, with their names in graphs.
FLOAT_TYPES = {
    "float32": "float",
    "float16": "half",
    "bfloat16": "bfloat16",
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
}


def is_tracing() -> bool:
    """Whether torch.compile is reading the caller. Arrays then have no memory."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def device_name(device: int) -> str:
    return "cpu" if device == CPU else f"cuda:{device}"


def parse_device(device: object) -> int:
    match = re.fullmatch(r"(cpu|cuda)(?::(\d{1,4}))?", str(device))
    if match is None:
        raise refusal("device", device, "'cpu', 'cuda' or 'cuda:<index>'")
    if match[1] == "cpu":
        return CPU
    if match[2] is not None:
        return int(match[2])
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_available() else 0


@functools.cache
def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_name(dtype: Any) -> str:
    """The name of a framework's dtype or scalar type; other values are only turned into text."""
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        dtype = np.dtype(dtype)
    return str(dtype).removeprefix("torch.")


def float_type(argument: str, dtype: object, also: str = "") -> str:
    name = dtype_name(dtype)
    for known, graph_name in FLOAT_TYPES.items():
        if name in (known, graph_name):
            return known
    raise refusal(argument, dtype, f"one of {', '.join(FLOAT_TYPES)}{also}")


class NumpyKind:
    """Arrays of one library on one device."""

    device = CPU
    stream: Callable[[], int] = int  # The current one; here always 0.

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def layout(self, name: str, array: Array) -> Layout:
        size = max(array.itemsize, 1)
        if any(stride % size for stride in array.strides):
            raise Error(
                f"{name} has strides of {array.strides} bytes; expected multiples of {size}"
            )
        strides = tuple(stride // size for stride in array.strides)
        return Layout(_name_of(array.dtype), array.shape, strides, 1)

    def empty(self, dtype: str, shape: Shape) -> Array:
        return np.empty(shape, dtype)

    def maker(self, dtype: str, shape: Shape, innermost: int | None = None) -> Callable[[], Array]:
        """The fastest way to more arrays from empty_along(), while the current GPU stays."""
        if innermost in (None, len(shape) - 1):
            return functools.partial(np.empty, shape, dtype)
        return functools.partial(self.empty_along, dtype, shape, innermost or 0)

    def full(self, shape: Shape, value: float) -> Array:
        return np.full(shape, value, np.float32)

    def view(self, array: Array, dtype: str) -> Array:
        return np.asarray(array).view(dtype)

    def permute(self, array: Array, axes: Shape) -> Array:
        return array.transpose(axes)

    def is_contiguous(self, array: Array) -> bool:
        return bool(array.flags.forc)

    def before_write(self, name: str, array: Array) -> None:
        if not array.flags.writeable:
            raise Error(f"{name} is read-only; expected an array that can be written")

    def adopt(self, array: Array) -> Array:
        """An array of any kind, as this kind on this device. It is a view where it can be."""
        if isinstance(array, np.ndarray):
            return array
        array = array.cpu().resolve_conj().resolve_neg()
        bits = torch_kind(CPU).view(array, f"int{8 * array.itemsize}")
        return bits.numpy().view(_name_of(array.dtype))

    def empty_along(self, dtype: str, shape: Shape, innermost: int) -> Array:
        """An array with the layout dense(dtype, shape, innermost)."""
        if innermost == len(shape) - 1:
            return self.empty(dtype, shape)
        others = [axis for axis in range(len(shape)) if axis != innermost]
        array = self.empty(dtype, tuple(shape[axis] for axis in (*others, innermost)))
        last = len(shape) - 1
        return self.permute(array, (*range(innermost), last, *range(innermost, last)))

    def copy_along(self, array: Array, innermost: int) -> Array:
        copy = self.empty_along(_name_of(array.dtype), tuple(array.shape), innermost)
        copy[...] = array
        return copy

    def is_dense_along(self, array: Array, innermost: int) -> bool:
        is_aligned = self.address(array) % ALIGNMENT == 0
        return is_aligned and self.layout("array", array).is_dense(innermost)


class TorchKind(NumpyKind):
    def __init__(self, device: int) -> None:
        try:
            import torch
        except ImportError:
            raise Error(f"device is {device_name(device)}, whose arrays need PyTorch") from None
        if device >= 0 and device >= torch.cuda.device_count():
            count = torch.cuda.device_count()
            raise Error(f"device is {device_name(device)}, but PyTorch finds {count} GPU(s)")
        self.device = device
        self._torch: Any = torch
        self._device = torch.device(device_name(device))
        if device != CPU:
            # The public way to the current stream takes longer than a small kernel runs.
            self.stream = functools.partial(torch._C._cuda_getCurrentRawStream, device)

    def address(self, array: Array) -> int:
        return array.data_ptr()  # type: ignore[no-any-return]

    def layout(self, name: str, array: Array) -> Layout:
        try:
            strides, address = array.stride(), array.data_ptr() | ALIGNMENT
        except RuntimeError as error:
            raise Error(f"{name} is not a dense array in memory: {error}") from None
        if array.is_neg():
            raise Error(f"{name} is a lazily negated view; expected resolve_neg() of it")
        return Layout(_name_of(array.dtype), tuple(array.shape), strides, address & -address)

    def empty(self, dtype: str, shape: Shape) -> Array:
        # PyTorch reads extents faster than a tuple of them.
        return self._torch.empty(
            *shape or [()], dtype=getattr(self._torch, dtype), device=self._device
        )

    def maker(self, dtype: str, shape: Shape, innermost: int | None = None) -> Callable[[], Array]:
        torch, strides = self._torch, dense(dtype, shape, innermost).strides
        element = getattr(torch, dtype)
        if self.device != CPU and self.device == torch.cuda.current_device():
            # What PyTorch's own compiled code calls, since it goes round the dispatcher.
            return functools.partial(
                torch._C._dynamo.guards._empty_strided_cuda, shape, strides, element
            )
        return functools.partial(
            torch.empty_strided, shape, strides, dtype=element, device=self._device
        )

    def full(self, shape: Shape, value: float) -> Array:
        return self._torch.full(shape, value, dtype=self._torch.float32, device=self._device)

    def view(self, array: Array, dtype: str) -> Array:
        return array.detach().view(getattr(self._torch, dtype))

    def permute(self, array: Array, axes: Shape) -> Array:
        return array.permute(axes)

    def is_contiguous(self, array: Array) -> bool:
        axes = tuple(reversed(range(array.ndim)))
        return bool(array.is_contiguous() or array.permute(axes).is_contiguous())

    def before_write(self, name: str, array: Array) -> None:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise Error(f"{name} requires a gradient, which writing to it would spoil")
        # Autograd, and prepared weights, notice changes by this count.
        self._torch.autograd.graph.increment_version(array)

    def counting_changes(self) -> Any:
        """A context in which new arrays count their changes, which inference mode would stop."""
        return self._torch.inference_mode(False)

    def adopt(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            can_share = array.flags.behaved and min(array.strides, default=0) >= 0
            bits = (array if can_share else np.array(array)).view(f"i{array.itemsize}")
            array = self.view(self._torch.from_numpy(bits), _name_of(array.dtype))
        return array.to(self._device)


Kind: TypeAlias = NumpyKind

NUMPY = NumpyKind()
torch_kind = functools.cache(TorchKind)


def type_name(value: object) -> str:
    """Two packages have a Tensor."""
    own = type(value)
    package = own.__module__.partition(".")[0]
    return f"{package}.Tensor" if own.__name__ == "Tensor" else own.__name__


def kind_of(name: str, array: object) -> Kind:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        if not (array.is_cuda or array.is_cpu):
            raise Error(f"{name} is on device {array.device}; expected cpu or cuda")
        return torch_kind(array.get_device())
    if isinstance(array, np.ndarray) and not isinstance(array, np.ma.MaskedArray):
        return NUMPY
    raise Error(f"{name} is of type {type_name(array)}; expected a NumPy or PyTorch array")


def require_device(name: str, kind: Kind, device: int) -> None:
    if kind.device != device:
        raise Error(f"{name} is on {device_name(kind.device)}; expected {device_name(device)}")


def inspect_floats(name: str, array: Array, device: int | None = None) -> tuple[Kind, Layout, int]:
    """The kind, layout and address of a plain array."""
    kind = kind_of(name, array)
    if device is not None:
        require_device(name, kind, device)
    layout = kind.layout(name, array)
    if layout.dtype not in FLOAT_TYPES:
        raise Error(f"{name} has dtype {layout.dtype}; expected one of {', '.join(FLOAT_TYPES)}")
    return kind, layout, kind.address(array)
