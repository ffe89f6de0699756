"""Keep decisions for the vectors of a row, drawn with Philox or read from a packed mask."""

from collections.abc import Iterator

from maskless._cpu.memory import Lanes, Row, load, stack_buffer, store, vectors
from maskless._cpu.philox import bits_of_bytes, keep_bytes
from maskless._cpu.simd import (
    BIT,
    I8,
    I64,
    Value,
    Variable,
    constant,
    lane_numbers,
    loop,
    minimum,
    when,
    while_true,
)
from maskless._cpu.target import LANES, PHILOX_LANES
from maskless._cpu.tiling import Strip, Walk

_BLOCK = 8 * PHILOX_LANES
# A scattered strip keeps 64 decisions per column, of which up to 7 come before its first row.
SCATTERED_ROWS = 56
_SCATTERED_COLUMNS = 1024

Decided = tuple[Lanes, Value | None]


class Decisions:
    """The source for kernels without dropout, or with a mask that is an ordinary operand."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk

    def pieces(self, strip: Strip) -> Iterator[Strip]:
        """Cut the strip into ranges of columns, and prepare each."""
        yield strip

    def vectors(self, piece: Strip, row: Value) -> Iterator[Decided]:
        for at in vectors(piece.start, piece.stop):
            yield at, None

    def _drawn(self, counters: Value) -> Value:
        arguments = self.walk.arguments
        return keep_bytes(counters, arguments.seed, arguments.stream, arguments.threshold)

    def _packed(self) -> tuple[Row, Value]:
        """The packed mask, and its length in bytes."""
        walk = self.walk
        return Row(walk.access["mask"], walk.arguments.addresses["mask"], walk.own_steps["mask"]), walk.packed_bytes


class _Blocks(Decisions):
    """Decides one aligned block of indices at a time, and keeps it. Short and misaligned rows waste no draws."""

    def __init__(self, walk: Walk) -> None:
        super().__init__(walk)
        self._bytes = stack_buffer(_BLOCK + LANES)
        self._held = Variable(-1)

    def _fetch(self, index: Value) -> Value:
        """The address of this index's decision."""
        with when(~self._held.value.equals(index // _BLOCK)):
            self._held.value = index // _BLOCK
            first = index // _BLOCK * PHILOX_LANES
            if self.walk.options.op.packed == "mask":
                mask, length = self._packed()
                packed = mask.load_stored(Lanes(first, minimum(length - first, PHILOX_LANES)), PHILOX_LANES)
                store(self._bytes, packed.view(BIT).to(I8))
            else:
                store(self._bytes, self._drawn(first | lane_numbers(PHILOX_LANES)))
        return self._bytes + index % _BLOCK

    def vectors(self, piece: Strip, row: Value) -> Iterator[Decided]:
        origin = piece.origins["index"] + row * self.walk.row_steps["index"]
        if self.walk.options.indexing == "constant":
            keep = ~load(self._fetch(origin), I8).broadcast(LANES).equals(0)
            for at in vectors(piece.start, piece.stop):
                yield at, keep
            return
        column = Variable(piece.start)
        with while_true(lambda: column.value < piece.stop):
            start = column.value
            decisions = self._fetch(origin + start) - start
            column.value = minimum(start + (_BLOCK - (origin + start) % _BLOCK), piece.stop)
            for at in vectors(start, column.value):
                yield at, ~load(decisions + at.column, I8, LANES).equals(0)


class _Scattered(Decisions):
    """For layouts such as channels-last, where consecutive indices run down the rows. Each lane draws for one column."""

    def __init__(self, walk: Walk) -> None:
        super().__init__(walk)
        self._bits = stack_buffer(8 * _SCATTERED_COLUMNS)

    def pieces(self, strip: Strip) -> Iterator[Strip]:
        reach = (strip.rows - 1) * self.walk.row_steps["index"] + 1
        for start in loop(strip.start, strip.stop, _SCATTERED_COLUMNS):
            stop = minimum(start + _SCATTERED_COLUMNS, strip.stop)
            for column in loop(start, stop, LANES):
                indices = strip.origins["index"] + (lane_numbers(LANES) + column) * self.walk.column_steps["index"]
                slack = (strip.origins["index"] | self.walk.column_steps["index"]) & 7
                bits = Variable(constant(I64, 0, LANES))
                for bit in loop(0, reach + (slack > 0).to(I64) * 7, 8):
                    bits.value |= self._eight((indices >> 3) + (bit >> 3)) << bit
                store(self._bits + (column - start) * 8, bits.value >> (indices & 7))
            yield strip._replace(start=start, stop=stop)

    def _eight(self, counters: Value) -> Value:
        if self.walk.options.op.packed != "mask":
            return bits_of_bytes(self._drawn(counters))
        mask, length = self._packed()
        staged = stack_buffer(8 * LANES)
        store(staged, mask.address + minimum(counters, length - 1) * mask.step)
        for place in loop(staged, staged + 8 * LANES, 8):
            store(place, load(load(place, I64), I8).to(I64))
        return load(staged, I64, LANES)

    def vectors(self, piece: Strip, row: Value) -> Iterator[Decided]:
        bit = constant(I64, 1) << row * self.walk.row_steps["index"]
        for at in vectors(piece.start, piece.stop):
            yield at, ~(load(self._bits + (at.column - piece.start) * 8, I64, LANES) & bit).equals(0)


def decisions_for(walk: Walk) -> Decisions:
    return {"": Decisions, "scattered": _Scattered}.get(walk.options.indexing, _Blocks)(walk)
