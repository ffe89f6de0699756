"""Cuts a problem into tiles, and finds a program's tiles inside a kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from maskless._core.layout import Axis, axes_of, merge_axes
from maskless._core.mask import ONES_WORD, Ints, signed
from maskless._gpu.blocks import Block
from maskless._gpu.kernels.memory import Divisor, Index, Operand, Tile, divide
from maskless._gpu.runtime.work import Address, Constant, Eights, Settings
from maskless._ops.problem import Problem

# So many fill a large GPU. One that adds to a column sum takes several turns, up to where float32 loses digits.
_SUMMING_PROGRAMS, _MOST_TURNS = 1024, 32
_LEAST_SUMMED_ROWS = 4  # With fewer, two rows of float32 partial sums outweigh a program's 16-bit input.
_INTERPRETED_TILE = 1 << 16  # The interpreter's cost is per tile.


@dataclass(frozen=True)
class TileForm:
    """Holds what is compiled into a kernel that walks tiles."""

    rows: int
    columns: int
    indexing: str  # The mask index runs "along" a row or "down" a column, is "constant" or "scattered", or is unused.
    is_aligned: bool  # Each run of consecutive indices starts at a multiple of 8.
    has_spare_columns: bool  # With seven or more past each row's end, a misaligned row needs no further draws.
    table_width: int  # It is 0 without a table of keys.
    has_key_for_each_row: bool
    has_key_for_each_column: bool
    is_double: bool
    backend: str

    @property
    def real(self) -> tl.dtype:
        return tl.float64 if self.is_double else tl.float32


class Tiling(NamedTuple):
    """A program takes `turns` blocks of rows, and one of the `across` blocks of their columns."""

    columns: tensor
    rows: tensor
    across: Divisor
    down: Divisor  # A plane has this many blocks of rows.
    planes: tuple[Divisor, ...]
    blocks: tensor  # All planes together have this many.
    turns: tensor


@triton.jit
def tile_at(walk: Tiling, block: tensor, first_column: tensor, FORM: tl.constexpr) -> Tile:
    plane, down = divide(block, walk.down)
    first_column = tl.zeros((), tl.int64) + first_column
    rows = down * FORM.rows + tl.arange(0, FORM.rows)[:, None]
    offsets = tl.arange(0, FORM.columns)[None, :]
    # Comparing in 32 bits takes one instruction, and not two.
    inside = offsets < tl.minimum(walk.columns - first_column, FORM.columns).to(tl.int32)
    return Tile(
        plane,
        walk.planes,
        down * FORM.rows,
        first_column,
        rows,
        first_column + offsets,
        inside,
        inside & (rows < walk.rows),
    )


@triton.jit
def blocks_of(walk: Tiling, group: tensor) -> tl.tuple:
    """Return the range of a program's blocks of rows."""
    first = group.to(tl.int64) * walk.turns
    return first.to(tl.int32), tl.minimum(first + walk.turns, walk.blocks).to(tl.int32)


def element_strides(problem: Problem, name: str) -> Ints:
    return tuple(stride // problem.layouts[name].itemsize for stride in problem.strides(name))


def count_of(size: int) -> int:
    return size if size % 8 else Eights(size)


def step_of(column_step: int) -> Constant | int:
    return Constant(1) if column_step == 1 else column_step


def operand_of(name: str, column_step: int, row_step: int, plane_steps: Sequence[int], is_even: bool = True) -> Operand:
    """Steps are marked as `Eights` all together or not at all, so that chance multiples make no new kernels."""
    kind = Eights if is_even and not any(step % 8 for step in (row_step, *plane_steps)) else int
    return Operand(Address(name), step_of(column_step), kind(row_step), tuple(map(kind, plane_steps)))


def counter_of(first: int, column_step: int, row_step: int, plane_steps: Sequence[int]) -> Operand:
    return Operand(signed(first), signed(column_step), signed(row_step), tuple(map(signed, plane_steps)))


def index_of(problem: Problem, counter: Operand, column_step: int, row_step: int, plane_steps: Sequence[int]) -> Index:
    """The steps are those through the table of keys."""
    kind: type[int | Constant] = int if problem.key_width else Constant
    last = sum(step * max(0, size - 1) for size, step in zip(problem.shape, problem.key_steps, strict=True))
    return Index(*counter, kind(column_step), kind(row_step), tuple(map(kind, plane_steps)), kind(last))


def are_aligned(problem: Problem, starts: Sequence[int]) -> bool:
    """Tells whether these parts of the mask index, and any offsets in the table of keys, are multiples of 8."""
    return problem.key_width <= ONES_WORD and not any(start % 8 for start in starts)


class Loops:
    """Holds a problem's axes, each with the steps of some operands, the key, the mask index and the causal position."""

    def __init__(self, problem: Problem, names: Sequence[str], settings: Settings, last_axis_inside: bool) -> None:
        self._problem, self._names, self._settings = problem, names, settings
        strides = [element_strides(problem, name) for name in names]
        strides += [problem.key_steps, problem.mask_steps, problem.position_steps]
        axes, self._still = axes_of(problem.shape, strides), Axis(1, (0,) * len(strides))
        if last_axis_inside and axes:
            self.outer, self.columns = merge_axes(problem.in_memory_order(axes[:-1])), axes[-1]
        else:
            *self.outer, self.columns = merge_axes(problem.in_memory_order(axes)) or [self._still]
        if self.columns.size == 1:  # A step that is never taken may be the usual one.
            is_wide = [problem.layouts[name].shape[-1:] not in ((), (1,)) and last_axis_inside for name in names]
            steps = [step if own else 1 for step, own in zip(self.columns.steps, is_wide, strict=False)]
            self.columns = Axis(1, (*steps, 0, 1, 0))
        self.indexing = {0: "constant", 1: "along"}.get(self.columns.steps[-2], "scattered")
        if self.indexing == "scattered" and any(axis.steps[-2] == 1 for axis in self.outer):
            self.indexing = "down"
        if self.columns.steps[-3] or any(axis.steps[-3] and axis.steps[-2] == 1 for axis in self.outer):
            self.indexing = "scattered"
        if not settings.threshold:
            self.indexing = ""

    def _rows(self, block: Block) -> Axis:
        """Choose the innermost axis that fills its blocks well, or else the longest."""
        if self.indexing == "down":
            return next(axis for axis in self.outer if axis.steps[-2] == 1)
        filling = (axis for axis in reversed(self.outer) if axis.size >= 8 * block.rows or not axis.size % block.rows)
        return next(filling, max(self.outer, key=lambda axis: axis.size, default=self._still))

    def cut(self, block: Block, whole_rows: bool, is_summed: bool) -> "Grid":
        settings, columns, rows = self._settings, self.columns, self._rows(block)
        if settings.is_interpreted:
            block = _interpreted(block, columns.size, rows.size)
        planes = [axis for axis in reversed(self.outer) if axis is not rows] or [self._still]
        across, down = 1 if whole_rows else triton.cdiv(columns.size, block.columns), triton.cdiv(rows.size, block.rows)
        blocks = down * math.prod(axis.size for axis in planes) if columns.size else 0
        programs = 4 if settings.is_interpreted else _SUMMING_PROGRAMS
        least = triton.cdiv(_LEAST_SUMMED_ROWS, block.rows)
        turns = min(max(least, triton.cdiv(blocks * across, programs)), _MOST_TURNS) if is_summed else 1

        def steps(place: int) -> tuple[int, int, list[int]]:
            return columns.steps[place], rows.steps[place], [axis.steps[place] for axis in planes]

        run = rows if self.indexing == "down" else columns
        starts = [settings.first_index, *(axis.steps[-2] for axis in (columns, rows, *planes) if axis is not run)]
        is_aligned = self.indexing in ("along", "down") and are_aligned(self._problem, starts)
        has_spare = whole_rows and self.indexing == "along" and not is_aligned and columns.size + 7 <= block.columns
        is_even, divisors = columns.size % 8 == 0, tuple(Divisor.of(axis.size) for axis in planes)
        arguments: dict[str, object] = dict(settings.arguments())
        arguments |= {name: operand_of(name, *steps(at), is_even) for at, name in enumerate(self._names)}
        arguments["index"] = index_of(self._problem, counter_of(settings.first_index, *steps(-2)), *steps(-3))
        arguments["walk"] = Tiling(
            count_of(columns.size), rows.size, Divisor.of(across), Divisor.of(down), divisors, blocks, turns
        )
        arguments["FORM"] = TileForm(
            rows=block.rows,
            columns=block.columns,
            indexing=self.indexing,
            is_aligned=is_aligned,
            has_spare_columns=has_spare,
            table_width=self._problem.key_width if self.indexing else 0,
            has_key_for_each_row=rows.steps[-3] > 0,
            has_key_for_each_column=columns.steps[-3] > 0,
            is_double=self._problem.is_double,
            backend=settings.backend,
        )
        return Grid(block, triton.cdiv(blocks, turns), across, arguments, counter_of(0, *steps(-1)))


class Grid(NamedTuple):
    block: Block
    groups: int  # Each group of blocks of rows has its own partial sums.
    across: int
    arguments: dict[str, object]
    positions: Operand

    @property
    def programs(self) -> int:
        return self.groups * self.across


def _interpreted(block: Block, columns: int, rows: int) -> Block:
    """Give the interpreter few tiles, but more than one where there is much to do."""
    width = block.columns
    if columns > 2 * block.columns:
        width = min(triton.next_power_of_2(columns) // 2, _INTERPRETED_TILE)
    height = min(max(block.rows, triton.next_power_of_2(rows) // 2), max(block.rows, _INTERPRETED_TILE // width))
    return block._replace(rows=min(height, _INTERPRETED_TILE * 16 // width), columns=width)
