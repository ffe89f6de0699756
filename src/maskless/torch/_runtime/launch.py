"""Holds torch's side of a kernel call: its threads, and how it allocates outputs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from maskless._core.mask import Draw, Ints
from maskless._cpu.runtime.pages import FRESH_BYTES, advise_huge
from maskless._front.frameworks import torch_host
from maskless._ops import plan
from maskless._ops.problem import Host
from maskless._ops.signature import New
from maskless.torch._internals import runs_while_tracing

Run = Callable[[plan.Call, Draw], None]  # This is `launch` or `only_allocate`.

new: Callable[..., Any] = New  # A type checker should see the tensor that will take its place.


def allocate(request: New, shape: Ints, first: Tensor, is_real: bool = True) -> Tensor:
    dtype, order = request
    if order == "like the first operand":
        tensor = torch.empty_like(first) if dtype is first.dtype else torch.empty_like(first, dtype=dtype)
    elif order != "contiguous":
        tensor = torch.empty_permuted(shape, order, dtype=dtype, device=first.device)
    else:
        tensor = first.new_empty(shape, dtype=dtype)
    if is_real and _is_fresh(tensor):
        advise_huge(tensor.data_ptr(), tensor.nbytes)
    return tensor


def _is_fresh(tensor: Tensor) -> bool:
    return tensor.nbytes >= FRESH_BYTES and tensor.is_cpu


def allocator_of(sample: Tensor, first: Tensor) -> Callable[[Tensor], Tensor]:
    """Returns the quickest way to get another tensor like `sample` from another one like `first`."""
    shape, strides, dtype, is_fresh = sample.shape, sample.stride(), sample.dtype, _is_fresh(sample)
    if (shape, strides, dtype, is_fresh) == (first.shape, first.stride(), first.dtype, False):
        return torch.empty_like

    def allocator(first: Tensor) -> Tensor:
        tensor = first.new_empty_strided(shape, strides, dtype=dtype)
        if is_fresh:
            advise_huge(tensor.data_ptr(), tensor.nbytes)
        return tensor

    return allocator


HOST = dataclasses.replace(torch_host(), allocate=allocate)
_SHAPES_ONLY = Host(allocate=functools.partial(allocate, is_real=False))


def uses_cpu_kernels(x: Tensor) -> bool:
    return x.is_cpu and not _is_another_backend_forced()


@runs_while_tracing
def _is_another_backend_forced() -> bool:
    return plan.backend_setting() in ("triton", b"triton", "portable", b"portable")


def launch(call: plan.Call, draw: Draw) -> None:
    plan.run(call, draw, HOST)


def only_allocate(call: plan.Call, draw: Draw) -> None:
    """Takes the place of `launch` when tensors have only shapes."""
    plan.allocate_outputs(call, _SHAPES_ONLY)


def new_contiguous(dtype: torch.dtype | None) -> Any:
    return None if dtype is None else New(dtype, "contiguous")
