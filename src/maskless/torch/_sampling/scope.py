"""Reads one function's syntax tree, with what its names stand for in a module of some outline."""

import ast
import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from maskless.torch._code.bytecode import Reference
from maskless.torch._code.flow import dotted, only_reads
from maskless.torch._code.members import methods_of, properties_of
from maskless.torch._code.references import is_library, resolve
from maskless.torch._code.source import definition_of
from maskless.torch._probe.findings import remembered
from maskless.torch._sampling.outline import DROPOUT_NAME, Outline
from maskless.torch._sites.catalogue import (
    DROP_PATH,
    DROPOUT,
    ONE_NUMBER,
    draws_in,
    gives_a_mask,
    is_random,
    kind_by_name,
)
from maskless.torch._sites.leftovers import class_drops, code_behind, scripted_dropout_in
from maskless.torch._sites.reach import calls_our_dropout, kind_of, reach

SDPA, RATE_PLACE = "scaled_dot_product_attention", 4
CONVERSIONS = {"float", "int", "bool", "round", "abs", "min", "max", "len", "range", "dict", "SimpleNamespace"}
CONVERSIONS |= {"getattr", "hasattr", "isinstance", "get"}
_DECIDING = {"floor", "round", "bool", "lt", "le", "gt", "ge", "argsort", "sort", "topk"}


def last_name(node: ast.AST) -> str:
    """Returns the last part of a name, or of the name that is called."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def is_pure(node: ast.AST) -> bool:
    """Tells whether the expression only looks values up, converts them, and computes with them."""
    if isinstance(node, ast.Call) and last_name(node) not in CONVERSIONS and not only_reads(node):
        return False
    is_active = isinstance(node, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom)
    return not is_active and all(map(is_pure, ast.iter_child_nodes(node)))


def inside(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (each for node in nodes for each in ast.walk(node))


def calls_in(nodes: Iterable[ast.AST]) -> Iterator[ast.Call]:
    return (each for each in inside(nodes) if isinstance(each, ast.Call))


def targets_of(statement: ast.AST) -> list[ast.expr]:
    if isinstance(statement, ast.Assign):
        return statement.targets
    return [statement.target] if isinstance(statement, ast.AnnAssign | ast.AugAssign | ast.NamedExpr) else []


def rate_arguments(call: ast.Call) -> list[ast.AST]:
    """Returns the arguments that give the rate to a call which does more than drop, such as attention."""
    placed = call.args[RATE_PLACE : RATE_PLACE + 1] if last_name(call) == SDPA else []
    return [*placed, *(each for each in call.keywords if DROPOUT_NAME.search(each.arg or ""))]


class Scope:
    """Holds a function's tree. The variable `own_name` holds its module. A helper that is read alone has no outline."""

    def __init__(self, function: FunctionType, definition: ast.FunctionDef, outline: Outline | None, own_name: str):
        self.function, self.definition, self.outline, self.own_name = function, definition, outline, own_name
        self.nodes = list(ast.walk(definition))
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    def loads_of(self, path: tuple[str, ...]) -> list[ast.expr]:
        named = (each for each in self.nodes if isinstance(each, ast.Name | ast.Attribute))
        return [each for each in named if isinstance(each.ctx, ast.Load) and dotted(each) == path]

    def flags(self) -> list[ast.expr]:
        """Returns every read of `training`, of whichever module."""
        found: list[ast.expr] = []
        for each in self.nodes:
            if isinstance(each, ast.Attribute) and each.attr == "training" and isinstance(each.ctx, ast.Load):
                found.append(each)
            elif isinstance(each, ast.Call) and last_name(each) == "getattr" and len(each.args) > 1:
                found += [each] if getattr(each.args[1], "value", None) == "training" else []
        return found

    def _values_of(self, name: str, followed: frozenset[str]) -> Iterator[object]:
        for node in self.nodes:
            if isinstance(node, ast.For | ast.comprehension) and name in map(last_name, ast.walk(node.target)):
                found = [each for part in ast.walk(node.iter) for each in self.meanings(part, followed)]
                groups = [each for each in found if isinstance(each, Outline) and each is not self.outline]
                groups += [self.outline] if self.outline and dotted(node.iter) == (self.own_name,) else []
                yield from (child for group in groups for _, child in group.children)
            elif any(dotted(each) == (name,) for each in targets_of(node)) and (value := getattr(node, "value", None)):
                yield from self.meanings(value, followed)

    def meanings(self, node: ast.AST, followed: frozenset[str] = frozenset()) -> list[object]:
        """Returns what the expression may stand for: outlines of modules, scopes of methods, and other objects."""
        path, code = dotted(node), self.function.__code__
        if path == (self.own_name,):
            return [self.outline] if self.outline else []
        if path and path[0] not in (*code.co_varnames, *code.co_cellvars):
            found = resolve(self.function, Reference(path[0] not in code.co_freevars, path))
            return [] if found is None else [found]
        if isinstance(node, ast.Name):
            return [] if node.id in followed else list(self._values_of(node.id, followed | {node.id}))
        if isinstance(node, ast.IfExp):
            return self.meanings(node.body, followed) + self.meanings(node.orelse, followed)
        if not isinstance(node, ast.Attribute | ast.Subscript):
            return []
        is_super = isinstance(node.value, ast.Call) and last_name(node.value) == "super"
        owners = [self.outline] if is_super else self.meanings(node.value, followed)
        return [each for owner in owners if isinstance(owner, Outline) for each in _members(owner, node)]

    def callees(self, node: ast.AST) -> list[tuple["Scope", int]]:
        """Returns the code that calling this may run, each with the number of its parameters that are bound already."""
        found: list[tuple[Scope | None, int]] = []
        for each in self.meanings(node):
            if isinstance(each, Outline):
                found += [(scope, 1) for scope in _scopes_named(each, "forward")[:1]]
            elif isinstance(each, Scope):
                found.append((each, int(bool(each.own_name))))
            elif isinstance(each, FunctionType) and not is_library(each):
                found.append((scope_of(each, None, ""), 0))
        return [(scope, bound) for scope, bound in found if scope is not None]

    def is_torchs_dropout(self, callee: ast.AST) -> bool:
        """Tells whether the callee is torch's dropout or ours, or a drop path that we know by trial."""
        functions = [each for each in self.meanings(callee) if callable(each)]
        return any(kind_of(each) in (DROPOUT, DROP_PATH) or _is_ours(each) for each in functions)

    def is_dropout(self, node: ast.AST, depth: int = 2) -> bool:
        """Tells whether this is a call that does nothing but drop."""
        if not isinstance(node, ast.Call):
            return False
        is_named_so, meanings = bool(DROPOUT_NAME.search(last_name(node))), self.meanings(node.func)
        if modules := [each for each in meanings if isinstance(each, Outline)]:
            return all(each.only_drops or (is_named_so and each.may_drop) for each in modules)
        if is_named_so or self.is_torchs_dropout(node.func):
            return True
        bodies = [(scope, scope.definition.body) for scope, _ in self.callees(node.func)] if depth else []
        return bool(bodies) and all(
            all(scope.only_drops(each, depth - 1) for each in body)
            and any(scope.is_dropout(each, depth - 1) for each in inside(body))
            for scope, body in bodies
        )

    def only_drops(self, node: ast.AST | None, depth: int = 2) -> bool:
        """Tells whether a statement or an expression does nothing but drop and compute."""
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Return | ast.Expr):
            return self.only_drops(node.value, depth)
        if isinstance(node, ast.If):
            return is_pure(node.test) and all(self.only_drops(each, depth) for each in (*node.body, *node.orelse))
        if isinstance(node, ast.For):
            return is_pure(node.iter) and all(self.only_drops(each, depth) for each in node.body)
        if isinstance(node, ast.BinOp | ast.Tuple | ast.IfExp):
            return all(self.only_drops(each, depth) for each in ast.iter_child_nodes(node))
        if isinstance(node, ast.Call) and self.is_dropout(node, depth):
            return not node.args or self.only_drops(node.args[0], depth)
        if isinstance(node, ast.stmt):
            return isinstance(node, ast.Pass | ast.Continue | ast.Break)
        return node is None or is_pure(node)

    def without_dropout(self, nodes: Sequence[ast.AST]) -> list[str]:
        """Returns the text of these statements or expressions with all dropout taken out."""

        def strip(node: object) -> Any:
            if isinstance(node, list):
                return list(map(strip, node))
            if not isinstance(node, ast.AST):
                return node
            if isinstance(node, ast.Call) and self.is_dropout(node) and node.args:
                return strip(node.args[0])
            twin, rates = copy.copy(node), rate_arguments(node) if isinstance(node, ast.Call) else []
            for name, value in ast.iter_fields(node):
                kept = [each for each in value if each not in rates] if type(value) is list else value
                setattr(twin, name, strip(kept))
            return twin

        texts = (ast.unparse(strip(each)) for each in nodes)
        return [text for text in texts if len(set(text.split(" = "))) > 1 or " = " not in text]

    def droppers_in(self, nodes: Iterable[ast.AST]) -> set[str]:
        """Returns the modules and functions that these nodes name, and which may drop."""
        found = set()
        for node in inside(nodes):
            is_owner = isinstance(self.parents.get(node), ast.Attribute) and not isinstance(node, ast.Call)
            if not is_owner and dotted(node) != (self.own_name,) and any(map(_may_drop, self.meanings(node))):
                found.add(ast.unparse(node).removesuffix(".forward").removesuffix(".__call__"))
        return found

    def is_draw(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call) or not is_random(name := last_name(node)) or kind_by_name(name):
            return False
        is_single = node.args and ast.unparse(node.args[0]) in ("[]", "()", "[1]", "(1,)", "1") and not node.args[1:]
        origins = [getattr(each, "__module__", None) or "" for each in self.meanings(node.func)]
        return not is_single and (origins[0].startswith("torch") if origins else hasattr(Tensor, name))

    def draws_a_mask(self, nodes: Iterable[ast.AST]) -> bool:
        """Tells whether these nodes draw random numbers that become decisions, and not just noise."""
        random: list[ast.AST] = list(filter(self.is_draw, inside(nodes)))
        if any(gives_a_mask(last_name(each)) or last_name(each) == "randperm" for each in random):
            return True
        named = {each.arg for each in self.nodes if isinstance(each, ast.arg)}
        for statement in sorted(filter(targets_of, self.nodes), key=lambda each: each.lineno) if random else ():  # type: ignore[attr-defined]
            path = dotted(targets_of(statement)[0])
            if path and path[0] not in named and set(random) & set(ast.walk(statement)):
                random += self.loads_of(path)
            named.update(path[:1])
        tests = [
            each for each in self.nodes if isinstance(each, ast.Compare) or last_name(each).rstrip("_") in _DECIDING
        ]
        return bool(set(random) & set(inside(tests)))


def _is_ours(function: object) -> bool:
    return isinstance(function, FunctionType) and is_library(function) and calls_our_dropout(function)


def _may_drop(meaning: object, followed: frozenset[Scope] = frozenset()) -> bool:
    if isinstance(meaning, Outline):
        return meaning.may_drop
    if isinstance(meaning, Scope):
        named = (each for node in meaning.nodes if len(dotted(node)) == 2 for each in meaning.meanings(node))
        others = [each for each in named if each not in followed and each is not meaning]
        return _may_drop(meaning.function) or any(_may_drop(each, followed | {meaning}) for each in others)
    if isinstance(meaning, type):
        return gives_a_mask(meaning.__name__) or (issubclass(meaning, nn.Module) and class_drops(meaning))
    if not isinstance(meaning, FunctionType | functools.partial):
        return bool(kind_of(meaning)) or scripted_dropout_in(meaning)
    return bool(reach(meaning)) or calls_our_dropout(meaning) or any(map(_draws_a_mask, code_behind(meaning)))


def _draws_a_mask(function: FunctionType) -> bool:
    if not draws_in(function) - {ONE_NUMBER}:
        return False
    scope = scope_of(function, None, "")
    return scope is None or scope.draws_a_mask([scope.definition])


def _members(owner: Outline, node: ast.Attribute | ast.Subscript) -> Sequence[Outline | Scope]:
    children = dict(owner.children)
    if isinstance(node, ast.Subscript):
        if isinstance(node.slice, ast.Slice):
            return [owner]
        key = str(node.slice.value) if isinstance(node.slice, ast.Constant) else ""
        return [children[key]] if key in children else list(set(children.values()))
    if node.attr in children or node.attr == "__call__":
        return [children.get(node.attr, owner)]
    return _scopes_named(owner, node.attr)


@remembered
def scope_of(function: FunctionType, outline: Outline | None, own_name: str) -> Scope | None:
    """Returns the scope of the function beneath any decorators, or None if its source is not available."""
    inner = inspect.unwrap(function)
    definition = definition_of(inner) if isinstance(inner, FunctionType) else None
    return None if definition is None else Scope(inner, definition, outline, own_name)


def own_name_in(owner: type, name: str, function: FunctionType) -> str:
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return "" if isinstance(vars(owner)[name], staticmethod) or not code.co_argcount else code.co_varnames[0]


@remembered
def methods_and_properties(cls: type) -> list[tuple[type, str, FunctionType]]:
    return [*methods_of(cls), *properties_of(cls)]


def scopes_of(outline: Outline, is_wanted: Callable[[str, FunctionType], bool]) -> list[Scope]:
    """Returns the scopes of the wanted methods and properties. A model may inherit hundreds, each slow to read."""
    chosen = (each for each in methods_and_properties(outline.cls) if is_wanted(*each[1:]))
    scopes = (scope_of(function, outline, own_name_in(owner, name, function)) for owner, name, function in chosen)
    return [each for each in scopes if each is not None]


def _scopes_named(outline: Outline, wanted: str) -> list[Scope]:
    return scopes_of(outline, lambda name, _: name == wanted)
