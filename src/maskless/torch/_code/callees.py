"""Guesses from names which modules and functions a piece of code calls."""

import functools
from types import FunctionType, MethodType

from torch import nn

from maskless.torch._code import bytecode
from maskless.torch._code.members import names_in, names_reached
from maskless.torch._code.references import defaults_of, is_library, resolve
from maskless.torch._probe.trees import leaves_of


def modules_named_in(owner: nn.Module, names: frozenset[str]) -> list[nn.Module]:
    """Returns the modules beneath the owner that code may call, if it mentions these of the owner's attributes."""
    reached = names_reached(type(owner), names)
    return [each for name, child in owner.named_children() if name in reached for each in child.modules()]


def _held_by(function: FunctionType) -> list[object]:
    references = {load.reference for load in bytecode.loads(function.__code__)}
    variables = {each._replace(path=each.path[:1]) for each in references}
    return [*defaults_of(function), *(resolve(function, each) for each in references | variables)]


def callees_of(callee: object) -> list[object]:
    """Follows closures, globals, defaults, partial calls and callable objects.

    Of a module, it gives the children that any function on the way names. If none is named, any may be called.
    """
    names, seen, waiting = frozenset[str](), dict[int, object](), [callee]
    while waiting:
        if not callable(value := waiting.pop()) or id(value) in seen:
            continue
        seen[id(value)] = value
        names |= names_in(value)
        if isinstance(value, MethodType):
            waiting += [value.__self__, value.__func__]
        elif isinstance(value, functools.partial):
            waiting += leaves_of((value.func, value.args, value.keywords))
        elif isinstance(value, FunctionType):
            waiting += [] if is_library(value) else leaves_of(_held_by(value))
        elif not isinstance(value, nn.Module) and not is_library(type(value)):
            waiting += leaves_of((type(value).__call__, getattr(value, "__dict__", None)))
    found: list[object] = []
    for value in seen.values():
        found += (modules_named_in(value, names) or value.modules()) if isinstance(value, nn.Module) else [value]
    return found
