"""Reads which outer names a function uses, and points some of its global lookups at other names."""

import dis
import functools
import sys
from collections.abc import Iterator, Mapping
from itertools import pairwise, takewhile
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# What follows a value that is compared, changed or used as a key, and so must be the very object.
_NEEDS_IDENTITY = ("IS_OP", "COMPARE_OP", "CONTAINS_OP", "COPY", "BINARY_SUBSCR")
_LASTING_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL")
_STATEMENT_ENDS = ("STORE_", "POP_", "RETURN_")
_MOST_NAMES = 128  # a global's index takes seven bits of one byte


class Reference(NamedTuple):
    """A dotted name such as `F.dropout`, whose first part is a global or a variable of an enclosing function."""

    is_global: bool
    path: tuple[str, ...]


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of its lambdas, comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def names(code: CodeType) -> set[str]:
    """The globals and attributes that the code mentions."""
    return {name for each in nested(code) for name in each.co_names}


def keywords(code: CodeType) -> set[str]:
    """The strings among the code's constants, which include the keywords that it passes."""
    groups = [each if isinstance(each, tuple) else (each,) for part in nested(code) for each in part.co_consts]
    return {each for group in groups for each in group if isinstance(each, str)}


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def tests_identity(code: CodeType) -> bool:
    """Whether it asks if something `is` a variable of an enclosing function."""
    return any(
        (first.opname, second.opname) == ("LOAD_DEREF", "IS_OP") for first, second in pairwise(_instructions(code))
    )


def _may_be_replaced(before: str, loads: list[dis.Instruction], after: list[str]) -> bool:
    """A stand-in may be called or passed on, but not be compared, nor end up in a module that is then pickled."""
    # A callee has a NULL beside it. Which instruction pushes that depends on the version of Python.
    pushes_null = any(each.opname == "LOAD_METHOD" or "NULL" in each.argrepr for each in loads)
    if pushes_null or (after[0] if sys.version_info >= (3, 13) else before) == "PUSH_NULL":
        return True
    end = next((name for name in after if name.startswith(_STATEMENT_ENDS)), "")
    use = next((name for name in after if not name.startswith("LOAD_FAST")), "")
    is_indexed = after[0] != use == "BINARY_SUBSCR"  # as a registry is
    return end not in _LASTING_STORES and (is_indexed or use not in _NEEDS_IDENTITY)


def _loads(code: CodeType) -> Iterator[tuple[int, Reference, bool]]:
    """Each one's offset and name, and whether a stand-in would do there."""
    instructions = _instructions(code)
    operations = [each.opname for each in instructions]
    for place, load in enumerate(instructions):
        is_global, is_enclosed = load.opname == "LOAD_GLOBAL", load.argval in code.co_freevars
        if load.opname == "STORE_DEREF" and is_enclosed:
            yield load.offset, Reference(False, (load.argval,)), False
        elif is_global or (load.opname == "LOAD_DEREF" and is_enclosed):
            loads = [load, *takewhile(lambda each: each.opname in _ATTRIBUTE_LOADS, instructions[place + 1 :])]
            is_free = _may_be_replaced(operations[place - 1], loads, operations[place + len(loads) :])
            yield load.offset, Reference(is_global, tuple(each.argval for each in loads)), is_free


@functools.lru_cache(maxsize=4096)
def references(code: CodeType) -> frozenset[Reference]:
    """Those that may be given a stand-in. A global is redirected use by use, and a cell for all its uses at once."""
    loads = [(reference, is_free) for each in nested(code) for _, reference, is_free in _loads(each)]
    fixed = {reference for reference, is_free in loads if not is_free and not reference.is_global}
    free = {reference for reference, is_free in loads if is_free}
    return frozenset(each for each in free if Reference(each.is_global, each.path[:1]) not in fixed)


def calls_super_of_own_type(code: CodeType) -> bool:
    """`super(type(self), self)` never returns in a subclass."""
    if "super" not in code.co_names:
        return False
    instructions = _instructions(code)
    starts = [place for place, each in enumerate(instructions) if each.argval == "super"]
    arguments = [each for place in starts for each in instructions[place + 1 : place + 3]]
    return any(
        (each.opname, each.argval) in (("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")) for each in arguments
    )


def has_room(code: CodeType, more_names: int) -> bool:
    return all(len(each.co_names) + more_names <= _MOST_NAMES for each in nested(code))


def redirect(code: CodeType, new_names: Mapping[Reference, str]) -> CodeType:
    """A copy in which each of these references starts from another global. No instruction moves."""
    instructions, table = bytearray(code.co_code), list(code.co_names)
    for offset, reference, is_free in _loads(code):
        if is_free and reference in new_names:
            if new_names[reference] not in table:
                table.append(new_names[reference])
            pushes_null = instructions[offset + 1] & 1
            instructions[offset + 1] = (table.index(new_names[reference]) << 1) | pushes_null
    constants = tuple(redirect(each, new_names) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_code=bytes(instructions), co_names=tuple(table), co_consts=constants)
