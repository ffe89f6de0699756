"""Provides a vector type with operators, and the control flow to go with it.

A kernel is a Python function that runs once, at compile time. Each operation on a `Value` emits one portable
LLVM instruction, so Python's own `if` and `for` are compile-time choices, and `when` and `loop` are run-time ones.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from llvmlite import ir
from numba.core import cgutils

BIT, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()

Type: TypeAlias = ir.Type
_current_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
builder = _current_builder.get


def bits_of(element: Type) -> int:
    return {F16: 16, F32: 32, F64: 64}.get(element) or element.width


def vector_type(element: Type, lanes: int) -> Type:
    """Zero lanes stands for a scalar."""
    return ir.VectorType(element, lanes) if lanes else element


def _binary(on_ints: str, on_floats: str = "", reflected: bool = False) -> Callable[["Value", "ValueLike"], "Value"]:
    def method(self: "Value", other: "ValueLike") -> "Value":
        left, right = _alike(other, self) if reflected else _alike(self, other)
        return Value(getattr(builder(), on_floats if self.is_float else on_ints)(left.ir, right.ir))

    return method


def _comparison(symbol: str, on_ints: str = "icmp_signed") -> Callable[["Value", "ValueLike"], "Value"]:
    def method(self: "Value", other: "ValueLike") -> "Value":
        left, right = _alike(self, other)
        return Value(getattr(builder(), "fcmp_ordered" if self.is_float else on_ints)(symbol, left.ir, right.ir))

    return method


class Value:
    """Holds a run-time scalar or vector. Scalars and Python numbers broadcast. `//`, `%` and `>>` are unsigned."""

    def __init__(self, instruction: ir.Value) -> None:
        self.ir = instruction
        is_vector = isinstance(instruction.type, ir.VectorType)
        self.lanes: int = instruction.type.count if is_vector else 0
        self.element: Type = instruction.type.element if is_vector else instruction.type
        self.is_float = self.element in (F16, F32, F64)

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals = _comparison("==")
    unsigned_at_least = _comparison(">=", "icmp_unsigned")

    def __neg__(self) -> "Value":
        return Value(builder().fneg(self.ir)) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer Python's control flow; use when() or select()")

    def to(self, element: Type) -> "Value":
        """Convert each lane. Integers widen as unsigned."""
        if element == self.element:
            return self
        widens = bits_of(element) > bits_of(self.element)
        if self.is_float:
            conversion = "fptosi" if element == I64 else "fpext" if widens else "fptrunc"
        else:
            conversion = "sitofp" if element in (F32, F64) else "zext" if widens else "trunc"
        return Value(getattr(builder(), conversion)(self.ir, vector_type(element, self.lanes)))

    def view(self, element: Type) -> "Value":
        """Returns the same bits as lanes of another type, lowest first."""
        lanes = (self.lanes or 1) * bits_of(self.element) // bits_of(element)
        return Value(builder().bitcast(self.ir, vector_type(element, lanes if self.lanes or lanes > 1 else 0)))

    def broadcast(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        single = builder().insert_element(ir.Constant(vector_type(self.element, 1), None), self.ir, I32(0))
        return Value(single).shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """Pick lanes by number; those of `other` follow this vector's."""
        second = self if other is None else other
        return Value(builder().shuffle_vector(self.ir, second.ir, constant(I32, order).ir))

    def halves(self) -> tuple["Value", "Value"]:
        return self.shuffle(range(self.lanes // 2)), self.shuffle(range(self.lanes // 2, self.lanes))

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Reduce the lanes to a scalar, in a fixed order."""
        if self.lanes == 1:
            return Value(builder().extract_element(self.ir, I32(0)))
        return combine(*self.halves()).fold(combine)

    def any(self) -> "Value":
        """Says whether any of these bits is set. With AVX-512, `fold` would take a chain of a dozen instructions."""
        if self.lanes > 64:  # A mask register holds no more.
            low, high = self.halves()
            return (low | high).any()
        return Value(call(f"llvm.vector.reduce.or.{type_suffix(self)}", BIT, self.ir))

    def sum(self) -> "Value":
        return self.fold(lambda left, right: left + right)


ValueLike = Value | int | float


def constant(element: Type, value: float | Sequence[int], lanes: int = 0) -> Value:
    if isinstance(value, Sequence):
        return Value(ir.Constant(vector_type(element, len(value)), list(value)))
    return Value(element(value)).broadcast(lanes)


def _alike(*operands: ValueLike) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    element, lanes = values[0].element, max(value.lanes for value in values)
    return [each.broadcast(lanes) if isinstance(each, Value) else constant(element, each, lanes) for each in operands]


def type_suffix(value: Value) -> str:
    return (f"v{value.lanes}" if value.lanes else "") + f"{'f' if value.is_float else 'i'}{bits_of(value.element)}"


def call(name: str, result: Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(cgutils.get_or_insert_function(builder().module, signature, name), arguments)


def intrinsic(name: str, *operands: ValueLike) -> Value:
    values = _alike(*operands)
    return Value(call(f"llvm.{name}.{type_suffix(values[0])}", values[0].ir.type, *(value.ir for value in values)))


def multiply_add(first: ValueLike, second: ValueLike, addend: ValueLike) -> Value:
    """Multiplies and adds, fused where the processor can. `a * b + c` is never fused, so it rounds as NumPy does."""
    return intrinsic("fmuladd", first, second, addend)


def select(condition: Value, if_true: ValueLike, if_false: ValueLike) -> Value:
    first, second = _alike(if_true, if_false)
    lanes = condition.lanes or first.lanes
    return Value(builder().select(condition.ir, first.broadcast(lanes).ir, second.broadcast(lanes).ir))


def minimum(value: Value, bound: ValueLike) -> Value:
    """A NaN `value` stays NaN."""
    return select(value > bound, bound, value)


def maximum(value: Value, bound: ValueLike) -> Value:
    """A NaN `value` stays NaN."""
    return select(value < bound, bound, value)


def opaque(value: Value) -> Value:
    """Returns a scalar, or a vector of AVX-512, in registers of its own. LLVM then forgets where it came from."""
    if value.lanes * bits_of(value.element) > 512:
        low, high = map(opaque, value.halves())
        return low.shuffle(range(value.lanes), high)
    registers = "=v,0" if value.lanes else "=r,0"
    return Value(builder().asm(ir.FunctionType(value.ir.type, [value.ir.type]), "", registers, [value.ir], False))


def lane_numbers(lanes: int, element: Type = I64) -> Value:
    return constant(element, range(lanes))


def subroutine(function: Callable[..., None]) -> Callable[..., None]:
    """Emit `function` once for each set of compile-time arguments, and call it. This keeps compile times short.

    Run-time arguments may be inside named tuples.
    """

    def replaced(argument: object, replace: Callable[[Value], object]) -> object:
        if isinstance(argument, tuple):
            return tuple.__new__(type(argument), [replaced(each, replace) for each in argument])
        return replace(argument) if isinstance(argument, Value) else argument

    def caller(*arguments: object) -> None:
        passed: list[ir.Value] = []
        fixed = replaced(arguments, lambda value: passed.append(value.ir))
        module, name = builder().module, f"{function.__name__}{fixed!r}"
        if name not in module.globals:
            emitted = ir.Function(module, ir.FunctionType(ir.VoidType(), [value.type for value in passed]), name)
            emitted.linkage = "internal"
            emitted.attributes.add("noinline")
            parameters = iter(emitted.args)
            with emitting(emitted):
                function(*(replaced(each, lambda _: Value(next(parameters))) for each in arguments))
        builder().call(module.globals[name], passed)

    return caller


@contextmanager
def emitting(function: ir.Function) -> Iterator[None]:
    token = _current_builder.set(ir.IRBuilder(function.append_basic_block()))
    try:
        yield
        builder().ret_void()
    finally:
        _current_builder.reset(token)


def stack_slot(stored: Type) -> ir.AllocaInstr:
    with builder().goto_entry_block():
        builder().position_at_start(builder().block)
        return builder().alloca(stored)


class Variable:
    """Holds a value that run-time loops and branches can change."""

    def __init__(self, initial: Value | int) -> None:
        initial = initial if isinstance(initial, Value) else constant(I64, initial)
        self._slot = stack_slot(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        builder().store(value.ir, self._slot)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.ir):
        yield


@contextmanager
def while_true(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (builder().append_basic_block(name) for name in ("test", "body", "after"))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().ir, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test).set_metadata("llvm.loop", _as_written())
    builder().position_at_end(after)


def _as_written() -> ir.MDValue:
    """Returns loop metadata that stops LLVM from unrolling or vectorising again, which only costs compile time."""
    module = builder().module
    hints = [module.add_metadata(["llvm.loop.unroll.disable"]), module.add_metadata(["llvm.loop.isvectorized", I32(1)])]
    node = ir.MDValue(module, hints, name=str(len(module.metadata)))
    node.operands = (node, *hints)
    return node


def loop(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """`for i in loop(...)` emits its body once, as a run-time loop."""
    counter = Variable(start)
    with while_true(lambda: counter.value < stop):
        yield counter.value
        counter.value += step
