"""Finds the chains of calls that one kernel could run, and edits a function's tree so that it asks `steps.py`.

`norm(drop(x) + r)` becomes `finish_norm(later(norm, later(add, later(drop, x), r)))`. A chain may go on through a
variable, from one statement to the very next, if nothing else reads that variable.
"""

import ast
import itertools
import re
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from maskless.torch._code import flow
from maskless.torch._code.bytecode import Reference
from maskless.torch._code.flow import Place, dotted, only_reads, reads_of
from maskless.torch._code.references import resolve
from maskless.torch._code.source import definition_of, walk_scope
from maskless.torch._fusion import steps
from maskless.torch._fusion.parts import ACTIVATION, DROPOUT, ENDS_IN_DROPOUT, LINEAR, Parts, kind_of_part
from maskless.torch._sites.catalogue import torch_name

_RUNTIME = "_maskless_fusion"
ACTIVATION_NOTE, _PRODUCT_NOTE = "activation and dropout", "dropout and the product after it"
# Each row has the kinds of a chain's links from last to first, the function that finishes it, and its name in reports.
_PATTERNS = (
    (f"norm add (dropout|{ENDS_IN_DROPOUT})", "finish_norm", "dropout, add and norm"),
    (f"add (dropout|{ENDS_IN_DROPOUT})", "finish_add", "dropout and add"),
    ("dropout activation( linear)?", "finish_activation", ACTIVATION_NOTE),
    ("adapter dropout", "finish_adapter", "dropout and an adapter's first product"),
    ("product dropout softmax( add)*( scale)* product", "finish_attention", "attention"),
)
_OPERATORS = {
    ast.Add: ("add", "add"),
    ast.Mult: ("scale", "mul"),
    ast.Div: ("scale", "truediv"),
    ast.MatMult: ("product", "matmul"),
}
_FUNCTIONS = {"dropout": DROPOUT, "softmax": "softmax", "matmul": "product", "bmm": "product"}
_LAZY_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class _Link(NamedTuple):
    node: Any  # It is a call, a binary operation or the statement `a += b`, as `kind` says.
    kind: str
    flag: str = ""  # This names a parameter that, if true, makes other code read the result.


def _runtime(name: str, *args: ast.expr, keywords: Iterable[ast.keyword] = ()) -> ast.Call:
    return ast.Call(_runtime_name(name), list(args), list(keywords))


def _runtime_name(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(_RUNTIME, ast.Load()), name, ast.Load())


def _is_softmax_method(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "softmax"


class _Chains(ast.NodeTransformer):
    def __init__(self, definition: ast.FunctionDef, function: FunctionType, parts: Parts) -> None:
        self._definition, self._function, self._parts = definition, function, dict(parts)
        code, nodes = function.__code__, list(walk_scope(definition))
        stored = {each.id for each in nodes if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load)}
        self._flags = {each.arg for each in nodes if isinstance(each, ast.arg)} - stored
        self._own = set(code.co_varnames) - set(code.co_cellvars)
        self._outer = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._assignments = flow.assignments_in(nodes)
        self._links: dict[ast.AST, _Link] = {}
        self._finishers: dict[ast.AST, str] = {}
        self.found: set[str] = set()

    def _is_torchs(self, path: tuple[str, ...]) -> bool:
        return bool(path) and path[0] not in self._outer

    def kind(self, node: ast.AST | None) -> str:
        if isinstance(node, ast.BinOp):
            return _OPERATORS.get(type(node.op), ("",))[0]
        if isinstance(node, ast.AugAssign):
            return "add" if isinstance(node.op, ast.Add) else ""
        if not isinstance(node, ast.Call):
            return ""
        path = dotted(node.func)
        if len(path) == 2 and path[0] == "self" and self._parts.get(path[1]) == ENDS_IN_DROPOUT:
            return ENDS_IN_DROPOUT
        if any(isinstance(each, ast.Starred) for each in node.args) or any(not each.arg for each in node.keywords):
            return ""
        if self._is_torchs(path):
            found = resolve(self._function, Reference(True, path))
            is_native = torch_name(found) == "dropout" and not isinstance(found, FunctionType)
            return "" if is_native or not node.args else _FUNCTIONS.get(torch_name(found)) or kind_of_part(found)
        if _is_softmax_method(node) and path[:1] != ("self",):
            return "softmax"
        return self._kind_of_callee(node.func) if len(node.args) == 1 and not node.keywords else ""

    def _kind_of_callee(self, callee: ast.expr) -> str:
        """Returns the kind of one of the module's parts, or of a variable that holds an entry of one."""
        values = [callee]
        if isinstance(callee, ast.Name):
            found = [value for name, value in self._assignments if name == callee.id]
            values = [value.value for value in found if isinstance(value, ast.Subscript)]
        paths = [path for path in map(dotted, values) if len(path) == 2 and path[0] == "self"]
        return self._parts.get(paths[0][1], "") if paths else ""

    def _operands(self, node: Any) -> list[ast.expr]:
        """Returns a link's operands. The one that a chain usually runs through comes first."""
        if isinstance(node, ast.BinOp):
            return [node.left, node.right]
        if isinstance(node, ast.AugAssign):
            return [node.target, node.value]
        is_method = _is_softmax_method(node) and not self._is_torchs(dotted(node.func))
        return [*([node.func.value] if is_method else []), *node.args, *(each.value for each in node.keywords)]

    def _paths(self, node: ast.AST, place: Place | None, flag: str = "") -> Iterator[list[_Link]]:
        """Yields the chains that end in this node. With its statement's `place`, they may start in earlier ones."""
        kind = self.kind(node)
        if not kind or node in self._links:
            return
        link, operands = _Link(node, kind, flag), self._operands(node)
        yield [link]
        for operand in operands[: 2 if kind == "add" and isinstance(node, ast.BinOp) else 1]:
            # A step that works in place could change what a computed term of a sum reads.
            is_harmless = dotted if kind == "add" else only_reads
            if kind != ENDS_IN_DROPOUT and all(is_harmless(each) for each in operands if each is not operand):
                earlier = self._through(operand.id, place) if isinstance(operand, ast.Name) else None
                yield from ([link, *path] for path in earlier or self._paths(operand, place))

    def _through(self, name: str, place: Place | None) -> Iterator[list[_Link]]:
        if place is None or not place.number or name not in self._own or len(reads_of(name, place.statement)) != 1:
            return
        statement, flag = place.statement, ""
        if isinstance(statement, ast.If) and flow.set_by(statement.body[0]) != name:
            return
        if not isinstance(statement, ast.If) and (readers := flow.later_readers(name, place)):
            flag = flow.guarding_flag(name, readers, self._flags)
            if not flag:
                return
        place = place._replace(number=place.number - 1)
        source = place.statement
        if isinstance(source, ast.If) and len(source.body) == 1 and not source.orelse and only_reads(source.test):
            if flag or reads_of(name, source.test):
                return
            source = source.body[0]
        if flow.set_by(source) == name:
            for path in self._paths(source.value if isinstance(source, ast.Assign) else source, place, flag):
                if not flag or path[0].kind == DROPOUT:
                    yield path

    def _keeps_order(self, path: list[_Link]) -> bool:
        """Tells whether operands after the dropout can be read before it. An attribute may draw, or a hook set it."""
        after = itertools.takewhile(lambda link: link.kind not in (DROPOUT, ENDS_IN_DROPOUT), path)
        nodes = [link.node for link in path]
        return all(isinstance(each, ast.Name) or each in nodes for link in after for each in self._operands(link.node))

    def _claim(self, node: ast.AST, place: Place | None) -> None:
        paths = sorted(self._paths(node, place), key=len, reverse=True)
        for path in paths:
            for pattern, finisher, description in _PATTERNS:
                if re.fullmatch(pattern, " ".join(link.kind for link in path)) and self._keeps_order(path):
                    self._links |= {link.node: link for link in path}
                    self._finishers[node] = finisher
                    self.found.add(description)
                    return

    def _may_come_from(self, node: ast.expr, *kinds: str) -> list[ast.expr]:
        """Guesses which calls of these kinds gave the value. It ignores the order of statements."""
        node = flow.before_casts(node)
        values = [flow.before_casts(value) for name, value in self._assignments if dotted(node) == (name,)] or [node]
        return [each for each in values if self.kind(each) in kinds]

    def _claim_products(self, nodes: list[ast.expr]) -> None:
        """Claims the products whose first factor is the dropped result of a softmax or an activation."""
        for product in [node for node in nodes if self.kind(node) in (LINEAR, "product")]:
            factor = flow.before_casts(self._operands(product)[0])
            for dropout in self._may_come_from(factor, DROPOUT):
                is_held = self._may_come_from(self._operands(dropout)[0], "softmax", ACTIVATION)
                if not is_held or not flow.arrives_untouched(dropout, factor, product, self._definition):
                    continue
                if self._finishers.get(dropout) == "finish_activation":
                    self._finishers[dropout] = "finish_factor"
                for each, finisher in ((dropout, "finish_factor"), (product, "finish_product")):
                    if each not in self._links:
                        self._links[each], self._finishers[each] = _Link(each, self.kind(each)), finisher
                        self.found.add(_PRODUCT_NOTE)

    def find(self, is_opened: bool) -> None:
        last = self._definition.body[-1]
        if is_opened and self.ends_in_dropout():
            self._links[last.value] = _Link(last.value, DROPOUT)  # type: ignore[attr-defined]
            self.found.add(ENDS_IN_DROPOUT)
        nodes = []
        for place in flow.places(self._definition.body):
            statement = place.statement
            inside = list(ast.walk(statement))
            is_simple = not any(isinstance(each, (*_LAZY_SCOPES, ast.NamedExpr)) for each in inside)
            if is_simple and isinstance(statement, ast.Assign | ast.AugAssign | ast.Return):
                first = [] if isinstance(statement, ast.AugAssign) else flow.evaluated_first(statement.value)
                for node in inside[1:]:
                    self._claim(node, place if node in first else None)
                nodes += inside[1:]
        self._claim_products([each for each in nodes if isinstance(each, ast.expr)])

    def ends_in_dropout(self) -> bool:
        last = self._definition.body[-1]
        return isinstance(last, ast.Return) and self.kind(last.value) == DROPOUT

    def _step(self, link: _Link) -> ast.expr:
        node = link.node
        if isinstance(node, ast.BinOp):
            return _runtime("later", _runtime_name(_OPERATORS[type(node.op)][1]), node.left, node.right)
        if isinstance(node, ast.AugAssign):
            return _runtime("later", _runtime_name("iadd"), ast.Name(dotted(node.target)[0], ast.Load()), node.value)
        callee: Any = node.func
        args = node.args
        if link.kind == ENDS_IN_DROPOUT:
            return ast.Call(_runtime("opened", callee.value, ast.Constant(callee.attr)), args, node.keywords)
        if link.kind == DROPOUT and self._is_torchs(dotted(callee)):
            # `rebind` finds the name where it is called, and leaves it where it is compared.
            name = ast.unparse(callee)
            text = f"{_RUNTIME}.functional({_RUNTIME}.TORCHS[0] is {name}, lambda *a, **k: {name}(*a, **k))"
            callee = ast.parse(text, mode="eval").body
            for each in ast.walk(callee):
                ast.copy_location(each, node)
        elif _is_softmax_method(node) and not self._is_torchs(dotted(callee)):
            callee, args = _runtime_name("softmax"), [callee.value, *args]
        return _runtime("later", callee, *args, keywords=node.keywords)

    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        if node not in self._links:
            return node
        link = self._links[node]
        new = ast.copy_location(self._step(link), node)
        if link.flag:
            new = _runtime("finish_factor", new, ast.Name(link.flag, ast.Load()))
        if node in self._finishers:
            new = _runtime(self._finishers[node], new)
        return ast.copy_location(ast.Assign([node.target], new) if isinstance(node, ast.AugAssign) else new, node)


def fuse(definition: ast.FunctionDef, function: FunctionType, parts: Parts, is_opened: bool = False) -> set[str]:
    """Edits the tree, and returns what was found. If `is_opened`, a dropout that is returned stays a step."""
    if not flow.can_be_edited(function.__code__):
        return set()
    chains = _Chains(definition, function, parts)
    chains.find(is_opened)
    if chains.found:
        chains.visit(definition)
        function.__globals__[_RUNTIME] = steps
    return chains.found


def ends_in_dropout(function: FunctionType, parts: Parts) -> bool:
    definition = None if hasattr(function, "__wrapped__") else definition_of(function)
    return definition is not None and _Chains(definition, function, parts).ends_in_dropout()
