"""Runs softmax and dropout, forward and backward. A row is held in registers, or if too wide, read twice."""

import triton
import triton.language as tl
from triton.language import tensor

from maskless._gpu.blocks import block_for
from maskless._gpu.kernels.functions import exp
from maskless._gpu.kernels.memory import Index, Operand, Tile, load_any, real_number, row_bases, store
from maskless._gpu.kernels.philox import keep_tile, read_decider
from maskless._gpu.kernels.walk import Loops, Tiling, tile_at
from maskless._gpu.runtime.work import KeyWords, Settings, Stage, Work
from maskless._ops.problem import Problem


def lay_out(problem: Problem, settings: Settings) -> Work:
    block = block_for("softmax", problem.shape[-1] + (7 if problem.shape[-1] % 8 else 0))
    is_held = problem.shape[-1] <= block.columns
    loops = Loops(problem, list(problem.layouts), settings, last_axis_inside=True)
    cut = loops.cut(block if is_held else block_for("long rows"), whole_rows=True, is_summed=False)
    arguments = cut.arguments | {"positions": cut.positions if problem.operands.causal else None, "HELD": is_held}
    return Work([Stage(softmax, cut.programs, cut.block, arguments)], {})


@triton.jit
def _seen(positions: Operand, diagonal: tensor, tile: Tile) -> tensor:
    seen = tile.has_column
    if positions is not None:
        seen = seen & (tile.columns <= row_bases(positions, tile) + real_number(diagonal, tl.int64))
    return seen


@triton.jit
def _scores(x: Operand, attn_mask: Operand, tile: Tile, seen: tensor, scale: tensor) -> tensor:
    scores = load_any(x, tile).to(scale.dtype) * scale
    if attn_mask is not None:
        mask = load_any(attn_mask, tile)
        if attn_mask.base.dtype.element_ty.is_floating():
            scores += mask.to(scale.dtype)
        else:
            scores = tl.where(mask != 0, scores, float("-inf"))
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def finite(peak: tensor) -> tensor:
    """Return what to subtract from a row's scores. One with no key left then gives zeros."""
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def reciprocal_or_zero(total: tensor) -> tensor:
    return tl.where(total == 0, 0.0, 1.0 / total)


@triton.jit
def _store_results(out: Operand, dx: Operand, tile: Tile, keep: tensor, weights: tensor, centred: tensor) -> None:
    if dx is not None:
        tl.debug_barrier()  # The outputs may be the inputs, which other threads could still be reading.
        store(dx, tile, weights * centred)
    if out is not None:
        store(out, tile, tl.where(keep, weights, 0.0))


@triton.jit
def softmax(
    x: Operand,
    dy: Operand,
    attn_mask: Operand,
    out: Operand,
    dx: Operand,
    positions: Operand,
    rng: KeyWords,
    index: Index,
    walk: Tiling,
    threshold: tensor,
    kept_scale: tensor,
    scale: tensor,
    gradient_scale: tensor,
    diagonal: tensor,
    HELD: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    decider, block = read_decider(rng, threshold), tl.program_id(0)
    score_scale, boost = real_number(scale, FORM.real), real_number(kept_scale, FORM.real)
    centred = None
    if HELD:
        tile = tile_at(walk, block, 0, FORM)
        seen = _seen(positions, diagonal, tile)
        scores, keep = _scores(x, attn_mask, tile, seen, score_scale), keep_tile(index, tile, decider, FORM)
        if positions is not None:
            keep = keep & seen
        powers = exp(scores - finite(tl.max(scores, 1, keep_dims=True)))
        normaliser = reciprocal_or_zero(tl.sum(powers, 1, keep_dims=True))
        if dy is not None:
            gradient = tl.where(keep & seen, load_any(dy, tile).to(FORM.real), 0.0)
            mean = tl.sum(powers * gradient, 1, keep_dims=True) * normaliser
            centred = (gradient - mean) * real_number(gradient_scale, FORM.real)
        _store_results(out, dx, tile, keep, powers * (normaliser * boost), centred)
    else:
        # One pass finds the peak, and the sums relative to it, which are scaled down whenever the peak rises.
        peak = tl.full((FORM.rows, 1), float("-inf"), FORM.real)
        total = tl.full((FORM.rows, 1), 0, tl.float64)
        product = tl.full((FORM.rows, 1), 0, tl.float64)
        for start in range(0, walk.columns, FORM.columns):
            tile = tile_at(walk, block, start, FORM)
            seen = _seen(positions, diagonal, tile)
            scores = _scores(x, attn_mask, tile, seen, score_scale)
            higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            fade, powers = exp(peak - finite(higher)), exp(scores - finite(higher))
            peak, total = higher, total * fade + tl.sum(powers, 1, keep_dims=True)
            if dy is not None:
                gradient = tl.where(keep_tile(index, tile, decider, FORM) & seen, load_any(dy, tile).to(FORM.real), 0.0)
                product = product * fade + tl.sum(powers * gradient, 1, keep_dims=True)
        normaliser = reciprocal_or_zero(total)
        mean, factor = (product * normaliser).to(FORM.real), normaliser.to(FORM.real) * boost
        for start in range(0, walk.columns, FORM.columns):
            tile = tile_at(walk, block, start, FORM)
            seen = _seen(positions, diagonal, tile)
            keep = keep_tile(index, tile, decider, FORM) & seen
            weights = exp(_scores(x, attn_mask, tile, seen, score_scale) - finite(peak)) * factor
            if dy is None:
                _store_results(out, None, tile, keep, weights, None)
            else:
                gradient = tl.where(keep, load_any(dy, tile).to(FORM.real), 0.0)
                _store_results(out, dx, tile, keep, weights, (gradient - mean) * real_number(gradient_scale, FORM.real))
