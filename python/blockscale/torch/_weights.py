"""The part of a module that owns quantized weights."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from .._arrays import NUMPY, is_tracing, torch_kind, type_name
from .._checkpoints import extension
from .._core import Error
from .._prepare import prepare
from .._tensor import Tensor
from ._operators import arrays_of, flatten, unflatten

_BUFFERS = ("_codes", "_scales", "_factor")


def as_torch(name: str, weight: object, rank: int) -> Tensor:
    if not isinstance(weight, Tensor) or weight.ndim != rank:
        what = weight if isinstance(weight, Tensor) else f"of type {type_name(weight)}"
        raise Error(f"{name} is {what}; expected a Tensor with {rank} axes, as from bs.quantize")
    return weight._as_kind(torch_kind(weight._kind.device)) if weight._kind is NUMPY else weight


def cloned(weight: Tensor) -> Tensor:
    arrays, form, blocking = flatten(weight)
    return unflatten([each.clone() for each in arrays], form, blocking)  # type: ignore[no-any-return]


class QuantizedWeights(torch.nn.Module):
    """Keeps them prepared for their device, in buffers. FP32 scales are held as integers there, so
    that `half()` and its like cannot round them."""

    # The state_dict has the weights as [K, N], like the layer that this one replaced.
    is_stored_transposed = False
    _dtype = torch.float32

    @property
    def weight(self) -> Tensor:
        """Its `dtype` is what a plain layer's would be, since models and LoRA libraries ask."""
        weight = self._stored()
        weight.dtype = self._dtype
        return weight

    def _stored(self) -> Tensor:
        if not is_tracing() and self._is_held():
            return self._weight
        # The buffers were swapped, as torch.func and offloading do, or are being traced.
        arrays = [getattr(self, name) for name in self._buffer_names]
        arrays = [
            each.view(torch.float32) if each.dtype == torch.int32 else each for each in arrays
        ]
        return unflatten(arrays, self._form, self._blocking)  # type: ignore[no-any-return]

    def _hold(self, weight: Tensor) -> None:
        self._weight, self._shape = prepare(weight), weight.shape
        arrays, self._form, self._blocking = flatten(self._weight)
        self._held = [
            each.view(torch.int32) if each.is_floating_point() else each for each in arrays
        ]
        self._buffer_names = _BUFFERS[: len(arrays)]
        for name, array in zip(_BUFFERS, [*self._held, None], strict=False):
            self.register_buffer(name, array, persistent=False)

    def _hold_again(self) -> None:
        if not self._is_held() and not self._codes.is_meta:
            self._hold(self.weight)

    def _is_held(self) -> bool:
        return all(map(operator.is_, self._buffers.values(), self._held))

    def _apply(self, function: Callable[..., Any], recurse: bool = True) -> Any:
        def keeping_bytes(old: torch.Tensor) -> Any:
            """`type()` casts integers too."""
            new = function(old)
            is_cast = new.dtype != old.dtype and not old.is_floating_point()
            return old.to(new.device) if is_cast else new

        super()._apply(keeping_bytes, recurse)
        self._dtype = function(torch.empty(0, dtype=self._dtype)).dtype
        self._hold_again()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_weight": None, "_held": [None]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold_again()

    def _oriented(self, weight: Tensor) -> Tensor:
        return weight.mT if self.is_stored_transposed else weight

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        weight = self._oriented(self.weight)
        for suffix, part in extension.parts_of(weight).items():
            destination[f"{prefix}weight{suffix}"] = weight._kind.adopt(part)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        keys = {suffix: f"{prefix}weight{suffix}" for suffix in extension.SUFFIXES}
        parts = {suffix: state[key] for suffix, key in keys.items() if key in state}
        rest = {key: value for key, value in state.items() if key not in keys.values()}
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)
        if not parts:
            missing.append(keys[extension.CODES])
            return
        try:
            weight = self._oriented(extension.tensor_from(parts))
            self._load(weight, metadata.get("assign_to_params_buffers", False))
        except Error as error:
            errors.append(f"{prefix}weight cannot be loaded: {error}")

    def _load(self, weight: Tensor, assigns: bool) -> None:
        if weight.shape != self._shape:
            raise Error(f"it has shape {weight.shape}; expected {self._shape}")
        if assigns or self._codes.is_meta:
            self._hold(weight)
            return
        own = self.weight
        new = prepare(weight.to(own.device))
        tables = [each._fold.table for each in (own, new) if each._fold is not None]
        if new._layout != own._layout or len(tables) == 1:
            self._hold(cloned(new))
            return
        # In place, as PyTorch loads parameters, so that captured CUDA graphs stay valid.
        for target, source in zip(
            arrays_of(own) + tables[:1], arrays_of(new) + tables[1:], strict=True
        ):
            target.copy_(source)
        if tables:
            own._with_table(tables[0])
