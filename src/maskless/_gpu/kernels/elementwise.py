"""Runs dropout with its optional bias, activation, residual, explicit mask and bias gradient."""

import triton
import triton.language as tl
from triton.language import tensor

from maskless._gpu.blocks import block_for
from maskless._gpu.kernels.functions import activate, activation_gradient
from maskless._gpu.kernels.memory import Index, Operand, Tile, divide, load_any, load_row, real_number, row_bases, store
from maskless._gpu.kernels.philox import Decider, keep_tile, read_decider
from maskless._gpu.kernels.sums import column_sums, store_partial, with_sums
from maskless._gpu.kernels.walk import Loops, Tiling, blocks_of, operand_of, tile_at
from maskless._gpu.runtime.work import KeyWords, Settings, Stage, Work
from maskless._ops import signature
from maskless._ops.problem import Problem


def lay_out(problem: Problem, settings: Settings) -> Work:
    sums, roles = column_sums(problem), problem.roles
    has_columns = any(role.shape is signature.per_column for role in roles.values())
    loops = Loops(problem, [name for name in roles if name not in sums], settings, last_axis_inside=has_columns)
    table = "elementwise down" if loops.indexing == "down" else "elementwise"
    block = block_for(table if loops.outer or has_columns else "flat", loops.columns.size)
    cut = loops.cut(block, whole_rows=False, is_summed=bool(sums))
    arguments = cut.arguments | {"ACTIVATION": problem.form.named_statics.get("activation")}
    for name, role in roles.items():
        if role.shape is signature.bits:
            arguments[name] = operand_of(name, problem.layouts[name].strides[0], 0, [0])
    return with_sums(Stage(elementwise, cut.programs, block, arguments), problem, settings, sums, cut.groups)


@triton.jit
def _keep(mask: Operand, bits: Operand, index: Index, tile: Tile, decider: Decider, FORM: tl.constexpr) -> tensor:
    if bits is not None:
        indices = row_bases(index, tile) + tile.columns * index.column_step
        keep = ((tl.load(bits.base + (indices >> 3) * bits.column_step, tile.has_element) >> (indices & 7)) & 1) != 0
    elif mask is not None:
        keep = load_any(mask, tile).to(tl.float64 if mask.base.dtype.element_ty.is_fp64() else tl.float32) != 0
    else:
        keep = keep_tile(index, tile, decider, FORM)
    return keep


@triton.jit
def _biased(x: Operand, bias: Operand, tile: Tile, FORM: tl.constexpr) -> tensor:
    value = tl.full((FORM.rows, FORM.columns), 1, FORM.real) if x is None else load_any(x, tile).to(FORM.real)
    if bias is not None:
        value += load_row(bias, tile).to(FORM.real)
    return value


@triton.jit
def _store_packed(operand: Operand, keep: tensor, tile: Tile, width: tensor, FORM: tl.constexpr) -> None:
    bits = tl.reshape(keep.to(tl.int32), (FORM.columns // 8, 8)) << tl.arange(0, 8)[None, :]
    places = tile.first_column // 8 + tl.arange(0, FORM.columns // 8)
    tl.store(operand.base + places * operand.column_step, tl.sum(bits, 1).to(tl.uint8), places * 8 < width)


@triton.jit
def elementwise(
    x: Operand,
    dy: Operand,
    bias: Operand,
    residual: Operand,
    mask: Operand,
    bits: Operand,
    out: Operand,
    dx: Operand,
    mask_out: Operand,
    bits_out: Operand,
    dbias: tensor,
    rng: KeyWords,
    index: Index,
    walk: Tiling,
    threshold: tensor,
    kept_scale: tensor,
    kept_shift: tensor,
    dropped_value: tensor,
    ACTIVATION: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    decider, scale = read_decider(rng, threshold), real_number(kept_scale, FORM.real)
    group, across = divide(tl.program_id(0), walk.across)
    if dx is not None:
        first, stop = blocks_of(walk, group)
        totals = tl.full((FORM.rows, FORM.columns), 0, FORM.real)
        for turn in range(stop - first if dbias is not None else 1):
            tile = tile_at(walk, first + turn, across * FORM.columns, FORM)
            gradient = load_any(dy, tile).to(FORM.real) * scale
            if ACTIVATION is not None:
                gradient = activation_gradient(_biased(x, bias, tile, FORM), gradient, ACTIVATION)
            gradient = tl.where(keep_tile(index, tile, decider, FORM) & tile.has_element, gradient, 0.0)
            store(dx, tile, gradient)
            totals += gradient
        if dbias is not None:
            store_partial(dbias, group, walk.columns, tile_at(walk, first, across * FORM.columns, FORM), totals)
    else:
        tile = tile_at(walk, group, across * FORM.columns, FORM)
        keep = _keep(mask, bits, index, tile, decider, FORM)
        if out is not None:
            value = _biased(x, bias, tile, FORM)
            if ACTIVATION is not None:
                value = activate(value, ACTIVATION)
            value *= scale
            if kept_shift is not None:
                value = tl.where(
                    keep, value + real_number(kept_shift, FORM.real), real_number(dropped_value, FORM.real)
                )
            else:
                value = tl.where(keep, value, 0.0)
            if residual is not None:
                value += load_any(residual, tile).to(FORM.real)
            store(out, tile, value)
        if bits_out is not None:
            _store_packed(bits_out, keep & tile.has_element, tile, walk.columns, FORM)
        elif mask_out is not None:
            store(mask_out, tile, (keep & tile.has_element).to(tl.int8))
