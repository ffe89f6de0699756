"""Defines softmax followed by dropout."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from maskless._core.mask import Draw
from maskless._ops.softmax import SoftmaxBackward, SoftmaxForward, diagonal_of
from maskless._portable.kernels import masked_scores
from maskless.torch._runtime.launch import Run, new
from maskless.torch._runtime.operation import Drop, Operation, Tensors, Wanted, promoted, working_dtype
from maskless.torch._runtime.registration import register


def composed_softmax(scores: Tensor, attn_mask: Tensor | None, causal: bool, draw: Draw) -> Tensor:
    scores = masked_scores(scores, attn_mask, causal, diagonal_of(draw.where))
    blind = (scores == -math.inf).all(-1, keepdim=True)
    return torch.where(blind, 0, torch.where(blind, 0, scores).softmax(-1))


@dataclass
class SoftmaxDropout(Operation):
    """It saves its input, since the weights cannot be had back from the dropped ones."""

    name = "softmax_dropout"
    inputs = saved = ("x", "attn_mask")
    signature = SoftmaxForward
    inner_axes = 1
    scale: float
    causal: bool
    widens: bool  # If true, a 16-bit result becomes float32, as under CUDA's autocast.

    def _dtype(self, inputs: Tensors) -> torch.dtype:
        return working_dtype(promoted(*inputs)) if self.widens else promoted(*inputs)

    def forward(self, run: Run, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        (x, attn_mask), out, diagonal = inputs, new(self._dtype(inputs)), diagonal_of(draw.where)
        call = SoftmaxForward(
            x=x, attn_mask=attn_mask, out=out, scale=self.scale, diagonal=diagonal, causal=self.causal
        )
        run(call, draw)
        return (call.out,)

    def backward(self, run: Run, draw: Draw, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        x, attn_mask = saved
        call = SoftmaxBackward(
            x=x,
            dy=grads[0],
            attn_mask=attn_mask,
            dx=new(working_dtype(grads[0].dtype) if wanted[1] else x.dtype),
            scale=self.scale,
            gradient_scale=1.0 if wanted[1] else self.scale,
            diagonal=diagonal_of(draw.where),
            causal=self.causal,
        )
        run(call, draw)
        if not wanted[1]:
            return call.dx, None
        return (call.dx * self.scale).to(x.dtype), call.dx.sum_to_size(attn_mask.shape).to(wanted[1])

    def composed(self, drop: Drop, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        (x, attn_mask), dtype = inputs, self._dtype(inputs)
        weights = composed_softmax(x.to(working_dtype(dtype)) * self.scale, attn_mask, self.causal, draw)
        return (drop(weights).to(dtype),)


register(SoftmaxDropout)
