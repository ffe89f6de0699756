"""The elementwise kernel: dropout with its optional bias, activation, residual, explicit mask and bias gradient."""

from maskless._cpu.functions import activate, activation_gradient
from maskless._cpu.masks import SCATTERED_ROWS, decisions_for, dropped
from maskless._cpu.memory import Lanes, Row, decode, encode
from maskless._cpu.simd import I8, Value, constant, loop
from maskless._cpu.target import LANES
from maskless._cpu.tiling import Options, Walk, accumulate, loops_of, tiled_launch
from maskless._layout import Axis, merge_axes
from maskless._mask import ACTIVATIONS
from maskless._problem import MASKS, OUTPUTS, Launch, Problem

_STREAMED = ("x", "dy", "residual", "out", "mask", "mask_out")


def prepare(problem: Problem) -> Launch:
    loops = merge_axes(problem.in_memory_order(loops_of(problem)))
    if not loops or loops[-1].steps[-2] in (0, 1):
        return tiled_launch(problem, elementwise, loops)
    # The mask index is scattered along a row, so the rows must be an axis along which it is consecutive or constant.
    *outer, columns = loops
    suited = sorted((axis for axis in outer if axis.steps[-2] in (0, 1)), key=lambda axis: axis.steps[-2])
    rows = suited[-1] if suited else Axis(1, (0,) * len(columns.steps))
    return tiled_launch(
        problem, elementwise, [*(axis for axis in outer if axis is not rows), rows, columns], SCATTERED_ROWS
    )


def elementwise(options: Options, block: Value) -> None:
    walk = Walk(options, block)
    decisions = decisions_for(walk)
    for strip in walk.strips():
        for piece in decisions.pieces(strip):
            for row in loop(0, piece.rows):
                origins = walk.advance(piece.origins, row)
                for at, keep in decisions.vectors(origins["index"], piece.start, piece.stop):
                    _step(walk, walk.rows_at(origins), at, keep)


def _step(walk: Walk, rows: dict[str, Row], at: Lanes, keep: Value | None) -> None:
    op = walk.options.op
    for name in _STREAMED:
        if name in rows and name != op.packed:
            rows[name].prefetch(at)
    if "mask" in rows and op.packed != "mask":
        keep = ~decode(rows["mask"].load_stored(at), rows["mask"].dtype).equals(0)
    if "out" in rows:
        result = _result(walk, rows, at, keep)
        from_bfloat16 = all(row.dtype == "bfloat16" for name, row in rows.items() if name not in MASKS + OUTPUTS)
        rows["out"].store_encoded(at, encode(result, rows["out"].dtype, from_bfloat16))
        if "dbias" in rows:
            accumulate(rows["dbias"], at, result)
    if "mask_out" in rows:
        keep = constant(I8, 0, LANES).equals(0) if keep is None else keep
        if op.packed == "mask_out":
            packed = Row(walk.access["mask_out"], rows["mask_out"].address, walk.own_steps["mask_out"])
            count = None if at.used is None else (at.used + 7) // 8
            packed.store_encoded(Lanes(at.column // 8, count), at.only(keep, 0).view(I8))
        else:
            rows["mask_out"].store_flags(at, keep)


def _result(walk: Walk, rows: dict[str, Row], at: Lanes, keep: Value | None) -> Value:
    real, variant = walk.real, walk.options.op.variant
    scale = walk.arguments.scale.to(real)
    x = rows["x"].load(at, real) if "x" in rows else constant(real, 1.0, LANES)
    if "bias" in rows:
        x += rows["bias"].load(at, real)
    otherwise: Value | float = 0.0
    if "dy" in rows:
        kept = rows["dy"].load(at, real) * scale
        if variant in ACTIVATIONS:
            kept = activation_gradient(variant, x, kept)
    else:
        kept = (activate(variant, x) if variant in ACTIVATIONS else x) * scale
        if variant == "affine":
            shift, otherwise = (number.to(real) for number in walk.arguments.numbers[:2])
            kept += shift
    result = dropped(keep, kept, otherwise)
    return result + rows["residual"].load(at, real) if "residual" in rows else result
