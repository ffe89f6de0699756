"""Finds the objects that a function's outer names stand for now."""

import builtins
import inspect
import sys
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType

from maskless.torch._code import bytecode
from maskless.torch._code.bytecode import Reference
from maskless.torch._code.members import functions_in
from maskless.torch._probe.findings import looked_up, remembered

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "maskless"}


def package_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


def content_of(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return None


def _root(function: FunctionType, reference: Reference) -> object:
    name = reference.path[0]
    if reference.is_global:
        return looked_up(function.__globals__, name) if name in function.__globals__ else vars(builtins).get(name)
    enclosed, cells = function.__code__.co_freevars, function.__closure__ or ()
    return content_of(cells[enclosed.index(name)]) if name in enclosed else None


def defaults_of(function: FunctionType) -> list[object]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def is_library(value: FunctionType | type) -> bool:
    """Tells whether the value belongs to Python, torch, NumPy or us, and so is no part of a model's own code."""
    package = package_of(value) if isinstance(value, FunctionType) else str(value.__module__).partition(".")[0]
    return package in _LIBRARIES


def resolve(function: FunctionType, reference: Reference) -> object:
    """Returns what the reference stands for, or None. It follows only modules and classes, and runs no code."""
    found = _root(function, reference)
    for step in reference.path[1:]:
        if isinstance(found, ModuleType):
            found = looked_up(vars(found), step)
        elif isinstance(found, type) and reference.is_global:
            found = inspect.getattr_static(found, step, None)
            found = found.__func__ if isinstance(found, staticmethod) else found
        else:
            return None
    return found


def owner_of(function: FunctionType, reference: Reference) -> object:
    """Returns the object whose attribute the reference is, or None for a plain name."""
    return resolve(function, reference._replace(path=reference.path[:-1])) if reference.path[1:] else None


def with_helpers(*functions: FunctionType) -> Iterator[FunctionType]:
    """Yields these functions, and all that they name, directly or not, outside the libraries."""
    seen, waiting = set(), list(functions)
    while waiting:
        function = waiting.pop()
        if function not in seen:
            seen.add(function)
            yield function
            named = (resolve(function, load.reference) for load in bytecode.loads(function.__code__))
            waiting += [each for each in named if isinstance(each, FunctionType) and not is_library(each)]


@remembered
def _comparisons_near(function: FunctionType) -> list[tuple[FunctionType, Reference]]:
    cls = function.__globals__.get(function.__code__.co_qualname.partition(".")[0])
    members = vars(cls).values() if isinstance(cls, type) else ()
    functions = with_helpers(function, *(each for member in members for each in functions_in(member)))
    return [
        (each, load.reference) for each in functions for load in bytecode.loads(each.__code__) if load.use == "compared"
    ]


def is_compared(value: object, function: FunctionType) -> bool:
    """Tells whether the function, a helper, or another method of its class compares something with this object."""
    return any(resolve(*each) is value for each in _comparisons_near(function))
