"""Which methods of a module's class are replaced, and by what."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from maskless.torch._patch import bytecode, chains, drop_paths, fusion, lora, switches
from maskless.torch._patch.parts import DROPOUT, ENDS_IN_DROPOUT, SEQUENCE_TO_FUSE, Parts
from maskless.torch._patch.reach import calls_our_dropout, is_stock_forward, reach
from maskless.torch._patch.rebinding import FUSED, SAMPLING, rebind
from maskless.torch._patch.source import edited

# Pickles hold these strings.
DROP_PATH, LORA_DROPOUT, LORA_LINEAR = "drop path", "LoRA dropout", "LoRA linear"
_FORWARD_OF_ROLE = {
    DROP_PATH: drop_paths.replace_forward,
    LORA_DROPOUT: lora.replace_dropout,
    LORA_LINEAR: lora.replace_linear,
}
_DESCRIPTORS = (classmethod, staticmethod, property, functools.cached_property)
_FUNCTION_FIELDS = ("__func__", "fget", "fset", "func")


class Variant(NamedTuple):
    """What a module's patched class depends on, beside its own class. Pickles hold the fields in this order."""

    role: str = ""
    format_1: bool = False  # replace only what a forward pass in training reaches, so that seeds give the same masks
    parts: Parts | None = None  # None if nothing is fused
    sampling: bool = False  # dropout is on whatever `training` says. Pickles leave this out


@dataclass(frozen=True)
class _Fusing:
    """Makes a method's replacement."""

    parts: Parts
    is_opened: bool = False

    def __call__(self, function: Any) -> Any:
        if is_stock_forward(function, "Sequential"):
            return functools.wraps(function)(lambda self, input: fusion.run_sequence(self, input))
        return rebind(self.edit(function)[0], FUSED)

    def edit(self, function: Any) -> tuple[Any, frozenset[str]]:
        """Also say what was fused."""
        found: set[str] = set()

        def edit(definition: Any, inner: FunctionType) -> set[str]:
            found.update(chains.fuse(definition, inner, self.parts, self.is_opened))
            return found

        dropouts = {"dropout", *(name for name, kind in self.parts if kind in (DROPOUT, ENDS_IN_DROPOUT))}
        is_worth_reading = names_in(function) & dropouts and not is_stock_forward(function, "Dropout")
        changed = edited(function, edit) if is_worth_reading else function
        return changed, frozenset(() if changed is function else found)


def _sampling(function: Any) -> Any:
    return rebind(switches.turned_on(function), SAMPLING)


class Method(NamedTuple):
    owner: type
    name: str
    kinds: frozenset[str]
    replace: Callable[[Any], Any]
    fused: frozenset[str] = frozenset()
    opened: Callable[[Any], Any] | None = None  # makes the twin that `fusion.opened` looks for


Find = Callable[[type, Variant], list[Method]]  # `replaced_methods`, perhaps behind a cache


def methods_of(cls: type) -> Iterator[tuple[type, str, FunctionType]]:
    """Those that can run: an overridden one counts only if a method before it mentions `super` and its name."""
    defined: set[str] = set()
    handed_up: set[str] = set()
    for owner in cls.__mro__:
        if owner in (nn.Module, object):
            continue
        for name, value in vars(owner).items():
            function = value.__func__ if isinstance(value, staticmethod) else value
            is_special = name.startswith("__") and name.endswith("__") and name != "__call__"
            if isinstance(function, FunctionType) and not is_special and (name not in defined or name in handed_up):
                yield owner, name, function
        defined |= vars(owner).keys()
        for value in vars(owner).values():
            if "super" in (names := names_in(value)):
                handed_up |= names


def functions_in(member: Any) -> list[FunctionType]:
    """Those behind any kind of member of a class."""
    parts = [member, *(getattr(member, name, None) for name in _FUNCTION_FIELDS if isinstance(member, _DESCRIPTORS))]
    return [each for each in parts if isinstance(each, FunctionType)]


def names_in(function: Any) -> set[str]:
    """The names in a function, beneath its decorators."""
    inner = inspect.unwrap(function) if isinstance(function, FunctionType) else None
    return bytecode.names(inner.__code__) if isinstance(inner, FunctionType) else set()


def reached_from_forward(cls: type) -> set[str]:
    """The names that a call of the module may come to mention."""
    mentions = [(name, names_in(function)) for _, name, function in methods_of(cls)]
    reached: set[str] = set()
    more = {"forward", "__call__"}
    while more:
        reached |= more
        more = {each for name, names in mentions if name in more for each in names} - reached
    return reached


def replaced_methods(cls: type, variant: Variant) -> list[Method]:
    found = []
    allowed = reached_from_forward(cls) if variant.format_1 else None
    for owner, name, function in methods_of(cls):
        if name == "forward" and variant.role and (variant.role != DROP_PATH or drop_paths.is_drop_path(function)):
            found.append(Method(owner, name, frozenset([variant.role]), _FORWARD_OF_ROLE[variant.role]))
        elif allowed is None or name in allowed:
            kinds, is_switched = reach(function), variant.sampling and switches.turned_on(function) is not function
            if kinds or is_switched or calls_our_dropout(function):
                found.append(Method(owner, name, kinds, _sampling if variant.sampling else rebind))
    return found if variant.parts is None or variant.role else _with_fusions(cls, variant.parts, found)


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


def _fused_in_sequence(function: FunctionType, parts: Parts) -> frozenset[str]:
    is_fused = is_stock_forward(function, "Sequential") and parts == SEQUENCE_TO_FUSE
    return frozenset([chains.ACTIVATION_NOTE] if is_fused else ())


def has_drop_path(cls: type) -> bool:
    return any(name == "forward" and drop_paths.is_drop_path(function) for _, name, function in methods_of(cls))
