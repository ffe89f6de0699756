"""Adds up all rows. Each program stores a row of partial sums, and one more launch adds those up.

The order is fixed, where atomic additions would round differently from run to run.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from triton.language import tensor

from maskless._gpu.blocks import block_for
from maskless._gpu.kernels.memory import Tile, narrow
from maskless._gpu.kernels.walk import count_of, element_strides, operand_of
from maskless._gpu.runtime.work import Address, Settings, Stage, Work
from maskless._ops.problem import Problem


@triton.jit
def store_partial(partials: tensor, group: tensor, width: tensor, tile: Tile, totals: tensor) -> None:
    if partials is not None:
        places = partials + group.to(tl.int64) * width + tile.columns
        tl.store(places, tl.sum(totals, 0, keep_dims=True), tile.has_column)


@triton.jit
def add_to_partial(partials: tensor, group: tensor, width: tensor, tile: Tile, values: tensor, turn: tensor) -> None:
    if partials is not None:
        places = partials + group.to(tl.int64) * width + tile.columns
        before = tl.load(places, tile.columns < width * tl.minimum(turn, 1), 0.0)
        tl.store(places, before + tl.sum(values, 0, keep_dims=True), tile.has_column)


@triton.jit
def add_up_partials(
    partials: tl.tuple, outputs: tl.tuple, groups: tensor, width: tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """A program takes one block of columns of one output."""
    columns = (tl.program_id(0) // len(outputs)).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    for number in tl.static_range(len(outputs)):
        if tl.program_id(0) % len(outputs) == number:
            totals = tl.zeros((ROWS, COLUMNS), tl.float64)
            for first in range(0, groups.to(tl.int32), ROWS):
                rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
                exists = (rows < groups) & (columns < width)[None, :]
                totals += tl.load(partials[number].base + rows * width + columns[None, :], exists, 0.0)
            total = narrow(tl.sum(totals, 0), outputs[number].base.dtype.element_ty)
            tl.store(outputs[number].base + columns * outputs[number].column_step, total, columns < width)


def partial_of(name: str) -> Address:
    return Address(f"partial {name}")


def column_sums(problem: Problem) -> list[str]:
    return [name for name, role in problem.roles.items() if role.is_column_sum]


def with_sums(
    stage: Stage, problem: Problem, settings: Settings, names: Sequence[str], groups: int, table: str = "sums"
) -> Work:
    """The stage gets partial sums in place of these outputs, which have one size. One of several axes is contiguous."""
    if not names:
        return Work([stage], {})
    width = problem.layouts[names[0]].size
    block = block_for(table, width)
    columns = triton.next_power_of_2(max(1, width)) if settings.is_interpreted else block.columns
    columns = min(columns, 1 << 14)
    partials = {name: partial_of(name) for name in names}
    arguments: dict[str, object] = {"groups": groups, "width": count_of(width), "ROWS": block.rows, "COLUMNS": columns}
    steps = [
        element_strides(problem, name)[-1] if problem.layouts[name].shape == (width,) != (1,) else 1 for name in names
    ]
    arguments["outputs"] = tuple(operand_of(name, step, 0, [0]) for name, step in zip(names, steps, strict=True))
    arguments["partials"] = tuple(operand_of(each.name, 1, 0, [0]) for each in partials.values())
    stages = [
        stage._replace(arguments=partials | stage.arguments),
        Stage(add_up_partials, triton.cdiv(width, columns) * len(names), block, arguments),
    ]
    dtype = "float64" if problem.is_double else "float32"
    return Work(stages, {each.name: (groups * width, dtype) for each in partials.values()})
