"""Guesses from names which modules a piece of code calls."""

import functools
from collections.abc import Iterator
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


def modules_called_by(callee: object) -> Iterator[nn.Module]:
    """Follows closures, globals, defaults and partial calls. If no child of a module is named, any may be called."""
    seen, waiting = set(), [(callee, frozenset[str]())]
    while waiting:
        value, names = waiting.pop()
        if isinstance(value, nn.Module):
            yield from modules_named_in(value, names) or value.modules()
        elif isinstance(value, MethodType):
            waiting += [(value.__self__, names_in(value.__func__)), (value.__func__, names)]
        elif isinstance(value, functools.partial):
            waiting += [(each, names_in(value.func)) for each in leaves_of((value.func, value.args, value.keywords))]
        elif isinstance(value, FunctionType) and value not in seen and not is_library(value):
            seen.add(value)
            variables = {
                load.reference._replace(path=load.reference.path[:1]) for load in bytecode.loads(value.__code__)
            }
            held = [*defaults_of(value), *(resolve(value, each) for each in variables)]
            waiting += [(each, names_in(value)) for each in leaves_of(held)]
