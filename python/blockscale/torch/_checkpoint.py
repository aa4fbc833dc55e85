"""Between checkpoints and models."""

import itertools
import os
import re
from collections.abc import Mapping
from typing import Any

import torch

from .._arrays import CPU, device_name, parse_device, torch_kind
from .._checkpoints.layouts import is_activation_scale
from .._checkpoints.opening import load
from .._checkpoints.roles import plain_bias_name
from .._core import Error
from .._formats import format_named
from .._tensor import Tensor
from ._swap import EXPERT_WEIGHTS, Candidate, Report, candidates, mark_config, rule_for
from ._weights import QuantizedWeights, as_torch, cloned

# What checkpoints call an expert's matrices, when each has its own.
_EXPERT_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_HOST = torch.device("cpu")


def tensors_of(model: torch.nn.Module) -> dict[str, Any]:
    """The model's state for bs.save, with Tensors as quantized weights. Tied ones come once."""
    modules = dict(model.named_modules(remove_duplicate=False))
    tensors: dict[str, Any] = {}
    seen = set()
    for key, value in model.state_dict(keep_vars=True).items():
        layer, _, own = key.rpartition(".")
        module = modules.get(layer)
        if isinstance(module, QuantizedWeights) and own.startswith("weight"):
            key, value = key.removesuffix(own) + "weight", module._oriented(module.weight)
            identity = id(module)
        else:
            identity, value = id(value), value.detach()
        if identity not in seen:
            tensors[key] = value
        seen.add(identity)
    return tensors


def _stacked(layer: str, experts: list[list[Any]]) -> Tensor:
    """[E, N, K], from each expert's matrices one above another."""
    matrices = [
        each.unswizzled() if isinstance(each, Tensor) else each for row in experts for each in row
    ]
    first = matrices[0]
    for each in matrices:
        if (
            not isinstance(each, Tensor)
            or each._layout[:2] != first._layout[:2]
            or each.shape[0] % each.block[0]
            or each.axis != 1
        ):
            raise Error(f"the experts of {layer!r} differ in format or shape, or split a block")

    def joined(arrays: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(arrays).unflatten(0, (len(experts), -1))

    factors = None
    if first._form.has_global_scale:
        factors = joined(
            [
                (
                    first.data.new_ones((), dtype=torch.float32)
                    if each.global_scale is None
                    else each.global_scale
                ).expand(len(each), 1)
                for each in matrices
            ]
        )
    data, scales = (
        joined([each.data for each in matrices]),
        joined([each.scales for each in matrices]),
    )
    return Tensor(data, scales, first.format, global_scale=factors, block=first.block)


def _stack_experts(candidate: Candidate, tensors: dict[str, Any]) -> None:
    """Puts stacks in the place of experts that are stored one by one."""
    experts = range(len(candidate.weights[0]))
    for layer, (gate, up, down) in itertools.product(candidate.names, _EXPERT_NAMES):
        if f"{layer}.0.{gate}.weight" not in tensors:
            continue
        for stack, names in zip(EXPERT_WEIGHTS, ((gate, up), (down,)), strict=True):
            rows = [
                [tensors.pop(f"{layer}.{at}.{name}.weight", None) for name in names]
                for at in experts
            ]
            if isinstance(rows[0][0], Tensor):
                tensors[f"{layer}.{stack}.weight"] = _stacked(layer, rows)
            else:
                tensors[f"{layer}.{stack}"] = _stacked_plain(layer, rows)


def _stacked_plain(layer: str, experts: list[list[Any]]) -> torch.Tensor:
    matrices = [each for row in experts for each in row]
    if any(
        each is None or isinstance(each, Tensor) or each.shape != matrices[0].shape
        for each in matrices
    ):
        raise Error(f"the experts of {layer!r} differ in format or shape")
    return torch.cat([_plain(each, _HOST) for each in matrices]).unflatten(0, (len(experts), -1))


def _take_weights(candidate: Candidate, tensors: dict[str, Any]) -> list[Tensor] | None:
    """Removes the candidate's weights from `tensors`, if they are quantized there."""
    for layer in candidate.names:
        keys = (
            [f"{layer}.{name}.weight" for name in EXPERT_WEIGHTS]
            if candidate.is_experts
            else [f"{layer}.weight"]
        )
        if all(isinstance(tensors.get(key), Tensor) for key in keys):
            weights = [tensors.pop(key) for key in keys]
            return (
                [weights[0].mT] if candidate.is_transposed and not candidate.is_experts else weights
            )
    return None


def _own_names(model: torch.nn.Module, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Without what a transformers model passes over, and with its prefix if they lack it."""
    prefix = getattr(model, "base_model_prefix", "")
    children = {name for name, _ in model.named_children()}
    has_base = prefix in children and not any(name.startswith(f"{prefix}.") for name in tensors)
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    known = model.state_dict().keys()
    result = {}
    for name, value in tensors.items():
        name = f"{prefix}.{name}" if has_base and name.partition(".")[0] not in children else name
        name = plain_bias_name(name) if plain_bias_name(name) in known else name
        is_ignored = is_activation_scale(name) or any(re.search(each, name) for each in ignored)
        if name in known or isinstance(value, Tensor) or not is_ignored:
            result[name] = value
    return result


def _check_shape(name: str, have: Any, want: torch.Tensor) -> None:
    if tuple(have.shape) != tuple(want.shape):
        raise Error(
            f"tensor {name!r} has shape {tuple(have.shape)}; the model expects {tuple(want.shape)}"
        )


def _match_rest(
    model: torch.nn.Module, tensors: dict[str, Any], replaced: set[int]
) -> list[tuple[torch.Tensor, Any]]:
    """Each of the model's other tensors, with its value."""
    state = model.state_dict(keep_vars=True)
    values: dict[int, str] = {}
    for name, value in tensors.items():
        if name not in state:
            is_state = name.rpartition(".")[2].startswith("weight_")
            hint = "; for a quantized model, give tensors_of(model)" if is_state else ""
            raise Error(f"tensor {name!r} has no place in the model{hint}")
        _check_shape(name, value, state[name])
        is_float = isinstance(value, Tensor) or "float" in str(value.dtype)
        if state[name].is_floating_point() and not is_float:
            raise Error(f"tensor {name!r} is {value.dtype}; the model expects {state[name].dtype}")
        twin = values.setdefault(id(state[name]), name)
        if twin != name and not torch.equal(
            *(_plain(tensors[each], _HOST).cpu() for each in (twin, name))
        ):
            raise Error(f"tensors {twin!r} and {name!r} differ, but the model ties them")
    for name, target in state.items():
        if id(target) not in values and id(target) not in replaced:
            raise Error(f"the model's {name!r} is missing from it")
    return [(state[name], tensors[name]) for name in values.values()]


def _plain(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return as_torch("tensor", value, value.ndim).to(device).dequantize()
    return value if isinstance(value, torch.Tensor) else torch_kind(CPU).adopt(value)


def _fill(target: torch.Tensor, value: Any, device: torch.device, copies: bool) -> None:
    value = _plain(value, device)
    if not target.is_meta:
        target.copy_(value)
        return
    value = value.to(device, target.dtype, copy=copies)
    # The object stays, so ties do too.
    is_parameter = isinstance(target, torch.nn.Parameter)
    torch.utils.swap_tensors(
        target, torch.nn.Parameter(value, target.requires_grad) if is_parameter else value
    )


def load_(
    model: torch.nn.Module,
    checkpoint: str | os.PathLike[str] | Mapping[str, Any],
    activations: str | None = None,
    rule: str = "rceil",
    device: object = "cpu",
) -> Report:
    """Loads a path, or what bs.load gave, into a model that is not quantized yet.

    Layers whose weights are quantized there are swapped, and their weights are not widened. Those
    on the meta device go to `device`. If a tensor is missing, extra or misshapen, nothing changes.
    """
    path = None if isinstance(checkpoint, Mapping) else checkpoint
    tensors = checkpoint if isinstance(checkpoint, Mapping) else load(checkpoint, "cpu")
    report: Report = load_into(model, candidates(model), tensors, path, activations, rule, device)
    return report


@torch.no_grad()
def load_into(
    model: torch.nn.Module,
    found: list[Candidate],
    tensors: Mapping[str, Any],
    path: str | os.PathLike[str] | None,
    activations: str | None,
    rule: str,
    device: object,
) -> Report:
    """Without a `path` the tensors are the caller's, and the model gets copies."""
    rule_for([] if activations is None else [format_named("activations", activations)], rule)
    place = torch.device(device_name(torch_kind(parse_device(device)).device))
    report, swaps = Report(), []
    try:
        tensors = _own_names(model, tensors)
        for candidate in found:
            name = candidate.names[0]
            if isinstance(candidate.module, QuantizedWeights):
                raise Error(f"the model's {name!r} is quantized already; use load_state_dict")
            if candidate.is_experts and not candidate.is_transposed:
                _stack_experts(candidate, tensors)
            weights = None if candidate.obstacle else _take_weights(candidate, tensors)
            if weights is None:
                report.skipped[name] = candidate.obstacle or "it is not quantized in the checkpoint"
                continue
            for have, want in zip(weights, candidate.weights, strict=True):
                _check_shape(name, have, want)
            swaps.append((candidate, weights))
        if activations is not None and not swaps:
            raise Error("it has no quantized layer to take activations; quantize_ makes those")
        replaced = {
            id(each)
            for candidate, _ in swaps
            for own, each in candidate.module.named_parameters()
            if not own.endswith("bias")
        }
        rest = _match_rest(model, tensors, replaced)
    except Error as error:
        raise Error(f"{path or 'checkpoint'}: {error}") from None
    for target, value in rest:
        _fill(target, value, place, path is None)
    for candidate, weights in swaps:
        old = candidate.weights[0].device
        moved = [each.to(place if old.type == "meta" else old) for each in weights]
        if path is None:
            moved = [cloned(each) for each in moved]
        candidate.replace(model, moved, activations, rule)
        report.quantized.append(candidate.names[0])
    mark_config(model, report)
    return report
