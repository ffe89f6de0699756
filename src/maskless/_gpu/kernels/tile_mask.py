"""Draws XeTLA's mask. Each element finds its own place in the generator's order."""

import triton
import triton.language as tl
from triton.language import tensor

from maskless._core.mask import TILE_MASK_ROUNDS
from maskless._gpu.blocks import Block
from maskless._gpu.kernels.memory import Operand
from maskless._gpu.kernels.philox import philox, read_decider
from maskless._gpu.kernels.walk import count_of, element_strides, operand_of
from maskless._gpu.runtime.work import KeyWords, Settings, Stage, Work
from maskless._ops.problem import Problem

_BLOCK = Block(8, 128)


def lay_out(problem: Problem, settings: Settings) -> Work:
    tile, (height, width) = problem.operands.tile, problem.shape
    row_step, column_step = element_strides(problem, "mask_out")
    arguments = {
        "mask_out": operand_of("mask_out", column_step, row_step, [0]),
        "threshold": settings.threshold,
        "height": height,
        "width": count_of(width),
        "tiles_across": tile.tiles_across(width),
        "TILE_ROWS": tile.rows,
        "TILE_COLUMNS": tile.columns,
        "BLOCK_ROWS": tile.block_rows,
        "BLOCK_COLUMNS": tile.block_columns,
        "SIMD": tile.simd,
        "ROUNDS": TILE_MASK_ROUNDS,
        "ROWS": _BLOCK.rows,
        "COLUMNS": _BLOCK.columns,
    }
    programs = triton.cdiv(height, _BLOCK.rows) * triton.cdiv(width, _BLOCK.columns)
    return Work([Stage(tile_mask, programs, _BLOCK, arguments)], {})


@triton.jit
def tile_mask(
    mask_out: Operand,
    rng: KeyWords,
    threshold: tensor,
    height: tensor,
    width: tensor,
    tiles_across: tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    SIMD: tl.constexpr,
    ROUNDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    decider = read_decider(rng, threshold)
    across = tl.cdiv(tl.cast(width, tl.int64), COLUMNS)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    y = (rows % TILE_ROWS).to(tl.int32)
    x = (columns % TILE_COLUMNS).to(tl.int32)
    top = y // BLOCK_ROWS * BLOCK_ROWS
    band = tl.minimum(TILE_ROWS - top, BLOCK_ROWS)
    place = top * TILE_COLUMNS + (x // BLOCK_COLUMNS * band + y - top) * BLOCK_COLUMNS + x % BLOCK_COLUMNS
    lanes = (rows // TILE_ROWS * tiles_across + columns // TILE_COLUMNS) * SIMD + place % SIMD
    w0, w1, w2, w3 = philox(decider.stream + place // (4 * SIMD), lanes, decider.seed, ROUNDS)
    number = place // SIMD % 4
    word = tl.where(number < 2, tl.where(number == 0, w0, w1), tl.where(number == 2, w2, w3))
    dropped = tl.where(word.to(tl.int64) < decider.threshold, 1.0, 0.0).to(mask_out.base.dtype.element_ty)
    places = mask_out.base + rows * mask_out.row_step + columns * mask_out.column_step
    tl.store(places, dropped, (rows < height) & (columns < width))
