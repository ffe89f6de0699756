"""Cuts a problem into work items, and walks one inside a kernel.

The innermost loop runs over columns. Rows come in strips, and any further axes number the strips. An item is a range
of strips and a range of columns. The cut depends on the shape alone, so sums do not depend on the thread count.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple

from maskless._core.layout import Axis, axes_of, merge_axes
from maskless._cpu.codegen.compile import Program
from maskless._cpu.codegen.memory import Access, Lanes, Row, load, store
from maskless._cpu.codegen.simd import F32, F64, I64, Type, Value, Variable, constant, loop, minimum, when
from maskless._cpu.codegen.target import LANES
from maskless._cpu.runtime.launch import Arguments, Word, make_binder
from maskless._ops.problem import Binder, Problem
from maskless._ops.signature import Form, bits

# Beside addresses, the walk counts the place in a table of keys, the mask index, and the position on axis -2.
COUNTS = ("entry", "index", "position")
# Items are small enough to balance the threads, and large enough that two threads seldom fault on one huge page.
_ITEM_SIZES = (1 << 14, 1 << 21)
_ITEMS_WANTED = 32
_SUMMED_ROWS = 64
# A float32 sum of 32 equal terms is off by 3e-7, so after that many rows it is added to a float64 one.
_FLUSHED_ROWS = 32
_LONG_ROW = 256 * LANES


class Options(NamedTuple):
    """Holds all that is fixed when a kernel is compiled."""

    form: Form
    operands: tuple[tuple[str, Access], ...]
    indexing: str  # Along a row, the mask index is "consecutive", "constant" or "scattered". Without a draw it is "".
    is_double: bool
    key_width: int
    has_long_rows: bool = False  # Sums along a long row need float64.

    @property
    def row_total(self) -> Type:
        return F64 if self.has_long_rows else self.real

    @property
    def real(self) -> Type:
        return F64 if self.is_double else F32


class _ItemCut(NamedTuple, Generic[Word]):
    columns: Word
    item_columns: Word
    blocks: Word  # This many items lie side by side.
    rows: Word
    strip_rows: Word
    strips_per_plane: Word
    strips: Word
    item_strips: Word
    outer_loops: Word
    sum_width: Word
    items_per_partial: Word
    partial_bytes: Word
    flushed_strips: Word
    packed_bytes: Word
    column_steps: dict[str, Word]
    row_steps: dict[str, Word]
    own_steps: dict[str, Word]  # These go along each operand's own last axis.


def loops_of(problem: Problem) -> list[Axis]:
    """Returns one loop per axis, with the step of each operand and each count."""
    rank = len(problem.shape)
    partial_sum = (0,) * (rank - 1) + (8,)
    strides = [partial_sum if role.is_column_sum else problem.strides(name) for name, role in problem.roles.items()]
    return axes_of(problem.shape, [*strides, problem.key_steps, problem.mask_steps, problem.position_steps])


def _ceiling(count: int, part: int) -> int:
    return -(-count // part)


def tiled_binder(
    problem: Problem,
    program: Program[Options],
    loops: Sequence[Axis],
    most_rows: int = 2**63,
    whole_rows: bool = False,
    thread_bytes: int = 0,
) -> Binder:
    """Cuts the problem into items. `loops` go from the outermost to the columns, and `most_rows` limits a strip."""
    still = Axis(1, (0,) * (len(problem.layouts) + len(COUNTS)))
    *outer, rows, columns = [still] * (2 - len(loops)) + list(loops)
    sums = [number for number, role in enumerate(problem.roles.values()) if role.is_column_sum]
    width = problem.shape[-1] if sums else 0
    sums_by_column = bool(sums and columns.steps[sums[0]])

    size = min(max(math.prod(problem.shape) // _ITEMS_WANTED, _ITEM_SIZES[0]), _ITEM_SIZES[1])
    least_rows = _SUMMED_ROWS if sums_by_column else most_rows if most_rows < 2**63 else 1
    widest = _ceiling(size // max(1, min(least_rows, rows.size)), 1024) * 1024
    item_columns = max(1, columns.size if whole_rows else min(columns.size, widest))
    item_rows = max(least_rows, max(size, 0 if sums_by_column else _SUMMED_ROWS * width) // item_columns)
    strip_rows = max(1, min(rows.size, item_rows, most_rows))
    if sums_by_column and most_rows == 2**63:
        strip_rows = min(strip_rows, _FLUSHED_ROWS)
    item_strips = item_rows // strip_rows
    strips_per_plane = max(1, _ceiling(rows.size, strip_rows))
    # A row with no columns is not visited either, since its key may lie in an empty table.
    strips = strips_per_plane * math.prod(axis.size for axis in outer) if columns.size and rows.size else 0
    groups, blocks = max(1, _ceiling(strips, item_strips)), max(1, _ceiling(columns.size, item_columns))

    # Items that share rows but not columns can share a row of partial sums.
    items_per_partial = blocks if sums_by_column else 1
    partial_bytes = _ceiling(width, 64) * 64 * 12  # It holds a float64 row, and then a float32 one.
    names = [*problem.layouts, *COUNTS]
    own_steps = {name: layout.strides[-1] if layout.strides else 0 for name, layout in problem.layouts.items()}
    cut = _ItemCut(
        columns=columns.size,
        item_columns=item_columns,
        blocks=blocks,
        rows=rows.size,
        strip_rows=strip_rows,
        strips_per_plane=strips_per_plane,
        strips=strips,
        item_strips=item_strips,
        outer_loops=len(outer),
        sum_width=width,
        items_per_partial=items_per_partial,
        partial_bytes=partial_bytes,
        flushed_strips=max(1, _FLUSHED_ROWS // strip_rows),
        packed_bytes=_ceiling(math.prod(problem.shape), 8),
        column_steps=dict(zip(names, columns.steps, strict=True)),
        row_steps=dict(zip(names, rows.steps, strict=True)),
        own_steps=own_steps | dict.fromkeys(COUNTS, 0),
    )
    shared_bytes = groups * blocks // items_per_partial * len(sums) * partial_bytes
    options = _options(problem, columns)._replace(has_long_rows=whole_rows and columns.size > _LONG_ROW)
    return make_binder(problem, program, options, groups * blocks, cut, loop_table(outer), shared_bytes, thread_bytes)


def row_binder(problem: Problem, program: Program[Options], scratch_rows: int) -> Binder:
    """Returns a binder for a kernel that needs whole rows. Each thread gets `scratch_rows` rows of scratch memory."""
    *leading, columns = loops_of(problem)
    loops = [*merge_axes(problem.in_memory_order(leading)), columns]
    return tiled_binder(
        problem, program, loops, whole_rows=True, thread_bytes=scratch_rows * 8 * (columns.size + 2 * LANES)
    )


def _options(problem: Problem, columns: Axis) -> Options:
    operands = []
    for (name, layout), step in zip(problem.layouts.items(), columns.steps, strict=False):
        role = problem.roles[name]
        if role.is_column_sum:
            access = Access(layout.dtype, "dense" if step else "repeat")
        else:
            access = Access.of(layout.dtype, layout.strides[0] if role.shape is bits else step)
        operands.append((name, access if columns.size > 1 or role.is_column_sum else Access(layout.dtype)))
    indexing = {0: "constant", 1: "consecutive"}.get(columns.steps[-2] if columns.size > 1 else 1, "scattered")
    indexing = indexing if problem.is_indexed else ""
    return Options(problem.form, tuple(operands), indexing, problem.is_double, problem.key_width)


def loop_table(loops: Sequence[Axis]) -> list[int]:
    return [word for axis in reversed(loops) for word in (axis.size, *axis.steps)]


def move(origins: dict[str, Value], number: Value, table: Value, loops: Value) -> dict[str, Value]:
    """Returns where the origins are after `number` steps through the nested loops of a `loop_table`."""
    moved, rest = {name: Variable(origin) for name, origin in origins.items()}, Variable(number)
    for axis in loop(0, loops):
        record = table + axis * (8 * (1 + len(origins)))
        position, rest.value = rest.value % load(record, I64), rest.value // load(record, I64)
        for place, variable in enumerate(moved.values(), 1):
            variable.value += position * load(record + 8 * place, I64)
    return {name: variable.value for name, variable in moved.items()}


class Strip(NamedTuple):
    """Holds some rows, and the range of their columns that belongs to the current item."""

    origins: dict[str, Value]  # These are each operand's address, and each count, at column 0 of the first row.
    rows: Value
    start: Value
    stop: Value


class Walk:
    """Walks, inside a kernel, the items that `tiled_binder` has cut."""

    def __init__(self, options: Options, block: Value) -> None:
        self.options, self.real = options, options.real
        self.access = dict(options.operands)
        self.arguments = arguments = Arguments(block, [*self.access], len(options.form.signature.NUMBERS))
        self._roles = options.form.signature.ROLES
        self._sums = [name for name in self.access if self._roles[name].is_column_sum]
        self._cut = cut = arguments.read(_ItemCut, [*self.access, *COUNTS])
        self.columns, self.packed_bytes = cut.columns, cut.packed_bytes
        self.column_steps, self.row_steps = cut.column_steps, cut.row_steps
        # These add up a few rows in float32, since converting each value would slow the kernel down.
        self._staged = [name for name in self._sums if not options.is_double and self.access[name].walk != "repeat"]

    def strips(self) -> Iterator[Strip]:
        arguments, cut = self.arguments, self._cut
        for item in arguments.items():
            first, start = item // cut.blocks * cut.item_strips, item % cut.blocks * cut.item_columns
            origins = arguments.addresses | dict.fromkeys(COUNTS, constant(I64, 0)) | {"index": arguments.first_index}
            origins |= {name: self._partial(name, item // cut.items_per_partial) for name in self._sums}
            last = minimum(first + cut.item_strips, cut.strips) - 1
            for strip in loop(first, last + 1):
                row = strip % cut.strips_per_plane * cut.strip_rows
                moved = self.advance(
                    move(origins, strip // cut.strips_per_plane, arguments.table, cut.outer_loops), row
                )
                stop = minimum(start + cut.item_columns, self.columns)
                yield Strip(moved, minimum(cut.rows - row, cut.strip_rows), start, stop)
                if self._staged:
                    with when(((last - strip) % cut.flushed_strips).equals(0)):
                        self._flush(origins, start, stop)
            if self._sums:
                with when(arguments.finish_item()):
                    self._add_up_partials()

    def advance(self, origins: dict[str, Value], rows: Value) -> dict[str, Value]:
        return {name: origin + rows * self.row_steps[name] for name, origin in origins.items()}

    @property
    def packed(self) -> dict[str, Row]:
        """Returns the operands that hold a bit for each element. They are addressed by index, and so do not move."""
        names = [name for name in self.access if self._roles[name].shape is bits]
        return {
            name: Row(self.access[name], self.arguments.addresses[name], self._cut.own_steps[name]) for name in names
        }

    def rows_at(self, origins: dict[str, Value]) -> Any:
        """Returns the signature, filled with rows and numbers. A summed output gets its item's row of partial sums."""
        rows = {
            name: Row(access, origins[name], self.column_steps[name], self.row_steps[name])
            for name, access in self.access.items()
        }
        for name in self._sums:
            exact = Row(self.access[name]._replace(dtype="float64"), origins[name])
            rows[name] = self._stage(origins[name]) if name in self._staged else exact
        return self.options.form.fill(rows | self.packed, self.arguments.numbers)

    def _stage(self, partial: Value) -> Row:
        return Row(Access("float32"), partial + self._cut.partial_bytes // 12 * 8)

    def _flush(self, origins: dict[str, Value], start: Value, stop: Value) -> None:
        """Moves the sums to float64. Items begin at multiples of LANES and rows are padded, so whole vectors do."""
        for column in loop(start, stop, LANES):
            at = Lanes(column, None)
            for name in self._staged:
                stage = self._stage(origins[name])
                accumulate(Row(Access("float64"), origins[name]), at, stage.load(at, F64))
                stage.store(at, constant(F32, 0.0, LANES))

    def scratch_rows(self, count: int) -> list[Row]:
        start, size = self.arguments.own_scratch(), (self.columns // LANES + 1) * (8 * LANES)
        access = Access("float64" if self.options.is_double else "float32")
        return [Row(access, start + number * size) for number in range(count)]

    def _partial(self, name: str, number: Value) -> Value:
        row = number * len(self._sums) + self._sums.index(name)
        return self.arguments.shared_scratch + row * self._cut.partial_bytes

    def _add_up_partials(self) -> None:
        for name in self._sums:
            output = Row(
                self.access[name]._replace(walk="strided"), self.arguments.addresses[name], self._cut.own_steps[name]
            )
            for column in loop(0, self._cut.sum_width, LANES):
                total = Variable(constant(F64, 0.0, LANES))
                for number in loop(0, self.arguments.item_count // self._cut.items_per_partial):
                    total.value += Row(Access("float64"), self._partial(name, number)).load(Lanes(column, None), F64)
                output.store(Lanes(column, minimum(self._cut.sum_width - column, LANES)), total.value)


def accumulate(partial: Row, at: Lanes, value: Value) -> None:
    """Add to a row of partial sums."""
    if partial.walk != "repeat":
        partial.store(at, partial.load(at, value.element) + value)
    else:
        stored = F64 if partial.dtype == "float64" else F32
        store(partial.address, load(partial.address, stored) + at.only(value).sum().to(stored))
