"""Which of torch's dropout functions a piece of code reaches, through helpers and decorators, without running it."""

import functools
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from maskless.torch import _stand_ins
from maskless.torch._internals import is_compiled_function
from maskless.torch._patch import bytecode, huggingface
from maskless.torch._patch.bytecode import Reference

_OUR_FOLDER = str(Path(__file__).parents[1])
DROPOUT, ATTENTION, REGISTERED_ATTENTION = "dropout", "attention", "registered attention"
MULTI_HEAD = "multi_head_attention_forward"
# Their decorators are looked through, but their own helpers hold no model's dropout.
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "maskless"}


def torch_name(function: Any) -> str:
    """The name of one of torch's own functions. A wrapper may copy the name, but not the origin."""
    if isinstance(function, BuiltinFunctionType):
        return function.__name__ if (function.__module__ or "").partition(".")[0] == "torch" else ""
    if isinstance(function, FunctionType) and function.__globals__ is vars(F):
        return function.__code__.co_name if function.__code__.co_filename == F.__file__ else ""
    return ""


def is_stock_forward(function: Any, owner: str) -> bool:
    """Whether this is torch's own `forward` of the module class with this name."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_qualname == f"{owner}.forward" and function.__module__.startswith("torch.nn.")


class _Place(NamedTuple):
    """A name such as `F.dropout`, which counts as torch's function even while someone has put a wrapper there."""

    kind: str


def kind_by_name(name: str) -> str:
    if name in ("scaled_dot_product_attention", MULTI_HEAD):
        return ATTENTION
    return DROPOUT if name in _stand_ins.FUNCTIONAL or name.removesuffix("_") in _stand_ins.NATIVE else ""


def kind_of(function: Any) -> str:
    """What one of torch's functions drops; empty for anything else."""
    return function.kind if isinstance(function, _Place) else kind_by_name(torch_name(function))


def package_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _root(function: FunctionType, reference: Reference) -> Any:
    name = reference.path[0]
    if reference.is_global:
        return function.__globals__.get(name)
    if name not in function.__code__.co_freevars:
        return None
    try:
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents  # type: ignore[index]
    except ValueError:  # not assigned yet
        return None


def resolve(function: FunctionType, reference: Reference, sees_places: bool = True) -> Any:
    """Follows modules and classes only, and runs no code of theirs."""
    found = _root(function, reference)
    for step in reference.path[1:]:
        if huggingface.is_registry(found):
            return found if step == "get_interface" else None
        if sees_places and (found is F or found is torch) and kind_by_name(step) and step in vars(found):
            found = _Place(kind_by_name(step))
        elif isinstance(found, ModuleType):
            found = vars(found).get(step)
        elif isinstance(found, type) and reference.is_global and not issubclass(found, torch.autograd.Function):
            found = inspect.getattr_static(found, step, None)
            found = found.__func__ if isinstance(found, staticmethod) else found
        else:
            return None
    return found


def used_by(function: FunctionType) -> Iterator[tuple[Reference, Any]]:
    """The functions that this one names, and the attention registry if it passes on a rate."""
    is_library = package_of(function) in _LIBRARIES
    for reference in bytecode.references(function.__code__):
        found = resolve(function, reference)
        if huggingface.is_registry(found):
            is_used = reference.is_global and "dropout" in bytecode.keywords(function.__code__)
        else:
            is_helper = isinstance(found, FunctionType | functools.partial) and not (is_library and reference.is_global)
            is_used = is_helper or bool(kind_of(found))
        if is_used:
            yield reference, found


def defaults_of(function: FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def is_opaque(function: FunctionType) -> bool:
    """Compiled code is Dynamo's to run, a tracer records the function that it wraps, and our own code is done."""
    is_tracers = str(function.__globals__.get("__name__")).startswith("torch.fx.")
    return is_tracers or is_compiled_function(function) or function.__code__.co_filename.startswith(_OUR_FOLDER)


def _reached(start: Any) -> Iterator[Any]:
    """The callable, and all that it names through helpers."""
    seen, waiting = set(), [start]
    while waiting:
        found = waiting.pop()
        if id(found) in seen:
            continue
        seen.add(id(found))
        yield found
        if type(found) is functools.partial:
            waiting.append(found.func)
        elif isinstance(found, FunctionType) and not kind_of(found) and not is_opaque(found):
            used = [each for _, each in used_by(found)]
            if bytecode.has_room(found.__code__, len(used)):
                waiting += used + defaults_of(found)


def reach(start: Any) -> frozenset[str]:
    """The kinds of dropout that `rebind` would replace in this callable."""
    kinds = (REGISTERED_ATTENTION if huggingface.is_registry(each) else kind_of(each) for each in _reached(start))
    return frozenset(filter(None, kinds))


def functions_reached(start: Any) -> list[FunctionType]:
    return [each for each in _reached(start) if isinstance(each, FunctionType)]


def calls_our_dropout(start: Any) -> bool:
    """There is nothing to replace in such a method, but `keyed` must know when it runs."""
    codes = [each.__code__ for each in functions_reached(start)]
    return any(code.co_filename.startswith(_OUR_FOLDER) and "shard" in code.co_varnames for code in codes)
