"""Computes dropout with its optional bias, activation, residual, explicit mask and bias gradient."""

from maskless._core.layout import FLOATS, Axis, merge_axes
from maskless._cpu.codegen.memory import Lanes, Row, biased, decode, encode, scaled_bfloat16
from maskless._cpu.codegen.simd import I8, Value, constant, loop
from maskless._cpu.codegen.target import LANES, STREAMS_WITH_PREFETCH
from maskless._cpu.kernels.functions import activate, activation_gradient
from maskless._cpu.kernels.masks import SCATTERED_ROWS, decisions_for, dropped
from maskless._cpu.runtime.tiling import COUNTS, Options, Walk, accumulate, loops_of, tiled_binder
from maskless._ops.elementwise import AlphaForward, ApplyBits, DropoutBackward, DropoutForward, WriteBits, WriteMask
from maskless._ops.problem import Binder, Problem
from maskless._ops.signature import Signature, full


def _has_one_key(axis: Axis) -> bool:
    return not axis.steps[-3]


def prepare(problem: Problem) -> Binder:
    loops = merge_axes(problem.in_memory_order(loops_of(problem)))
    still = Axis(1, (0,) * (len(problem.layouts) + len(COUNTS)))
    columns = next(filter(_has_one_key, reversed(loops)), still)
    outer = [axis for axis in loops if axis is not columns]
    if columns.steps[-2] in (0, 1):
        return tiled_binder(problem, elementwise, [*outer, columns])
    # The mask index is scattered along a row, so the rows must be an axis along which it is consecutive or constant.
    suited = [axis for axis in outer if axis.steps[-2] in (0, 1) and _has_one_key(axis)]
    rows = max(reversed(suited), key=lambda axis: axis.steps[-2], default=still)
    return tiled_binder(
        problem, elementwise, [*(axis for axis in outer if axis is not rows), rows, columns], SCATTERED_ROWS
    )


def elementwise(options: Options, block: Value) -> None:
    walk = Walk(options, block)
    decisions = decisions_for(walk)
    for strip in walk.strips():
        for piece in decisions.pieces(strip):
            for row in loop(0, piece.rows):
                origins = walk.advance(piece.origins, row)
                decisions.choose_key(origins["entry"])
                for at, keep in decisions.vectors(origins["index"], piece.start, piece.stop):
                    _step(walk, walk.rows_at(origins), at, keep)


def _step(walk: Walk, rows: Signature[Row, Value], at: Lanes, keep: Value | None) -> None:
    present = [(role, row) for role, row in zip(rows.ROLES.values(), rows.operands(rows), strict=True) if row]
    for role, row in present:
        if role.shape is full and STREAMS_WITH_PREFETCH:
            row.prefetch(at)
    inputs = [row for role, row in present if role.dtypes is FLOATS and not role.is_written]
    real, scale = walk.real, walk.arguments.scale.to(walk.real)

    def write(out: Row, result: Value) -> None:
        out.store_encoded(at, encode(result, out.dtype, from_bfloat16=all(row.dtype == "bfloat16" for row in inputs)))

    match rows:
        case DropoutForward(activation=None) if rows.x and [row.dtype for _, row in present] == ["bfloat16"] * 2:
            rows.out.store_encoded(at, dropped(keep, scaled_bfloat16(rows.x.load_stored(at), scale), 0))
        case DropoutForward():
            keep = _decisions(rows.mask, at, keep)
            x = biased(rows.x, rows.bias, at, real)
            result = dropped(keep, (activate(rows.activation, x) if rows.activation else x) * scale)
            write(rows.out, result + rows.residual.load(at, real) if rows.residual else result)
            if rows.mask_out:
                rows.mask_out.store_flags(at, _flags(keep))
        case DropoutBackward():
            gradient = rows.dy.load(at, real) * scale
            if rows.activation:
                gradient = activation_gradient(rows.activation, biased(rows.x, rows.bias, at, real), gradient)
            gradient = dropped(keep, gradient)
            write(rows.dx, gradient)
            if rows.dbias:
                accumulate(rows.dbias, at, gradient)
        case AlphaForward():
            kept = rows.x.load(at, real) * scale + rows.kept_shift.to(real)
            write(rows.out, dropped(keep, kept, rows.dropped_value.to(real)))
        case ApplyBits():
            write(rows.out, dropped(keep, rows.x.load(at, real) * scale))
        case WriteMask():
            rows.mask_out.store_flags(at, _flags(keep))
        case WriteBits():
            flags = at.only(_flags(_decisions(rows.mask, at, keep)), 0)
            count = None if at.used is None else (at.used + 7) // 8
            rows.bits_out.store_encoded(Lanes(at.column // 8, count), flags.view(I8))
        case _:
            raise TypeError(f"the elementwise kernel has no case for {type(rows).__name__}")


def _decisions(mask: Row | None, at: Lanes, drawn: Value | None) -> Value | None:
    return ~decode(mask.load_stored(at), mask.dtype).equals(0) if mask else drawn


def _flags(keep: Value | None) -> Value:
    return constant(I8, 0, LANES).equals(0) if keep is None else keep
