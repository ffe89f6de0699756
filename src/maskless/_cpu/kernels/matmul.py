"""Multiplies matrices in padded scratch buffers, which are small enough to stay in one core's cache."""

from typing import NamedTuple

from maskless._cpu.codegen import target
from maskless._cpu.codegen.memory import load, prefetch, store
from maskless._cpu.codegen.simd import (
    I32,
    I64,
    Type,
    Value,
    Variable,
    bits_of,
    call,
    constant,
    loop,
    maximum,
    minimum,
    multiply_add,
    opaque,
    select,
    subroutine,
)

# The accumulators are this many rows of two registers: half of the register file.
ROWS = 8 if target.VECTOR_NAME in ("AVX-512", "NEON") else 4
_DEPTH = 128
_UNROLL = 4


class Matrix(NamedTuple):
    address: Value
    row_step: Value | int
    column_step: Value | int

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.address, self.column_step, self.row_step)

    def at(self, row: Value | int, column: Value | int = 0) -> Value:
        return self.address + row * self.row_step + column * self.column_step

    def from_place(self, row: Value | int, column: Value | int) -> "Matrix":
        return self._replace(address=self.at(row, column))


def panel_width(real: Type) -> int:
    return 2 * target.VECTOR_BITS // bits_of(real)


def panels(address: Value, depth: Value, real: Type) -> Matrix:
    """Describes a right operand stored as one panel after another. Only a panel's first column can be addressed."""
    itemsize = bits_of(real) // 8
    return Matrix(address, constant(I64, panel_width(real) * itemsize), depth * itemsize)


def _add_pair_products(left: Value, right: Value, total: Value) -> Value:
    """Does `multiply_add` where each float32 of the factors is really two bfloat16 numbers. The products are exact."""
    halves = []
    for lanes in (range(16), range(16, 32)):
        # LLVM 15 takes the pairs only as integers, which later releases convert.
        pairs = [each.view(I32).ir for each in (left.broadcast(16), right.shuffle(lanes))]
        sums = total.shuffle(lanes).ir
        halves.append(Value(call("llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *pairs)))
    return halves[0].shuffle(range(32), halves[1])


def _left_in_lanes(real: Type, left: Matrix, starts: list[Value], step: Value, count: int) -> list[list[Value]]:
    """Returns the left factors of `count` steps, for each row. NEON multiplies by any lane of a register.

    So one load serves several factors. Loaded one by one they spill, or take as many instructions as the products.
    """
    width, along = panel_width(real), step * left.column_step
    if isinstance(left.row_step, int):
        column = load(starts[0] + along, real, ROWS)
        return [[column.shuffle([row] * width) for row in range(ROWS)]]
    along = opaque(along)  # LLVM would otherwise step each row's address by itself.
    rows = [load(start + along, real, count) for start in starts]
    return [[row.shuffle([k] * width) for row in rows] for k in range(count)]


def multiply(
    real: Type, result: Matrix, left: Matrix, right: Matrix, *sizes: Value, add: bool = False, in_pairs: bool = False
) -> None:
    """Stores or adds `left @ right`. `sizes` are the rows and columns, rounded up into the padding, and the depth."""
    step = right.column_step if isinstance(right.column_step, Value) else constant(I64, right.column_step)
    _multiply(real, add, in_pairs, result, left, right._replace(column_step=step), *sizes)


@subroutine
def _multiply(
    real: Type,
    add: bool,
    in_pairs: bool,
    result: Matrix,
    left: Matrix,
    right: Matrix,
    rows: Value,
    columns: Value,
    depth: Value,
) -> None:
    width, step_of_sum = panel_width(real), _add_pair_products if in_pairs else multiply_add

    def tile(row: Value, column: Value, start: Value, stop: Value) -> None:
        places = [result.at(row + i, column) for i in range(ROWS)]
        for place in places:
            prefetch(place)
            prefetch(place + 64)
        starts = [left.at(row + i) if is_transposed else opaque(left.at(row + i)) for i in range(ROWS)]
        sums = [Variable(constant(real, 0.0, width)) for _ in range(ROWS)]
        unrolled = stop - (stop - start) % unroll
        for first, last, count in [(start, unrolled, unroll), (unrolled, stop, 1)][:unroll]:
            for step in loop(first, last, count):
                in_lanes = _left_in_lanes(real, left, starts, step, count) if target.IS_ARM else None
                for k in range(count):
                    factors, along = load(right.at(step + k, column), real, width), (step + k) * left.column_step
                    if is_transposed:  # Each step is on another page, where the processor's prefetcher does not follow.
                        prefetch(starts[0] + along + 64)
                    for i, total in enumerate(sums):
                        number = in_lanes[k][i] if in_lanes else load(starts[i] + along, real)
                        total.value = step_of_sum(number, factors, total.value)
        for place, total in zip(places, sums, strict=True):
            added = load(place, real, width) + total.value
            store(place, added if add else select(start > 0, added, total.value))

    is_transposed = isinstance(left.row_step, int)
    unroll = _UNROLL if not target.IS_ARM else 1 if is_transposed else width // 2
    if is_transposed:  # The depth is one block of queries, so all of `right` stays in the first-level cache.
        for row in loop(0, rows, ROWS):
            for column in loop(0, columns, width):
                tile(row, column, constant(I64, 0), depth)
        return
    for start in loop(0, maximum(depth, 1), _DEPTH):
        for column in loop(0, columns, width):
            for row in loop(0, rows, ROWS):
                tile(row, column, start, minimum(start + _DEPTH, depth))


@subroutine
def transpose_into_panels(real: Type, destination: Matrix, source: Matrix, rows: Value, columns: Value) -> None:
    """Each row of `source` becomes a column of `destination`, which comes from `panels`."""
    side = panel_width(real) // 2
    low = [lane // 2 + lane % 2 * side for lane in range(side)]
    orders = low, [lane + side // 2 for lane in low]
    for row in loop(0, rows, side):
        within = row % (2 * side)
        for column in loop(0, columns, side):
            square = [load(source.at(row + i, column), real, side) for i in range(side)]
            for _ in range(side.bit_length() - 1):
                square = [square[i].shuffle(order, square[i + side // 2]) for i in range(side // 2) for order in orders]
            for i, vector in enumerate(square):
                store(destination.at(column + i, row - within) + within * (bits_of(real) // 8), vector)
