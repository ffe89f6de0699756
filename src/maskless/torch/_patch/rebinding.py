"""Makes copies of functions in which the names of torch's dropout lead to our stand-ins.

A copy shares the original's globals and cells, so it sees every later change to them. Its dropout lookups start from
new globals, whose names begin with `_maskless_`.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary

from maskless.torch import _stand_ins
from maskless.torch._code import bytecode
from maskless.torch._code.bytecode import Reference
from maskless.torch._code.source import copy_of
from maskless.torch._functional import dropout_of_checked
from maskless.torch._internals import UNTRACEABLE_CHECK
from maskless.torch._patch import drop_paths, huggingface
from maskless.torch._patch.live import Function, Replace, live_function
from maskless.torch._runtime import ambient
from maskless.torch._sites.catalogue import DROP_PATH, MULTI_HEAD, is_stock_forward, torch_name
from maskless.torch._sites.reach import is_registry, kind_of, may_stand_in, reach, replaceable_defaults, used_by

_PREFIX = "_maskless_"
_USUAL_TYPES = (torch.Tensor, torch.nn.Parameter, type(None), bool, int, float)


class HelperEdit(NamedTuple):
    """Describes a change to each helper that reaches dropout, which is made before the helper is rebound."""

    name: str  # It ends the names of the new globals, which keeps them apart from those of other edits.
    apply: Replace


def rebind(function: Function, edit: HelperEdit | None = None) -> Function:
    """Returns what to call in place of `function`: itself, if it reaches no dropout. `edit` applies to its helpers."""
    if kind_of(function):
        return _stand_in(function)
    if not isinstance(function, FunctionType | functools.partial) or not reach(function):
        return function
    if isinstance(function, functools.partial):
        return functools.partial(rebind(function.func, edit), *function.args, **function.keywords)
    return _dropout_forward(function) if is_stock_forward(function, "Dropout") else _copy(function, {}, edit)


def _edit_and_rebind(helper: Function, edit: HelperEdit) -> Function:
    is_models = isinstance(helper, FunctionType) and not kind_of(helper) and reach(helper)
    return rebind(edit.apply(helper) if is_models else helper, edit)


def _dropout_forward(stock: FunctionType) -> Function:
    """The commonest site skips the calls between a copy and its stand-in, which add 5% to a narrow model's step."""
    copy, own = _copy(stock, {}), F.dropout if torch_name(F.dropout) == "dropout" else None

    @functools.wraps(copy)
    def forward(self: torch.nn.Dropout, input: torch.Tensor) -> object:
        if F.dropout is own and _stand_ins.drops(input, self.p, self.training):
            return dropout_of_checked(input, float(self.p), True, self.inplace)
        return copy(self, input)

    return forward


def idle_dropout(stock: Function) -> Function:
    """In evaluation torch's function returns its input. Not calling it pays for the calls of our other methods."""
    own = F.dropout if torch_name(F.dropout) == "dropout" else None

    def forward(self: torch.nn.Dropout, input: torch.Tensor) -> object:
        is_unseen = type(input) is torch.Tensor and not (is_compiling() or has_torch_function_unary(input))
        return input if is_unseen and F.dropout is own else stock(self, input)

    return forward


@functools.cache
def _stand_in(own: Any) -> Function:
    name = torch_name(own)
    if kind_of(own) == DROP_PATH:
        return drop_paths.function_stand_in(own)
    if name == MULTI_HEAD:
        return _multi_head_attention(own)
    if name == _stand_ins.SDPA or isinstance(own, BuiltinFunctionType):
        return _stand_ins.native(own, name)
    return _stand_ins.functional(own, _stand_ins.FUNCTIONAL[name], own.__defaults__[1])


def _multi_head_attention(own: FunctionType) -> Function:
    """Makes a stand-in that runs our copy only to drop. Dynamo takes torch's function whole, but must trace ours."""
    new_names = {Reference(True, ("dropout",)): _PREFIX + "dropout_of_weights"}
    drop: Callable[..., Any] = live_function(lambda: F.dropout, rebind)

    def dropout_of_weights(weights: torch.Tensor, p: float) -> object:
        """The batch and the heads share an axis here, and ids need one of their own."""
        if not ambient.chooser.is_keying():
            return drop(weights, p=p)
        return drop(weights.unflatten(0, (-1, ambient.running.now.heads)), p=p).flatten(0, 1)

    own.__globals__[_PREFIX + "dropout_of_weights"] = dropout_of_weights
    if UNTRACEABLE_CHECK in own.__globals__:
        check = own.__globals__[UNTRACEABLE_CHECK]
        new_names[Reference(True, (UNTRACEABLE_CHECK,))] = name = _PREFIX + UNTRACEABLE_CHECK
        own.__globals__[name] = lambda *args: None if torch.compiler.is_dynamo_compiling() else check(*args)
    copy, parameters = _copy(own, new_names), tuple(inspect.signature(own).parameters)

    def stand_in(*args: object, **kwargs: object) -> object:
        given = {**dict(zip(parameters, args, strict=False)), **kwargs}
        drops = _stand_ins.drops(given.get("query"), given.get("dropout_p"), given.get("training", True))
        unusual = [each for each in given.values() if type(each) not in _USUAL_TYPES] if drops else []
        is_ours = drops and not any(_stand_ins.has_own_functions(each) for each in unusual)
        if is_ours and ambient.chooser.is_keying():
            return ambient.run_with("heads", given["num_heads"], copy, *args, **kwargs)
        if drops and not is_ours:
            ambient.chooser.refuse("it gets a tensor subclass", "Give it plain tensors, or set the rate to 0")
        return (copy if is_ours else own)(*args, **kwargs)

    return stand_in


def _copy(function: FunctionType, new_names: dict[Reference, str], edit: HelperEdit | None = None) -> FunctionType:
    enclosed = defaultdict(list)
    for reference, found in used_by(function).items():
        if not reach(found):
            continue
        if reference.is_global:
            new_names.setdefault(reference, _define_global(function.__globals__, reference, found, edit))
        else:
            enclosed[reference.path[0]].append(reference.path[1:])
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(_rebind_cell(function, name, cell, enclosed[name], edit) for name, cell in cells)
    code = bytecode.redirect(function.__code__, new_names, functools.partial(may_stand_in, function))
    copy, new = copy_of(function, code, closure), {id(each): rebind(each) for each in replaceable_defaults(function)}
    copy.__defaults__ = function.__defaults__ and tuple(new.get(id(each), each) for each in function.__defaults__)
    by_keyword = function.__kwdefaults__ or {}
    copy.__kwdefaults__ = {name: new.get(id(each), each) for name, each in by_keyword.items()} or None
    return copy


def _define_global(scope: dict[str, Any], reference: Reference, found: object, edit: HelperEdit | None) -> str:
    """Puts an object in `scope` from which the reference's other parts lead to a stand-in, and returns its name."""
    path, is_looked_up = reference.path, is_registry(found)
    name, replace = _PREFIX + "__".join(path), rebind
    if edit and not kind_of(found):
        name, replace = f"{name}__{edit.name}", functools.partial(_edit_and_rebind, edit=edit)
    if name not in scope:
        if is_looked_up and path[-1] == "get_interface":
            path = path[:-1]
        resolve = eval(f"lambda: {'.'.join(path)}", scope)  # Real code lets Dynamo guard on the real name.
        value: object = (huggingface.RegistryStandIn if is_looked_up else live_function)(resolve, replace)
        for step in reversed(path[1:]):
            value = SimpleNamespace(**{step: value})
        scope[name] = value
    return name


def _rebind_cell(
    function: FunctionType, name: str, cell: CellType, paths: list[tuple[str, ...]], edit: HelperEdit | None
) -> CellType:
    if not paths:
        return cell
    content = None
    resolve = FunctionType((lambda: content).__code__, globals(), None, None, (cell,))
    if () not in paths:
        return CellType(_ModuleStandIn(resolve, paths))
    # Decorators read their function's `__code__` and attributes, which only a copy has.
    uses = [load.reference for load in bytecode.loads(function.__code__) if load.reference.path[0] == name]
    is_inspected = any(len(reference.path) > 1 for reference in uses) and resolve() is not function
    replace = functools.partial(rebind, edit=edit)
    return CellType(replace(resolve()) if is_inspected else live_function(resolve, replace))


class _ModuleStandIn:
    """Stands for a Python module that was imported inside an enclosing function."""

    def __init__(self, resolve: Callable[[], object], paths: list[tuple[str, ...]]) -> None:
        self._resolve = resolve
        for step in {path[0] for path in paths}:
            inner, rest = self._attribute(step), [path[1:] for path in paths if path[0] == step]
            setattr(self, step, live_function(inner, rebind) if () in rest else _ModuleStandIn(inner, rest))

    def _attribute(self, name: str) -> Callable[[], Any]:
        resolve = self._resolve
        return lambda: getattr(resolve(), name)

    def __getattr__(self, name: str) -> object:
        return getattr(self._resolve(), name)
