"""Decides which methods of a module's class are replaced, and by what."""

import ast
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from maskless.torch._code.members import methods_of, names_in
from maskless.torch._code.source import edited
from maskless.torch._fusion import chains, steps
from maskless.torch._fusion.parts import DROPOUT, ENDS_IN_DROPOUT, SEQUENCE_TO_FUSE, Parts
from maskless.torch._patch import drop_paths, lora, recurrent
from maskless.torch._patch.live import Function, Replace
from maskless.torch._patch.rebinding import HelperEdit, idle_dropout, rebind
from maskless.torch._probe.findings import remembered
from maskless.torch._sites.catalogue import DROP_PATH, RECURRENT, is_stock_forward
from maskless.torch._sites.drop_paths import is_drop_path_forward
from maskless.torch._sites.reach import calls_our_dropout, reach
from maskless.torch._sites.trials import Subject, is_worth_trying
from maskless.torch._skipping.regions import Branch, move_branches

# Pickles hold these strings, `DROP_PATH` and `RECURRENT` as roles.
LORA_DROPOUT, LORA_LINEAR = "LoRA dropout", "LoRA linear"
_FORWARD_OF_ROLE = {LORA_DROPOUT: lora.replace_dropout, LORA_LINEAR: lora.replace_linear}
_FUSED = HelperEdit("fused", functools.partial(edited, edit=functools.partial(chains.fuse, parts=())))


class Variant(NamedTuple):
    """Holds what a module's patched class depends on, beside its own class."""

    role: str = ""
    parts: Parts | None = None  # It is None if nothing is fused.
    gates: tuple[str, ...] | None = None  # These children are drop paths. It is None if no branch is to be skipped.
    narrowing: "Overlay | None" = None  # It keeps a stored model to the methods that its release replaced.
    overlay: "Overlay | None" = None  # This change lasts for a block, such as `monte_carlo`'s. Pickles leave it out.


@dataclass(frozen=True)
class _Fusing:
    """Makes a method's replacement."""

    parts: Parts
    is_opened: bool = False

    def __call__(self, function: Function) -> Function:
        if is_stock_forward(function, "Sequential"):
            return functools.wraps(function)(lambda self, input: steps.run_sequence(self, input))
        return rebind(self.edit(function)[0], _FUSED)

    def edit(self, function: Function) -> tuple[Function, frozenset[str]]:
        """Returns the function with its chains fused, and the descriptions of those chains."""
        found: set[str] = set()

        def edit(definition: ast.FunctionDef, inner: FunctionType) -> set[str]:
            found.update(chains.fuse(definition, inner, self.parts, self.is_opened))
            return found

        dropouts = {"dropout", *(name for name, kind in self.parts if kind in (DROPOUT, ENDS_IN_DROPOUT))}
        is_worth_reading = names_in(function) & dropouts and not is_stock_forward(function, "Dropout")
        # A wrapper that someone puts around the method later expects a tensor from it, and not a step.
        is_wrapped = self.is_opened and hasattr(function, "__wrapped__")
        changed = edited(function, edit) if is_worth_reading and not is_wrapped else function
        return changed, frozenset(() if changed is function else found)


@dataclass(frozen=True)
class _Skipping:
    """Makes the replacement of a method that has branches to skip. Only pristine source is edited, so it also fuses."""

    gates: tuple[str, ...]
    parts: Parts | None

    def __call__(self, function: Function) -> Function:
        return rebind(self.edit(function)[0], None if self.parts is None else _FUSED)

    def edit(self, function: Function) -> tuple[Function, tuple[Branch, ...]]:
        found: list[Branch] = []

        def edit(definition: ast.FunctionDef, inner: FunctionType) -> bool:
            is_fused = self.parts is not None and chains.fuse(definition, inner, self.parts)
            found.extend(move_branches(definition, inner, self.gates))
            return bool(found or is_fused)

        changed = edited(function, edit)
        return changed, () if changed is function else tuple(found)


@dataclass(frozen=True)
class _DroppingPaths:
    """Makes the replacement of a drop path's `forward`."""

    cls: type

    def __call__(self, function: Function) -> Function:
        subject = Subject(function, self.cls)
        return drop_paths.forward_stand_in(subject, rebind(function)) if is_worth_trying(subject) else rebind(function)


class Method(NamedTuple):
    owner: type
    name: str
    kinds: frozenset[str]
    replace: Replace
    fused: frozenset[str] = frozenset()
    opened: Replace | None = None  # It makes the twin that `steps.opened` looks for.
    branches: tuple[Branch, ...] = ()
    applies: Callable[[Any], bool] | None = None  # Where this is false, the original runs.

    @property
    def fuses(self) -> bool:
        """Tells whether `rebind` gives the same masks, and `replace` only spares kernels or memory beside that."""
        is_fusing = isinstance(self.replace, _Fusing) and not self.replace.is_opened
        return is_fusing or self.replace in _FORWARD_OF_ROLE.values()

    @property
    def at_rest(self) -> Function | None:
        """Returns what to run in evaluation, unless it may draw then. A call of `F.dropout` may be on in any mode."""
        function = getattr(self.owner, self.name)
        if not (self.fuses or self.replace is rebind):
            return None
        if is_stock_forward(function, "Dropout"):
            return idle_dropout(function)
        return None if reach(function) or calls_our_dropout(function) else function


Overlay = Callable[[type, list[Method]], list[Method]]  # It gets a class and the methods that `patch` would replace.


@remembered
def _own_forwards(cls: type) -> list[Subject]:
    """Returns those of the class's `forward`s that may be drop paths."""
    subjects = (Subject(function, cls) for _, name, function in methods_of(cls) if name == "forward")
    return list(filter(is_worth_trying, subjects))


def is_drop_path(module: nn.Module, cls: type) -> bool:
    """Tells whether the module, which was made with the class `cls`, is a drop path."""
    return any(is_drop_path_forward(subject, module) for subject in _own_forwards(cls))


@remembered
def replaced_methods(cls: type, variant: Variant) -> list[Method]:
    found = []
    for owner, name, function in methods_of(cls):
        if name == "forward" and variant.role in _FORWARD_OF_ROLE:
            found.append(Method(owner, name, frozenset([variant.role]), _FORWARD_OF_ROLE[variant.role]))
        elif name == "forward" and variant.role == RECURRENT and owner in recurrent.OWNERS:
            found.append(Method(owner, name, frozenset([RECURRENT]), recurrent.replace_forward))
        elif variant.role == DROP_PATH and Subject(function, cls) in _own_forwards(cls):
            found.append(Method(owner, name, frozenset([DROP_PATH]), _DroppingPaths(cls)))
        elif (kinds := reach(function)) or calls_our_dropout(function):
            found.append(Method(owner, name, kinds, rebind))
    if variant.parts is not None and not variant.role:
        found = _with_fusions(cls, variant.parts, found)
    if variant.gates is not None and not variant.role:
        found = _with_skipping(cls, variant.gates, found)
    for change in filter(None, (variant.narrowing, variant.overlay)):
        found = change(cls, found)
    return found


def _with_fusions(cls: type, parts: Parts, unfused: list[Method]) -> list[Method]:
    methods, kinds = list(methods_of(cls)), {(each.owner, each.name): each.kinds for each in unfused}
    if not kinds and all(kind != DROPOUT for _, kind in parts):
        return []
    dropouts = {"dropout", *(name for name, kind in parts if kind == DROPOUT)}
    ends = {
        name
        for _, name, function in methods
        if name != "forward" and function is inspect.getattr_static(cls, name) and names_in(function) & dropouts
        if chains.ends_in_dropout(function, parts)
    }
    fusing = _Fusing((*parts, *((name, ENDS_IN_DROPOUT) for name in sorted(ends))))
    fused = {function: fusing.edit(function)[1] or _fused_in_sequence(function, parts) for *_, function in methods}
    opened = ends & {name for function, found in fused.items() if found for name in names_in(function)}
    found = []
    for owner, name, function in methods:
        twin = _Fusing(fusing.parts, is_opened=True) if name in opened and function is getattr(cls, name) else None
        if twin or fused[function] or (owner, name) in kinds:
            found.append(Method(owner, name, kinds.get((owner, name), frozenset()), fusing, fused[function], twin))
    return found


def _with_skipping(cls: type, gates: tuple[str, ...], methods: list[Method]) -> list[Method]:
    found = {(each.owner, each.name): each for each in methods}
    for owner, name, function in methods_of(cls):
        method = found.get((owner, name), Method(owner, name, frozenset(), rebind))
        if names_in(function) & {*gates, "drop_path"} or DROP_PATH in method.kinds:
            skipping = _Skipping(gates, method.replace.parts if isinstance(method.replace, _Fusing) else None)
            if branches := skipping.edit(function)[1]:
                found[owner, name] = method._replace(replace=skipping, branches=branches, opened=None)
    return list(found.values())


def _fused_in_sequence(function: FunctionType, parts: Parts) -> frozenset[str]:
    is_fused = is_stock_forward(function, "Sequential") and parts == SEQUENCE_TO_FUSE
    return frozenset([chains.ACTIVATION_NOTE] if is_fused else ())
