"""Which kernel serves each signature, and with which grid."""

from collections.abc import Sequence
from typing import Any

import torch
import triton

from maskless._core.mask import TILE_MASK_ROUNDS, Draw
from maskless._gpu import launch
from maskless._gpu.elementwise import elementwise
from maskless._gpu.norm import norm
from maskless._gpu.softmax import softmax
from maskless._gpu.tile_mask import COLUMNS, ROWS, tile_mask
from maskless._ops.elementwise import ELEMENTWISE, AlphaForward
from maskless._ops.norm import NormBackward, NormForward
from maskless._ops.problem import Launch, Problem, Start
from maskless._ops.signature import row
from maskless._ops.softmax import SoftmaxBackward, SoftmaxForward
from maskless._ops.tile_mask import WriteTileMask


def _elementwise(problem: Problem) -> Launch:
    has_row = any(role.shape is row for role in problem.roles.values())
    alpha = problem.form.signature is AlphaForward
    return launch.tiled_launch(problem, elementwise, whole_rows=False, last_axis_inside=has_row, ALPHA=alpha)


def _norm(problem: Problem) -> Launch:
    return launch.tiled_launch(problem, norm, whole_rows=True)


def _softmax(problem: Problem) -> Launch:
    return launch.tiled_launch(problem, softmax, whole_rows=True)


def _tile_mask(problem: Problem) -> Any:
    tile, (height, width), layout = problem.operands.tile, problem.shape, problem.operands.mask_out
    device, (row_step, column_step) = torch.device(layout.device), launch.element_strides(problem, problem.leader)
    launch.check_device(device)
    programs = triton.cdiv(height, ROWS) * triton.cdiv(width, COLUMNS)
    fixed = {"height": height, "width": width, "row_step": row_step, "column_step": column_step}
    fixed |= {"tiles_across": tile.tiles_across(width), "TILE_ROWS": tile.rows, "TILE_COLUMNS": tile.columns}
    fixed |= {"BLOCK_ROWS": tile.block_rows, "BLOCK_COLUMNS": tile.block_columns, "SIMD": tile.simd}
    fixed |= {"ROUNDS": TILE_MASK_ROUNDS, "ROWS": ROWS, "COLUMNS": COLUMNS}

    def fill(arrays: Sequence[Any], addresses: list[int], draw: Draw, index: int, numbers: Sequence[float]) -> None:
        if programs:
            mask = {"mask": launch.pointer(arrays[0], addresses[0], layout.dtype)}
            launch.start_kernel(tile_mask, programs, device, mask | fixed | launch.draw_arguments(draw, device))

    return fill


_PREPARERS = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys((NormForward, NormBackward), _norm),
    **dict.fromkeys((SoftmaxForward, SoftmaxBackward), _softmax),
    WriteTileMask: _tile_mask,
}


def prepare(problem: Problem) -> Launch:
    run: Any = _PREPARERS[problem.form.signature](problem)

    def bind(draw: Draw, index: int, numbers: Sequence[float]) -> Start:
        keyless = draw._replace(key=None)
        return lambda arrays, addresses, key: run(arrays, addresses, keyless._replace(key=key), index, numbers)

    return bind
