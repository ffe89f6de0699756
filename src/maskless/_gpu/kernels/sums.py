"""Sums over all rows. Each program stores a row of partial sums, and one more launch adds those up.

The order is fixed, where atomic additions would round differently from run to run.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from triton.language import tensor

from maskless._gpu.blocks import block_for
from maskless._gpu.kernels.memory import Operand, Tile, narrow
from maskless._gpu.kernels.walk import count_of, element_strides, operand_of
from maskless._gpu.runtime.work import Buffer, Settings, Stage, Work
from maskless._ops.problem import Problem


@triton.jit
def store_partial(partials: tensor, group: tensor, width: tensor, tile: Tile, totals: tensor) -> None:
    places = partials + group.to(tl.int64) * width + tile.columns
    tl.store(places, tl.sum(totals, 0, keep_dims=True), tile.has_column)


@triton.jit
def add_to_partial(partials: tensor, group: tensor, width: tensor, tile: Tile, values: tensor, turn: tensor) -> None:
    places = partials + group.to(tl.int64) * width + tile.columns
    before = tl.load(places, tile.columns < width * tl.minimum(turn, 1), 0.0)
    tl.store(places, before + tl.sum(values, 0, keep_dims=True), tile.has_column)


@triton.jit
def _add_up(
    partials: tensor, output: Operand, groups: tensor, width: tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    totals = tl.zeros((ROWS, COLUMNS), tl.float64)
    for first in range(0, groups.to(tl.int32), ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        totals += tl.load(partials + rows * width + columns[None, :], (rows < groups) & (columns < width)[None, :], 0.0)
    total = narrow(tl.sum(totals, 0), output.base.dtype.element_ty)
    tl.store(output.base + columns * output.column_step, total, columns < width)


@triton.jit
def add_up_partials(
    partials0: tensor,
    output0: Operand,
    partials1: tensor,
    output1: Operand,
    partials2: tensor,
    output2: Operand,
    groups: tensor,
    width: tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    _add_up(partials0, output0, groups, width, ROWS, COLUMNS)
    if output1 is not None:
        _add_up(partials1, output1, groups, width, ROWS, COLUMNS)
    if output2 is not None:
        _add_up(partials2, output2, groups, width, ROWS, COLUMNS)


def row_sums(problem: Problem) -> list[str]:
    return [name for name, role in problem.roles.items() if role.is_row_sum]


def with_sums(stage: Stage, problem: Problem, settings: Settings, names: Sequence[str], groups: int) -> Work:
    """The stage gets partial sums in place of these outputs, which have one size. One of several axes is contiguous."""
    if not names:
        return Work([stage], {})
    width, block = problem.layouts[names[0]].size, block_for("sums")
    columns = triton.next_power_of_2(max(1, width)) if settings.is_interpreted else block.columns
    columns = min(columns, 1 << 14)
    partials = {name: Buffer(f"partial {name}") for name in names}
    arguments = {"groups": groups, "width": count_of(width), "ROWS": block.rows, "COLUMNS": columns}
    for number, name in enumerate(names):
        step = element_strides(problem, name)[-1] if len(problem.layouts[name].shape) == 1 and width > 1 else 1
        arguments |= {f"partials{number}": partials[name], f"output{number}": operand_of(name, step, 0, [0])}
    stages = [
        stage._replace(arguments=stage.arguments | partials),
        Stage(add_up_partials, triton.cdiv(width, columns), block, arguments),
    ]
    dtype = "float64" if problem.is_double else "float32"
    return Work(stages, {each.name: (groups * width, dtype) for each in partials.values()})
