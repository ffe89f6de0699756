"""Emits loads and stores. Addresses are 64-bit integers, and nothing is assumed about their alignment."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from llvmlite import ir

from maskless._core.layout import FLOATS, ITEM_SIZES
from maskless._cpu.codegen import target
from maskless._cpu.codegen.simd import (
    BIT,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Type,
    Value,
    bits_of,
    builder,
    call,
    constant,
    lane_numbers,
    loop,
    opaque,
    select,
    stack_slot,
    type_suffix,
    vector_type,
    when,
)
from maskless._cpu.codegen.target import LANES

STORED_AS = {name: ir.IntType(8 * size) for name, size in ITEM_SIZES.items()} | {"float64": F64, "float32": F32}
_VOID = ir.VoidType()

Stepping = Literal["dense", "repeat", "strided"]


def _pointer(address: Value, pointee: Type = I8) -> ir.Value:
    return builder().inttoptr(address.ir, vector_type(pointee.as_pointer(), address.lanes))


def first_lanes(count: Value, lanes: int = LANES) -> Value:
    return lane_numbers(lanes, I16) < count.to(I16)


def stack_buffer(size: int) -> Value:
    slot = stack_slot(ir.ArrayType(I8, size))
    slot.align = 64
    return Value(builder().ptrtoint(slot, I64))


def _copy(destination: Value, source: Value, size: Value) -> None:
    call("llvm.memcpy.p0.p0.i64", _VOID, _pointer(destination), _pointer(source), size.ir, BIT(0))


def load(address: Value, element: Type, lanes: int = 0, count: Value | None = None) -> Value:
    """With `count`, only that many lanes are read, and the rest are zero."""
    loaded = vector_type(element, lanes)
    if count is None:
        return Value(builder().load(_pointer(address, loaded), align=1))
    zeros = constant(element, 0, lanes)
    if target.HAS_MASKED_ACCESS:
        name = f"llvm.masked.load.{type_suffix(zeros)}.p0"
        return Value(call(name, loaded, _pointer(address, loaded), I32(1), first_lanes(count, lanes).ir, zeros.ir))
    # Without masked access LLVM would emit a branch per lane.
    staged = stack_buffer(lanes * bits_of(element) // 8)
    store(staged, zeros)
    _copy(staged, address, count * (bits_of(element) // 8))
    return load(staged, element, lanes)


def store(address: Value, value: Value, count: Value | None = None) -> None:
    if count is None:
        builder().store(value.ir, _pointer(address, value.ir.type), align=1)
    elif target.HAS_MASKED_ACCESS:
        name = f"llvm.masked.store.{type_suffix(value)}.p0"
        call(name, _VOID, value.ir, _pointer(address, value.ir.type), I32(1), first_lanes(count, value.lanes).ir)
    else:
        staged = stack_buffer(value.lanes * bits_of(value.element) // 8)
        store(staged, value)
        _copy(address, staged, count * (bits_of(value.element) // 8))


def gather(address: Value, step: Value, element: Type, lanes: int, count: Value | None = None) -> Value:
    if count is None:
        gathered = constant(element, 0, lanes).ir
        for lane in range(lanes):
            gathered = builder().insert_element(gathered, load(address + step * lane, element).ir, I32(lane))
        return Value(gathered)
    itemsize = bits_of(element) // 8
    staged = stack_buffer(lanes * itemsize)
    store(staged, constant(element, 0, lanes))
    for number in loop(0, count):
        store(staged + number * itemsize, load(address + step * number, element))
    return load(staged, element, lanes)


def scatter(address: Value, step: Value, value: Value, count: Value | None = None) -> None:
    itemsize = bits_of(value.element) // 8
    staged = stack_buffer(value.lanes * itemsize)
    store(staged, value)
    for number in loop(0, value.lanes if count is None else count):
        store(address + step * number, load(staged + number * itemsize, value.element))


def prefetch(address: Value) -> None:
    call("llvm.prefetch.p0", _VOID, _pointer(address), I32(0), I32(3), I32(1))


def fetch_and_add(address: Value, amount: Value) -> Value:
    return Value(builder().atomic_rmw("add", _pointer(address, I64), amount.ir, "acq_rel"))


def decode(stored: Value, dtype: str) -> Value:
    """Numba has no 16-bit floats, so they are loaded as integers and widened here, exactly."""
    if dtype == "bfloat16":
        return (stored.to(I32) << 16).view(F32)
    if dtype != "float16":
        return stored
    if target.HAS_FLOAT16_CONVERSION:
        return stored.view(F16).to(F32)
    magnitude = (stored.to(I32) & 0x7FFF) << 13
    normal = magnitude + ((127 - 15) << 23)
    subnormal = ((normal + (1 << 23)).view(F32) - 2.0**-14).view(I32)
    bits = select(magnitude >= 31 << 23, magnitude | 0x7F800000, select(magnitude < 1 << 23, subnormal, normal))
    return (bits | (stored.to(I32) >> 15 << 31)).view(F32)


def _rounded_to_upper_half(bits: Value) -> Value:
    """AVX-512's own conversion to bfloat16 flushes subnormals, so it cannot be used."""
    return bits + 0x7FFF + (bits >> 16 & 1)


def _rounded_on_neon(first: Value, second: Value, places: list[int]) -> Value:
    """Rounds the float32 lanes of two vectors to bfloat16, in this order. It takes a third fewer instructions there."""
    lower, upper = (first.view(I16).shuffle([2 * at + half for at in places], second.view(I16)) for half in (0, 1))
    return upper + (lower | upper & 1).unsigned_at_least(0x8001).to(I16)


def scaled_bfloat16(stored: Value, scale: Value) -> Value:
    """Returns `encode(decode(stored) * scale)`. Taking even and odd elements apart needs no shuffles between lanes."""
    pairs = stored.view(I32)
    even, odd = (half.view(F32) * scale for half in (pairs << 16, pairs & -0x10000))
    if target.IS_ARM:
        return _rounded_on_neon(even, odd, [lane // 2 + lane % 2 * pairs.lanes for lane in range(stored.lanes)])
    even, odd = (_rounded_to_upper_half(half.view(I32)) for half in (even, odd))
    order = [lane + stored.lanes if lane % 2 else lane for lane in range(stored.lanes)]
    return (even >> 16).view(I16).shuffle(order, odd.view(I16))


def encode(value: Value, dtype: str, from_bfloat16: bool = False) -> Value:
    """Round to nearest even. A NaN made `from_bfloat16` inputs has no low bits that could round it into a number."""
    if dtype in ("float32", "float64"):
        return value.to(STORED_AS[dtype])
    value = value.to(F32)
    bits = value.view(I32)
    if dtype == "bfloat16" and target.IS_ARM:
        rounded = _rounded_on_neon(value, value, list(range(value.lanes)))
        return rounded if from_bfloat16 else select(value.equals(value), rounded, -1)
    if dtype == "bfloat16":
        rounded = _rounded_to_upper_half(bits)
        if not from_bfloat16:
            rounded = select(value.equals(value), rounded, -1)
        return rounded.view(I16).shuffle(range(1, 2 * value.lanes, 2))
    if target.HAS_FLOAT16_CONVERSION:
        return value.to(F16).view(I16)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    subnormal = (magnitude.view(F32) + 0.5).view(I32) - 0x3F000000
    beyond = select(magnitude > 0x7F800000, constant(I32, 0x7E00), 0x7C00)
    half = select(magnitude >= (127 + 16) << 23, beyond, select(magnitude < (127 - 14) << 23, subnormal, normal))
    return (half | (bits >> 31 << 15)).to(I16)


class Access(NamedTuple):
    """Holds what is known at compile time about an operand: its dtype, and how it lies along the innermost loop."""

    dtype: str
    walk: Stepping = "dense"

    @classmethod
    def of(cls, dtype: str, step: int) -> "Access":
        return cls(dtype, "dense" if step == ITEM_SIZES[dtype] else "strided" if step else "repeat")


class Lanes(NamedTuple):
    """Names the elements of a row that one step of a kernel handles. `used` is None when they fill the vector."""

    column: Value
    used: Value | None

    def only(self, value: Value, otherwise: float = 0.0) -> Value:
        return value if self.used is None else select(first_lanes(self.used), value, otherwise)


def vectors(start: Value, stop: Value) -> Iterator[Lanes]:
    """Emit the caller's loop body twice: for the whole vectors of a range, and for what is left."""
    left = (stop - start) % LANES
    for column in loop(start, stop - left, LANES):
        yield Lanes(column, None)
    with when(left > 0):
        yield Lanes(stop - left, left)


class Row:
    """Reads and writes one row of an operand."""

    def __init__(
        self, access: Access, address: Value, step: Value | int | None = None, next_row: Value | int | None = None
    ) -> None:
        self.dtype, self.walk = access
        self.address, self.next_row = address, next_row
        self.element = STORED_AS[self.dtype]
        known_step = constant(I64, ITEM_SIZES[self.dtype] if self.walk == "dense" else 0)
        self.step = step if self.walk == "strided" and isinstance(step, Value) else known_step

    def load_stored(self, at: Lanes, lanes: int = LANES) -> Value:
        if self.walk == "repeat":
            return load(self.address, self.element).broadcast(lanes)
        if self.walk == "dense":
            return load(self.address + at.column * self.step, self.element, lanes, at.used)
        return gather(self.address + at.column * self.step, self.step, self.element, lanes, at.used)

    def store_encoded(self, at: Lanes, value: Value) -> None:
        if self.walk == "dense":
            store(self.address + at.column * self.step, value, at.used)
        else:
            scatter(self.address + at.column * self.step, self.step, value, at.used)

    def load(self, at: Lanes, real: Type) -> Value:
        stored = self.load_stored(at)
        if target.AVOIDS_MASKED_LOADS and self.element == real:
            stored = opaque(stored)
        return decode(stored, self.dtype).to(real)

    def store(self, at: Lanes, value: Value) -> None:
        self.store_encoded(at, encode(value, self.dtype))

    def store_flags(self, at: Lanes, flags: Value) -> None:
        one = encode(constant(F32, 1.0, LANES), self.dtype) if self.dtype in FLOATS else constant(self.element, 1)
        self.store_encoded(at, select(flags, one, 0))

    def prefetch(self, at: Lanes, ahead: Value | int = 3072) -> None:
        """Philox fills the reorder buffer, so the processor does not run ahead to the next loads by itself."""
        if self.walk == "dense":
            for line in range(0, LANES * ITEM_SIZES[self.dtype], 64):
                prefetch(self.address + at.column * self.step + (ahead + line))


def prefetch_next_rows(at: Lanes, *rows: Row | None) -> None:
    for row in rows:
        if row is not None and row.next_row is not None:
            row.prefetch(at, row.next_row)


def biased(x: Row | None, bias: Row | None, at: Lanes, real: Type) -> Value:
    """Loads `x + bias`. A missing `x` counts as ones."""
    value = x.load(at, real) if x else constant(real, 1.0, LANES)
    return value + bias.load(at, real) if bias else value
