"""Fuses dropout, a residual and a norm. A row is held in registers, or if too wide, read once for each pass."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from maskless._gpu.blocks import block_for
from maskless._gpu.kernels.memory import Index, Operand, Tile, load, load_row, narrow, real_number, row_bases, store
from maskless._gpu.kernels.philox import keep_tile, read_decider
from maskless._gpu.kernels.sums import add_to_partial, column_sums, store_partial, with_sums
from maskless._gpu.kernels.walk import Loops, Tiling, blocks_of, tile_at
from maskless._gpu.runtime.work import KeyWords, Settings, Stage, Work
from maskless._ops.norm import NormBackward
from maskless._ops.problem import Problem


def lay_out(problem: Problem, settings: Settings) -> Work:
    sums, width = column_sums(problem), problem.shape[-1]
    loops = Loops(problem, [name for name in problem.layouts if name not in sums], settings, last_axis_inside=True)
    block = block_for("norm backward" if problem.form.signature is NormBackward else "norm", width)
    is_held = width <= block.columns
    cut = loops.cut(block if is_held else block_for("long rows"), whole_rows=True, is_summed=bool(sums))
    kernel = norm_backward if problem.form.signature is NormBackward else norm_forward
    arguments = cut.arguments | {"CENTRED": problem.operands.centred, "HELD": is_held}
    return with_sums(Stage(kernel, cut.programs, cut.block, arguments), problem, settings, sums, cut.groups)


class _Statistics(NamedTuple):
    mean: tensor
    error: tensor  # The mean's rounding error matters in rows far from zero, unless they have only 16 bits.
    reciprocal: tensor  # This is one over the deviation.


@triton.jit
def _sums(values: tensor) -> tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _reciprocal_root(value: tensor) -> tensor:
    return 1.0 / tl.sqrt(value) if value.dtype.is_fp64() else tl.rsqrt(value)


@triton.jit
def _standardise(stored: tensor, tile: Tile, width: tensor, eps: tensor, CENTRED: tl.constexpr) -> tl.tuple:
    """Give whole rows a mean of 0 and a variance of 1, and also return the factor. Outside the tensor they hold 0."""
    centred, share = stored.to(eps.dtype), 1.0 / width.to(eps.dtype)
    if CENTRED:
        centred = tl.where(tile.has_column, centred - _sums(centred) * share, 0.0)
        if stored.dtype.primitive_bitwidth > 16:  # `_Statistics.error` has the reason.
            centred = tl.where(tile.has_column, centred - _sums(centred) * share, 0.0)
    reciprocal = _reciprocal_root(_sums(centred * centred) * share + eps)
    return centred * reciprocal, reciprocal


@triton.jit
def _statistics(
    h: Operand, walk: Tiling, block: tensor, eps: tensor, CENTRED: tl.constexpr, FORM: tl.constexpr
) -> _Statistics:
    """Measure long rows. Sums are in float64, since they have thousands of terms."""
    total = tl.full((FORM.rows, 1), 0, tl.float64)
    errors = tl.full((FORM.rows, 1), 0, tl.float64)
    squares = tl.full((FORM.rows, 1), 0, tl.float64)
    if CENTRED:
        for start in range(0, walk.columns, FORM.columns):
            total += _sums(load(h, tile_at(walk, block, start, FORM)).to(FORM.real))
    mean = (total / walk.columns).to(FORM.real)
    for start in range(0, walk.columns, FORM.columns):
        tile = tile_at(walk, block, start, FORM)
        centred = tl.where(tile.has_column, load(h, tile).to(FORM.real) - mean, 0.0)
        squares += _sums(centred * centred)
        if CENTRED:
            errors += _sums(centred)
    error = (errors / walk.columns).to(FORM.real)
    variance = tl.abs((squares / walk.columns).to(FORM.real) - error * error)
    return _Statistics(mean, error, _reciprocal_root(variance + eps))


@triton.jit
def _load_standard(h: Operand, tile: Tile, statistics: _Statistics) -> tensor:
    centred = load(h, tile).to(statistics.mean.dtype) - statistics.mean - statistics.error
    return tl.where(tile.has_element, centred * statistics.reciprocal, 0.0)


@triton.jit
def _weighted(values: tensor, weight: Operand, tile: Tile) -> tensor:
    return values if weight is None else values * load_row(weight, tile).to(values.dtype)


@triton.jit
def _times_row(values: tensor, row_scale: Operand, tile: Tile) -> tensor:
    return values if row_scale is None else values * load(row_scale, tile).to(values.dtype)


@triton.jit
def _biased(x: Operand, x_bias: Operand, tile: Tile, REAL: tl.constexpr) -> tensor:
    return load(x, tile).to(REAL) if x_bias is None else load(x, tile).to(REAL) + load_row(x_bias, tile).to(REAL)


@triton.jit
def _store_h(
    x: Operand,
    x_bias: Operand,
    row_scale: Operand,
    column_scale: Operand,
    residual: Operand,
    h: Operand,
    tile: Tile,
    keep: tensor,
    scale: tensor,
    FORM: tl.constexpr,
) -> tensor:
    """Return `h` as stored, which is how backward sees it."""
    summed = tl.where(keep, _biased(x, x_bias, tile, FORM.real) * scale, 0.0)
    summed = _weighted(_times_row(summed, row_scale, tile), column_scale, tile)
    if residual is not None:
        summed += load(residual, tile).to(scale.dtype)
    stored = narrow(summed, h.base.dtype.element_ty)
    if FORM.backend == "cuda" and stored.dtype.primitive_bitwidth == 16:  # Or LLVM rounds again, one at a time.
        stored = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [stored], stored.dtype, True, 2)
    store(h, tile, stored)
    return stored


@triton.jit
def _store_out(out: Operand, weight: Operand, bias: Operand, tile: Tile, standard: tensor) -> None:
    y = _weighted(standard, weight, tile)
    if bias is not None:
        y += load_row(bias, tile).to(y.dtype)
    store(out, tile, y)


@triton.jit
def norm_forward(
    x: Operand,
    x_bias: Operand,
    residual: Operand,
    weight: Operand,
    bias: Operand,
    row_scale: Operand,
    column_scale: Operand,
    out: Operand,
    h: Operand,
    rng: KeyWords,
    index: Index,
    walk: Tiling,
    threshold: tensor,
    kept_scale: tensor,
    eps: tensor,
    CENTRED: tl.constexpr,
    HELD: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    decider, scale, block = read_decider(rng, threshold), real_number(kept_scale, FORM.real), tl.program_id(0)
    if HELD:
        tile = tile_at(walk, block, 0, FORM)
        keep = keep_tile(index, tile, decider, FORM)
        stored = _store_h(x, x_bias, row_scale, column_scale, residual, h, tile, keep, scale, FORM)
        standard, _ = _standardise(stored, tile, walk.columns.to(tl.int32), real_number(eps, FORM.real), CENTRED)
        _store_out(out, weight, bias, tile, standard)
    else:
        for start in range(0, walk.columns, FORM.columns):
            tile = tile_at(walk, block, start, FORM)
            keep = keep_tile(index, tile, decider, FORM)
            _store_h(x, x_bias, row_scale, column_scale, residual, h, tile, keep, scale, FORM)
        tl.debug_barrier()  # Other threads may read `h` back.
        statistics = _statistics(h, walk, block, real_number(eps, FORM.real), CENTRED, FORM)
        for start in range(0, walk.columns, FORM.columns):
            tile = tile_at(walk, block, start, FORM)
            _store_out(out, weight, bias, tile, _load_standard(h, tile, statistics))


@triton.jit
def _store_gradients(
    through_norm: tensor,
    dh: Operand,
    dx: Operand,
    dresidual: Operand,
    x: Operand,
    x_bias: Operand,
    row_scale: Operand,
    column_scale: Operand,
    tile: Tile,
    keep: tensor,
    scale: tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Return the terms of the gradients of `x_bias`, `column_scale` and `row_scale`, with 0 outside the tensor."""
    gradient = through_norm if dh is None else through_norm + load(dh, tile).to(FORM.real)
    if dresidual is not None:
        store(dresidual, tile, gradient)
    gradient, is_kept = gradient * scale, keep & tile.has_element
    dropped = tl.where(is_kept, _weighted(_times_row(gradient, row_scale, tile), column_scale, tile), 0.0)
    store(dx, tile, dropped)
    through_x = dropped if x is None else tl.where(is_kept, gradient * _biased(x, x_bias, tile, FORM.real), 0.0)
    return dropped, _times_row(through_x, row_scale, tile), _sums(_weighted(through_x, column_scale, tile))


@triton.jit
def _store_by_row(out: Operand, walk: Tiling, tile: Tile, values: tensor) -> None:
    if out is not None:
        tl.store(row_bases(out, tile), narrow(values, out.base.dtype.element_ty), tile.rows < walk.rows)


@triton.jit
def norm_backward(
    h: Operand,
    dy: Operand,
    dh: Operand,
    weight: Operand,
    x: Operand,
    x_bias: Operand,
    row_scale: Operand,
    column_scale: Operand,
    dx: Operand,
    dresidual: Operand,
    dx_bias: tensor,
    dweight: tensor,
    dbias: tensor,
    drow_scale: Operand,
    dcolumn_scale: tensor,
    rng: KeyWords,
    index: Index,
    walk: Tiling,
    threshold: tensor,
    kept_scale: tensor,
    eps: tensor,
    CENTRED: tl.constexpr,
    HELD: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    decider, scale, group = read_decider(rng, threshold), real_number(kept_scale, FORM.real), tl.program_id(0)
    first, stop = blocks_of(walk, group)
    if HELD:
        width = walk.columns.to(tl.int32)
        dx_sums = tl.full((FORM.rows, FORM.columns), 0, FORM.real)
        dweight_sums = tl.full((FORM.rows, FORM.columns), 0, FORM.real)
        dy_sums = tl.full((FORM.rows, FORM.columns), 0, FORM.real)
        dcolumn_sums = tl.full((FORM.rows, FORM.columns), 0, FORM.real)
        for block in range(first, stop):
            tile = tile_at(walk, block, 0, FORM)
            upstream = load(dy, tile).to(FORM.real)
            standard, reciprocal = _standardise(load(h, tile), tile, width, real_number(eps, FORM.real), CENTRED)
            gradient = _weighted(upstream, weight, tile)
            inner = gradient - standard * (_sums(gradient * standard) / width)
            if CENTRED:
                inner -= _sums(gradient) / width
            keep = keep_tile(index, tile, decider, FORM)
            dropped, by_column, by_row = _store_gradients(
                inner * reciprocal, dh, dx, dresidual, x, x_bias, row_scale, column_scale, tile, keep, scale, FORM
            )
            _store_by_row(drow_scale, walk, tile, by_row)
            dx_sums, dcolumn_sums = dx_sums + dropped, dcolumn_sums + by_column
            dweight_sums += tl.where(tile.rows < walk.rows, upstream * standard, 0.0)  # Past the end, eps = 0 gives NaN
            dy_sums += upstream
        columns = tile_at(walk, first, 0, FORM)
        store_partial(dx_bias, group, walk.columns, columns, dx_sums)
        store_partial(dweight, group, walk.columns, columns, dweight_sums)
        store_partial(dbias, group, walk.columns, columns, dy_sums)
        store_partial(dcolumn_scale, group, walk.columns, columns, dcolumn_sums)
    else:
        for block in range(first, stop):
            statistics = _statistics(h, walk, block, real_number(eps, FORM.real), CENTRED, FORM)
            total = tl.full((FORM.rows, 1), 0, tl.float64)
            along = tl.full((FORM.rows, 1), 0, tl.float64)
            for start in range(0, walk.columns, FORM.columns):
                tile = tile_at(walk, block, start, FORM)
                gradient = _weighted(load(dy, tile).to(FORM.real), weight, tile)
                along += _sums(gradient * _load_standard(h, tile, statistics))
                if CENTRED:
                    total += _sums(gradient)
            row_sums = tl.full((FORM.rows, 1), 0, tl.float64)
            mean, projection = (total / walk.columns).to(FORM.real), (along / walk.columns).to(FORM.real)
            for start in range(0, walk.columns, FORM.columns):
                tile = tile_at(walk, block, start, FORM)
                upstream, standard = load(dy, tile).to(FORM.real), _load_standard(h, tile, statistics)
                inner = (_weighted(upstream, weight, tile) - mean - standard * projection) * statistics.reciprocal
                keep = keep_tile(index, tile, decider, FORM)
                dropped, by_column, by_row = _store_gradients(
                    inner, dh, dx, dresidual, x, x_bias, row_scale, column_scale, tile, keep, scale, FORM
                )
                row_sums += by_row
                add_to_partial(dx_bias, group, walk.columns, tile, dropped, block - first)
                add_to_partial(dweight, group, walk.columns, tile, upstream * standard, block - first)
                add_to_partial(dbias, group, walk.columns, tile, upstream, block - first)
                add_to_partial(dcolumn_scale, group, walk.columns, tile, by_column, block - first)
            _store_by_row(drow_scale, walk, tile_at(walk, block, 0, FORM), row_sums)
            tl.debug_barrier()  # The next turn reads these partial sums.
