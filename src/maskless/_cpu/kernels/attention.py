"""Computes attention with dropout, forward and backward.

A thread copies a head's keys and values into scratch memory in the working precision: once, or if they are long, a
chunk at a time. It takes a block of queries through all steps while the block's scores are in its cache. Backward
computes the scores again.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from maskless._cpu.codegen.memory import Access, Row, decode, vectors
from maskless._cpu.codegen.simd import (
    BIT,
    F32,
    F64,
    I64,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    select,
    when,
    while_true,
)
from maskless._cpu.codegen.target import HAS_QUICK_BFLOAT16_DOT, LANES
from maskless._cpu.kernels.attention_cut import COUNTS, UNIT, AttentionCut, AttentionOptions, Scratch, attention_binder
from maskless._cpu.kernels.copies import StoredMatrix, clear, copy_in, copy_out, copy_pairs
from maskless._cpu.kernels.masks import Consecutive, Decisions, PhiloxSource
from maskless._cpu.kernels.matmul import Matrix, multiply, panels, transpose_into_panels
from maskless._cpu.kernels.softmax import Rows, SoftmaxRow, visible_keys
from maskless._cpu.runtime.launch import Arguments, in_turn
from maskless._cpu.runtime.tiling import accumulate, move
from maskless._ops.attention import AttentionBackward, AttentionForward
from maskless._ops.problem import Binder, Problem
from maskless._ops.softmax import SoftmaxBackward, SoftmaxForward


class _Span(NamedTuple):
    """Holds a range of keys or of queries."""

    start: Value
    size: Value

    @property
    def stop(self) -> Value:
        return self.start + self.size


_Forward = AttentionForward[StoredMatrix, Value]
_Backward = AttentionBackward[StoredMatrix, Value]


def prepare(problem: Problem) -> Binder:
    return attention_binder(problem, attention)


def attention(options: AttentionOptions, block: Value) -> None:
    head = _Head(options, block)
    for call in head.each():
        if isinstance(call, AttentionBackward):
            head.backward(call)
        else:
            head.forward(call)


class _Head:
    def __init__(self, options: AttentionOptions, block: Value) -> None:
        self._options, self._access = options, dict(options.operands)
        self._real, self._working = (F64, Access("float64")) if options.is_double else (F32, Access("float32"))
        self._arguments = arguments = Arguments(block, [*self._access], len(options.form.signature.NUMBERS))
        self._cut = cut = arguments.read(AttentionCut, [*self._access, "index", "entry"])
        memory, self._itemsize = arguments.own_scratch(), 8 if options.is_double else 4
        narrow = Scratch(*(Matrix(memory + offset, cut.narrow_step, self._itemsize) for offset in cut.offsets))
        wide = {name: getattr(narrow, name)._replace(row_step=cut.wide_step) for name in ("scores", "dscores", "dmask")}
        self._scratch = narrow._replace(**wide)
        factors = [access for name, access in options.operands if name in ("query", "key", "value", "dy")]
        self._in_pairs = (
            HAS_QUICK_BFLOAT16_DOT and not options.is_double and all(each.dtype == "bfloat16" for each in factors)
        )
        decisions = Consecutive(PhiloxSource(arguments, options.table_width)) if options.drawn else Decisions()
        self._softmax = SoftmaxRow(self._real, self._real, decisions, arguments.scale.to(self._real))
        self._one, self._all_keys = constant(self._real, 1.0), _Span(constant(I64, 0), cut.keys)

    def each(self) -> Iterator[_Forward | _Backward]:
        """Move to each of this thread's items, and give its head's operands."""
        arguments, cut = self._arguments, self._cut
        counts = dict.fromkeys(COUNTS, constant(I64, 0)) | {"index": arguments.first_index}
        for item in arguments.items():
            self._origins = origins = move(arguments.addresses | counts, item, arguments.table, cut.loops)
            operands = {
                name: StoredMatrix(access, Matrix(origins[name], cut.row_steps[name], cut.column_steps[name]))
                for name, access in self._access.items()
            }
            yield self._options.form.fill(operands, arguments.numbers)

    def forward(self, call: _Forward) -> None:
        real, scratch, cut, streams = self._real, self._scratch, self._cut, self._options.streams
        if not streams:
            self._read_panels(call.key, self._all_keys, cut.key_width, scratch.key_panels)
            self._read(call.value, self._all_keys, cut.value_width, scratch.rows)
        for block in self._blocks():
            seen = self._compute_scores(call, block)
            self._apply_softmax(call, block, seen)
            if streams:
                clear(scratch.results, block.size)
            for keys in self._chunks(seen):
                values = self._rows(call.value, keys, cut.value_width)
                weights = scratch.scores.from_place(0, keys.start - seen.start)
                multiply(real, scratch.results, weights, values, block.size, cut.value_width, keys.size, add=streams)
            self._write(call.out, block, cut.value_width, scratch.results, self._one)

    def backward(self, call: _Backward) -> None:
        scratch, cut, streams = self._scratch, self._cut, self._options.streams
        if not streams:
            self._read_panels(call.value, self._all_keys, cut.value_width, scratch.value_panels)
            self._read_panels(call.key, self._all_keys, cut.key_width, scratch.key_panels)
            if self._in_pairs:  # Otherwise `_read_panels` has left the keys there.
                self._read(call.key, self._all_keys, cut.key_width, scratch.rows)
        if self._options.dmask == "one row":
            clear(scratch.dmask, 1)
        with self._summing(call, self._all_keys, not streams):
            for block in self._blocks():
                seen = self._compute_scores(call, block)
                self._multiply_rows(
                    scratch.dscores,
                    call.dy,
                    block,
                    scratch.upstream,
                    call.value,
                    seen,
                    cut.value_width,
                    scratch.value_panels,
                )
                self._apply_softmax(call, block, seen)
                self._add_to_dmask(call, block, seen)
                self._multiply_gradients(call, block, seen)
        if self._options.dmask == "one row":
            assert call.dmask is not None
            with self._dmask_turn(0):
                self._add_row(call.dmask.row(0), scratch.dmask.address, cut.keys)

    def _compute_scores(self, call: _Forward | _Backward, block: _Span) -> _Span:
        """Puts the block's scores into scratch memory, and returns the range of keys that they cover."""
        scratch, seen, width = self._scratch, self._seen_keys(call, block), self._cut.key_width
        self._multiply_rows(
            scratch.scores, call.query, block, scratch.queries, call.key, seen, width, scratch.key_panels
        )
        return seen

    def _multiply_gradients(self, call: _Backward, block: _Span, seen: _Span) -> None:
        real, scratch, cut, streams = self._real, self._scratch, self._cut, self._options.streams
        if streams:
            clear(scratch.results, block.size)
        for chunk in self._chunks(self._all_keys):  # A hidden chunk still has its turn.
            start = minimum(maximum(seen.start, chunk.start), chunk.stop)
            keys = _Span(start, maximum(minimum(seen.stop, chunk.stop) - start, 0))
            weights, dscores = (each.from_place(0, start - seen.start) for each in (scratch.scores, scratch.dscores))
            dkey, dvalue = (each.from_place(start - chunk.start, 0) for each in (scratch.dkey, scratch.dvalue))
            sums = (dvalue, weights, scratch.upstream, cut.value_width), (dkey, dscores, scratch.queries, cut.key_width)
            with self._summing(call, chunk, streams):
                for total, left, right, width in sums:
                    multiply(real, total, left.transposed, right, keys.size, width, block.size, add=True)
                rows = self._rows(call.key, keys, cut.key_width)
                multiply(real, scratch.results, dscores, rows, block.size, cut.key_width, keys.size, add=streams)
        self._write(call.dquery, block, cut.key_width, scratch.results, call.scale.to(real))

    def _blocks(self) -> Iterator[_Span]:
        """Yields the item's blocks of queries. An item without queries has one too, to write the keys' gradients."""
        cut, start = self._cut, self._origins["first_query"]
        stop = minimum(start + cut.item_queries, cut.queries)
        for first in loop(start, maximum(stop, 1), cut.block):
            yield _Span(first, minimum(stop - first, cut.block))

    def _chunks(self, keys: _Span) -> Iterator[_Span]:
        if not self._options.streams:
            yield keys
            return
        for start in loop(keys.start, keys.stop, self._cut.chunk):
            yield _Span(start, minimum(keys.stop - start, self._cut.chunk))

    def _read(self, operand: StoredMatrix, rows: _Span, width: Value, buffer: Matrix, add: bool = False) -> Matrix:
        copy_in(self._real, add, StoredMatrix(self._working, buffer), operand.from_row(rows.start), rows.size, width)
        return buffer

    def _write(self, operand: StoredMatrix, rows: _Span, width: Value, buffer: Matrix, scale: Value) -> None:
        copy_out(StoredMatrix(self._working, buffer), operand.from_row(rows.start), rows.size, width, scale)

    def _rows(self, operand: StoredMatrix, keys: _Span, width: Value) -> Matrix:
        rows = self._scratch.rows
        return self._read(operand, keys, width, rows) if self._options.streams else rows.from_place(keys.start, 0)

    def _panels_in(self, buffer: Matrix, width: Value) -> Matrix:
        return panels(buffer.address, (width + 15) // 16 * 16, self._real)

    def _read_factor(self, operand: StoredMatrix, rows: _Span, width: Value, buffer: Matrix) -> Value:
        """Reads a factor of a product of two inputs, and returns its width in elements, which may be pairs."""
        if not self._in_pairs:
            self._read(operand, rows, width, buffer)
            return width
        copy_pairs(buffer, operand.from_row(rows.start), rows.size, width)
        return (width + 1) // 2

    def _read_panels(self, operand: StoredMatrix, keys: _Span, width: Value, buffer: Matrix) -> None:
        depth = self._read_factor(operand, keys, width, self._scratch.rows)
        transpose_into_panels(self._real, self._panels_in(buffer, width), self._scratch.rows, keys.size, depth)

    def _multiply_rows(
        self,
        result: Matrix,
        left: StoredMatrix,
        block: _Span,
        held: Matrix,
        right: StoredMatrix,
        seen: _Span,
        width: Value,
        buffer: Matrix,
    ) -> None:
        """Computes `left @ right.T`. The block of `left` stays in `held`, and `buffer` is for the panels of `right`."""
        factor = self._scratch.results if self._in_pairs else held
        depth = self._read_factor(left, block, width, factor)
        if self._in_pairs and self._options.form.signature is AttentionBackward:
            self._read(left, block, width, held)
        for keys in self._chunks(seen):
            transposed = self._panels_in(buffer, width)
            if self._options.streams:
                self._read_panels(right, keys, width, buffer)
            else:
                transposed = transposed.from_place(0, keys.start)
            multiply(
                self._real,
                result.from_place(0, keys.start - seen.start),
                factor,
                transposed,
                block.size,
                keys.size,
                depth,
                in_pairs=self._in_pairs,
            )

    def _visible(self, call: _Forward | _Backward, query: Value) -> Value:
        return visible_keys(query, call.diagonal, self._cut.keys) if call.causal else self._cut.keys

    def _seen_keys(self, call: _Forward | _Backward, block: _Span) -> _Span:
        """Returns the range of keys that is left once those hidden from the whole block are cut off both ends."""
        start, stop, mask = Variable(0), Variable(self._visible(call, block.stop - 1)), call.attn_mask
        if mask is not None:
            rows = select(self._cut.row_steps["attn_mask"].equals(0), minimum(block.size, 1), block.size)

            def is_hidden(first: Value) -> Value:
                is_shown = Variable(constant(BIT, 0, LANES))
                for query in loop(block.start, block.start + rows):
                    for at in vectors(first, maximum(minimum(first + UNIT, stop.value), first)):
                        values = decode(mask.row(query).load_stored(at), mask.access.dtype)
                        is_shown.value |= at.only(~values.equals(-math.inf if values.is_float else 0), 0)
                return (start.value < stop.value) & ~is_shown.value.any()

            def last() -> Value:
                return maximum(stop.value - 1, 0) & -UNIT

            with while_true(lambda: is_hidden(last())):
                stop.value = last()
            with while_true(lambda: is_hidden(start.value)):
                start.value += UNIT
        return _Span(start.value, stop.value - start.value)

    def _apply_softmax(self, call: _Forward | _Backward, block: _Span, seen: _Span) -> None:
        """Turns the scores into dropped weights in place, and in backward `dscores` into the scores' gradient."""
        for number in loop(0, block.size):
            query = block.start + number
            scores = Row(self._working, self._scratch.scores.at(number))
            dscores = Row(self._working, self._scratch.dscores.at(number))
            mask = call.attn_mask.row(query, seen.start) if call.attn_mask else None
            shared: dict[str, Any] = {"scale": call.scale, "diagonal": call.diagonal, "causal": call.causal}
            rows: Rows = SoftmaxForward(x=scores, attn_mask=mask, out=scores, **shared)
            if isinstance(call, AttentionBackward):
                rows = SoftmaxBackward(
                    x=scores, dy=dscores, attn_mask=mask, dx=dscores, out=scores, gradient_scale=self._one, **shared
                )
            self._softmax.decisions.choose_key(self._origins["entry"] + query * self._cut.row_steps["entry"])
            index = self._origins["index"] + query * self._cut.row_steps["index"] + seen.start
            visible = end = seen.size
            if call.causal:  # The products read whole vectors.
                visible = minimum(maximum(self._visible(call, query) - seen.start, 0), seen.size)
                end = (seen.size + LANES - 1) // LANES * LANES
            self._softmax.run(rows, [Row(self._working, self._scratch.powers.address), dscores], index, visible, end)

    def _add_row(self, total: Row, address: Value, count: Value) -> None:
        for at in vectors(constant(I64, 0), count):
            accumulate(total, at, Row(self._working, address).load(at, self._real))

    def _dmask_turn(self, number: Value | int) -> AbstractContextManager[None]:
        counter = self._origins["dmask_part"] * self._cut.dmask_counters + number
        counters = self._arguments.shared_scratch + self._cut.dmask_counters_at
        return in_turn(counters + 8 * counter, self._origins["dmask_turn"])

    def _add_to_dmask(self, call: _Backward, block: _Span, seen: _Span) -> None:
        scratch = self._scratch
        if self._options.dmask == "one row":
            for number in loop(0, block.size):
                self._add_row(
                    Row(self._working, scratch.dmask.at(0, seen.start)), scratch.dscores.at(number), seen.size
                )
        elif self._options.dmask and call.dmask is not None:
            with self._dmask_turn((block.start - self._origins["first_query"]) // self._cut.block):
                for number in loop(0, block.size):
                    self._add_row(
                        call.dmask.row(block.start + number, seen.start), scratch.dscores.at(number), seen.size
                    )

    @contextmanager
    def _summing(self, call: _Backward, keys: _Span, applies: bool) -> Iterator[None]:
        """Inside, products add to these keys' and values' gradients in scratch memory. Those are then written out."""
        scratch, cut, origins = self._scratch, self._cut, self._origins
        if not applies:
            yield
            return
        clear(scratch.dkey, keys.size)
        clear(scratch.dvalue, keys.size)
        yield
        parts = [(call.dkey, cut.key_width, scratch.dkey, call.scale.to(self._real))]
        parts += [(call.dvalue, cut.value_width, scratch.dvalue, self._one)]
        if not self._options.shares_dkey:
            for operand, width, buffer, scale in parts:
                self._write(operand, keys, width, buffer, scale)
            return
        shared, turn = self._arguments.shared_scratch, origins["dkey_turn"]
        step = (cut.key_width + cut.value_width) * self._itemsize
        earlier_parts, slot = origins["dkey_part"] // cut.dkey_slots, origins["dkey_part"] % cut.dkey_slots
        sums = Matrix(shared + cut.sums_at + slot * cut.keys * step, step, self._itemsize)
        counter = shared + 8 * (slot * cut.dkey_counters + keys.start // cut.chunk)
        with in_turn(counter, earlier_parts * cut.dkey_turns + turn):
            for (operand, width, buffer, scale), column in zip(parts, (0, cut.key_width), strict=True):
                is_wide = operand.access.dtype == self._working.dtype
                so_far = operand if is_wide else StoredMatrix(self._working, sums.from_place(0, column))
                with when(turn > 0):
                    self._read(so_far, keys, width, buffer, add=True)
                with when(turn < cut.dkey_turns - 1):
                    self._write(so_far, keys, width, buffer, self._one)
                with when(turn.equals(cut.dkey_turns - 1)):
                    self._write(operand, keys, width, buffer, scale)
