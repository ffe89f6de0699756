"""Finds the dropout that code reaches, through helpers and decorators, in places where a stand-in would do."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import NamedTuple

import torch
import torch.nn.functional as F

from maskless.torch._code import bytecode
from maskless.torch._code.bytecode import Load, Reference
from maskless.torch._code.references import defaults_of, is_compared, is_library, owner_of, resolve
from maskless.torch._internals import is_compiled_function
from maskless.torch._sites.catalogue import DROP_PATH, REGISTERED_ATTENTION, kind_by_name, torch_name
from maskless.torch._sites.drop_paths import is_drop_path_function

_OUR_FOLDER = str(Path(__file__).parents[1])


class _TorchsName(NamedTuple):
    """Marks a name such as `F.dropout`, which counts as torch's function even while someone has wrapped it."""

    kind: str


def is_registry(value: object) -> bool:
    """Tells whether this is the registry in which Hugging Face models look up their attention on each call."""
    kind = type(value)
    return kind.__name__ == "AttentionInterface" and kind.__module__.startswith("transformers.")


def kind_of(function: object) -> str:
    """Returns the kind of dropout of a function that has a stand-in, and "" for anything else."""
    if isinstance(function, _TorchsName):
        return function.kind
    is_drop_path = isinstance(function, FunctionType) and is_drop_path_function(function)
    return DROP_PATH if is_drop_path else kind_by_name(torch_name(function))


def target_of(function: FunctionType, reference: Reference) -> object:
    owner, name = owner_of(function, reference), reference.path[-1]
    if is_registry(owner):
        return owner if name == "get_interface" else None
    if (owner is F or owner is torch) and kind_by_name(name) and name in vars(owner):
        return _TorchsName(kind_by_name(name))
    is_function_class = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    return None if is_function_class else resolve(function, reference)


def may_stand_in(function: FunctionType, load: Load) -> bool:
    """A stand-in may be called or passed on, but not be compared, nor end up in a module that is then pickled."""
    return load.use == "called" or (
        load.use == "passed" and not is_compared(resolve(function, load.reference), function)
    )


def used_by(function: FunctionType) -> dict[Reference, object]:
    """Returns the functions that this one names, and the attention registry if it passes on a rate."""
    loads, used = bytecode.loads(function.__code__), {}
    for load in loads:
        reference, found = load.reference, target_of(function, load.reference)
        if is_registry(found):
            is_used = reference.is_global and "dropout" in bytecode.keywords(function.__code__)
        else:
            # A library's decorators are looked through, but its own helpers hold no model's dropout.
            is_own = not (reference.is_global and is_library(function))
            is_used = (is_own and isinstance(found, FunctionType | functools.partial)) or bool(kind_of(found))
        # A global is redirected use by use, and a cell for all its uses at once.
        cell = () if reference.is_global else (each for each in loads if each.reference == (False, reference.path[:1]))
        if is_used and reference not in used and all(may_stand_in(function, each) for each in (load, *cell)):
            used[reference] = found
    return used


def replaceable_defaults(function: FunctionType) -> list[Callable[..., object]]:
    return [each for each in defaults_of(function) if callable(each) and not is_compared(each, function)]


def is_opaque(function: FunctionType) -> bool:
    """Tells whether to leave a function alone: Dynamo runs compiled code, a tracer records it, and ours is done."""
    is_tracers = str(function.__globals__.get("__name__")).startswith("torch.fx.")
    return is_tracers or is_compiled_function(function) or function.__code__.co_filename.startswith(_OUR_FOLDER)


def _reached(start: object) -> Iterator[object]:
    """Yields the callable, and all that it names through helpers."""
    seen, waiting = {}, [start]  # What was seen is kept alive, or a later object could get its id.
    while waiting:
        found = waiting.pop()
        if id(found) in seen:
            continue
        seen[id(found)] = found
        yield found
        if type(found) is functools.partial:
            waiting.append(found.func)
        elif isinstance(found, FunctionType) and not kind_of(found) and not is_opaque(found):
            used = list(used_by(found).values())
            if bytecode.can_redirect(found.__code__, len(used)):
                waiting += used + replaceable_defaults(found)


def reach(start: object) -> frozenset[str]:
    """Returns the kinds of dropout that `rebind` would replace in this callable."""
    kinds = (REGISTERED_ATTENTION if is_registry(each) else kind_of(each) for each in _reached(start))
    return frozenset(filter(None, kinds))


def functions_reached(start: object) -> list[FunctionType]:
    return [each for each in _reached(start) if isinstance(each, FunctionType)]


def calls_our_dropout(start: object) -> bool:
    """Tells whether code calls our own dropout. There is nothing to replace, but `keyed` must know when it runs."""
    codes = [each.__code__ for each in functions_reached(start) if each.__code__.co_filename.startswith(_OUR_FOLDER)]
    return any("shard" in code.co_varnames or code.co_name == "drop_branch" for code in codes)
