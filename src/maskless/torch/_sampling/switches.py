"""Edits a module's code so that the reads of `training` which turn dropout on, and those alone, are true."""

import ast
import copy
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import NamedTuple

from maskless.torch._code import bytecode
from maskless.torch._code.flow import dotted
from maskless.torch._code.members import names_in
from maskless.torch._code.source import definition_of, edited, encloses
from maskless.torch._patch.live import Function, Replace
from maskless.torch._patch.methods import Method
from maskless.torch._patch.rebinding import HelperEdit, rebind
from maskless.torch._probe.findings import remembered
from maskless.torch._runtime.ambient import run_with
from maskless.torch._sampling import notices
from maskless.torch._sampling.influence import Verdict, verdict_on
from maskless.torch._sampling.outline import DROPOUT_NAME, Outline
from maskless.torch._sampling.scope import SDPA, Scope, calls_in, is_pure, methods_and_properties, own_name_in, scope_of
from maskless.torch._sites.catalogue import DROPOUT, ONE_NUMBER
from maskless.torch._sites.leftovers import own_draws
from maskless.torch._sites.reach import functions_reached, reach

_OTHER_USERS = {"batch_norm", "instance_norm", "rrelu"}  # These functions in `F` also take a `training` flag.
_NOTICES = "_maskless_notices"


class Switches(NamedTuple):
    """Holds what reading a module's code has found."""

    edited: frozenset[FunctionType]  # These methods and getters need an edit.
    doubts: tuple[str, ...]  # No edit can report these as it runs.
    unreadable: str  # This says why some dropout can be turned on only by the module's own flag, if that is so.
    is_certain: bool  # This is true if `unreadable` is beyond doubt.


def _reads_training(function: FunctionType) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return "training" in bytecode.names(code) or {"training", "getattr"} <= bytecode.keywords(code) | names_in(function)


def _hands_itself_over(scope: Scope) -> Iterator[tuple[ast.expr, Verdict]]:
    """Yields the calls whose helper reads the module's flag. A helper is edited only if it reaches dropout itself."""
    for call in calls_in([scope.definition]):
        places = [place for place, each in enumerate(call.args) if dotted(each) == (scope.own_name,)]
        helpers = [each for each in scope.meanings(call.func) if isinstance(each, FunctionType)] if places else []
        for helper in filter(_reads_training, helpers):
            name = "".join(inspect.unwrap(helper).__code__.co_varnames[places[0] : places[0] + 1])
            inner, alone = scope_of(helper, scope.outline, name), scope_of(helper, None, "")
            if inner is None or alone is None:
                continue
            for read in inner.flags():
                is_edited = reach(helper) and verdict_on(alone, read).kind != "other"
                if not is_edited and verdict_on(inner, read, ((scope, call),)).kind != "other":
                    reason = f"line {read.lineno} of {helper.__qualname__} reads its `training`"
                    yield call, Verdict("unexplained", reason)


@remembered
def _verdicts(scope: Scope) -> dict[ast.expr, Verdict]:
    """Returns the verdict on each read of `training`, except on those that only decide other code."""
    found = {read: verdict_on(scope, read) for read in scope.flags()} | dict(_hands_itself_over(scope))
    return {node: verdict for node, verdict in found.items() if verdict.kind != "other"}


def _place(node: ast.AST) -> tuple[object, ...]:
    return type(node), *(getattr(node, name, None) for name in ("lineno", "col_offset", "end_lineno", "end_col_offset"))


class _Replacing(ast.NodeTransformer):
    def __init__(self, new: dict[tuple[object, ...], ast.expr]) -> None:
        self._new = new

    def visit(self, node: ast.AST) -> ast.AST:
        if _place(node) not in self._new:
            return self.generic_visit(node)
        new = self._new[_place(node)]
        for each in ast.walk(new):
            ast.copy_location(each, node)
        return new


def _notice(scope: Scope, node: ast.expr, verdict: Verdict) -> ast.expr:
    matters = "True"
    if verdict.test is not None and node in ast.walk(verdict.test) and is_pure(verdict.test):
        tests = (
            _Replacing({_place(node): ast.Constant(each)}).visit(copy.deepcopy(verdict.test)) for each in (True, False)
        )
        matters = " != ".join(f"(not ({ast.unparse(each)}))" for each in tests)
    is_in_reach = scope.own_name and not any(isinstance(each, ast.Lambda | ast.FunctionDef) for each in scope.nodes[1:])
    module = scope.own_name if is_in_reach else None
    text = f"{_NOTICES}.unexplained({ast.unparse(node)}, {module}, {verdict.reason!r}, {matters})"
    return ast.parse(text, mode="eval").body


def _turned_on(function: Function, outline: Outline | None, own_name: str = "") -> Function:
    """Returns a copy in which dropout is on, or the function itself if it has no switch for that."""
    scope = scope_of(function, outline, own_name) if isinstance(function, FunctionType) else None
    if scope is None or not (verdicts := _verdicts(scope)):
        return function

    def edit(definition: ast.FunctionDef, inner: FunctionType) -> bool:
        new = {
            _place(node): ast.Constant(True) if verdict.kind == "dropout" else _notice(scope, node, verdict)
            for node, verdict in verdicts.items()
        }
        inner.__globals__[_NOTICES] = notices
        return bool(_Replacing(new).visit(definition))

    return edited(function, edit)


_HELPERS = HelperEdit("sampling", functools.partial(_turned_on, outline=None))


def _may_matter(function: FunctionType) -> bool:
    """Tells whether the function or a helper may read `training`. This spares reading the source of most methods."""
    return _reads_training(function) or any(
        "training" in bytecode.names(each.__code__) for each in functions_reached(function)
    )


@remembered
def switches_in(outline: Outline) -> Switches:
    found, doubts, certain, likely = set(), list[str](), list[str](), list[str]()
    for owner, name, function in methods_and_properties(outline.cls):
        if name in ("train", "eval") or not _may_matter(function):
            continue
        scope = scope_of(function, outline, own_name := own_name_in(owner, name, function))
        doubts += _doubts_in_helpers(function, outline)
        if scope is None:
            reason = f"the source of {function.__qualname__} is not available"
            names = names_in(function) if _reads_training(function) else frozenset()
            if any(DROPOUT_NAME.search(each) or each == SDPA for each in names):
                certain.append(reason)
            elif names and (outline.may_drop or own_draws(function) - {ONE_NUMBER}):
                doubts.append(reason)
        elif verdicts := _verdicts(scope).values():
            certain += [each.reason for each in verdicts if each.kind == "entangled"]
            if _turned_on(function, outline, own_name) is not function:
                found.add(function)
            elif any(each.kind == "dropout" for each in verdicts):
                certain.append(f"{function.__qualname__} is behind an unknown wrapper")
            else:
                doubts += [each.reason for each in verdicts]
            if DROPOUT in reach(function) and all(each.kind != "dropout" for each in verdicts):
                likely += [each.reason for each in verdicts if each.kind == "unknown"]
    return Switches(frozenset(found), tuple(doubts), next(iter((*certain, *likely)), ""), bool(certain))


def _doubts_in_helpers(method: FunctionType, outline: Outline) -> Iterator[str]:
    """Edits reach neither a decorator's own code nor a helper without source."""
    reached = functions_reached(method)
    for function in reached:
        if "training" not in bytecode.names(function.__code__) or function is inspect.unwrap(method):
            continue
        definition = definition_of(function)
        if definition is None and reach(function):
            yield f"the source of {function.__code__.co_qualname} is not available"
        is_in_a_decorator = function is method or any(encloses(each, function) for each in reached)
        own_name = "".join(function.__code__.co_varnames[:1])
        verdicts = _verdicts(Scope(function, definition, outline, own_name)) if definition and is_in_a_decorator else {}
        if any(each.kind in ("dropout", "entangled") for each in verdicts.values()):
            yield f"{function.__code__.co_qualname} reads `training` in or behind a decorator"


class OwnRate(NamedTuple):
    """Holds the rate of a module's own draws. With None they keep theirs, whatever the module around it has."""

    value: float | None


def _at_rate(function: Function, rate: float | None) -> Function:
    @functools.wraps(function)
    def run(*args: object, **kwargs: object) -> object:
        return run_with("rate", rate, function, *args, **kwargs)

    return run


@dataclass(frozen=True)
class _Replacement:
    outline: Outline | None  # It is None if the method has nothing to turn on.
    own_name: str
    is_forward: bool
    otherwise: Replace | None  # It makes the method's replacement outside the block.
    rate: OwnRate | None

    def __call__(self, function: Function) -> Function:
        if self.outline is not None:
            function = rebind(_turned_on(function, self.outline, self.own_name), _HELPERS)
        elif self.otherwise is not None:
            function = self.otherwise(function)
        if self.rate is not None:
            function = _at_rate(function, self.rate.value)
        function = notices.refusing_late_backward(function)
        return notices.observed(function) if self.is_forward else function


@dataclass(frozen=True)
class SamplingOverlay:
    """Changes a module's methods inside `monte_carlo`. Without an outline, they are only observed."""

    outline: Outline | None
    rate: OwnRate | None = None

    def __call__(self, cls: type, patched: list[Method]) -> list[Method]:
        known, found = {(each.owner, each.name): each for each in patched}, []
        edits = frozenset() if self.outline is None else switches_in(self.outline).edited
        for owner, name, function in methods_and_properties(cls):
            method = known.get((owner, name))
            is_forward = name == "forward" and function is inspect.getattr_static(cls, name)  # A static one is not.
            if method or is_forward or function in edits:
                outline = self.outline if method or function in edits else None
                otherwise = method.replace if method else None
                replace = _Replacement(outline, own_name_in(owner, name, function), is_forward, otherwise, self.rate)
                found.append((method or Method(owner, name, frozenset(), replace))._replace(replace=replace))
        return found


def has_other_use(function: FunctionType) -> bool:
    """Tells whether the function may do more with `training` than pass it on to dropout. This needs no source."""
    inner = inspect.unwrap(function)
    if any(_OTHER_USERS & {*bytecode.names(each.__code__)} for each in functions_reached(inner)):
        return True
    return isinstance(inner, FunctionType) and bytecode.branches_on("training", inner.__code__)
