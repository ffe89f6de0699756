"""Runs a linear layer of low rank on a dropped input. Each direction reads it once, and drops it in registers."""

from typing import cast

import triton
import triton.language as tl
from triton.language import tensor

from maskless._gpu.blocks import block_for
from maskless._gpu.kernels.functions import product
from maskless._gpu.kernels.memory import (
    Divisor,
    Index,
    Operand,
    Tile,
    divide,
    load,
    narrow,
    real_number,
    row_bases,
    store,
)
from maskless._gpu.kernels.philox import keep_tile, read_decider
from maskless._gpu.kernels.sums import partial_of, with_sums
from maskless._gpu.kernels.walk import Grid, Loops, Tiling, blocks_of, element_strides, operand_of, tile_at
from maskless._gpu.runtime.work import KeyWords, Settings, Stage, Work
from maskless._ops.linear import LinearBackward
from maskless._ops.problem import Problem

# Forward splits a row between programs, up to two for each SM of an H100.
# A row of few blocks stays whole, which saves the launch that adds up the pieces.
_FORWARD_PROGRAMS, _FEW_BLOCKS = 264, 4


def lay_out(problem: Problem, settings: Settings) -> Work:
    layouts, is_backward = problem.layouts, problem.form.signature is LinearBackward
    weight, sums = layouts["weight"], [name for name in layouts if name == "dweight"]
    ranks = max(16, triton.next_power_of_2(weight.shape[0]))
    block = block_for("linear backward" if is_backward else "linear forward", ranks * weight.itemsize, settings.backend)
    loops = Loops(problem, [name for name in layouts if name in ("x", "dx", "out", "dy")], settings, True)
    cut = loops.cut(block, whole_rows=not is_backward, is_summed=bool(sums))
    row_step, column_step = (stride // weight.itemsize for stride in weight.strides)
    arguments = cut.arguments | {"weight": operand_of("weight", column_step, row_step, [0])}
    if "bias" in layouts:
        arguments["bias"] = operand_of("bias", element_strides(problem, "bias")[-1], 0, [0])
    arguments |= {"RANK": weight.shape[0], "RANKS": ranks}
    if is_backward:
        return with_sums(Stage(linear_backward, cut.programs, block, arguments), problem, settings, sums, cut.groups)
    return _split_forward(problem, settings, cut, arguments)


def _split_forward(problem: Problem, settings: Settings, cut: Grid, arguments: dict[str, object]) -> Work:
    """Each piece of the width leaves a partial result in the layout of `out`, which is new and contiguous."""
    blocks = triton.cdiv(problem.shape[-1], cut.block.columns)
    least = _FEW_BLOCKS if blocks <= _FEW_BLOCKS and not settings.is_interpreted else 1
    span = max(least, triton.cdiv(blocks, triton.cdiv(_FORWARD_PROGRAMS, max(1, cut.programs))))
    pieces = triton.cdiv(blocks, span)
    arguments |= {"pieces": Divisor.of(pieces), "span": span, "size": problem.layouts["out"].size}
    if pieces > 1:
        arguments["out"] = cast(Operand, arguments["out"])._replace(base=partial_of("out"))
    stage = Stage(linear_forward, cut.programs * pieces, cut.block, arguments)
    return with_sums(stage, problem, settings, ["out"] if pieces > 1 else [], pieces, "linear sums")


@triton.jit
def _load_weight(weight: Operand, tile: Tile, RANK: tl.constexpr, RANKS: tl.constexpr) -> tensor:
    ranks = tl.arange(0, RANKS)[:, None]
    places = weight.base + ranks.to(tl.int64) * weight.row_step + tile.columns * weight.column_step
    return tl.load(places, (ranks < RANK) & tile.has_column, 0.0)


@triton.jit
def _narrow_rows(operand: Operand, tile: Tile, walk: Tiling, RANK: tl.constexpr, RANKS: tl.constexpr) -> tl.tuple:
    """Return the addresses of the tile's rows of the result or of its gradient, and which of them exist."""
    ranks = tl.arange(0, RANKS)[None, :]
    return row_bases(operand, tile) + ranks.to(tl.int64) * operand.column_step, (tile.rows < walk.rows) & (ranks < RANK)


@triton.jit
def _dropped(x: Operand, tile: Tile, keep: tensor, DTYPE: tl.constexpr) -> tensor:
    """The result is not yet scaled: scaling the product is cheaper, and rounds less."""
    values = load(x, tile)
    return narrow(tl.where(keep, values, tl.zeros_like(values)), DTYPE)


@triton.jit
def _pinned(values: tensor, FORM: tl.constexpr) -> tensor:
    """Where mask rows are misaligned, stop Triton from moving the decisions into a product's layout.

    Triton 3.9 then spills, and 3.6 fails to compile a transposed input.
    """
    if FORM.backend == "cuda" and not FORM.is_aligned:
        PACKED: tl.constexpr = 32 // values.dtype.primitive_bitwidth
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, False, PACKED)
    return values


@triton.jit
def linear_forward(
    x: Operand,
    weight: Operand,
    bias: Operand,
    out: Operand,
    rng: KeyWords,
    index: Index,
    walk: Tiling,
    pieces: Divisor,
    span: tensor,
    size: tensor,
    threshold: tensor,
    kept_scale: tensor,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """A program takes a block of rows, and one piece of their width, which has `span` blocks of columns."""
    decider = read_decider(rng, threshold)
    block, piece = divide(tl.program_id(0), pieces)
    stop = tl.minimum((piece + 1) * span, tl.cdiv(walk.columns, FORM.columns))
    total = tl.full((FORM.rows, RANKS), 0, tl.float32)
    for number in range((piece * span).to(tl.int32), stop.to(tl.int32)):
        tile = tile_at(walk, block, tl.cast(number, tl.int64) * FORM.columns, FORM)
        factor = _load_weight(weight, tile, RANK, RANKS)
        dropped = _dropped(x, tile, keep_tile(index, tile, decider, FORM), factor.dtype)
        total = product(dropped, tl.trans(factor), total, FORM)
    total *= real_number(kept_scale, tl.float32)
    if bias is not None:
        ranks = tl.arange(0, RANKS)[None, :]
        is_added = ranks < tl.where(piece == 0, RANK, 0)  # Triton's interpreter cannot take `&` with a scalar here.
        total += tl.load(bias.base + ranks.to(tl.int64) * bias.column_step, is_added, 0).to(tl.float32)
    places, exists = _narrow_rows(out, tile_at(walk, block, 0, FORM), walk, RANK, RANKS)
    tl.store(places + piece * size, total.to(out.base.dtype.element_ty), exists)


@triton.jit
def linear_backward(
    x: Operand,
    weight: Operand,
    dy: Operand,
    dx: Operand,
    dweight: tensor,
    rng: KeyWords,
    index: Index,
    walk: Tiling,
    threshold: tensor,
    kept_scale: tensor,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    decider, scale = read_decider(rng, threshold), real_number(kept_scale, tl.float32)
    group, across = divide(tl.program_id(0), walk.across)
    first, stop = blocks_of(walk, group)
    columns = tile_at(walk, first, across * FORM.columns, FORM)
    factor, total = _load_weight(weight, columns, RANK, RANKS), tl.full((RANKS, FORM.columns), 0, tl.float32)
    for block in range(first, stop):
        tile = tile_at(walk, block, across * FORM.columns, FORM)
        places, exists = _narrow_rows(dy, tile, walk, RANK, RANKS)
        upstream = narrow(tl.load(places, exists, 0.0), factor.dtype)
        keep = _pinned(keep_tile(index, tile, decider, FORM).to(tl.int32), FORM) != 0
        if dweight is not None:
            total = product(tl.trans(upstream), _pinned(_dropped(x, tile, keep, factor.dtype), FORM), total, FORM)
        if dx is not None:
            gradient = (product(upstream, factor, None, FORM) * scale).to(dx.base.dtype.element_ty)
            store(dx, tile, tl.where(keep, gradient, tl.zeros_like(gradient)))
    if dweight is not None:
        ranks = tl.arange(0, RANKS)[:, None]
        partials = dweight + (group * RANK + ranks) * walk.columns + columns.columns
        tl.store(partials, total * scale, (ranks < RANK) & columns.has_column)
