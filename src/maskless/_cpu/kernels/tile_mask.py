"""Generates XeTLA's mask. A tile's decisions are drawn in the generator's own order, then copied out row by row."""

from typing import Generic, NamedTuple, cast

from maskless._core.layout import Layout
from maskless._core.mask import TILE_MASK_ROUNDS
from maskless._cpu.codegen.memory import Access, Row, load, store, vectors
from maskless._cpu.codegen.simd import I8, I32, Value, Variable, lane_numbers, loop, minimum
from maskless._cpu.codegen.target import LANES, PHILOX_LANES
from maskless._cpu.kernels.philox import philox
from maskless._cpu.runtime.launch import Arguments, Word, make_binder
from maskless._ops.problem import Binder, Problem
from maskless._ops.tile_mask import TileGeometry, WriteTileMask

_ITEM_SIZE = 1 << 15
_DRAWN = min(16, PHILOX_LANES)


class _TileMaskCut(NamedTuple, Generic[Word]):
    height: Word
    width: Word
    row_step: Word
    column_step: Word
    tile: TileGeometry
    steps: Word
    grid_across: Word  # This counts tiles, with the padding to whole workgroups.
    across: Word
    tiles: Word
    item_tiles: Word


def prepare(problem: Problem) -> Binder:
    call: WriteTileMask[Layout, None] = problem.operands
    tile, mask, (height, width) = call.tile, call.mask_out, problem.shape
    across = max(1, -(-width // tile.columns))
    tiles = across * -(-height // tile.rows)
    item_tiles = max(1, _ITEM_SIZE // (tile.rows * tile.columns))
    row_step, column_step = mask.strides
    cut = _TileMaskCut(
        height, width, row_step, column_step, tile, tile.steps, tile.tiles_across(width), across, tiles, item_tiles
    )
    options = Access.of(mask.dtype, mask.strides[1]), tile.simd % _DRAWN == 0
    items = max(1, -(-tiles // item_tiles))
    return make_binder(problem, tile_mask, options, items, cut, thread_bytes=4 * tile.simd * tile.steps + LANES)


def tile_mask(options: tuple[Access, bool], block: Value) -> None:
    access, whole_draws = options
    arguments = Arguments(block, [*WriteTileMask.ROLES])
    (mask,) = arguments.addresses.values()
    cut: _TileMaskCut[Value] = arguments.read(_TileMaskCut)
    rows, columns, block_rows, block_columns, simd, _ = cast(tuple[Value, ...], cut.tile)
    dropped = arguments.own_scratch()
    for item in arguments.items():
        for tile in loop(item * cut.item_tiles, minimum((item + 1) * cut.item_tiles, cut.tiles)):
            top, left = tile // cut.across * rows, tile % cut.across * columns
            first_lane = (tile // cut.across * cut.grid_across + tile % cut.across) * simd
            for lane in loop(0, simd, _DRAWN):
                count = None if whole_draws else minimum(simd - lane, _DRAWN)
                for step in loop(0, cut.steps):
                    lanes = lane_numbers(_DRAWN) + (first_lane + lane)
                    offset = arguments.stream + step
                    words = philox([offset, offset >> 32, lanes, lanes >> 32], arguments.seed, TILE_MASK_ROUNDS)
                    for number, word in enumerate(words):
                        below = ~word.to(I32).unsigned_at_least(arguments.threshold.to(I32)) | (
                            arguments.threshold >= 2**32
                        )
                        store(dropped + (4 * step + number) * simd + lane, below.to(I8), count)

            shown_rows, shown_columns = minimum(cut.height - top, rows), minimum(cut.width - left, columns)
            for band in loop(0, shown_rows, block_rows):
                source = Variable(dropped + band * columns)
                for x in loop(0, shown_columns, block_columns):
                    for y in loop(band, minimum(band + block_rows, shown_rows)):
                        row = Row(access, mask + (top + y) * cut.row_step + left * cut.column_step, cut.column_step)
                        decisions = source.value + (y - band) * block_columns - x
                        for at in vectors(x, minimum(x + block_columns, shown_columns)):
                            row.store_flags(at, ~load(decisions + at.column, I8, LANES).equals(0))
                    source.value += minimum(rows - band, block_rows) * block_columns
