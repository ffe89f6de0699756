"""Recognises the modules and functions that a fused kernel can stand for, by their code."""

import ast
import functools
import itertools
from collections.abc import Collection
from types import FunctionType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from maskless._core.mask import Activation
from maskless.torch._checkpoints import checkpoint_of
from maskless.torch._code.source import definition_of
from maskless.torch._internals import has_hooks, pack_hook, runs_while_tracing
from maskless.torch._modules import Dropout
from maskless.torch._runtime.keys import in_backward
from maskless.torch._sites.catalogue import is_stock_forward, torch_name
from maskless.torch._sites.naming import PATCH_ATTRIBUTE

# Pickles hold these strings.
DROPOUT, NORM, LINEAR, ACTIVATION, ENDS_IN_DROPOUT = "dropout", "norm", "linear", "activation", "ends in dropout"
ADAPTER = "adapter"  # This is the kind of a LoRA adapter's first linear layer.
Parts = tuple[tuple[str, str], ...]  # These are some of a module's attributes, each with its kind.
SEQUENCE_TO_FUSE: Parts = (("", DROPOUT),)  # An `nn.Sequential` needs no names, so all can share one class.

# Each of torch's modules calls the function of this name in `F`.
_CALLS = {
    nn.Dropout: "dropout",
    nn.LayerNorm: "layer_norm",
    nn.RMSNorm: "rms_norm",
    nn.Linear: "linear",
    nn.ReLU: "relu",
    nn.GELU: "gelu",
    nn.SiLU: "silu",
}
_KINDS = {"dropout": DROPOUT, "layer_norm": NORM, "rms_norm": NORM, "linear": LINEAR}
_ACTIVATIONS: dict[str, Activation] = {"relu": "relu", "gelu": "gelu", "silu": "silu"}
_GELUS: dict[str, Activation] = {"none": "gelu", "tanh": "gelu_tanh"}
_OWN_ACTIVATION = "act"
# Hugging Face's activation modules have these bodies.
_FORMS = {"return self.act(input)": _OWN_ACTIVATION, "return nn.functional.silu(input)": "silu"}
# These hold each place's finding, by torch's checkpoint and by any other pack hook. Only autograd keeps those alive.
_FINDINGS, _FINDINGS_UNDER_HOOKS = WeakIdKeyDictionary(), WeakIdKeyDictionary()
_Finding = TypeVar("_Finding")


@runs_while_tracing
def _called_by(forward: object) -> str:
    return _read_call(forward) if isinstance(forward, FunctionType) else ""


@functools.lru_cache(maxsize=256)
def _read_call(forward: FunctionType) -> str:
    """Returns the name of what a module's `forward` hands its input to, or "" if the `forward` is not a known one."""
    if forward is Dropout.forward:
        return "dropout"
    if name := next((name for cls, name in _CALLS.items() if is_stock_forward(forward, cls.__name__)), ""):
        return name
    is_short = {*forward.__code__.co_names} <= {"act", "nn", "functional", "silu"}
    definition = definition_of(forward) if is_short and forward.__globals__.get("nn", nn) is nn else None
    return "" if definition is None else _FORMS.get("\n".join(map(ast.unparse, definition.body)), "")


def as_in_first_run(place: object, finding: _Finding) -> _Finding:
    """Returns what a checkpoint's first run found here. Both runs must save alike, even if hooks or wrappers change."""
    if torch.compiler.is_dynamo_compiling() or (hook := pack_hook()) is None:
        return finding
    checkpoint, is_recomputing = checkpoint_of(hook)
    if checkpoint is None and in_backward():
        return _as_in_unknown_checkpoints(place, finding)
    if is_recomputing:
        return _FINDINGS.get(checkpoint, {}).get(place, finding)
    runs, run = (_FINDINGS_UNDER_HOOKS, hook) if checkpoint is None else (_FINDINGS, checkpoint)
    if run not in runs:
        runs[run] = WeakIdKeyDictionary()
    runs[run][place] = finding
    return finding


def _as_in_unknown_checkpoints(place: object, finding: _Finding) -> _Finding:
    """Nothing ties another library's recomputation to its first run, so all that are still alive must agree."""
    earlier = {each[place] for each in _FINDINGS_UNDER_HOOKS.values() if place in each}
    if len(earlier) > 1:
        raise RuntimeError(
            "a checkpoint that is not torch's recomputes a fused module, which had a hook or wrapper in only some of "
            "its forward passes. Use patch(model, fuse=False)"
        )
    return earlier.pop() if earlier else finding


def _call_of_class(cls: type[nn.Module]) -> str:
    patch = getattr(cls, PATCH_ATTRIBUTE, None)
    return _called_by((cls if patch is None or "forward" in cls.__dict__ else patch.original).forward)


def call_of(module: object) -> str:
    """Returns the name of torch's function if calling this module does nothing but call that, and otherwise ""."""
    return as_in_first_run(module, _call_of(module)) if isinstance(module, nn.Module) else ""


def _call_of(module: nn.Module) -> str:
    cls = type(module)
    name = _call_of_class(cls)
    if not name or "forward" in module.__dict__ or cls.__call__ is not nn.Module.__call__ or has_hooks(module):
        return ""
    if name == "dropout" and not hasattr(cls, PATCH_ATTRIBUTE) and cls is not Dropout:
        return ""
    if isinstance(getattr(cls, "weight", None), property):  # A parametrisation may draw a mask of its own.
        return ""
    return name if name == _OWN_ACTIVATION or torch_name(getattr(F, name)) == name else ""


def activation_of(function: object, options: dict[str, Any]) -> Activation | None:
    """Returns our name for what this module or function computes, when it is called with these keywords."""
    if isinstance(function, functools.partial):
        return None if function.args else activation_of(function.func, {**function.keywords, **options})
    if isinstance(function, nn.Module):
        name = call_of(function)
        if name == _OWN_ACTIVATION:
            return activation_of(function.act, {})
        options = {"approximate": function.approximate} if name == "gelu" else {}
        if name == "silu" and getattr(function, "inplace", False):
            return None
    else:
        name = torch_name(function) if callable(function) else ""
    if name == "gelu" and len(options) == 1 and "approximate" in options:
        return _GELUS.get(options["approximate"])
    return None if options else _ACTIVATIONS.get(name)


def kind_of_part(value: object) -> str:
    """Guesses the value's kind, which tells where fusing is worth a try. Each call is looked at again as it runs."""
    if isinstance(value, nn.ModuleDict):
        return next(filter(None, map(kind_of_part, value.values())), "")
    if isinstance(value, nn.Module):
        name = "dropout" if isinstance(value, nn.Dropout) else _call_of_class(type(value))
        return _KINDS.get(name, ACTIVATION if name else "")
    return ACTIVATION if activation_of(value, {}) else ""


def parts_of(module: nn.Module, cls: type[nn.Module], adapters: Collection[nn.Module]) -> Parts:
    """Returns what could be fused in a module of class `cls`. `adapters` are its LoRA adapters' first linear layers."""
    if is_stock_forward(cls.forward, "Sequential") and isinstance(module, nn.Sequential):
        kinds = [kind_of_part(child) for child in module]
        return SEQUENCE_TO_FUSE if (ACTIVATION, DROPOUT) in itertools.pairwise(kinds) else ()
    parts = []
    for name, value in (*module.named_children(), *vars(module).items()):
        is_adapter = isinstance(value, nn.ModuleDict) and any(each in adapters for each in value.values())
        if callable(value) and (kind := ADAPTER if is_adapter else kind_of_part(value)):
            parts.append((name, kind))
    return tuple(parts)
