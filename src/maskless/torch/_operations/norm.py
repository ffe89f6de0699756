"""Dropout, a residual and a layer or RMS norm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from maskless._core.mask import Draw
from maskless._ops.norm import NormBackward, NormForward
from maskless.torch._runtime.checks import check_axes
from maskless.torch._runtime.launch import Run, new, new_contiguous
from maskless.torch._runtime.operation import Drop, Operation, Tensors, Wanted, plus, promoted, working_dtype
from maskless.torch._runtime.registration import register


@dataclass
class DropoutAddNorm(Operation):
    """Like torch's norms, it saves the norm's input h."""

    name = "dropout_add_norm"
    inputs = ("x", "x_bias", "residual", "weight", "bias")
    signature = NormForward
    outputs = ("out", "h")
    saved = ("h", "weight")
    inner_axes = 1
    parameters = ("x_bias", "weight", "bias")
    eps: float
    centred: bool
    widens: bool  # whether a 16-bit norm becomes float32, as under CUDA's autocast
    out_dtype: torch.dtype | None = None

    def _dtype(self, h: torch.dtype) -> torch.dtype:
        return self.out_dtype or (working_dtype(h) if self.widens else h)

    def check(self, inputs: Tensors) -> None:
        Operation.check(self, inputs)
        check_axes("x", inputs[0], 1)

    def forward(self, run: Run, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        x, x_bias, residual, weight, bias = inputs
        h = new(promoted(x, x_bias, residual), "contiguous")
        call = NormForward(
            x=x,
            x_bias=x_bias,
            residual=residual,
            weight=weight,
            bias=bias,
            out=new(self._dtype(h.dtype), "contiguous"),
            h=h,
            eps=self.eps,
            centred=self.centred,
        )
        run(call, draw)
        return call.out, call.h

    def backward(self, run: Run, draw: Draw, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        (h, weight), (dy, dh) = saved, grads
        call = NormBackward(
            h=h,
            dy=h.new_zeros(()).expand_as(h) if dy is None else dy,
            dh=dh,
            weight=weight,
            dx=new(wanted[0] or h.dtype),
            dresidual=new(wanted[2]) if wanted[2] else None,
            dx_bias=new_contiguous(wanted[1]),
            dweight=new_contiguous(wanted[3]),
            dbias=new_contiguous(wanted[4]),
            eps=self.eps,
            centred=self.centred,
        )
        run(call, draw)
        return call.dx, call.dx_bias, call.dresidual, call.dweight, call.dbias

    def composed(self, drop: Drop, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        x, x_bias, residual, weight, bias = inputs
        h = plus(drop(plus(x, x_bias)), residual)
        wide = h.to(working_dtype(h.dtype))
        if self.centred:
            wide = wide - wide.mean(-1, keepdim=True)
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return plus(normed if weight is None else normed * weight, bias).to(self._dtype(h.dtype)), h

    def equivalent_inputs(self, drop: Drop, saved: Tensors, grads: Tensors) -> Tensors:
        h, weight = saved
        return torch.zeros_like(h), h.new_zeros(h.shape[-1:]), h, weight, h.new_zeros(h.shape[-1:])


register(DropoutAddNorm)
