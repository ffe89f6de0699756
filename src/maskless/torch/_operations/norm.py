"""Defines the operations for dropout, a residual and a layer or RMS norm."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from maskless._core.mask import Draw
from maskless._ops.norm import NormBackward, NormForward
from maskless._portable.kernels import plus, times
from maskless.torch._runtime.launch import Run, new, new_contiguous
from maskless.torch._runtime.operation import Drop, Operation, Tensors, Wanted, promoted, working_dtype
from maskless.torch._runtime.registration import register


@dataclass
class DropoutAddNorm(Operation):
    """Like torch's norms, it saves the norm's input h."""

    name = "dropout_add_norm"
    inputs: ClassVar[tuple[str, ...]] = ("x", "x_bias", "residual", "weight", "bias")
    signature = NormForward
    outputs = ("out", "h")
    saved: ClassVar[tuple[str, ...]] = ("h", "weight")
    inner_axes = 1
    parameters: ClassVar[tuple[str, ...]] = ("x_bias", "weight", "bias")
    eps: float
    centred: bool
    widens: bool  # If true, a 16-bit norm becomes float32, as under CUDA's autocast.
    out_dtype: torch.dtype | None = None

    def _dtype(self, h: torch.dtype) -> torch.dtype:
        return self.out_dtype or (working_dtype(h) if self.widens else h)

    def forward(self, run: Run, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        x, x_bias, residual, _, _, *scales = inputs
        h = new(promoted(x, x_bias, residual, *scales), "contiguous")
        operands, out = dict(zip(self.inputs, inputs, strict=True)), new(self._dtype(h.dtype), "contiguous")
        run(call := NormForward(**operands, out=out, h=h, eps=self.eps, centred=self.centred), draw)
        return call.out, call.h

    def backward(self, run: Run, draw: Draw, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        h, (dy, dh) = saved[0], grads
        operands = dict(zip(self.saved, saved, strict=True))
        operands |= {f"d{name}": new_contiguous(dtype) for name, dtype in zip(self.inputs, wanted, strict=True)}
        operands |= {"dx": new(wanted[0] or h.dtype), "dy": h.new_zeros(()).expand_as(h) if dy is None else dy}
        run(call := NormBackward(**operands, dh=dh, eps=self.eps, centred=self.centred), draw)
        if call.drow_scale is not None and h.shape[-1] == 0:  # No kernel visits a row without columns.
            call.drow_scale = torch.zeros_like(call.drow_scale)  # A replay of the launch would skip a `zero_`.
        return [getattr(call, f"d{name}") for name in self.inputs]

    def composed(self, drop: Drop, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        x, x_bias, residual, weight, bias, *scales = inputs
        h = plus(times(drop(plus(x, x_bias)), *scales), residual)
        wide = h.to(working_dtype(h.dtype))
        if self.centred:
            wide = wide - wide.mean(-1, keepdim=True)
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return plus(times(normed, weight), bias).to(self._dtype(h.dtype)), h

    def equivalent_inputs(self, drop: Drop, saved: Tensors, grads: Tensors) -> Tensors:
        h, weight = saved[:2]
        return torch.zeros_like(h), h.new_zeros(h.shape[-1:]), h, weight, h.new_zeros(h.shape[-1:])


@dataclass
class ScaledDropoutAddNorm(DropoutAddNorm):
    """Also takes a factor for each row, of shape (..., 1), and one for each column."""

    name = "scaled_dropout_add_norm"
    inputs = (*DropoutAddNorm.inputs, "row_scale", "column_scale")
    saved = (*DropoutAddNorm.saved, "x", "x_bias", "row_scale", "column_scale")
    parameters = (*DropoutAddNorm.parameters, "column_scale")

    def spared(self, needed: Wanted) -> tuple[str, ...]:
        return () if any(needed[-2:]) else ("x", "x_bias")

    def equivalent_inputs(self, drop: Drop, saved: Tensors, grads: Tensors) -> Tensors:
        zeros, zero_bias, h, weight, bias = super().equivalent_inputs(drop, saved, grads)
        x, x_bias, *scales = saved[2:]
        x, x_bias = zeros if x is None else x, zero_bias if x_bias is None else x_bias
        return x, x_bias, h - times(drop(x + x_bias), *scales), weight, bias, *scales


register(DropoutAddNorm, ScaledDropoutAddNorm)
