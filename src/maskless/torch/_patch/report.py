"""What `patch` replaced, read back from the patched modules."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

from torch import jit, nn

from maskless.torch._internals import is_compiled_function, is_compiled_wrapper
from maskless.torch._patch import huggingface
from maskless.torch._patch.classes import Patch, own_class, patch_of, refusal
from maskless.torch._patch.methods import (
    DROP_PATH,
    LORA_DROPOUT,
    Find,
    Variant,
    functions_in,
    methods_of,
    names_in,
    reached_from_forward,
)
from maskless.torch._patch.reach import (
    ATTENTION,
    DROPOUT,
    REGISTERED_ATTENTION,
    kind_by_name,
    reach,
    used_by,
)

_DROPOUT_MODULES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
OWN_DRAWS = {"bernoulli", "bernoulli_", "rand", "rand_like", "uniform_"}


@dataclass
class PatchReport:
    """By module name: the kind of dropout `taken` over there, why it was `left`, and what is `fused` with it."""

    taken: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    fused: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        for title, entries in (("Taken over", self.taken), ("Fused", self.fused), ("Left to torch", self.left)):
            if not entries and entries is self.fused:
                continue
            names = defaultdict(list)
            for name, description in entries.items():
                names[description].append(name or "the model itself")
            lines.append(f"{title}:" if names else f"{title}: nothing found")
            for what, found in names.items():
                lines.append(f"  {len(found)} x {what} ({found[0]}{', ...' if len(found) > 1 else ''})")
        lines.append("This comes from reading the code. `audit` runs a step, and tells who drew each mask.")
        return "\n".join(lines)


PatchReport.__module__ = "maskless.torch"


def _held_by(function: Any) -> Iterator[Any]:
    """A wrapper, and everything that it says it wraps."""
    yield function
    inner = function.__func__ if isinstance(function, MethodType) else getattr(function, "__wrapped__", None)
    if inner is not None:
        yield from _held_by(inner)


def runs_replacement(module: nn.Module, name: str) -> bool:
    """An attribute of the module hides its class's method, unless it hands on to that."""
    if name not in vars(module):
        return True
    held = list(_held_by(vars(module)[name]))
    if isinstance(held[0], functools.partial) and "_old_forward" in vars(module):  # accelerate's hooks
        held = list(_held_by(vars(module)["_old_forward"]))
    return getattr(type(module), name) in held


def _taken(module: nn.Module, patch: Patch) -> Iterator[tuple[bool, str]]:
    """Each finding, after whether it was taken over."""
    name = patch.original.__name__
    kinds: set[str] = set()
    for method in patch.methods:
        if runs_replacement(module, method.name):
            kinds |= method.kinds
        elif method.kinds:
            yield False, f"{name}: its {method.name} was replaced on the module itself"
    if REGISTERED_ATTENTION in kinds and not huggingface.chooses_known_attention(module):
        yield False, f"{name}: its attention function drops in code of its own"
    elif kinds & {ATTENTION, REGISTERED_ATTENTION}:
        if all(parameter.is_cpu for parameter in module.parameters()):
            yield True, f"attention dropout in {name}"
        else:
            yield False, f"fused attention in {name}: on a GPU, torch's flash kernel already stores no mask"
    elif DROPOUT in kinds:
        yield True, f"{name} module" if isinstance(module, _DROPOUT_MODULES) else f"functional dropout in {name}"
    for role in sorted(kinds & {DROP_PATH, LORA_DROPOUT}):
        yield True, role


def _hides_dropout(function: Any) -> bool:
    """Whether dropout lies beneath a wrapper that cannot be looked through."""
    return any(reach(each) for each in _held_by(function)) and not reach(function)


def _imports_dropout(function: FunctionType) -> bool:
    names = names_in(function)  # an import's module is among them
    return "torch.nn.functional" in names and any(map(kind_by_name, names))


def left_in_class(cls: type, ignores_own_draws: bool) -> list[str]:
    name, reasons = cls.__name__, []
    if cls.__module__.startswith("maskless.") or issubclass(cls, nn.RNNBase):
        return []
    for _, method, function in methods_of(cls):
        compiled = [each for _, each in used_by(function) if isinstance(each, FunctionType)]
        if any(map(_hides_dropout, [function, *filter(is_compiled_function, compiled)])):
            reasons.append(f"{name}: dropout in its {method} is behind a compiled function or an unknown wrapper")
        if _imports_dropout(function):
            reasons.append(f"{name}: its {method} imports torch's dropout as it runs")
    for owner in cls.__mro__:
        for member, value in vars(owner).items():
            if isinstance(value, classmethod | property) and any(map(reach, functions_in(value))):
                reasons.append(f"{name}: its {member} is a {type(value).__name__}")
    draws = reached_from_forward(cls) & OWN_DRAWS
    if draws and not ignores_own_draws:
        reasons.append(f"{name}: any mask that it draws with {' or '.join(sorted(draws))} stays its own")
    return reasons


def has_recurrent_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and module.dropout > 0 and module.num_layers > 1


def scripted_dropout_in(module: nn.Module) -> bool:
    """In the module's own code, and not its children's."""
    return isinstance(module, jit.ScriptModule) and bool(
        re.search(r"(aten::|Function = prim::Constant.name=.)\w*dropout", str(getattr(module, "graph", "")))
    )


def left_in_module(module: nn.Module) -> Iterator[str]:
    cls = own_class(module)
    name = cls.__name__
    if has_recurrent_dropout(module):
        yield f"{name}: its dropout is inside torch's C++ code"
    for attribute, value in [each for each in vars(module).items() if callable(each[1])]:
        function = value.__func__ if isinstance(value, MethodType) else value
        is_own_method = function is getattr(cls, attribute, None)
        if not is_own_method and (reach(function) or reach(type(value).__call__)):
            yield f"{name}: its attribute {attribute} holds a function with dropout"


def describe(model: nn.Module, find: Find) -> PatchReport:
    report, left_in = PatchReport(), functools.cache(left_in_class)
    for name, module in model.named_modules():
        cls, patch = own_class(module), patch_of(module)
        methods = [] if patch is None else patch.methods
        if fused := {each for method in methods if runs_replacement(module, method.name) for each in method.fused}:
            report.fused[name] = "; ".join(sorted(fused))
        findings = [] if patch is None else list(_taken(module, patch))
        if isinstance(module, jit.ScriptModule) or (patch is None and find(cls, Variant())):
            findings.append((False, f"{cls.__name__}: {refusal(cls)}"))
        elif not is_compiled_wrapper(module):
            reasons = [*left_in(cls, any(method.kinds for method in methods)), *left_in_module(module)]
            findings += [(False, reason) for reason in reasons]
        for entries, wanted in ((report.taken, True), (report.left, False)):
            if texts := [text for is_taken, text in findings if is_taken == wanted]:
                entries[name] = "; ".join(texts)
    return report
