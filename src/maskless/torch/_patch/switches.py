"""Finds the reads of `.training` that turn dropout on, and edits a function's tree so that those alone are true."""

import ast
import dis
import inspect
import itertools
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from maskless.torch._patch import bytecode
from maskless.torch._patch.flow import dotted, only_reads, set_by
from maskless.torch._patch.reach import DROPOUT, MULTI_HEAD, functions_reached, reach
from maskless.torch._patch.source import definition_of, edited

_DROPOUT = re.compile(
    rf"(?<!layer)(?<!layer_)(?<!patch_)(?<!token_)drop(out|_path|_connect|\d?$)|stochastic_depth|{MULTI_HEAD}"
)
_OTHER_USERS = {"batch_norm", "instance_norm", "rrelu"}  # of the flag, in `F`
_ATTENTION, _RATE_PLACE = "scaled_dot_product_attention", 4


class Unreadable(Exception):
    """Dropout cannot be told from what else depends on `training`."""


def _callee(node: ast.AST) -> str:
    return "".join(dotted(node.func)[-1:]) if isinstance(node, ast.Call) else ""


def _is_dropout(node: ast.AST) -> bool:
    return bool(_DROPOUT.search(_callee(node)))


def _settings(call: ast.Call) -> list[ast.expr]:
    """The arguments that say whether a call drops, and at what rate."""
    if _is_dropout(call):
        named = [each.value for each in call.keywords if each.arg not in ("input", "x", "inplace")]
        return [*call.args[1:], *named]
    rates = call.args[_RATE_PLACE : _RATE_PLACE + 1] if _callee(call) == _ATTENTION else []
    return [*rates, *(each.value for each in call.keywords if _DROPOUT.search(each.arg or ""))]


def _flags_in(node: ast.AST) -> list[ast.Attribute]:
    found = (each for each in ast.walk(node) if isinstance(each, ast.Attribute) and each.attr == "training")
    return [each for each in found if isinstance(each.ctx, ast.Load)]


def _only_drops(node: Any, names: set[str]) -> bool:
    """Whether a statement or an expression does nothing but drop, compute, or set one of dropout's variables."""
    if isinstance(node, ast.Assign | ast.AugAssign | ast.Return | ast.Expr):
        return set_by(node) in names or node.value is None or _only_drops(node.value, names)
    if isinstance(node, ast.BinOp):
        return _only_drops(node.left, names) and _only_drops(node.right, names)
    return (_only_drops(node.args[0], names) if node.args else True) if _is_dropout(node) else only_reads(node)


def _drops(nodes: list[Any], names: set[str]) -> bool:
    inside = [each for node in nodes for each in ast.walk(node)]
    return any(
        set_by(each) in names or (isinstance(each, ast.Call) and (_is_dropout(each) or _settings(each)))
        for each in inside
    )


def _branches(definition: ast.FunctionDef) -> Iterator[tuple[ast.expr, list[Any], list[Any]]]:
    """Each test, and what runs one way and the other. What follows an early return counts as the other way."""
    for node in ast.walk(definition):
        if isinstance(node, ast.IfExp):
            yield node.test, [node.body], [node.orelse]
        for _, block in ast.iter_fields(node):
            for place, each in enumerate(block if isinstance(block, list) else ()):
                if isinstance(each, ast.If):
                    returns = isinstance(each.body[-1], ast.Return)
                    yield each.test, each.body, [*each.orelse, *(block[place + 1 :] if returns else ())]


def _switches(definition: ast.FunctionDef) -> list[ast.Attribute]:
    nodes = list(ast.walk(definition))
    settings = [each for node in nodes if isinstance(node, ast.Call) for each in _settings(node)]
    names: set[str] = set()
    for setting in settings:  # which grows, by the values of the variables in it
        owners = [each.value for each in ast.walk(setting) if isinstance(each, ast.Attribute | ast.Subscript)]
        more = {each.id for each in ast.walk(setting) if isinstance(each, ast.Name) and each not in owners} - names
        values = [(set_by(each), each.value) for each in nodes if set_by(each) in more]  # type: ignore[attr-defined]
        plain = [(name, value) for name, value in values if only_reads(value)]
        names |= {name for name, _ in plain}
        settings += [value for _, value in plain]
    flags = [flag for setting in settings for flag in _flags_in(setting)]
    tests = [
        test for test, *ways in _branches(definition) if all(_only_drops(each, names) for way in ways for each in way)
    ]
    _check_copies(nodes, flags, [*settings, *tests])
    for test, first, second in _branches(definition):
        if not _flags_in(test) or not _drops([*first, *second], names):
            continue
        if all(_only_drops(each, names) for each in (*first, *second)):
            flags += _flags_in(test)
        elif _drops(first, names) != _drops(second, names) and not _mentions_checkpoints(test):
            raise Unreadable(f"line {test.lineno} makes dropout and other code depend on `training` together")
    return flags


def _check_copies(nodes: list[Any], flags: list[ast.Attribute], dropouts: list[ast.expr]) -> None:
    """A variable that holds a switch must be read by dropout alone."""
    truths = [
        each for each in nodes if set_by(each) and isinstance(each.value, ast.Attribute | ast.BoolOp | ast.UnaryOp)
    ]
    copies = {set_by(each) for each in truths if set(_flags_in(each.value)) & set(flags)}
    allowed = {each for node in dropouts for each in ast.walk(node)}
    for each in nodes:
        if isinstance(each, ast.Name) and each.id in copies and isinstance(each.ctx, ast.Load) and each not in allowed:
            raise Unreadable(f"line {each.lineno} reads {each.id}, which also turns dropout on")


def _mentions_checkpoints(test: ast.expr) -> bool:
    return "checkpoint" in ast.unparse(test)


def _edit(definition: ast.FunctionDef, function: FunctionType) -> bool:
    flags = _switches(definition)

    class TurnOn(ast.NodeTransformer):
        def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
            return ast.copy_location(ast.Constant(True), node) if node in flags else self.generic_visit(node)

    TurnOn().visit(definition)
    return bool(flags)


def turned_on(function: Any) -> Any:
    """A copy in which dropout is on, or the function itself if it has no switch for that."""
    inner = inspect.unwrap(function) if isinstance(function, FunctionType) else None
    if not isinstance(inner, FunctionType) or "training" not in (names := bytecode.names(inner.__code__)):
        return function
    definition = definition_of(inner)
    if definition is None:
        if any(_DROPOUT.search(each) or each == _ATTENTION for each in names):
            raise Unreadable(f"the source of {inner.__qualname__} is not available")
        return function
    changed = edited(function, _edit)
    if changed is function and _switches(definition):
        raise Unreadable(f"{inner.__qualname__} is behind an unknown wrapper")
    if changed is function and DROPOUT in reach(inner):
        raise Unreadable(f"{inner.__qualname__} reads `training` and drops, in a form that is not known")
    return changed


def has_other_use(function: FunctionType) -> bool:
    """Whether it may do more with `training` than pass it on to dropout. This needs no source."""
    inner = inspect.unwrap(function)
    if any(_OTHER_USERS & {*bytecode.names(each.__code__)} for each in functions_reached(inner)):
        return True
    for code in bytecode.nested(inner.__code__) if isinstance(inner, FunctionType) else ():
        steps = [each for each in dis.get_instructions(code) if each.opname not in ("TO_BOOL", "COPY", "UNARY_NOT")]
        if any(each.argval == "training" and "JUMP" in after.opname for each, after in itertools.pairwise(steps)):
            return True
    return False
