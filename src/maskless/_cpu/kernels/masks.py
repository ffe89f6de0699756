"""Provides the keep decisions for the vectors of a row, drawn with Philox or read from a packed mask."""

import functools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from maskless._core.mask import EIGHTS_WORD, ID_WORD, LAST_COUNTER, ONES_WORD, SEED_WORD, STREAM_WORD
from maskless._cpu.codegen import target
from maskless._cpu.codegen.memory import Lanes, Row, load, stack_buffer, store, vectors
from maskless._cpu.codegen.simd import (
    BIT,
    I8,
    I64,
    Value,
    Variable,
    constant,
    lane_numbers,
    loop,
    minimum,
    select,
    when,
    while_true,
)
from maskless._cpu.codegen.target import LANES, PHILOX_LANES
from maskless._cpu.kernels.philox import (
    keep_bytes,
    keep_bytes_for_avx2,
    keep_bytes_for_avx512,
    keep_bytes_for_neon,
    sample_stream,
)
from maskless._cpu.runtime.launch import Arguments
from maskless._cpu.runtime.tiling import Strip, Walk
from maskless._ops.elementwise import ApplyBits

_BLOCK = 8 * PHILOX_LANES
# A scattered strip keeps 64 decisions per column, of which up to 7 come before its first row.
SCATTERED_ROWS = 56
_SCATTERED_COLUMNS = 1024
_TUNED_BLOCKS = {"AVX-512": keep_bytes_for_avx512, "AVX2": keep_bytes_for_avx2, "NEON": keep_bytes_for_neon}

Decided = tuple[Lanes, Value | None]


class PhiloxSource:
    def __init__(self, arguments: Arguments, key_width: int) -> None:
        self.key_width, self._table, self._threshold = key_width, arguments.seed, arguments.threshold
        self._seed, self._stream = Variable(arguments.seed), Variable(arguments.stream)
        self._shared_stream, self._last_entry = arguments.stream, [Variable(-1) for _ in range(EIGHTS_WORD)]
        self._offset = Variable(0)

    def read_key(self, entry: Value) -> None:
        """Reads the key at this place in the table."""
        words = [load(self._table + 8 * (entry + word), I64) for word in range(self.key_width)]
        seed, stream = words[SEED_WORD], words[STREAM_WORD] ^ self._shared_stream
        if self.key_width <= ID_WORD:
            self._seed.value, self._stream.value = seed, stream
            return
        pairs = list(zip(self._last_entry, words, strict=False))
        # A sample's tokens follow one another, and share its stream. No id is -1.
        with when(~functools.reduce(operator.and_, (last.value.equals(word) for last, word in pairs))):
            self._seed.value, self._stream.value = seed, sample_stream(words[ID_WORD], seed, stream)
            for last, word in pairs:
                last.value = word
        if self.key_width > EIGHTS_WORD:
            self._offset.value = words[EIGHTS_WORD] * 8 + (words[ONES_WORD] if self.key_width > ONES_WORD else 0)

    def moved(self, index: Value) -> Value:
        """Adds the offsets of the entry that was read last."""
        return index + self._offset.value if self.key_width > EIGHTS_WORD else index

    def block(self, first_counter: Value) -> Value:
        """Returns a byte for each decision of consecutive counters."""
        if tuned := _TUNED_BLOCKS.get(target.VECTOR_NAME):
            return tuned(first_counter, self._seed.value, self._stream.value, self._threshold)
        return self._bytes(first_counter | lane_numbers(PHILOX_LANES), first_counter >> 32)

    def bits(self, counters: Value) -> Value:
        """Returns each counter's eight decisions, which the product gathers into the low byte of its 64-bit lane."""
        counters = counters & LAST_COUNTER if self.key_width > ONES_WORD else counters
        return self._bytes(counters, counters >> 32).view(I64) * 0x0102040810204080 >> 56

    def _bytes(self, low: Value, high: Value) -> Value:
        return keep_bytes(low, high, self._seed.value, self._stream.value, self._threshold)


class _Packed(NamedTuple):
    """Reads decisions from a packed mask, whose bytes take the place of Philox's counters."""

    mask: Row
    length: Value

    def moved(self, index: Value) -> Value:
        return index

    def block(self, first_byte: Value) -> Value:
        at = Lanes(first_byte, minimum(self.length - first_byte, PHILOX_LANES))
        return self.mask.load_stored(at, PHILOX_LANES).view(BIT).to(I8)

    def bits(self, byte_numbers: Value) -> Value:
        staged = stack_buffer(8 * LANES)
        store(staged, self.mask.address + minimum(byte_numbers, self.length - 1) * self.mask.step)
        for place in loop(staged, staged + 8 * LANES, 8):
            store(place, load(load(place, I64), I8).to(I64))
        return load(staged, I64, LANES)


class Decisions:
    """Makes no decisions. It serves kernels without dropout, or with a mask that is an ordinary operand."""

    def pieces(self, strip: Strip) -> Iterator[Strip]:
        """Cut the strip into ranges of columns, and prepare each."""
        yield strip

    def choose_key(self, entry: Value) -> None:
        """Switches to the key at this place in the table. Call it before each row whose key may differ."""

    def vectors(self, origin: Value, start: Value, stop: Value) -> Iterator[Decided]:
        """Yields the row's vectors with their decisions. `origin` is the mask index at column 0 of the row."""
        for at in vectors(start, stop):
            yield at, None


class Consecutive(Decisions):
    """Decides one aligned block of indices at a time, and keeps it. Short and misaligned rows waste no draws."""

    def __init__(self, source: PhiloxSource | _Packed) -> None:
        self._source, self._bytes, self._held = source, stack_buffer(_BLOCK + LANES), Variable(-1)
        self._entry = Variable(-1)

    def choose_key(self, entry: Value) -> None:
        if isinstance(self._source, PhiloxSource) and self._source.key_width:
            with when(~self._entry.value.equals(entry)):
                self._source.read_key(entry)
                self._entry.value, self._held.value = entry, constant(I64, -1)

    def _fetch(self, index: Value) -> Value:
        """Returns the address of this index's decision."""
        with when(~self._held.value.equals(index // _BLOCK)):
            self._held.value = index // _BLOCK
            store(self._bytes, self._source.block(index // _BLOCK * PHILOX_LANES))
        return self._bytes + index % _BLOCK

    def vectors(self, origin: Value, start: Value, stop: Value) -> Iterator[Decided]:
        reached, origin = Variable(start), self._source.moved(origin)
        with while_true(lambda: reached.value < stop):
            column = reached.value
            decisions = self._fetch(origin + column) - column
            reached.value = minimum(column + (_BLOCK - (origin + column) % _BLOCK), stop)
            for at in vectors(column, reached.value):
                yield at, ~load(decisions + at.column, I8, LANES).equals(0)


class _OneForEachRow(Consecutive):
    """Makes one decision for the whole row."""

    def vectors(self, origin: Value, start: Value, stop: Value) -> Iterator[Decided]:
        keep = ~load(self._fetch(self._source.moved(origin)), I8).broadcast(LANES).equals(0)
        for at in vectors(start, stop):
            yield at, keep


class _Scattered(Decisions):
    """Serves layouts such as channels-last, where consecutive indices run down the rows. A lane draws for a column."""

    def __init__(self, source: PhiloxSource | _Packed, row_step: Value, column_step: Value) -> None:
        self._source, self._row_step, self._column_step = source, row_step, column_step
        self._bits = stack_buffer(8 * _SCATTERED_COLUMNS)

    def pieces(self, strip: Strip) -> Iterator[Strip]:
        if isinstance(self._source, PhiloxSource) and self._source.key_width:
            self._source.read_key(strip.origins["entry"])
        self._origin = strip.origins["index"]
        origin = self._source.moved(self._origin)
        misaligned = (origin | self._column_step) & 7 > 0
        reach = (strip.rows - 1) * self._row_step + 1 + misaligned.to(I64) * 7
        for start in loop(strip.start, strip.stop, _SCATTERED_COLUMNS):
            stop = minimum(start + _SCATTERED_COLUMNS, strip.stop)
            for column in loop(start, stop, LANES):
                indices = origin + (lane_numbers(LANES) + column) * self._column_step
                bits = Variable(constant(I64, 0, LANES))
                for bit in loop(0, reach, 8):
                    bits.value |= self._source.bits((indices >> 3) + (bit >> 3)) << bit
                store(self._bits + (column - start) * 8, bits.value >> (indices & 7))
            yield strip._replace(start=start, stop=stop)

    def vectors(self, origin: Value, start: Value, stop: Value) -> Iterator[Decided]:
        bit = constant(I64, 1) << origin - self._origin
        for at in vectors(start, stop):
            yield at, ~(load(self._bits + (at.column - start) * 8, I64, LANES) & bit).equals(0)


def decisions_for(walk: Walk) -> Decisions:
    indexing, arguments = walk.options.indexing, walk.arguments
    source: PhiloxSource | _Packed = PhiloxSource(arguments, walk.options.key_width)
    if walk.options.form.signature is ApplyBits:
        (bits,) = walk.packed.values()
        source = _Packed(bits, walk.packed_bytes)
    if indexing == "scattered":
        return _Scattered(source, walk.row_steps["index"], walk.column_steps["index"])
    if indexing == "constant":
        return _OneForEachRow(source)
    return Consecutive(source) if indexing else Decisions()


def dropped(keep: Value | None, kept: Value, otherwise: Value | float = 0.0) -> Value:
    return kept if keep is None else select(keep, kept, otherwise)
