"""Loads and stores of 2-D tiles. A tensor is planes of rows of columns, and a tile lies within one plane."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor


class Divisor(NamedTuple):
    """Divides numbers below 2**31 by a multiplication, where a division would take 20 instructions."""

    size: Any
    multiplier: Any
    shift: Any

    @classmethod
    def of(cls, size: int) -> "Divisor":
        size = max(1, size)
        shift = 31 + (size - 1).bit_length()
        return cls(size, -(-(1 << shift) // size), shift)


class Operand(NamedTuple):
    """Steps count elements. A query's position is an operand whose base is a number."""

    base: Any
    column_step: Any
    row_step: Any
    plane_steps: Any  # one for each axis that numbers the planes, innermost first


class Index(NamedTuple):
    """An operand for the mask index, and the steps through a table of keys, which are constants if there is none."""

    base: Any
    column_step: Any
    row_step: Any
    plane_steps: Any
    entry_column_step: Any
    entry_row_step: Any
    entry_plane_steps: Any
    last_entry: Any


class Tile(NamedTuple):
    plane: tensor
    planes: Any  # a Divisor for each of their axes
    first_row: tensor
    first_column: tensor
    rows: tensor
    columns: tensor
    has_column: tensor  # whether each column exists
    has_element: tensor


@triton.jit
def real_number(bits: tensor, REAL: tl.constexpr) -> tensor:
    return (tl.zeros((), tl.int64) + bits).to(tl.float64, bitcast=True).to(REAL)


@triton.jit
def divide(number: tensor, divisor: Divisor) -> tl.tuple:
    """The quotient and the remainder."""
    wide = tl.zeros((), tl.int64) + number  # in the interpreter a loop's counter is a Python int
    quotient = (wide * divisor.multiplier) >> divisor.shift
    return quotient, wide - quotient * divisor.size


@triton.jit
def plane_base(operand: Operand, plane: tensor, planes: tl.tuple) -> tensor:
    base = operand.base
    rest = plane.to(tl.int64)
    for axis in tl.static_range(len(planes) - 1):
        rest, position = divide(rest, planes[axis])
        base += position * operand.plane_steps[axis]
    return base + rest * operand.plane_steps[len(planes) - 1]


@triton.jit
def row_bases(operand: Operand, tile: Tile) -> tensor:
    return plane_base(operand, tile.plane, tile.planes) + tile.rows * operand.row_step


@triton.jit
def load(operand: Operand, tile: Tile) -> tensor:
    """Elements outside the tensor are 0."""
    return tl.load(row_bases(operand, tile) + tile.columns * operand.column_step, tile.has_element, 0)


@triton.jit
def load_any(operand: Operand, tile: Tile) -> tensor:
    """Elements outside the tensor hold anything, which saves an instruction for each register."""
    return tl.load(row_bases(operand, tile) + tile.columns * operand.column_step, tile.has_element)


@triton.jit
def load_row(operand: Operand, tile: Tile) -> tensor:
    return tl.load(operand.base + tile.columns * operand.column_step, tile.has_column, 0)


@triton.jit
def narrow(values: tensor, DTYPE: tl.constexpr) -> tensor:
    """To 16 bits by way of float32, as on the CPU."""
    narrowed = values
    if DTYPE.primitive_bitwidth == 16 and DTYPE.is_floating():
        narrowed = values.to(tl.float32)
    return narrowed.to(DTYPE)


@triton.jit
def store(operand: Operand, tile: Tile, values: tensor) -> None:
    places = row_bases(operand, tile) + tile.columns * operand.column_step
    tl.store(places, narrow(values, operand.base.dtype.element_ty), tile.has_element)
