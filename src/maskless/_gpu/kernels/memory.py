"""Loads and stores 2-D tiles. A tensor is planes of rows of columns, and a tile lies within one plane."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor


class Divisor(NamedTuple):
    """Divides numbers below 2**31 by a multiplication, where a division would take 20 instructions."""

    size: tensor
    multiplier: tensor
    shift: tensor

    @classmethod
    def of(cls, size: int) -> "Divisor":
        size = max(1, size)
        shift = 31 + (size - 1).bit_length()
        return cls(size, -(-(1 << shift) // size), shift)


class Operand(NamedTuple):
    """Steps count elements. A query's position is an operand whose base is a number."""

    base: tensor
    column_step: tensor
    row_step: tensor
    plane_steps: tuple[tensor, ...]  # There is one for each axis that numbers the planes, innermost first.


class Index(NamedTuple):
    """Steps through the mask index as through an operand, and through a table of keys if there is one."""

    base: tensor
    column_step: tensor
    row_step: tensor
    plane_steps: tuple[tensor, ...]
    entry_column_step: tensor
    entry_row_step: tensor
    entry_plane_steps: tuple[tensor, ...]
    last_entry: tensor


class Tile(NamedTuple):
    plane: tensor
    planes: tuple[Divisor, ...]  # There is one for each of their axes.
    first_row: tensor
    first_column: tensor
    rows: tensor
    columns: tensor
    has_column: tensor
    has_element: tensor


@triton.jit
def real_number(bits: tensor, REAL: tl.constexpr) -> tensor:
    return (tl.zeros((), tl.int64) + bits).to(tl.float64, bitcast=True).to(REAL)


@triton.jit
def divide(number: tensor, divisor: Divisor) -> tl.tuple:
    """Return the quotient and the remainder."""
    wide = tl.zeros((), tl.int64) + number  # In the interpreter, a loop's counter is a Python int.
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
    """Convert the values. They reach 16 bits by way of float32, as on the CPU."""
    narrowed = values
    if DTYPE.primitive_bitwidth == 16 and DTYPE.is_floating():
        narrowed = values.to(tl.float32)
    return narrowed.to(DTYPE)


@triton.jit
def store(operand: Operand, tile: Tile, values: tensor) -> None:
    places = row_bases(operand, tile) + tile.columns * operand.column_step
    tl.store(places, narrow(values, operand.base.dtype.element_ty), tile.has_element)
