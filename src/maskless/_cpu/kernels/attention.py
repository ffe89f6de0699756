"""Attention with dropout, forward and backward, one head at a time.

A thread copies a head's keys and values into scratch memory in the working precision. It then takes a block of
queries through all steps while the block's scores are in its cache. Backward computes the scores again.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from maskless._core.layout import Layout, axes_of, merge_axes
from maskless._cpu.codegen.memory import Access, Lanes, Row, store, vectors
from maskless._cpu.codegen.simd import F32, F64, I64, Type, Value, constant, loop, minimum, subroutine
from maskless._cpu.codegen.target import LANES
from maskless._cpu.kernels.masks import Consecutive, Decisions, Drawn
from maskless._cpu.kernels.matmul import Matrix, multiply, panels, transpose_into_panels
from maskless._cpu.kernels.softmax import Rows, SoftmaxRow, visible_keys
from maskless._cpu.runtime.launch import Arguments, Word, make_launch
from maskless._cpu.runtime.tiling import accumulate, loop_table, move
from maskless._ops.attention import AttentionBackward, AttentionForward
from maskless._ops.problem import Launch, Problem
from maskless._ops.signature import Form
from maskless._ops.softmax import SoftmaxBackward, SoftmaxForward

_BLOCK = 64  # queries; 32 and 128 were no faster at any length
_ITEMS_WANTED = 64
_ONE_THREAD = 1 << 17  # multiplications that take about as long as waking the other threads
_ROWS_AHEAD = 8
_Part = TypeVar("_Part")


class _Options(NamedTuple):
    operands: tuple[tuple[str, Access], ...]
    form: Form
    drawn: bool
    is_double: bool


class _Scratch(NamedTuple, Generic[_Part]):
    """A thread's buffers: their sizes on the host, and matrices in the kernel."""

    queries: _Part
    upstream: _Part
    results: _Part
    scores: _Part
    dscores: _Part
    key_panels: _Part
    value_panels: _Part
    rows: _Part
    dkey: _Part
    dvalue: _Part
    powers: _Part


class _Cut(NamedTuple, Generic[Word]):
    queries: Word
    keys: Word
    key_width: Word
    value_width: Word
    item_queries: Word
    splits: Word
    item_heads: Word
    heads: Word
    narrow_step: Word
    wide_step: Word
    loops: Word
    offsets: _Scratch[Word]
    row_steps: dict[str, Word]
    column_steps: dict[str, Word]


class _Operand(NamedTuple):
    """One head of an operand."""

    access: Access
    matrix: Matrix

    def from_row(self, first: Value) -> tuple[Access, Matrix]:
        return self.access, Matrix(self.matrix.at(first), self.matrix.row_step, self.matrix.column_step)

    def row(self, number: Value) -> Row:
        return Row(self.access, self.matrix.at(number), self.matrix.column_step, self.matrix.row_step)


_Forward = AttentionForward[_Operand, Value]
_Backward = AttentionBackward[_Operand, Value]


def _access(problem: Problem, name: str) -> Access:
    layout = problem.layouts[name]
    is_single = layout.shape[-1:] == (1,) and not problem.roles[name].broadcasts
    return Access(layout.dtype) if is_single else Access.of(layout.dtype, problem.strides(name)[-1])


def _round_up(count: int, unit: int = 32) -> int:
    return count + -count % unit


def prepare(problem: Problem) -> Launch:
    *leading, queries, keys = problem.shape
    call: AttentionForward[Layout, None] | AttentionBackward[Layout, None] = problem.operands
    layouts, backward, itemsize = problem.layouts, isinstance(call, AttentionBackward), 8 if problem.is_double else 4
    key_width, value_width = call.key.shape[-1], call.value.shape[-1]
    strides = {name: problem.strides(name) for name in layouts} | {"index": problem.index_steps}
    loops = axes_of(tuple(leading), [steps[:-2] for steps in strides.values()])

    # Heads that add to the same part of the mask's gradient go to one thread, in order.
    summed = [place for place, role in enumerate(problem.roles.values()) if role.is_written and role.broadcasts]
    sharing = [axis for axis in loops if any(not axis.steps[place] for place in summed)]
    loops = merge_axes([axis for axis in loops if not any(axis is shared for shared in sharing)] + sharing)
    heads, item_heads = math.prod(leading), max(1, math.prod(axis.size for axis in sharing))
    if math.prod(problem.shape) * (key_width + value_width) <= _ONE_THREAD:
        item_heads = max(1, heads)
    item_queries = max(1, queries)
    if not backward:
        item_queries = max(4 * _BLOCK, _round_up(queries * heads // _ITEMS_WANTED, _BLOCK))
    splits = max(1, -(-queries // item_queries))

    # The 64 extra bytes keep a matrix's rows from competing for the same cache sets.
    narrow_step = _round_up(max(key_width, value_width)) * itemsize + 64
    wide_step = _round_up(keys) * itemsize + 64
    block = min(_BLOCK, _round_up(queries, 8))
    by_query, by_key, scores = block * narrow_step, _round_up(keys) * narrow_step, block * wide_step
    sizes = _Scratch(by_query, by_query, by_query, scores, scores, by_key, by_key, by_key, by_key, by_key, wide_step)
    if not backward:
        sizes = sizes._replace(dscores=0, value_panels=0, dkey=0, dvalue=0)
    cut = _Cut(
        queries=queries,
        keys=keys,
        key_width=key_width,
        value_width=value_width,
        item_queries=item_queries,
        splits=splits,
        item_heads=item_heads,
        heads=heads,
        narrow_step=narrow_step,
        wide_step=wide_step,
        loops=len(loops),
        offsets=_Scratch(*itertools.accumulate(sizes[:-1], initial=0)),
        row_steps={name: steps[-2] for name, steps in strides.items()},
        column_steps={name: steps[-1] for name, steps in strides.items()},
    )

    operands = tuple((name, _access(problem, name)) for name in layouts)
    options = _Options(operands, problem.form, problem.drawn, problem.is_double)
    return make_launch(
        problem, attention, options, max(1, heads // item_heads * splits), cut, loop_table(loops), 0, sum(sizes)
    )


def attention(options: _Options, block: Value) -> None:
    head = _Head(options, block)
    for call, start, stop in head.each():
        if isinstance(call, AttentionBackward):
            head.backward(call)
        else:
            head.forward(call, start, stop)


@subroutine
def _copy_in(
    real: Type, working: Access, buffer: Matrix, access: Access, source: Matrix, rows: Value, width: Value
) -> None:
    for number in loop(0, rows):
        row = Row(access, source.at(number), source.column_step)
        for at in vectors(constant(I64, 0), width):
            row.prefetch(at, source.row_step * _ROWS_AHEAD)
            Row(working, buffer.at(number)).store(Lanes(at.column, None), row.load(at, real))


@subroutine
def _copy_out(
    working: Access, buffer: Matrix, access: Access, target: Matrix, rows: Value, width: Value, scale: Value
) -> None:
    for number in loop(0, rows):
        row = Row(access, target.at(number), target.column_step)
        for at in vectors(constant(I64, 0), width):
            row.prefetch(at, target.row_step * _ROWS_AHEAD)
            row.store(at, Row(working, buffer.at(number)).load(Lanes(at.column, None), scale.element) * scale)


class _Head:
    def __init__(self, options: _Options, block: Value) -> None:
        self._access, self._form = dict(options.operands), options.form
        self._real, self._working = (F64, Access("float64")) if options.is_double else (F32, Access("float32"))
        self._arguments = arguments = Arguments(block, [*self._access], len(options.form.signature.NUMBERS))
        self._cut = cut = arguments.read(_Cut, [*self._access, "index"])
        memory, itemsize = arguments.own_scratch(), 8 if options.is_double else 4
        narrow = _Scratch(*(Matrix(memory + offset, cut.narrow_step, itemsize) for offset in cut.offsets))
        self._scratch = narrow._replace(
            scores=Matrix(narrow.scores.address, cut.wide_step, itemsize),
            dscores=Matrix(narrow.dscores.address, cut.wide_step, itemsize),
        )
        decisions = Consecutive(Drawn(arguments)) if options.drawn else Decisions()
        self._softmax = SoftmaxRow(self._real, self._real, decisions, arguments.scale.to(self._real))
        self._one = constant(self._real, 1.0)

    def each(self) -> Iterator[tuple[_Forward | _Backward, Value, Value]]:
        """Move to each head of this thread's items, and give its operands and the range of its queries."""
        arguments = self._arguments
        for item in arguments.items():
            first, start = (
                item // self._cut.splits * self._cut.item_heads,
                item % self._cut.splits * self._cut.item_queries,
            )
            for head in loop(first, minimum(first + self._cut.item_heads, self._cut.heads)):
                origins = move(
                    arguments.addresses | {"index": arguments.first_index}, head, arguments.table, self._cut.loops
                )
                self._first_index = origins["index"]
                operands = {
                    name: _Operand(
                        access, Matrix(origins[name], self._cut.row_steps[name], self._cut.column_steps[name])
                    )
                    for name, access in self._access.items()
                }
                stop = minimum(start + self._cut.item_queries, self._cut.queries)
                yield self._form.fill(operands, arguments.numbers), start, stop

    def forward(self, call: _Forward, start: Value, stop: Value) -> None:
        scratch = self._scratch
        keys = self._read_panels(call.key, self._cut.key_width, scratch.key_panels)
        values = self._read(call.value, scratch.rows, constant(I64, 0), self._cut.keys, self._cut.value_width)
        for first in loop(start, stop, _BLOCK):
            count, reach = self._score(call, first, stop, keys)
            self._apply_softmax(call, first, count, reach)
            multiply(self._real, scratch.results, scratch.scores, values, count, self._cut.value_width, reach)
            self._write(call.out, scratch.results, first, count, self._cut.value_width, self._one)

    def backward(self, call: _Backward) -> None:
        real, scratch, zero, scale = self._real, self._scratch, constant(I64, 0), call.scale.to(self._real)
        values = self._read_panels(call.value, self._cut.value_width, scratch.value_panels)
        keys = self._read_panels(call.key, self._cut.key_width, scratch.key_panels)  # which leaves them in `rows` too
        for sums in (scratch.dkey, scratch.dvalue):
            for place in loop(sums.address, sums.at(self._cut.keys), 64):
                store(place, constant(I64, 0, 8))
        for first in loop(0, self._cut.queries, _BLOCK):
            count, reach = self._score(call, first, self._cut.queries, keys)
            upstream = self._read(call.dy, scratch.upstream, first, count, self._cut.value_width)
            multiply(real, scratch.dscores, upstream, values, count, reach, self._cut.value_width)
            self._apply_softmax(call, first, count, reach)
            weights, dscores = scratch.scores, scratch.dscores
            multiply(real, scratch.dvalue, weights.transposed, upstream, reach, self._cut.value_width, count, add=True)
            multiply(
                real, scratch.dkey, dscores.transposed, scratch.queries, reach, self._cut.key_width, count, add=True
            )
            multiply(real, scratch.results, dscores, scratch.rows, count, self._cut.key_width, reach)
            self._write(call.dquery, scratch.results, first, count, self._cut.key_width, scale)
        self._write(call.dkey, scratch.dkey, zero, self._cut.keys, self._cut.key_width, scale)
        self._write(call.dvalue, scratch.dvalue, zero, self._cut.keys, self._cut.value_width, self._one)

    def _read(self, operand: _Operand, buffer: Matrix, first: Value, count: Value, width: Value) -> Matrix:
        _copy_in(self._real, self._working, buffer, *operand.from_row(first), count, width)
        return buffer

    def _read_panels(self, operand: _Operand, width: Value, buffer: Matrix) -> Matrix:
        transposed = panels(buffer.address, (width + 15) // 16 * 16, self._real)
        source = self._read(operand, self._scratch.rows, constant(I64, 0), self._cut.keys, width)
        transpose_into_panels(self._real, transposed, source, self._cut.keys, width)
        return transposed

    def _write(self, operand: _Operand, buffer: Matrix, first: Value, count: Value, width: Value, scale: Value) -> None:
        _copy_out(self._working, buffer, *operand.from_row(first), count, width, scale)

    def _visible(self, call: _Forward | _Backward, query: Value) -> Value:
        return visible_keys(query, call.diagonal, self._cut.keys) if call.causal else self._cut.keys

    def _score(self, call: _Forward | _Backward, first: Value, stop: Value, keys: Matrix) -> tuple[Value, Value]:
        """Return the number of queries in the block, and of keys that any of them can see."""
        count = minimum(stop - first, _BLOCK)
        reach = self._visible(call, first + count - 1)
        queries = self._read(call.query, self._scratch.queries, first, count, self._cut.key_width)
        multiply(self._real, self._scratch.scores, queries, keys, count, reach, self._cut.key_width)
        return count, reach

    def _apply_softmax(self, call: _Forward | _Backward, first: Value, count: Value, reach: Value) -> None:
        """In place: the scores become dropped weights, and in backward `dscores` becomes the scores' gradient."""
        for number in loop(0, count):
            query = first + number
            scores = Row(self._working, self._scratch.scores.at(number))
            dscores = Row(self._working, self._scratch.dscores.at(number))
            mask = call.attn_mask.row(query) if call.attn_mask else None
            shared: dict[str, Any] = {"scale": call.scale, "diagonal": call.diagonal, "causal": call.causal}
            rows: Rows = SoftmaxForward(x=scores, attn_mask=mask, out=scores, **shared)
            if isinstance(call, AttentionBackward):
                rows = SoftmaxBackward(
                    x=scores, dy=dscores, attn_mask=mask, dx=dscores, out=scores, gradient_scale=self._one, **shared
                )
            visible, index = self._visible(call, query), self._first_index + query * self._cut.row_steps["index"]
            end = (reach + LANES - 1) // LANES * LANES if call.causal else visible
            self._softmax.run(rows, [Row(self._working, self._scratch.powers.address), dscores], index, visible, end)
            if isinstance(call, AttentionBackward) and call.dmask:
                for at in vectors(constant(I64, 0), visible):
                    accumulate(call.dmask.row(query), at, dscores.load(at, self._real))
