"""Reads a module for the draws that no stand-in can reach. It may find too many, and only running shows all."""

import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType

import torch
from torch import jit, nn

from maskless.torch._code import bytecode
from maskless.torch._code.members import functions_in, methods_of, reached_from_forward
from maskless.torch._code.references import defaults_of, is_library, owner_of, resolve, with_helpers
from maskless.torch._internals import hooks_of
from maskless.torch._probe.findings import remembered
from maskless.torch._sites.catalogue import ONE_NUMBER, draws_in, gives_a_mask, is_random, kind_by_name, torch_name
from maskless.torch._sites.naming import original_of
from maskless.torch._sites.reach import functions_reached, is_opaque, kind_of, may_stand_in, reach, target_of

_HIDING = (classmethod, property, functools.cached_property)  # `patch` does not replace these members' code.
_SCRIPTED = jit.ScriptModule, jit.ScriptFunction
_SCRIPTED_DROPOUT = re.compile(r"(aten::|Function = prim::Constant.name=.)\w*(dropout|bernoulli)")
_PLAIN_VALUES = {bool, int, float, str, type(None)}


def held_by(function: object) -> Iterator[object]:
    """Yields a wrapper, and everything that it says it wraps."""
    yield function
    if isinstance(function, functools.partial):
        yield from held_by(function.func)
    elif isinstance(function, MethodType):
        yield from held_by(function.__func__)
    elif (inner := inspect.getattr_static(function, "__wrapped__", None)) is not None:
        yield from held_by(inner)


def _hiding_members(cls: type) -> list[tuple[str, object]]:
    return [(name, each) for owner in cls.__mro__ for name, each in vars(owner).items() if isinstance(each, _HIDING)]


def _entries_of(cls: type) -> list[FunctionType]:
    """Returns the functions that a call of an instance may run."""
    reached = reached_from_forward(cls)
    others = [each for name, each in _hiding_members(cls) if name in reached]
    methods = [method for _, name, method in methods_of(cls) if name in reached]
    return [*methods, *(each for member in others for each in functions_in(member))]


def _named_by(function: FunctionType) -> Iterator[object]:
    yield from defaults_of(function)
    for load in bytecode.loads(function.__code__):
        owner, found = owner_of(function, load.reference), resolve(function, load.reference)
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            yield getattr(owner, "forward", None)
        elif not load.reference.is_global or not is_library(function):
            is_own_object = not isinstance(found, type) and not is_library(type(found))
            yield from [found, *functions_in(found), *(_entries_of(type(found)) if is_own_object else ())]


def code_behind(*starts: object) -> list[FunctionType]:
    """Returns all the functions that these may come to run, whether a stand-in could reach them or not."""
    found: dict[FunctionType, None] = {}
    waiting = list(starts)
    while waiting:
        for each in held_by(waiting.pop()):
            if isinstance(each, FunctionType) and each not in found and not kind_of(each) and not is_opaque(each):
                is_helper = each.__closure__ is None and "." not in each.__qualname__
                if not (is_library(each) and is_helper):
                    found[each] = None
                    waiting += _named_by(each)
    return list(found)


def own_draws(*starts: object) -> set[str]:
    """Returns the names of the random functions, other than dropout, that these may come to call."""
    return {name for each in code_behind(*starts) for name in draws_in(each)}


@remembered
def _outer_names_of(cls: type) -> list[tuple[FunctionType, bytecode.Reference]]:
    code = with_helpers(*(function for function in _entries_of(cls) if not is_library(function)))
    uses = {(function, load.reference) for function in code for load in bytecode.loads(function.__code__)}
    # The object may be the owner of a method, as in `losses.append`.
    return [*uses, *{(function, name._replace(path=name.path[:-1])) for function, name in uses if name.path[1:]}]


def named_by(modules: Iterable[nn.Module], kinds: tuple[type, ...]) -> list[object]:
    """Returns the objects of these kinds that the modules' classes hold, or that their code names outside itself."""
    classes = {original_of(type(module)) for module in modules}
    named = [resolve(*use) for cls in classes for use in _outer_names_of(cls)]
    held = [value for cls in classes for name, value in vars(cls).items() if not name.startswith("__")]
    return [value for value in (*named, *held) if isinstance(value, kinds)]


@remembered
def class_drops(cls: type) -> bool:
    """Tells whether a call of such a module may draw a mask in its own code."""
    entries = _entries_of(cls)
    is_ours = cls.__module__.startswith("maskless.")
    return is_ours or any(map(reach, entries)) or any(map(gives_a_mask, own_draws(*entries)))


def _left_in_method(name: str, method: FunctionType, is_in_forward: bool) -> Iterator[str]:
    replaced, hidden_uses = functions_reached(method), ("passed", "stored") if is_in_forward else ("passed",)
    for function in code_behind(method):
        names = bytecode.names(function.__code__)
        if any(map(kind_by_name, names)) and (opcode := bytecode.unknown_opcode(function.__code__)):
            yield f"maskless does not know this Python's bytecode in its {name}, because of {opcode}"
            continue
        if "torch.nn.functional" in names and any(map(kind_by_name, names)):  # Imports are among the names.
            yield f"its {name} imports torch's dropout as it runs"
        for load in bytecode.loads(function.__code__):
            found = target_of(function, load.reference)
            if isinstance(found, type) and issubclass(found, nn.Module):
                if is_in_forward and load.use == "called" and class_drops(found):
                    yield f"its {name} makes a {found.__name__} as it runs"
            elif isinstance(found, nn.Module):
                if any(class_drops(original_of(type(each))) for each in found.modules()):
                    yield f"its {name} calls {load.reference.path[-1]}, a module outside the model"
            elif scripted_dropout_in(found):
                yield f"its {name} calls {load.reference.path[-1]}, which drops in TorchScript"
            elif function not in replaced:
                if kind_of(found):
                    yield f"dropout in its {name} is behind a compiled function, a `Function` or an unknown wrapper"
            elif load.use in hidden_uses and reach(found) and not may_stand_in(function, load):
                yield f"its {name} stores or compares {load.reference.path[-1]}, which drops"


@remembered
def left_in_class(cls: type, ignores_forward: bool = False) -> tuple[str, ...]:
    """Says why torch may still draw in this class's code. `ignores_forward` is for a drop path that we replace."""
    if cls.__module__.startswith("maskless.") or issubclass(cls, nn.RNNBase):
        return ()
    reached, reasons = reached_from_forward(cls), list[str]()
    draws = set() if ignores_forward else own_draws(*_entries_of(cls))
    for _, name, method in methods_of(cls):
        if not (ignores_forward and name in reached):
            reasons += _left_in_method(name, method, name in reached)
            draws |= set(filter(gives_a_mask, draws_in(method)))
    for name, value in _hiding_members(cls):
        if any(map(reach, functions_in(value))):
            reasons.append(f"its {name} is a {type(value).__name__}")
    if draws - {ONE_NUMBER}:
        reasons.append(f"any mask that it draws with {' or '.join(sorted(draws - {ONE_NUMBER}))} stays its own")
    return tuple(dict.fromkeys(reasons))


@remembered
def draws_single_numbers(cls: type) -> bool:
    return ONE_NUMBER in own_draws(*_entries_of(cls))


def has_recurrent_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and module.dropout > 0 and module.num_layers > 1


def scripted_dropout_in(scripted: object) -> bool:
    """Tells whether this is a TorchScript function or module whose own code drops. A child's does not count."""
    return isinstance(scripted, _SCRIPTED) and bool(_SCRIPTED_DROPOUT.search(str(getattr(scripted, "graph", ""))))


def _may_draw(*functions: object) -> bool:
    held = [each for function in functions for each in held_by(function)]
    if any(is_random(torch_name(each)) for each in held):
        return True
    return any(map(reach, (*held, *code_behind(*held)))) or bool(own_draws(*held) - {ONE_NUMBER})


def _entries_in(value: object) -> Iterable[object]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]


def modules_beside_children(value: object, owner: nn.Module) -> list[nn.Module]:
    """Returns the modules that an attribute holds, and that torch does not know as parts of its owner."""
    held = [each for each in _entries_in(value) if isinstance(each, nn.Module)]
    known = set(owner.modules()) if held else ()
    return [each for each in held if each not in known]


@remembered
def _methods_named_by(kind: type, user: type) -> list[FunctionType]:
    names = reached_from_forward(user)
    return [] if is_library(kind) else [each for _, name, each in methods_of(kind) if name in names]


def callables_in(value: object, user: type) -> list[object]:
    """Finds the functions that an attribute holds, and the methods of its other objects that the class `user` names."""
    entries = [each for each in _entries_in(value) if not isinstance(each, nn.Module | type)]
    methods = [method for kind in set(map(type, entries)) for method in _methods_named_by(kind, user)]
    return [*filter(callable, entries), *methods]


def held_attributes(module: nn.Module, cls: type) -> Iterator[tuple[str, object]]:
    """Yields the attributes that a call of the module may use, but not its own methods, which libraries put there."""
    reached = reached_from_forward(cls)
    for name, value in vars(module).items():
        if callable(value):
            if not any(isinstance(each, MethodType) and each.__self__ is module for each in held_by(value)):
                yield name, value
        elif name in reached and type(value) not in _PLAIN_VALUES:
            yield name, value


def left_in_module(module: nn.Module, cls: type) -> Iterator[str]:
    """Says why torch may draw in what this very module holds. `cls` is the class that it was made with."""
    if any(map(_may_draw, hooks_of(module))):
        yield "one of its hooks draws random numbers"
    for name, value in held_attributes(module, cls):
        strangers = (part for each in modules_beside_children(value, module) for part in each.modules())
        if any(class_drops(original_of(type(each))) or has_recurrent_dropout(each) for each in strangers):
            yield f"its attribute {name} holds a module with dropout that is not among its children"
        elif _may_draw(*callables_in(value, cls)):
            yield f"its attribute {name} holds code with dropout or other random numbers"
