"""Reads which outer names a function uses, and points some of its global lookups at other names."""

import dis
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise, takewhile
from types import CodeType
from typing import Literal, NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# These follow a value that is compared, changed or used as a key, and so must be the very object.
_NEEDS_IDENTITY = ("IS_OP", "COMPARE_OP", "CONTAINS_OP", "COPY", "BINARY_SUBSCR")
_LASTING_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_STATEMENT_ENDS = ("STORE_", "POP_", "RETURN_")
_MOST_NAMES = 128  # A global's index takes seven bits of one byte.
_KEEPING_TRUTH = ("TO_BOOL", "COPY", "UNARY_NOT")
# These are the opcodes that this file relies on, with the minor versions of Python 3 that have them.
_ALWAYS = range(11, 100)
OPCODES = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_CONST", "LOAD_FAST", "PUSH_NULL"), _ALWAYS),
    **dict.fromkeys(("IS_OP", "COMPARE_OP", "CONTAINS_OP", "BINARY_OP", "UNARY_NOT", "COPY", "CALL"), _ALWAYS),
    **dict.fromkeys((*_LASTING_STORES, "STORE_DEREF", "BUILD_LIST", "IMPORT_NAME", "EXTENDED_ARG"), _ALWAYS),
    **dict.fromkeys(("LOAD_METHOD", "PRECALL"), range(11, 12)),
    "BINARY_SUBSCR": range(11, 14),
    "TO_BOOL": range(13, 100),
    "LOAD_SMALL_INT": range(14, 100),
}
# These take a name too, but none of them is the use of a function that could be replaced.
OTHER_OPCODES_WITH_NAMES = {
    *("STORE_NAME", "DELETE_NAME", "LOAD_NAME", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_FROM", "LOAD_SUPER_ATTR"),
    *("MAKE_CELL", "LOAD_CLOSURE", "DELETE_DEREF", "LOAD_CLASSDEREF"),
    *("LOAD_FROM_DICT_OR_GLOBALS", "LOAD_FROM_DICT_OR_DEREF"),
}
_TAKING_NAMES = {*dis.hasname, *dis.hasfree}
_MISSING = [name for name, versions in OPCODES.items() if sys.version_info.minor in versions and name not in dis.opmap]


class Reference(NamedTuple):
    """Holds a dotted name such as `F.dropout`, which starts with a global or a variable of an enclosing function."""

    is_global: bool
    path: tuple[str, ...]


# A value that is "stored" goes into an object or a global, and so outlasts the call.
Use = Literal["called", "passed", "compared", "stored"]


class Load(NamedTuple):
    """Describes one place where code uses a reference."""

    offset: int
    reference: Reference
    use: Use
    asks_for_one_element: bool  # This is true of `torch.rand([])`.


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yields the code, and that of its lambdas, comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=4096)
def names(code: CodeType) -> frozenset[str]:
    """Returns the globals and attributes that the code mentions."""
    return frozenset(name for each in nested(code) for name in each.co_names)


def keywords(code: CodeType) -> set[str]:
    """Returns the strings among the code's constants, which include the keywords that it passes."""
    groups = [each if isinstance(each, tuple) else (each,) for part in nested(code) for each in part.co_consts]
    return {each for group in groups for each in group if isinstance(each, str)}


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _operation(instruction: dis.Instruction) -> str:
    is_subscript = (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")  # So it is from Python 3.14 on.
    return "BINARY_SUBSCR" if is_subscript else instruction.opname


@functools.lru_cache(maxsize=4096)
def unknown_opcode(code: CodeType) -> str:
    """Names an opcode that this Python lacks, or one in the code that could hide the use of a name. Else it is ""."""
    naming = (step for each in nested(code) for step in _instructions(each) if step.opcode in _TAKING_NAMES)
    unknown = (step.opname for step in naming if step.opname not in OPCODES.keys() | OTHER_OPCODES_WITH_NAMES)
    return next(iter((*_MISSING, *unknown)), "")


def branches_on(attribute: str, code: CodeType) -> bool:
    """Tells whether the code jumps by the truth of an attribute of this name."""
    parts = ([step for step in _instructions(each) if step.opname not in _KEEPING_TRUTH] for each in nested(code))
    return any(
        step.argval == attribute and "JUMP" in after.opname for steps in parts for step, after in pairwise(steps)
    )


def tests_identity(code: CodeType) -> bool:
    """Tells whether the code asks if something `is` a variable of an enclosing function."""
    return ("LOAD_DEREF", "IS_OP") in pairwise(each.opname for each in _instructions(code))


def _use_of(before: str, loads: list[dis.Instruction], after: list[str]) -> Use:
    # A callee has a NULL beside it. Which instruction pushes that depends on the version of Python.
    pushes_null = any(each.opname == "LOAD_METHOD" or "NULL" in each.argrepr for each in loads)
    if pushes_null or (after[0] if sys.version_info >= (3, 13) else before) == "PUSH_NULL":
        return "called"
    use = next((name for name in after if not name.startswith("LOAD_FAST")), "")
    is_indexed = after[0] != use == "BINARY_SUBSCR"  # A registry is used in this way.
    if use in _NEEDS_IDENTITY and not is_indexed:
        return "compared"
    end = next((name for name in after if name.startswith(_STATEMENT_ENDS)), "")
    return "stored" if end in _LASTING_STORES else "passed"


def _starts_with_one_element(after: list[dis.Instruction]) -> bool:
    """Tells whether a call's first argument is the shape of a single number."""
    first, second = [*(each for each in after if each.opname != "PUSH_NULL"), after[0], after[0]][:2]
    if first.opname == "BUILD_LIST":  # A longer list, and starred arguments, also start empty.
        place = first.positions
        return place is not None and (place.col_offset or 0) + len("[]") == place.end_col_offset
    is_last = second.opname in ("PRECALL", "CALL")
    return first.opname in _CONSTANT_LOADS and (first.argval in ((), (1,)) or (first.argval == 1 and is_last))


@functools.lru_cache(maxsize=4096)
def _own_loads(code: CodeType) -> list[Load]:
    instructions, found = _instructions(code), []
    operations = list(map(_operation, instructions))
    for place, load in enumerate(instructions):
        is_global, is_enclosed = load.opname == "LOAD_GLOBAL", load.argval in code.co_freevars
        if load.opname == "STORE_DEREF" and is_enclosed:
            found.append(Load(load.offset, Reference(False, (load.argval,)), "stored", False))
        elif is_global or (load.opname == "LOAD_DEREF" and is_enclosed):
            chain = [load, *takewhile(lambda each: each.opname in _ATTRIBUTE_LOADS, instructions[place + 1 :])]
            reference, end = Reference(is_global, tuple(each.argval for each in chain)), place + len(chain)
            use = _use_of(operations[place - 1], chain, operations[end:])
            found.append(Load(load.offset, reference, use, _starts_with_one_element(instructions[end : end + 3])))
    return found


@functools.lru_cache(maxsize=4096)
def loads(code: CodeType) -> list[Load]:
    """Returns every use of an outer name, also in lambdas, comprehensions and inner functions."""
    return [load for each in nested(code) for load in _own_loads(each)]


@functools.lru_cache(maxsize=4096)
def stores(code: CodeType) -> set[str]:
    """Returns the attributes and globals that the code assigns to."""
    steps = (step for each in nested(code) for step in _instructions(each))
    return {step.argval for step in steps if step.opname in ("STORE_ATTR", "STORE_GLOBAL")}


def imports(code: CodeType) -> bool:
    return any(step.opname == "IMPORT_NAME" for each in nested(code) for step in _instructions(each))


def calls_super_of_own_type(code: CodeType) -> bool:
    """Tells whether the code calls `super(type(self), self)`, which never returns in a subclass."""
    if "super" not in code.co_names:
        return False
    instructions = _instructions(code)
    starts = [place for place, each in enumerate(instructions) if each.argval == "super"]
    arguments = [(each.opname, each.argval) for place in starts for each in instructions[place + 1 : place + 3]]
    return ("LOAD_GLOBAL", "type") in arguments or ("LOAD_ATTR", "__class__") in arguments


def can_redirect(code: CodeType, more_names: int) -> bool:
    return not unknown_opcode(code) and all(len(each.co_names) + more_names <= _MOST_NAMES for each in nested(code))


def redirect(code: CodeType, new_names: Mapping[Reference, str], applies_to: Callable[[Load], bool]) -> CodeType:
    """Returns a copy in which the chosen loads of these references start from other globals. No instruction moves."""
    instructions, table = bytearray(code.co_code), list(code.co_names)
    for load in _own_loads(code):
        if load.reference in new_names and applies_to(load):
            if (name := new_names[load.reference]) not in table:
                table.append(name)
            pushes_null = instructions[load.offset + 1] & 1
            instructions[load.offset + 1] = (table.index(name) << 1) | pushes_null
    constants = [redirect(each, new_names, applies_to) if type(each) is CodeType else each for each in code.co_consts]
    return code.replace(co_code=bytes(instructions), co_names=tuple(table), co_consts=tuple(constants))
