"""Finds the objects that a function's outer names stand for now."""

import builtins
import functools
import inspect
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from maskless.torch._code import bytecode
from maskless.torch._code.bytecode import Reference
from maskless.torch._code.members import functions_in

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "maskless"}


def package_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _root(function: FunctionType, reference: Reference) -> Any:
    name = reference.path[0]
    if reference.is_global:
        return function.__globals__.get(name, vars(builtins).get(name))
    if name not in function.__code__.co_freevars:
        return None
    try:
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents  # type: ignore[index]
    except ValueError:  # not assigned yet
        return None


def defaults_of(function: FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def is_library(value: FunctionType | type) -> bool:
    """Whether it belongs to Python, torch, NumPy or us, and so is no part of a model's own code."""
    package = package_of(value) if isinstance(value, FunctionType) else str(value.__module__).partition(".")[0]
    return package in _LIBRARIES


def resolve(function: FunctionType, reference: Reference) -> Any:
    """Follow modules and classes only, and run no code of theirs. The result is None where that leads nowhere."""
    found = _root(function, reference)
    for step in reference.path[1:]:
        if isinstance(found, ModuleType):
            found = vars(found).get(step)
        elif isinstance(found, type) and reference.is_global:
            found = inspect.getattr_static(found, step, None)
            found = found.__func__ if isinstance(found, staticmethod) else found
        else:
            return None
    return found


def owner_of(function: FunctionType, reference: Reference) -> Any:
    """The object whose attribute the reference is, or None for a plain name."""
    return resolve(function, reference._replace(path=reference.path[:-1])) if reference.path[1:] else None


def with_helpers(*functions: FunctionType) -> Iterator[FunctionType]:
    """Yield these functions, and all that they name, directly or not, outside the libraries."""
    seen, waiting = set(), list(functions)
    while waiting:
        function = waiting.pop()
        if function not in seen:
            seen.add(function)
            yield function
            named = (resolve(function, load.reference) for load in bytecode.loads(function.__code__))
            waiting += [each for each in named if isinstance(each, FunctionType) and not is_library(each)]


@functools.lru_cache(maxsize=4096)
def _comparisons_near(function: FunctionType) -> list[tuple[FunctionType, Reference]]:
    cls = function.__globals__.get(function.__code__.co_qualname.partition(".")[0])
    members = vars(cls).values() if isinstance(cls, type) else ()
    functions = with_helpers(function, *(each for member in members for each in functions_in(member)))
    return [
        (each, load.reference) for each in functions for load in bytecode.loads(each.__code__) if load.use == "compared"
    ]


def is_compared(value: Any, function: FunctionType) -> bool:
    """Whether the function, a helper, or another method of its class compares something with this very object."""
    return any(resolve(*each) is value for each in _comparisons_near(function))
