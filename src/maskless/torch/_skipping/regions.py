"""Finds the code that computes only a drop path's input, and moves it into a function for `steps.py` to call.

`h = f(x); h = g(h); x = x + self.drop(h)` becomes

    def _maskless_branch(x): h = f(x); h = g(h); return h
    x = add(x, branch(self, site, self.drop, lambda y: self.drop(y), _maskless_branch, x))
"""

import ast
import copy
from collections.abc import Iterator
from types import FunctionType
from typing import NamedTuple

from maskless.torch._code import flow, variables
from maskless.torch._code.bytecode import Reference
from maskless.torch._code.flow import Place, dotted
from maskless.torch._code.references import resolve
from maskless.torch._family import drop_path
from maskless.torch._sites.catalogue import DROP_PATH
from maskless.torch._sites.reach import kind_of
from maskless.torch._skipping import steps

_RUNTIME, _FUNCTION, _RESULT = "_maskless_skipping", "_maskless_branch", "_maskless_result"
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return)
_MOVABLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.If, ast.For, ast.With, ast.Assert, ast.Raise, ast.Pass)
_WITH_OWN_SCOPE = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_BEYOND_READING = (ast.Delete, ast.Global, ast.Nonlocal, ast.NamedExpr)


class Branch(NamedTuple):
    """Describes a branch that has been moved."""

    site: str  # This tells it from the module's other branches.
    gate: str  # This names the child that drops it, and is "" if a function does.
    attributes: frozenset[str]  # It reads these attributes of its module.


class _Region(NamedTuple):
    call: ast.Call
    place: Place
    call_statement: ast.stmt  # Its place changes as other regions are moved.
    statements: list[ast.stmt]  # These come just before the call's statement.
    inputs: list[str]


def is_drop_path_function(value: object) -> bool:
    return value is drop_path or (isinstance(value, FunctionType) and kind_of(value) == DROP_PATH)


def _runtime(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(_RUNTIME, ast.Load()), name, ast.Load()), list(args), [])


def _parameters(names: list[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _is_sum(node: object) -> bool:
    return isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Add)


def _runs_first(call: ast.Call, node: ast.AST | None) -> bool:
    """Tells whether nothing in the expression runs before the call, except reads of variables and of callees."""
    if isinstance(node, ast.BinOp):
        return _runs_first(call, node.right if isinstance(node.left, ast.Name) else node.left)
    if isinstance(node, ast.Call) and node is not call:
        return bool(dotted(node.func) and node.args) and _runs_first(call, node.args[0])
    return node is call


class _Finder:
    def __init__(self, definition: ast.FunctionDef, function: FunctionType, gates: tuple[str, ...]) -> None:
        self._definition, self._function, self._gates = definition, function, gates
        code = function.__code__
        self._locals, self._cells = {*code.co_varnames, *code.co_cellvars}, set(code.co_cellvars)
        self._parameters = {each.arg for each in ast.iter_child_nodes(definition.args) if isinstance(each, ast.arg)}

    def _is_drop(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call) or not node.args or isinstance(node.args[0], ast.Starred):
            return False
        path, options = dotted(node.func), [*node.args[1:], *(each.value for each in node.keywords)]
        if path[:1] == ("self",):
            return len(path) == 2 and path[1] in self._gates and not options
        is_global = bool(path) and path[0] not in {*self._locals, *self._function.__code__.co_freevars}
        is_ours = is_global and is_drop_path_function(resolve(self._function, Reference(True, path)))
        return is_ours and all(map(flow.only_reads, options))

    def _can_move(self, statement: ast.stmt, needed_later: set[str]) -> bool:
        for node in ast.walk(statement):
            stores_outside = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
            if stores_outside or self._is_drop(node) or (isinstance(node, ast.stmt) and not isinstance(node, _MOVABLE)):
                return False
        return "super" not in variables.reads(statement) and not variables.may_set([statement]) & needed_later

    def _region(self, call: ast.Call, place: Place) -> _Region | None:
        statement, argument, start = place.statement, call.args[0], place.number
        after = () if isinstance(statement, ast.Return) else (*place.block[start + 1 :], *place.after_block)
        needed_later = set(variables.needed_by(after)) - variables.surely_set([statement])
        needed_later |= {*variables.reads(statement, without=argument), *self._cells}
        is_first = _runs_first(call, getattr(statement, "value", None))
        is_first &= not isinstance(statement, ast.AugAssign) or isinstance(statement.target, ast.Name)
        while is_first and start and self._can_move(place.block[start - 1], needed_later):
            start -= 1
        for first in range(start, place.number + 1):
            statements = place.block[first : place.number]
            needed = variables.needed_by([*statements, argument])
            inputs = [name for name in needed if name in self._locals and name != "self"]
            bound = self._parameters | (variables.set_before(place.block[first], self._definition.body) or set())
            has_work = any(isinstance(each, ast.Call) for part in (*statements, argument) for each in ast.walk(part))
            if has_work and set(inputs) <= bound and "super" not in needed:
                return _Region(call, place, statement, statements, inputs)
        return None

    def _outermost_drops(self, node: ast.AST) -> Iterator[ast.Call]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.Call) and self._is_drop(child):
                yield child
            elif not isinstance(child, _WITH_OWN_SCOPE):
                yield from self._outermost_drops(child)

    def regions(self) -> list[_Region]:
        places = [each for each in flow.places(self._definition.body) if isinstance(each.statement, _SIMPLE)]
        found = (self._region(call, place) for place in places for call in self._outermost_drops(place.statement))
        return [each for each in found if each is not None]


def _sum_after(region: _Region) -> ast.AST | None:
    """Finds the sum in `h = drop(...)` followed by `h += x` or `y = x + h`, if nothing else reads that value of `h`."""
    place = region.place
    name, following = flow.assigned_by(place.statement), place._replace(number=place.number + 1)
    if not name or getattr(place.statement, "value", None) is not region.call or following.number == len(place.block):
        return None
    statement = following.statement
    node = statement if isinstance(statement, ast.AugAssign) else getattr(statement, "value", None)
    if not isinstance(statement, _SIMPLE) or not _is_sum(node) or flow.later_readers(name, following):
        return None
    terms = [node.target] if isinstance(node, ast.AugAssign) else [node.left, node.right]  # type: ignore[union-attr]
    reads = flow.reads_of(name, statement)
    return node if len(reads) == 1 and reads[0] in terms else None


class _Rewriter(ast.NodeTransformer):
    def __init__(self, calls: dict[ast.AST, ast.expr], sums: set[ast.AST], put_off: set[ast.AST]) -> None:
        self._calls, self._sums, self._put_off = calls, sums, put_off

    def visit(self, node: ast.AST) -> ast.AST:
        if node in self._calls:
            new = self._calls[node]
            return ast.copy_location(new if node in self._put_off else _runtime("whole", new), node)
        self.generic_visit(node)
        if node in self._sums and isinstance(node, ast.AugAssign):
            first = ast.Name(dotted(node.target)[0], ast.Load())
            return ast.copy_location(ast.Assign([node.target], _runtime("iadd", first, node.value)), node)
        if node in self._sums and isinstance(node, ast.BinOp):
            return ast.copy_location(_runtime("add", node.left, node.right), node)
        return node


def _move(region: _Region, name: str, site: str) -> ast.expr:
    """Puts the region's statements into a function of this name, and returns what takes the call's place."""
    call, block = region.call, region.place.block
    definition = ast.parse(f"def {name}({', '.join(region.inputs)}): pass").body[0]
    for node in ast.walk(definition):
        ast.copy_location(node, call)
    definition.body = [*region.statements, ast.copy_location(ast.Return(call.args[0]), call)]  # type: ignore[attr-defined]
    end = block.index(region.call_statement)
    block[end - len(region.statements) : end] = [definition]
    drop = ast.Call(call.func, [ast.Name(_RESULT, ast.Load()), *call.args[1:]], call.keywords)
    module = ast.Name("self", ast.Load())
    gate = copy.copy(call.func) if dotted(call.func)[0] == "self" else module
    names = [ast.Name(each, ast.Load()) for each in (name, *region.inputs)]
    dropping = ast.Lambda(_parameters([_RESULT]), ast.copy_location(drop, call))
    return ast.copy_location(_runtime("branch", module, ast.Constant(site), gate, dropping, *names), call)


def move_branches(definition: ast.FunctionDef, function: FunctionType, gates: tuple[str, ...]) -> list[Branch]:
    """Edits a method's tree, and returns what was moved. `gates` names the module's children that are drop paths."""
    code = function.__code__
    is_method = code.co_varnames[:1] == ("self",) and "self" not in variables.may_set([definition])
    if (
        not is_method
        or not flow.can_be_edited(code)
        or any(isinstance(x, _BEYOND_READING) for x in ast.walk(definition))
    ):
        return []
    regions = _Finder(definition, function, gates).regions()
    sums, put_off, calls, found = set[ast.AST](), set[ast.AST](), dict[ast.AST, ast.expr](), []
    for region in regions:
        around = (each for each in ast.walk(region.call_statement) if isinstance(each, ast.BinOp) and _is_sum(each))
        if total := next((each for each in around if region.call in (each.left, each.right)), _sum_after(region)):
            sums.add(total)
            put_off.add(region.call)
    for number, region in enumerate(regions):
        call, path = region.call, dotted(region.call.func)
        read = (dotted(each) for part in (*region.statements, call.args[0]) for each in ast.walk(part))
        attributes = frozenset(each[1] for each in read if len(each) == 2 and each[0] == "self")
        site = f"{code.co_qualname}:{call.lineno}:{call.col_offset}"
        found.append(Branch(site, path[1] if path[0] == "self" else "", attributes))
        calls[call] = _move(region, f"{_FUNCTION}_{number}", site)
    if found:
        _Rewriter(calls, sums, put_off).visit(definition)
        function.__globals__[_RUNTIME] = steps
    return found
