"""Defines a linear layer on a dropped input, which saves the undropped one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from maskless._core.mask import EVERYWHERE, Draw, SharedTable, is_table, split_table
from maskless._ops.elementwise import DropoutForward
from maskless._ops.linear import LARGEST_RANK, LinearBackward, LinearForward
from maskless._ops.signature import New
from maskless.torch._runtime.launch import Run, allocate, new_contiguous, only_allocate, uses_cpu_kernels
from maskless.torch._runtime.operation import Drop, Operation, Tensors, Wanted, working_dtype
from maskless.torch._runtime.registration import register

_THIN = 64  # A thin weight has at most this many output features.
_PIECE = 1 << 20  # A piece has this many elements. Smaller pieces were slower, and larger ones no faster.


@dataclass
class DropoutLinear(Operation):
    """Its result has the weight's dtype. Under autocast `x` may have another, so that no cast copy of it is saved."""

    name = "dropout_linear"
    inputs = ("x", "weight", "bias")
    saved = ("x", "weight")
    signature = LinearForward
    inner_axes = 1
    parameters = ("weight", "bias")

    def follows(self, name: str, axis: int) -> bool:
        return name == "x"

    def forward(self, run: Run, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        x, weight, bias = inputs
        if run is not only_allocate and _has_kernel(x, weight):
            run(call := LinearForward(x=x, weight=weight, bias=bias, out=new_contiguous(weight.dtype)), draw)
            return (call.out,)
        out = x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=weight.dtype)
        if run is not only_allocate:
            factor = weight.to(product_dtype(weight))
            for rows, piece, part, buffer in _pieces(draw, x, factor):
                run(DropoutForward(x=piece, out=buffer), part)
                _product(as_rows(buffer), factor.T, bias, as_rows(out)[rows])
        return (out,)

    def backward(self, run: Run, draw: Draw, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        x, weight = saved
        if run is only_allocate:
            return x.new_empty(x.shape), weight.new_empty(weight.shape), weight.new_empty(weight.shape[:1])
        if _has_kernel(x, weight):
            call = LinearBackward(
                x=x, weight=weight, dy=grads[0], dx=new_contiguous(wanted[0]), dweight=new_contiguous(wanted[1])
            )
            if wanted[0] or wanted[1]:
                run(call, draw)
            return call.dx, call.dweight, as_rows(grads[0]).sum(0).to(weight.dtype) if wanted[2] else None
        factor = weight.to(product_dtype(weight))
        dy, dweight = as_rows(grads[0]).to(factor.dtype), factor.new_zeros(factor.shape)
        dx = _contiguous_like(x, x.dtype) if wanted[0] else None
        for rows, piece, part, buffer in _pieces(draw, x, factor):
            if wanted[1]:
                run(DropoutForward(x=piece, out=buffer), part)
                dweight.addmm_(dy[rows].T, as_rows(buffer))
            if dx is not None:
                torch.mm(dy[rows], factor, out=as_rows(buffer))
                run(DropoutForward(x=buffer, out=as_rows(dx)[rows].view(piece.shape)), part)
        return dx, dweight.to(weight.dtype), dy.sum(0).to(weight.dtype) if wanted[2] else None

    def composed(self, drop: Drop, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        x, weight, bias = inputs
        return (F.linear(drop(x).to(weight.dtype), weight, bias),)

    def equivalent_inputs(self, drop: Drop, saved: Tensors, grads: Tensors) -> Tensors:
        return *saved, saved[1].new_zeros(saved[1].shape[:1])


def _has_kernel(x: Tensor, weight: Tensor) -> bool:
    is_small = weight.numel() > 0 and weight.shape[0] <= LARGEST_RANK and torch.float64 not in (x.dtype, weight.dtype)
    return is_small and not uses_cpu_kernels(x)


def product_dtype(weight: Tensor) -> torch.dtype:
    """A thin product is limited by memory, so float32 costs nothing, and many processors only emulate 16-bit ones."""
    return working_dtype(weight.dtype) if _is_thin(weight) else weight.dtype


def _is_thin(weight: Tensor) -> bool:
    return weight.is_cpu and weight.shape[0] <= _THIN


def _product(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Writes `left @ right + bias` to `out`. Passing `out=` keeps autocast away."""
    result = out if out.dtype is left.dtype else torch.empty_like(out, dtype=left.dtype)
    if bias is None:
        torch.mm(left, right, out=result)
    else:
        torch.addmm(bias.to(left.dtype), left, right, out=result)
    out.copy_(result)


def _contiguous_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    return allocate(New(dtype, "contiguous"), x.shape, x)


def _pieces(draw: Draw, x: Tensor, factor: Tensor) -> Iterator[tuple[slice, Tensor, Draw, Tensor]]:
    """Yields ranges of rows, each with its part of `x`, its draw, and a buffer that is still in the cache when read."""
    is_by_sample = is_table(draw.key) and 0 in draw.where.shared_axes
    if not _is_thin(factor) or x.numel() <= _PIECE or not (is_by_sample or draw.where == EVERYWHERE):
        yield slice(None), x, draw, _contiguous_like(x, factor.dtype)
        return
    x = x if is_by_sample else as_rows(x)
    step, rows_per_index = max(1, _PIECE // math.prod(x.shape[1:])), math.prod(x.shape[1:-1])
    buffer = _contiguous_like(x[:step], factor.dtype)
    for first in range(0, len(x), step):
        rows, part = slice(first * rows_per_index, (first + step) * rows_per_index), slice(first, first + step)
        if is_by_sample:
            table, stream = split_table(draw.key)
            own = draw._replace(key=SharedTable(table.expand(len(x), *table.shape[1:])[part], stream))
        else:
            own = draw._replace(offset=first * x.shape[-1])
        yield rows, x[part], own, buffer[: len(x) - first]


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


DROPOUT_LINEAR = DropoutLinear()

register(DropoutLinear)
