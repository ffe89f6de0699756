"""Lays out the work of the attention kernels."""

import math
from collections.abc import Iterator

import triton

from maskless._core.layout import Axis
from maskless._core.mask import Ints, Where, index_map, signed
from maskless._gpu.blocks import Block, block_for
from maskless._gpu.kernels.attention_backward import attention_keys, attention_mask, attention_queries
from maskless._gpu.kernels.attention_forward import attention_forward
from maskless._gpu.kernels.memory import Divisor, Operand
from maskless._gpu.kernels.scores import AttentionForm, Heads
from maskless._gpu.kernels.walk import are_aligned, count_of, counter_of, element_strides, index_of, operand_of
from maskless._gpu.runtime.work import Address, Constant, Settings, Short, Stage, Work
from maskless._ops.attention import WIDEST_HEAD, AttentionForward, dmask_kind, folds_scale, head_loops
from maskless._ops.problem import Problem

# Heads have an axis for the batch, for the key's heads and for their groups, so a batch of one needs no new kernel.
_LEAST_AXES = 3


def lay_out(problem: Problem, settings: Settings) -> Work:
    if problem.form.signature is AttentionForward:
        return Work([_stage(attention_forward, problem, settings)], {})
    stages = [_stage(attention_queries, problem, settings), _stage(attention_keys, problem, settings, "dkey")]
    if dmask_kind(problem):
        stages.append(_stage(attention_mask, problem, settings, "dmask"))
    return Work(stages, {"means": (math.prod(problem.shape[:-1]), "float32")})


def _interpreted_block(problem: Problem) -> Block:
    """The interpreter's cost is per block. So few heads get a few blocks along each side, and many heads get one."""
    parts = 1 if math.prod(problem.shape[:-2]) > 4 else 2
    queries, keys = (triton.next_power_of_2(size + 1) // parts for size in problem.shape[-2:])
    return Block(min(max(16, queries), 256), min(max(32, keys), 4096))


def _block(kernel: triton.JITFunction, problem: Problem, settings: Settings) -> Block:
    if settings.is_interpreted:
        return _interpreted_block(problem)
    key, value = problem.layouts["key"], problem.layouts["value"]
    table = "attention float32" if key.dtype == "float32" else kernel.fn.__name__.replace("_", " ")
    block = block_for(table, max(key.shape[-1], value.shape[-1]) * key.itemsize, settings.backend)
    if "attn_mask" in problem.layouts and problem.strides("attn_mask")[-2]:  # Its tiles take shared memory too.
        block = block._replace(stages=min(block.stages, 2))
        return block._replace(rows=64, warps=4) if block.rows > 64 else block
    return block


def _operands(
    problem: Problem, strides: dict[str, Ints], planes: list[Axis], block: Block
) -> Iterator[tuple[str, Operand]]:
    for place, (name, (*_, row_step, column_step)) in enumerate(strides.items()):
        plane_steps = tuple(axis.steps[place] for axis in planes)
        if name in ("index", "entry"):
            yield name, counter_of(0, 1, row_step, plane_steps)
        elif name in ("statistics", "means"):  # A single query has no step, and gets the usual one.
            yield name, Operand(Address(name), Constant(column_step), Constant(row_step or 2), plane_steps)
        else:
            is_even = problem.shape[-1] % 8 == 0 or not problem.roles[name].broadcasts
            operand = operand_of(name, column_step, row_step, plane_steps, is_even)
            is_short = (row_step + column_step) * max(block.rows, block.columns, WIDEST_HEAD) < 2**31
            yield name, operand._replace(row_step=Short(operand.row_step)) if is_short else operand


def _stage(kernel: triton.JITFunction, problem: Problem, settings: Settings, summed: str = "") -> Stage:
    *leading, queries, keys = problem.shape
    call, block = problem.operands, _block(kernel, problem, settings)
    strides = {name: element_strides(problem, name) for name in problem.layouts if name in kernel.arg_names}
    strides |= {"index": problem.index_steps, "entry": problem.key_steps}
    if "means" in kernel.arg_names:
        strides["means"] = index_map((*leading, queries, 1), Where())[1]
    own, sharing = head_loops(problem, strides, summed)
    planes = [*reversed(sharing), *reversed(own)]
    planes += [Axis(1, (0,) * len(strides))] * (_LEAST_AXES - len(planes))

    operands = dict(_operands(problem, strides, planes, block))
    index, entry = operands["index"]._replace(base=signed(settings.first_index)), operands.pop("entry")
    arguments: dict[str, object] = {**operands, "index": index_of(problem, index, 0, entry.row_step, entry.plane_steps)}
    arguments |= settings._replace(numbers={"scale": settings.numbers["scale"]}).arguments()
    is_aligned = are_aligned(problem, (index.base, index.row_step, *index.plane_steps))

    down, across = triton.cdiv(queries, block.rows), triton.cdiv(keys, block.columns)
    blocks = across if kernel is attention_keys else down
    if kernel is attention_mask:
        arguments["IS_ROW"] = dmask_kind(problem) == "one row"
        blocks = across * (1 if arguments["IS_ROW"] else down)
    diagonal = max(-queries - block.rows, min(int(settings.numbers["diagonal"]), keys)) if call.causal else keys
    divisors, members = tuple(Divisor.of(axis.size) for axis in planes), math.prod(axis.size for axis in sharing)
    arguments["heads"] = Heads(
        queries, count_of(keys) if call.attn_mask else keys, diagonal, Divisor.of(blocks), divisors, members
    )
    if kernel is attention_keys:
        arguments |= {"IS_CAUSAL": call.causal, "IS_SHARED": members > 1}
    is_additive = call.attn_mask is not None and call.attn_mask.dtype != "bool"
    arguments["FORM"] = AttentionForm(
        queries=block.rows,
        keys=block.columns,
        key_width=call.key.shape[-1],
        value_width=call.value.shape[-1],
        drops=settings.threshold > 0,
        table_width=problem.key_width,
        has_key_for_each_query=problem.key_steps[-2] > 0,
        is_aligned=is_aligned or not settings.threshold,
        folds_scale=folds_scale(call.key.itemsize, is_additive, settings.numbers["scale"]),
        mask_is_a_row=call.attn_mask is not None and queries > 0 and not strides["attn_mask"][-2],
        backend=settings.backend,
    )
    return Stage(kernel, blocks * math.prod(axis.size for axis in own), block, arguments)
