"""The host's side of the Triton kernels: their tiles, their arguments and the launch."""

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from maskless._core.layout import Axis, axes_of, merge_axes
from maskless._core.mask import Draw, host_key, signed, threshold_of
from maskless._gpu.memory import add_up_partials
from maskless._ops.problem import Problem
from maskless._ops.signature import bits

_INTERPRETED = not isinstance(add_up_partials, triton.JITFunction)
# Each of a program's 128 threads has several 16-byte loads in flight. The interpreter's cost is per program.
_TILE = 1 << 16 if _INTERPRETED else 2048
_SUMMING_PROGRAMS = 8 if _INTERPRETED else 2048


def check_device(device: torch.device) -> None:
    if device.type == "cpu" and not _INTERPRETED:
        raise ValueError("MASKLESS_BACKEND=triton needs data on a GPU, or TRITON_INTERPRET=1, got device cpu")


def _is_current(device: torch.device) -> bool:
    return device.type == "cpu" or device.index == torch.accelerator.current_device_index()


def start_kernel(kernel: Any, programs: int, device: torch.device, arguments: dict[str, Any]) -> Any:
    """Return the compiled kernel. Triton launches on the current device, so the tensor's is made current."""
    if _is_current(device):
        return kernel[(programs,)](**arguments)
    with torch.accelerator.device_index(device.index):
        return kernel[(programs,)](**arguments)


class _Repeated:
    """Launches of one plan. After the first, they skip Triton's binder, which takes most of a small call's time.

    The plan fixes all that Triton specialises on for NVIDIA, but for the mask's source and the pointers' alignment.
    """

    def __init__(self, kernel: Any, programs: int, device: torch.device) -> None:
        self._kernel, self._programs, self._device = kernel, programs, device
        self._runners: dict[Any, Any] = {}

    def start(self, arguments: dict[str, Any], addresses: list[int]) -> None:
        key = arguments["key"]
        combined = 0 if key is None else key.data_ptr()
        for address in addresses:
            combined |= address
        variant = None if combined % 16 else (arguments["INDEXING"], arguments["KEY_WORDS"])
        runner = self._runners.get(variant)
        if runner is not None and _is_current(self._device):
            runner(*arguments.values())
            return
        compiled = start_kernel(self._kernel, self._programs, self._device, arguments)
        if variant is not None and compiled is not None and not _INTERPRETED and torch.version.hip is None:
            self._runners[variant] = compiled[(self._programs, 1, 1)]


def pointer(array: Any, address: int, dtype: str) -> torch.Tensor:
    """Triton takes a tensor's address and dtype. A NumPy array gets a stand-in with both."""
    if isinstance(array, torch.Tensor):
        return array.detach() if _INTERPRETED else array
    return torch.frombuffer((ctypes.c_char * array.itemsize).from_address(address), dtype=getattr(torch, dtype))


def draw_arguments(draw: Draw, device: torch.device) -> dict[str, Any]:
    key, seed, stream = None, 0, 0
    if type(draw.key) is tuple:
        seed, stream = signed(draw.key[0]), signed(draw.key[1])
    elif draw.key is not None and draw.key.device == device:
        key = draw.key.contiguous()
    elif draw.key is not None and not draw.key.is_cpu:
        raise ValueError(f"rng must be on the CPU or on {device} like the input, got {draw.key.device}")
    elif draw.key is not None:
        seed, stream = map(signed, host_key(draw.key))
    words = 0 if key is None else key.numel()
    return {"key": key, "seed": seed, "key_stream": stream, "threshold": threshold_of(draw.p), "KEY_WORDS": words}


def element_strides(problem: Problem, name: str) -> tuple[int, ...]:
    layout = problem.layouts[name]
    if any(stride % layout.itemsize for stride in layout.strides):
        raise ValueError(f"{name} must have strides of whole elements for Triton, got {layout.strides} bytes")
    return tuple(stride // layout.itemsize for stride in problem.strides(name))


def _loops(problem: Problem, last_axis_inside: bool) -> list[Axis]:
    """Innermost first. The steps are each operand's, then the mask index's, then the causal position's."""
    rank = len(problem.shape)
    counts = problem.mask_steps, problem.position_steps
    axes = axes_of(problem.shape, [*(element_strides(problem, name) for name in problem.layouts), *counts])
    if last_axis_inside and rank:
        return [axes[-1], *reversed(merge_axes(problem.in_memory_order(axes[:-1])))]
    return merge_axes(problem.in_memory_order(axes))[::-1] or [Axis(1, (0,) * (len(problem.layouts) + 2))]


def _complete(kernel: Any, problem: Problem, given: dict[str, Any]) -> dict[str, Any]:
    """A kernel serves several signatures, whose fields it takes by name. What this call lacks is None, or 0."""
    signature = problem.form.signature
    statics = {name.upper(): value for name, value in problem.form.named_statics.items()}
    if unknown := {*signature.ROLES, *signature.NUMBERS, *statics} - set(kernel.arg_names):
        raise TypeError(
            f"the kernel {kernel.fn.__name__} must take every field of {signature.__name__}, lacks {unknown}"
        )
    absent = {name: 0 for name, kind in kernel.fn.__annotations__.items() if kind is tl.int64}
    return {name: (absent | given | statics).get(name) for name in kernel.arg_names}


def tiled_launch(
    problem: Problem, kernel: Any, whole_rows: bool, last_axis_inside: bool = True, **constants: Any
) -> Any:
    """A program takes `turns` blocks of rows: all their columns if `whole_rows`, and otherwise one block of them."""
    layouts, device = problem.layouts, torch.device(problem.layouts[problem.leader].device)
    check_device(device)
    columns, *outer = loops = _loops(problem, last_axis_inside)
    row_count = math.prod(axis.size for axis in outer)
    sums = [name for name, role in problem.roles.items() if role.is_row_sum]
    block_columns = min(max(16, triton.next_power_of_2(columns.size)), _TILE // 4 if sums and not whole_rows else _TILE)
    block_rows = _TILE // block_columns if outer else 1
    if _INTERPRETED:
        block_rows = min(block_rows, triton.next_power_of_2(max(1, row_count)))
    across = 1 if whole_rows else triton.cdiv(columns.size, block_columns)
    blocks = triton.cdiv(row_count, block_rows)
    turns = max(1, triton.cdiv(blocks * across, _SUMMING_PROGRAMS)) if sums else 1
    groups = triton.cdiv(blocks, turns) if columns.size else 0

    unit = 1 if any(step % 8 for step in (columns.size, *(step for axis in outer for step in axis.steps[:-2]))) else 8
    steps = [(columns.steps[place], *(axis.steps[place] // unit for axis in outer)) for place in range(len(layouts))]
    for place, (name, role) in enumerate(problem.roles.items()):
        if role.shape is bits:
            steps[place] = layouts[name].strides
    index_steps, position_steps = ((0, *(signed(axis.steps[place]) for axis in loops)) for place in (-2, -1))
    groupable = index_steps[1] == 1 and not any(step % 8 for step in index_steps[2:])
    indexing = "scattered" if index_steps[1] else "constant"
    real = torch.float64 if problem.is_double else torch.float32
    fixed = {
        "sizes": (columns.size // unit, *(axis.size for axis in outer)),
        "index_steps": index_steps,
        "position_steps": position_steps,
        "row_count": row_count,
        "turns": turns,
        "INDEXING": "",
        "REAL": tl.float64 if problem.is_double else tl.float32,
        "UNIT": unit,
        "ROWS": block_rows,
        "COLUMNS": block_columns,
    }
    fixed = _complete(kernel, problem, fixed | constants)
    number_names = ["kept_scale", *problem.form.signature.NUMBERS]
    pack, unpack = struct.Struct(f"{len(number_names)}d").pack, struct.Struct(f"{len(number_names)}q").unpack
    repeated = _Repeated(kernel, groups * across, device)
    operands = [(name, layout.dtype, own) for (name, layout), own in zip(layouts.items(), steps, strict=True)]

    def launch(arrays: Sequence[Any], addresses: list[int], draw: Draw, index: int, numbers: Sequence[float]) -> None:
        if not columns.size:
            return
        arguments = fixed | draw_arguments(draw, device)
        arguments.update(zip(number_names, unpack(pack(draw.scale, *numbers)), strict=True))
        arguments["first_index"] = signed(index)
        if arguments["threshold"] and problem.drawn:
            arguments["INDEXING"] = "grouped" if groupable and index % 8 == 0 else indexing
        totals = []
        for (name, dtype, own_steps), array, address in zip(operands, arrays, addresses, strict=True):
            if name in sums:
                arguments[name] = torch.zeros((max(1, groups), columns.size), dtype=real, device=device)
                totals.append((arguments[name], pointer(array, address, dtype), own_steps[0]))
            elif groups:
                arguments[name] = (pointer(array, address, dtype), *own_steps)
        if groups:
            repeated.start(arguments, addresses)
        for partials, output, step in totals:
            width = _TILE // 64
            sizes = {"step": step, "groups": groups, "width": columns.size, "ROWS": 64, "COLUMNS": width}
            start_kernel(
                add_up_partials,
                triton.cdiv(columns.size, width),
                device,
                {"partials": partials, "output": output} | sizes,
            )

    return launch
