"""Copies between a matrix in the caller's memory and one in padded scratch memory."""

from typing import NamedTuple

from maskless._cpu.codegen.memory import Access, Lanes, Row, store, vectors
from maskless._cpu.codegen.simd import I64, Type, Value, constant, loop, subroutine
from maskless._cpu.kernels.matmul import Matrix

_ROWS_AHEAD = 8


class StoredMatrix(NamedTuple):
    access: Access
    matrix: Matrix

    def from_row(self, first: Value) -> "StoredMatrix":
        return self._replace(matrix=self.matrix.from_place(first, 0))

    def row(self, number: Value | int, column: Value | int = 0) -> Row:
        return Row(self.access, self.matrix.at(number, column), self.matrix.column_step, self.matrix.row_step)


@subroutine
def copy_in(real: Type, add: bool, buffer: StoredMatrix, source: StoredMatrix, rows: Value, width: Value) -> None:
    for number in loop(0, rows):
        row, held = source.row(number), buffer.row(number)
        for at in vectors(constant(I64, 0), width):
            row.prefetch(at, source.matrix.row_step * _ROWS_AHEAD)
            whole = Lanes(at.column, None)
            held.store(whole, row.load(at, real) + held.load(whole, real) if add else row.load(at, real))


@subroutine
def copy_pairs(buffer: Matrix, source: StoredMatrix, rows: Value, width: Value) -> None:
    """Copies 16-bit rows as they are, with a 0 after an odd width."""
    for number in loop(0, rows):
        row = source.row(number)
        for at in vectors(constant(I64, 0), width):
            row.prefetch(at, source.matrix.row_step * _ROWS_AHEAD)
            store(buffer.at(number) + 2 * at.column, at.only(row.load_stored(at), 0))


@subroutine
def copy_out(buffer: StoredMatrix, target: StoredMatrix, rows: Value, width: Value, scale: Value) -> None:
    for number in loop(0, rows):
        row = target.row(number)
        for at in vectors(constant(I64, 0), width):
            row.prefetch(at, target.matrix.row_step * _ROWS_AHEAD)
            row.store(at, buffer.row(number).load(Lanes(at.column, None), scale.element) * scale)


def clear(matrix: Matrix, rows: Value | int) -> None:
    for place in loop(matrix.address, matrix.at(rows), 64):
        store(place, constant(I64, 0, 8))
