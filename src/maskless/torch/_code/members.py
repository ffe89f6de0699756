"""Finds the functions behind the members of a class, and which of them can run."""

import functools
import inspect
from collections.abc import Iterator
from types import FunctionType

from torch import nn

from maskless.torch._code import bytecode
from maskless.torch._probe.findings import code_as_first_read, remembered

_DESCRIPTORS = (classmethod, staticmethod, property, functools.cached_property)
_FUNCTION_FIELDS = ("__func__", "fget", "fset", "func")


def methods_of(cls: type) -> Iterator[tuple[type, str, FunctionType]]:
    """Yields the methods that can run. An overridden one can if a method before it mentions `super` and its name."""
    defined: set[str] = set()
    handed_up: set[str] = set()
    for owner in cls.__mro__:
        if owner in (nn.Module, object):
            continue
        code_as_first_read(owner)
        for name, value in vars(owner).items():
            function = value.__func__ if isinstance(value, staticmethod) else value
            is_special = name.startswith("__") and name.endswith("__") and name != "__call__"
            if isinstance(function, FunctionType) and not is_special and (name not in defined or name in handed_up):
                yield owner, name, function
        defined |= vars(owner).keys()
        for value in vars(owner).values():
            if "super" in (names := names_in(value)):
                handed_up |= names


def functions_in(member: object) -> list[FunctionType]:
    """Returns the plain functions behind any kind of class member, such as a property or a static method."""
    parts = [member, *(getattr(member, name, None) for name in _FUNCTION_FIELDS if isinstance(member, _DESCRIPTORS))]
    return [each for each in parts if isinstance(each, FunctionType)]


def names_in(function: object) -> frozenset[str]:
    """Returns the names that a function mentions beneath its decorators. Any other value has none."""
    inner = inspect.unwrap(function) if isinstance(function, FunctionType) else None
    return bytecode.names(inner.__code__) if isinstance(inner, FunctionType) else frozenset()


@remembered
def names_reached(cls: type, first: frozenset[str]) -> frozenset[str]:
    """Returns these names, and all that the class's methods and properties of those names may come to mention."""
    mentions = [(name, names_in(function)) for _, name, function in (*methods_of(cls), *properties_of(cls))]
    reached: set[str] = set()
    more = set(first)
    while more:
        reached |= more
        more = {each for name, names in mentions if name in more for each in names} - reached
    return frozenset(reached)


def reached_from_forward(cls: type) -> frozenset[str]:
    """Returns the names that a call of the module may come to mention."""
    return names_reached(cls, frozenset(["forward", "__call__"]))


def properties_of(cls: type) -> Iterator[tuple[type, str, FunctionType]]:
    """Yields the owner, the name and the getter of each property that is not overridden."""
    for owner in cls.__mro__[:-1]:
        for name, value in vars(owner).items():
            is_written = type(value) is property and isinstance(value.fget, FunctionType)
            if is_written and inspect.getattr_static(cls, name) is value:
                yield owner, name, value.fget
