"""Built graphs."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from . import _core
from ._arrays import (
    CPU,
    FLOAT_TYPES,
    NUMPY,
    Array,
    Kind,
    device_name,
    kind_of,
    require_device,
    torch_kind,
)
from ._checks import refusal
from ._core import Error, GraphTensor
from ._layout import Layout

recording: ContextVar["list[Plan] | None"] = ContextVar("recording", default=None)


@contextlib.contextmanager
def record_plans() -> Iterator["list[Plan]"]:
    """Lists the plans that run inside a `with` block, to show their engines and routes.

    It waits for each folded matmul to finish, so it cannot be used while a CUDA graph is captured.
    """
    plans: list[Plan] = []
    token = recording.set(plans)
    try:
        yield plans
    finally:
        recording.reset(token)


class Plan:
    """A graph compiled for one device, from Graph.build. Many threads may run it at once."""

    def __init__(self, core: _core.Plan, device: int, tensors: Mapping[int, GraphTensor]) -> None:
        self._core = core
        self._layouts = {
            uid: (each.data_type, tuple(each.dims), each.strides) for uid, each in tensors.items()
        }
        self._device = device
        self._workspace_size = core.workspace_size
        # From record_plans: the share of folded matmuls' work that ran at full speed.
        self.fast_share: float | None = None

    @property
    def engine(self) -> str:
        return self._core.engine

    @property
    def declined(self) -> dict[str, str]:
        """The reason of each engine that did not take the graph."""
        return self._core.declined

    @property
    def steps(self) -> list[str]:
        """The kind of each problem and the route that solves it, for people to read."""
        return self._core.steps

    @property
    def device(self) -> str:
        return device_name(self._device)

    @property
    def workspace_size(self) -> int:
        return self._workspace_size

    def __repr__(self) -> str:
        return f"Plan(engine={self.engine!r}, device={self.device!r}, steps={self.steps})"

    def execute(self, buffers: Mapping[Any, Array]) -> None:
        """Runs the plan. `buffers` maps each real tensor, or its uid, to a contiguous array."""
        if not isinstance(buffers, Mapping):
            raise refusal("buffers", buffers, "a dict from uid to array")
        by_uid = {k.uid if isinstance(k, GraphTensor) else k: v for k, v in buffers.items()}
        arguments = self._core.arguments
        uids = [argument.uid for argument in arguments]
        addresses = [self._address(argument, by_uid.get(argument.uid)) for argument in arguments]
        if unknown := by_uid.keys() - uids:
            raise Error(f"buffers has the key {unknown.pop()!r}; the plan takes the uids {uids}")
        self.run(NUMPY if self._device == CPU else torch_kind(self._device), addresses)

    def run(self, kind: Kind, addresses: Sequence[int]) -> None:
        """For the package's own use: the caller has checked the buffers."""
        start, stream = 0, kind.stream()
        if self._workspace_size > 0:
            workspace = kind.empty("uint8", (self._workspace_size,))
            start = kind.address(workspace)
        self._core.run(addresses, start, stream)
        if (plans := recording.get()) is not None:
            recorded = copy.copy(self)
            recorded.fast_share = self._core.fast_share(start, stream)
            plans.append(recorded)

    def _check_likeness(self, name: str, layout: Layout, uid: int) -> None:
        """Buffers are bytes. But floats of the tensor's own shape are meant as its values."""
        data_type, dims, strides = self._layouts[uid]
        if layout.shape != dims or "float" not in layout.dtype:
            return
        if data_type in FLOAT_TYPES.values() and FLOAT_TYPES.get(layout.dtype) != data_type:
            raise Error(f"{name} has dtype {layout.dtype}, but the tensor's type is {data_type}")
        pairs = zip(dims, layout.strides, strides, strict=True)
        is_row_major = layout.is_dense(len(dims) - 1)
        if not is_row_major and any(extent > 1 and own != wanted for extent, own, wanted in pairs):
            raise Error(f"{name} has strides {layout.strides}, but the tensor's are {strides}")

    def _address(self, argument: _core.PlanArgument, buffer: Array) -> int:
        name = f"the buffer of tensor '{argument.name}' (uid {argument.uid})"
        if buffer is None:
            raise Error(f"{name} is missing")
        if isinstance(buffer, (bytes, bytearray, memoryview)):
            buffer = np.asarray(memoryview(buffer))
        kind = kind_of(name, buffer)
        require_device(name, kind, self._device)
        layout = kind.layout(name, buffer)
        if not kind.is_contiguous(buffer):
            raise Error(f"{name} has strides {layout.strides}; expected a contiguous array")
        self._check_likeness(name, layout, argument.uid)
        if kind is NUMPY and buffer.dtype.hasobject:
            raise Error(f"{name} holds Python objects; expected numbers")
        if argument.begin < 0:
            raise Error(f"{name} would be used before its start, since a stride is negative")
        if buffer.nbytes < argument.end:
            raise Error(f"{name} has {buffer.nbytes} bytes; expected at least {argument.end}")
        if argument.is_output:
            kind.before_write(name, buffer)
        return kind.address(buffer)
