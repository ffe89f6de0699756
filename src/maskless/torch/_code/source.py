"""Finds a function's syntax tree, and compiles copies of the function from an edited one.

A tree is used only if it compiles to the very code that the function runs, so a stale or missing file changes nothing.
"""

import __future__

import ast
import copy
import functools
import linecache
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import NamedTuple

from maskless.torch._code import bytecode
from maskless.torch._code.references import content_of

Edit = Callable[[ast.FunctionDef, FunctionType], object]  # It edits the tree, and returns a true value if it did.
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class _Source(NamedTuple):
    imports: list[ast.stmt]  # A call on an imported name compiles to other instructions.
    outermost: ast.stmt


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes below this one, but not those inside inner functions and classes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from walk_scope(child)


def _first_line(statement: ast.stmt) -> int:
    return min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))


def _around(statements: list[ast.stmt], line: int) -> list[ast.stmt]:
    """Finds the statement that holds this line. A class loses its other members, which only take time to compile."""
    found = [copy.copy(each) for each in statements if _first_line(each) <= line <= (each.end_lineno or 0)][:1]
    for each in found:
        if isinstance(each, ast.ClassDef):
            each.body = _around(each.body, line) or each.body
    return found


def _definition_in(outermost: ast.stmt, code: CodeType) -> ast.FunctionDef | None:
    functions = (node for node in ast.walk(outermost) if isinstance(node, ast.FunctionDef))
    return next((each for each in functions if _first_line(each) == code.co_firstlineno), None)


def _compile(source: _Source, like: CodeType) -> CodeType | None:
    module = ast.fix_missing_locations(ast.Module([*source.imports, source.outermost], []))
    flags = like.co_flags & __future__.annotations.compiler_flag
    codes = bytecode.nested(compile(module, like.co_filename, "exec", flags, dont_inherit=True))
    place = like.co_name, like.co_firstlineno
    return next((each for each in codes if (each.co_name, each.co_firstlineno) == place), None)


@functools.lru_cache(maxsize=8)
def _parse(text: str) -> tuple[list[ast.stmt], list[ast.stmt]]:
    tree = ast.parse(text)
    aliases = [each for each in walk_scope(tree) if isinstance(each, ast.alias) and each.name != "*"]
    return [ast.Import([ast.alias(each.asname or each.name)]) for each in aliases], tree.body


@functools.lru_cache(maxsize=1024)
def _source_of(code: CodeType, filename: str) -> _Source | None:
    try:
        imports, statements = _parse("".join(linecache.getlines(filename)))
        # A notebook compiles each statement by itself.
        sources = [_Source(each, top) for top in _around(statements, code.co_firstlineno) for each in (imports, [])]
        return next((each for each in sources if _compile(each, code) == code), None)
    except (SyntaxError, ValueError):  # The file has changed since it was imported.
        return None


def definition_of(function: FunctionType) -> ast.FunctionDef | None:
    """Returns the function's syntax tree, or None without its source. The tree is shared, so do not edit it."""
    source = _source_of(function.__code__, function.__code__.co_filename)
    return None if source is None else _definition_in(source.outermost, function.__code__)


def copy_of(function: FunctionType, code: CodeType, closure: tuple[CellType, ...] | None) -> FunctionType:
    twin = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__", "__dict__"):
        setattr(twin, name, getattr(function, name))
    return twin


def encloses(function: object, value: object) -> bool:
    return any(content_of(cell) is value for cell in getattr(function, "__closure__", None) or ())


def enclosing(function: Callable[..., object], old: object, new: object) -> Callable[..., object]:
    """Returns a copy whose closure has `new` in place of `old`, or the function itself if that changes nothing."""
    if old is new or not isinstance(function, FunctionType) or not encloses(function, old):
        return function
    cells = tuple(CellType(new) if content_of(cell) is old else cell for cell in function.__closure__ or ())
    return copy_of(function, function.__code__, cells)


def edited(function: Callable[..., object], edit: Edit) -> Callable[..., object]:
    """Returns a copy with the edit made beneath any decorators, or the function itself if no edit can be made."""
    if not isinstance(function, FunctionType):
        return function
    code = function.__code__
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        return enclosing(function, inner, edited(inner, edit)) if encloses(function, inner) else function
    source = _source_of(code, code.co_filename)
    if source is None:
        return function
    source = source._replace(outermost=copy.deepcopy(source.outermost))
    if (definition := _definition_in(source.outermost, code)) is None or not edit(definition, function):
        return function
    new = _compile(source, code)
    if new is None or new.co_freevars != code.co_freevars:
        return function
    return copy_of(function, new, function.__closure__)
