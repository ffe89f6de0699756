"""Reads from statements which variables they need, and which they set. Every answer errs on the safe side."""

import ast
from collections.abc import Iterable, Iterator, Sequence

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def may_set(nodes: Iterable[ast.AST]) -> set[str]:
    names = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return {each.id for each in names if not isinstance(each.ctx, ast.Load)}


def surely_set(statements: Iterable[ast.AST]) -> set[str]:
    """Returns the variables that have been assigned whenever these statements run to their end."""
    found: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.Assign):
            parts = (each for target in statement.targets for each in getattr(target, "elts", [target]))
            found |= {each.id for each in parts if isinstance(each, ast.Name)}
        elif isinstance(statement, ast.AnnAssign) and statement.value and isinstance(statement.target, ast.Name):
            found.add(statement.target.id)
        elif isinstance(statement, ast.If):
            found |= surely_set(statement.body) & surely_set(statement.orelse)
    return found


def reads(node: ast.AST, without: ast.AST | None = None) -> Iterator[str]:
    """Yields the names that the node may read from before it, in the order of the text. It leaves out `without`."""
    if node is without:
        return
    if isinstance(node, ast.Name):
        yield from [] if isinstance(node.ctx, ast.Store) else [node.id]
    elif isinstance(node, _COMPREHENSIONS):
        yield from reads(node.generators[0].iter)
        own = may_set(each.target for each in node.generators)
        yield from (name for child in ast.iter_child_nodes(node) for name in reads(child) if name not in own)
    elif isinstance(node, ast.If):
        yield from (*reads(node.test), *needed_by(node.body), *needed_by(node.orelse))
    elif isinstance(node, ast.For):
        own = may_set([node.target])
        yield from (*reads(node.iter), *reads(node.target), *needed_by(node.orelse))
        yield from (name for name in needed_by(node.body) if name not in own)
    else:
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        yield from (name for child in ast.iter_child_nodes(node) for name in reads(child, without))


def needed_by(statements: Iterable[ast.AST]) -> list[str]:
    """Returns the names that these statements may read before they have assigned them."""
    needed, assigned, may_jump = list[str](), set[str](), False
    for statement in statements:
        needed += [name for name in reads(statement) if name not in assigned]
        may_jump |= any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(statement))
        assigned |= set() if may_jump else surely_set([statement])
    return list(dict.fromkeys(needed))


def set_before(target: ast.stmt, block: Sequence[ast.stmt]) -> set[str] | None:
    """Returns the variables that the block has surely assigned before `target`, or None if that is not in it."""
    for number, statement in enumerate(block):
        if statement is target:
            return surely_set(block[:number])
        for field in ("body", "orelse"):
            if (inner := set_before(target, getattr(statement, field, []))) is not None:
                loop = [statement.target] if isinstance(statement, ast.For) and field == "body" else []
                return surely_set(block[:number]) | may_set(loop) | inner
    return None
