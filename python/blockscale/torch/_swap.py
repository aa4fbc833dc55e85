"""Puts quantized modules in the place of a model's own."""

import collections
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._checkpoints import model_config
from .._checkpoints.compressed_tensors import refused_config
from .._checks import one_of
from .._core import Error
from .._formats import RULES, Format, format_named
from .._matmul_plan import GATED
from .._patterns import NamePatterns
from .._quantize import quantize
from .._tensor import Tensor
from ._experts import Experts
from ._linear import Linear, activate
from ._weights import QuantizedWeights

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")


@dataclasses.dataclass
class Report:
    """The names of the layers that were swapped, and for each other one the reason."""

    quantized: list[str] = dataclasses.field(default_factory=list)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        lines = (f"skipped {name}: {reason}" for name, reason in self.skipped.items())
        return "\n".join([f"quantized {len(self.quantized)} layers", *lines])


def _is_conv1d(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def _gate_of(module: torch.nn.Module) -> str | None:
    """The activation that a transformers experts module is seen to compute."""
    if not hasattr(module, "_apply_gate") or getattr(module, "has_post_expert_norm", False):
        return None
    values = torch.logspace(-2, 3, 32, device="cpu", dtype=torch.float32)
    values = torch.cat([values, -values])
    probe = torch.cartesian_prod(values, values)[:, [0, 1, 1, 0, 0, 0, 1, 0]]
    try:
        theirs = module._apply_gate(probe)
    except RuntimeError:  # It has parameters, or knows its width.
        return None
    return next(
        (
            name
            for name in GATED
            if theirs.shape == (len(probe), 4)
            and torch.allclose(theirs, activate(name, probe), atol=1e-6)
        ),
        None,
    )


@dataclasses.dataclass
class Candidate:
    """A module that multiplies by weights, with all the names that it has in the model."""

    module: Any
    names: list[str]
    obstacle: str | None = None

    @property
    def is_experts(self) -> bool:
        return "gate_up_proj" in self.module._parameters

    @property
    def is_transposed(self) -> bool:
        return _is_conv1d(self.module) or getattr(self.module, "is_transposed", False)

    @property
    def weights(self) -> list[torch.Tensor]:
        """With K last."""
        stored = [
            getattr(self.module, name)
            for name in (EXPERT_WEIGHTS if self.is_experts else ["weight"])
        ]
        return [weight.mT if self.is_transposed else weight for weight in stored]

    def replace(
        self, model: torch.nn.Module, weights: list[Tensor], activations: str | None, rule: str
    ) -> None:
        old = self.module
        new: torch.nn.Module
        if self.is_experts:
            biases = [getattr(old, f"{name}_bias", None) for name in EXPERT_WEIGHTS]
            new = Experts(
                weights[0], weights[1], biases[0], biases[1], str(_gate_of(old)), activations, rule
            )
        else:
            new = Linear(weights[0], old.bias, activations, rule)
            new.is_stored_transposed, new._dtype = self.is_transposed, old.weight.dtype
        new.train(old.training)
        vars(new).update(
            {
                name: hooks
                for name, hooks in vars(old).items()
                if name.startswith(("_forward_", "_backward_", "_is_full_backward"))
            }
        )
        for name in self.names:
            model.set_submodule(name, new)


def _is_read_directly(model: torch.nn.Module, name: str) -> bool:
    above, _, own = name.rpartition(".")
    parent = model.get_submodule(above)
    return isinstance(parent, (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)) or (
        "Mamba" in type(parent).__name__ and own in ("x_proj", "dt_proj", "out_proj")
    )


def _is_adapter(module: torch.nn.Module, name: str) -> bool:
    """peft's layers list their children that are."""
    for part in name.split("."):
        if part in getattr(module, "adapter_layer_names", ()):
            return True
        module = module.get_submodule(part)
    return False


def _obstacle(
    model: torch.nn.Module, candidate: Candidate, owners: dict[Any, dict[int, str]]
) -> str | None:
    module = candidate.module
    if isinstance(module, QuantizedWeights):
        return "it is quantized already"
    if not candidate.names[0]:
        return "it is the model itself, which cannot be swapped in place"
    if "forward" in vars(module) or (
        isinstance(module, torch.nn.Linear) and type(module) is not torch.nn.Linear
    ):
        return f"it is a {type(module).__name__} that may have a forward of its own"
    if any(_is_read_directly(model, name) for name in candidate.names):
        return "its parent reads its weight directly"
    if _is_adapter(model, candidate.names[0]):
        return "it is part of an adapter"
    if candidate.is_experts and _gate_of(module) is None:
        return "its activation is neither swiglu nor swiglu_oss"
    known = (
        {name + ending for name in EXPERT_WEIGHTS for ending in ("", "_bias")}
        if candidate.is_experts
        else {"weight", "bias"}
    )
    if unknown := module.state_dict().keys() - known:
        return f"it also has {min(unknown)}"
    for parameter in module.parameters():
        if type(parameter) is not torch.nn.Parameter:
            return f"its weight is a {type(parameter).__name__}"
        if others := [
            name for owner, name in owners[_identity(parameter)].items() if owner != id(module)
        ]:
            return f"its weight is tied to {others[0]}"
    return None


def _identity(parameter: torch.Tensor) -> object:
    has_memory = type(parameter) is torch.nn.Parameter and not parameter.is_meta
    return (
        (parameter.device, parameter.data_ptr())
        if has_memory and parameter.numel()
        else id(parameter)
    )


def candidates(model: torch.nn.Module) -> list[Candidate]:
    if not isinstance(model, torch.nn.Module):
        raise Error(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    found: dict[int, Candidate] = {}
    owners: dict[Any, dict[int, str]] = collections.defaultdict(dict)
    for name, module in model.named_modules(remove_duplicate=False):
        for own, parameter in module.named_parameters(name, recurse=False):
            owners[_identity(parameter)][id(module)] = own
        has_experts = all(
            getattr(module._parameters.get(each), "ndim", 0) == 3 for each in EXPERT_WEIGHTS
        )
        if (
            isinstance(module, (torch.nn.Linear, QuantizedWeights))
            or _is_conv1d(module)
            or has_experts
        ):
            found.setdefault(id(module), Candidate(module, [])).names.append(name)
    for candidate in found.values():
        candidate.obstacle = _obstacle(model, candidate, owners)
    return list(found.values())


def _misfit(candidate: Candidate, forms: Iterable[Format]) -> str | None:
    for weight in candidate.weights:
        if weight.device.type not in ("cpu", "cuda"):
            return f"its weight is on {weight.device}"
        if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return f"its weight is {weight.dtype}"
        for form in forms:
            if weight.shape[-1] % form.block_size:
                return f"its {weight.shape[-1]} inputs are not whole blocks of {form.block_size}"
    return None


def rule_for(forms: list[Format], rule: str) -> Callable[[Format | None], str]:
    """A rule applies to those formats that have rules, and there must be one."""
    one_of("rule", rule, max((form.rules for form in forms), key=len, default=RULES[:1]))
    return lambda form: rule if form and rule in form.rules else RULES[0]


def mark_config(model: torch.nn.Module, report: Report) -> None:
    """Or transformers would load what its save_pretrained writes, and leave those layers random."""
    configs = (getattr(module, "config", None) for module in model.modules())
    config = next((each for each in configs if hasattr(each, "to_diff_dict")), None)
    if report.quantized and config is not None:
        setattr(config, model_config.KEY, refused_config())


def quantize_(
    model: torch.nn.Module,
    weights: str = "mxfp4",
    activations: str | None = None,
    rule: str = "rceil",
    skip: str | Iterable[str] = (),
) -> Report:
    """Swaps the model's nn.Linear, Conv1D and experts modules for quantized ones, in place.

    With `activations`, each layer also quantizes its input to that format. `skip` has names or
    globs, such as "lm_head" or "layers.0.*". The report says which layers were left, and why.
    """
    form = format_named("weights", weights)
    input_form = None if activations is None else format_named("activations", activations)
    forms = [form, input_form] if input_form else [form]
    rule_of = rule_for(forms, rule)
    found = candidates(model)
    patterns = NamePatterns(skip)
    patterns.require_use("skip", [name for name, _ in model.named_modules(remove_duplicate=False)])
    if found and not found[0].names[0]:
        raise Error(
            f"model is a single {type(model).__name__}; wrap it, as in nn.Sequential(model)"
        )
    report = Report()
    while found:
        # Each layer's old weights are freed before the next is quantized.
        candidate = found.pop(0)
        reason = (
            "it is in skip" if any(map(patterns.match, candidate.names)) else candidate.obstacle
        )
        if reason := reason or _misfit(candidate, forms):
            report.skipped[candidate.names[0]] = reason
            continue
        tensors = [quantize(each, weights, rule=rule_of(form)) for each in candidate.weights]
        candidate.replace(model, tensors, activations, rule_of(input_form))
        report.quantized.append(candidate.names[0])
    mark_config(model, report)
    return report
