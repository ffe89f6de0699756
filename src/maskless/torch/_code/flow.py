"""Reads from a function's syntax tree where its values go. Every answer errs on the safe side."""

import ast
import inspect
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp)
_CASTS = ("view", "reshape", "to", "type_as")
_METADATA = ("dtype", "device", "shape", "size")
_CLOSURES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.GeneratorExp)
_LOOKING_AT_VARIABLES = {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}


class Place(NamedTuple):
    """Holds a statement's position in its block, and what may run after that block."""

    block: list[ast.stmt]
    number: int
    after_block: tuple[ast.AST, ...]

    @property
    def statement(self) -> ast.stmt:
        return self.block[self.number]


def can_be_edited(code: CodeType) -> bool:
    """Tells whether nobody else sees the function's variables while it runs."""
    return not (_LOOKING_AT_VARIABLES & {*code.co_names} or code.co_flags & inspect.CO_GENERATOR)


def places(block: list[ast.stmt], after: tuple[ast.AST, ...] = ()) -> Iterator[Place]:
    """Yields the statements from last to first. It skips a `try`, whose handlers could see a variable halfway."""
    for number, statement in reversed(list(enumerate(block))):
        rest = (*block[number + 1 :], *after)
        if isinstance(statement, ast.If | ast.With | ast.For | ast.While):
            following = (statement, *rest) if isinstance(statement, ast.For | ast.While) else rest
            yield from places(statement.body, following)
            yield from places(getattr(statement, "orelse", []), following)
        else:
            yield Place(block, number, after)


def dotted(node: ast.AST) -> tuple[str, ...]:
    """Returns the parts of a name such as `self.norm`, and an empty tuple for any other expression."""
    if isinstance(node, ast.Attribute):
        return (*start, node.attr) if (start := dotted(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


def only_reads(node: ast.AST) -> bool:
    """Tells whether the expression can be evaluated earlier than it is written."""
    if isinstance(node, ast.Call):
        return dotted(node.func) == ("math", "sqrt") and all(map(only_reads, node.args))
    if isinstance(node, _ARITHMETIC):
        return all(only_reads(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
    return isinstance(node, ast.Constant) or bool(dotted(node))


def evaluated_first(node: ast.AST | None) -> list[ast.AST | None]:
    """Returns the expression, and those inside it that are evaluated before any other part of it runs."""
    if isinstance(node, ast.Call) and dotted(node.func) and node.args:
        return [node, *evaluated_first(node.args[0])]
    return [node]


def before_casts(node: ast.expr) -> ast.expr:
    """Strips trailing calls such as `.view()` and `.to()`, which may give the same memory."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _CASTS:
        return before_casts(node.func.value)
    return node


def _end_of(node: ast.expr) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def _reads_on_the_way(name: str, source: ast.expr, user: ast.expr, function: ast.AST) -> set[ast.Name]:
    """Returns the reads that are written between `source` and `user`, or that a loop or a closure can run there."""
    found = {each for each in reads_of(name, function) if _end_of(source) < _end_of(each) <= _end_of(user)}
    for node in list(ast.walk(function))[1:]:
        is_repeated = isinstance(node, ast.For | ast.While) and user in ast.walk(node) and source not in ast.walk(node)
        if is_repeated or isinstance(node, _CLOSURES):
            found.update(reads_of(name, node))
    return found


def arrives_untouched(source: ast.expr, use: ast.expr, user: ast.expr, function: ast.AST) -> bool:
    """Tells whether no code can edit the value before `user` runs. Autograd misses an edit through `.data`."""
    if not isinstance(use, ast.Name):
        return use is source
    nodes = list(ast.walk(function))
    attributes = [each for each in nodes if isinstance(each, ast.Attribute)]
    harmless = {use, *(each.value for each in attributes if each.attr in _METADATA)}
    harmless |= {before_casts(value) for name, value in assignments_in(nodes) if name == use.id}
    harmless |= {part for each in nodes if isinstance(each, ast.BinOp) for part in (each.left, each.right)}
    is_unread = _reads_on_the_way(use.id, source, user, function) <= harmless
    return _end_of(source) < _end_of(use) and is_unread and all(each.attr != "data" for each in attributes)


def assigned_by(statement: ast.AST) -> str:
    """Returns the one variable that the statement assigns, or "" if it does anything else."""
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return targets[0].id if len(targets) == 1 and isinstance(targets[0], ast.Name) else ""


def assignments_in(nodes: Sequence[ast.AST]) -> list[tuple[str, ast.expr]]:
    return [(assigned_by(each), each.value) for each in nodes if isinstance(each, ast.Assign) and assigned_by(each)]


def set_by(statement: ast.AST) -> str:
    """Returns the one variable that the statement assigns or updates, as `name += ...` does, or else ""."""
    if isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name):
        return statement.target.id
    return assigned_by(statement)


def reads_of(name: str, node: ast.AST) -> list[ast.Name]:
    """Returns the places inside the node that read the variable. `name += ...` counts as a read."""
    updated = [each.target for each in ast.walk(node) if isinstance(each, ast.AugAssign)]
    mentions = [each for each in ast.walk(node) if isinstance(each, ast.Name) and each.id == name]
    return [each for each in mentions if not isinstance(each.ctx, ast.Store) or each in updated]


def later_readers(name: str, place: Place) -> list[ast.AST]:
    """Returns the statements after this one that may read the value which the variable had before it."""
    if set_by(place.statement) == name or isinstance(place.statement, ast.Return):
        return []
    readers, may_jump = [], False
    for statement in (*place.block[place.number + 1 :], *place.after_block):
        if reads_of(name, statement):
            readers.append(statement)
        may_jump |= any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(statement))
        if assigned_by(statement) == name and not may_jump:
            break
    return readers


def guarding_flag(name: str, readers: Sequence[ast.AST], flags: set[str]) -> str:
    """Returns a flag, such as `output_attentions`, without which no reader looks at the variable, or else ""."""
    branches = [each for reader in readers for each in ast.walk(reader) if isinstance(each, ast.If | ast.IfExp)]
    for flag in sorted(flags):
        bodies = [each.body for each in branches if dotted(each.test) == (flag,)]
        parts = [part for body in bodies for part in (body if isinstance(body, list) else [body])]
        guarded = {read for part in parts for read in reads_of(name, part)}
        if all(read in guarded for reader in readers for read in reads_of(name, reader)):
            return flag
    return ""
