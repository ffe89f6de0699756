"""Lays out the work of the attention kernels."""

import math
from typing import Any

import triton

from maskless._core.layout import Axis
from maskless._core.mask import Where, index_map
from maskless._gpu.blocks import Block, block_for
from maskless._gpu.kernels.attention_backward import attention_keys, attention_mask, attention_queries
from maskless._gpu.kernels.attention_forward import attention_forward
from maskless._gpu.kernels.memory import Divisor, Operand
from maskless._gpu.kernels.scores import Form, Heads
from maskless._gpu.kernels.walk import count_of, counter_of, element_strides, operand_of
from maskless._gpu.runtime.work import Buffer, Constant, Settings, Short, Stage, Work
from maskless._ops.attention import AttentionForward, head_loops
from maskless._ops.problem import Problem

_WIDEST_HEAD = 256
_LEAST_AXES = 3  # of heads: the batch, the key's heads and their groups. A batch of one then needs no new kernel


def lay_out(problem: Problem, settings: Settings) -> Work:
    if problem.form.signature is AttentionForward:
        return Work([_stage(attention_forward, problem, settings)], {})
    stages = [_stage(attention_queries, problem, settings), _stage(attention_keys, problem, settings, "dkey")]
    # A row's score gradients sum to 0, so a mask that is the same for all its keys gets nothing.
    if "dmask" in problem.layouts and problem.strides("dmask")[-1] and problem.shape[-2]:
        stages.append(_stage(attention_mask, problem, settings, "dmask"))
    return Work(stages, {"means": (math.prod(problem.shape[:-1]), "float32")})


def _block(kernel: Any, problem: Problem, settings: Settings) -> Block:
    key, value = problem.layouts["key"], problem.layouts["value"]
    table = "attention float32" if key.dtype == "float32" else kernel.fn.__name__.replace("_", " ")
    block = block_for(table, max(key.shape[-1], value.shape[-1]) * key.itemsize)
    if (
        settings.is_interpreted
    ):  # its cost is per block, so few heads get two to four along each side, and many heads one
        queries, keys = (min(triton.next_power_of_2(size + 1) // 2, 1 << 14) for size in problem.shape[-2:])
        queries, keys = max(16, min(queries, 256)), max(32, keys // 2 if kernel is attention_keys else keys)
        if math.prod(problem.shape[:-2]) > 4:
            queries, keys = 2 * queries, 4 * keys
        return Block(queries, min(keys, (1 << 20) // max(queries, 256)))
    if settings.backend == "hip":  # it has 64 KiB of shared memory
        return block._replace(stages=1)
    if "attn_mask" in problem.layouts and problem.strides("attn_mask")[-2]:  # its tiles take shared memory too
        return block._replace(
            rows=min(block.rows, 64), warps=block.warps if block.rows <= 64 else 4, stages=min(block.stages, 2)
        )
    return block


def _stage(kernel: Any, problem: Problem, settings: Settings, summed: str = "") -> Stage:
    *leading, queries, keys = problem.shape
    call, block = problem.operands, _block(kernel, problem, settings)
    strides = {name: element_strides(problem, name) for name in problem.layouts if name in kernel.arg_names}
    strides["index"] = problem.index_steps
    if "means" in kernel.arg_names:
        strides["means"] = index_map((*leading, queries, 1), Where())[1]
    own, sharing = head_loops(problem, strides, summed)
    planes = [*reversed(sharing), *reversed(own)]
    planes += [Axis(1, (0,) * len(strides))] * (_LEAST_AXES - len(planes))

    arguments: dict[str, Any] = settings._replace(numbers={"scale": settings.numbers["scale"]}).arguments()
    for place, (name, steps) in enumerate(strides.items()):
        plane_steps = [axis.steps[place] for axis in planes]
        if name == "index":
            arguments[name] = counter_of(settings.first_index, 1, steps[-2], plane_steps)
            is_aligned = not any(step % 8 for step in (settings.first_index, steps[-2], *plane_steps))
        elif name in ("statistics", "means"):
            row_step = Constant(steps[-2] if queries > 1 else 2)
            arguments[name] = Operand(Buffer(name), Constant(steps[-1]), row_step, tuple(plane_steps))
        else:
            is_even = keys % 8 == 0 or not problem.roles[name].broadcasts
            arguments[name] = operand = operand_of(name, steps[-1], steps[-2], plane_steps, is_even)
            if (steps[-2] + steps[-1]) * max(*block[:2], _WIDEST_HEAD) < 2**31:
                arguments[name] = operand._replace(row_step=Short(operand.row_step))

    down, across = triton.cdiv(queries, block.rows), triton.cdiv(keys, block.columns)
    blocks = across if kernel is attention_keys else down
    if kernel is attention_mask:
        arguments["IS_ROW"] = not strides["dmask"][-2]
        blocks = across * (1 if arguments["IS_ROW"] else down)
    diagonal = max(-queries - block.rows, min(int(settings.numbers["diagonal"]), keys)) if call.causal else keys
    divisors, members = tuple(Divisor.of(axis.size) for axis in planes), math.prod(axis.size for axis in sharing)
    arguments["heads"] = Heads(
        queries, count_of(keys) if call.attn_mask else keys, diagonal, Divisor.of(blocks), divisors, members
    )
    if kernel is attention_keys:
        arguments |= {"IS_CAUSAL": call.causal, "IS_SHARED": members > 1}
    is_additive = call.attn_mask is not None and call.attn_mask.dtype != "bool"
    arguments["FORM"] = Form(
        queries=block.rows,
        keys=block.columns,
        key_width=call.key.shape[-1],
        value_width=call.value.shape[-1],
        drops=settings.threshold > 0,
        is_aligned=is_aligned or not settings.threshold,
        folds_scale=call.key.itemsize == 2 and not is_additive and settings.numbers["scale"] > 1e-30,
        mask_is_a_row=call.attn_mask is not None and queries > 0 and not strides["attn_mask"][-2],
        backend=settings.backend,
    )
    return Stage(kernel, blocks * math.prod(axis.size for axis in own), block, arguments)
