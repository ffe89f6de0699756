"""The operations that reduce over the last axis: what each allocates, launches and saves."""

import math

import torch
from torch import Tensor

from maskless._mask import Where
from maskless._problem import Op
from maskless.torch._operation import Call, Drop, Operation, Run, Tensors, Wanted, new_like, new_row, plus, promoted


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def first_query(where: Where) -> int:
    """How far a shard's causal diagonal lies to the right of its own first element."""
    return where.start[-2] - where.start[-1] if len(where.start) > 1 else 0


def composed_softmax(scores: Tensor, attn_mask: Tensor | None, call: Call) -> Tensor:
    if attn_mask is not None:
        scores = torch.where(attn_mask, scores, -math.inf) if attn_mask.dtype is torch.bool else scores + attn_mask
    if call.variant == "causal":
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(first_query(call.draw.where))
        scores = torch.where(seen, scores, -math.inf)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    return torch.where(blind, 0, torch.where(blind, 0, scores).softmax(-1))


class SoftmaxDropout(Operation):
    """Its number is the scale. It saves its input, since the weights cannot be had back from the dropped ones."""

    name = "softmax_dropout"
    inputs = saved = ("x", "attn_mask")
    reduces_rows = True

    def forward(self, run: Run, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        x, attn_mask = inputs
        out = new_like(x, promoted(x, attn_mask), run)
        numbers = call.numbers[0], 1.0, first_query(call.draw.where)
        run(Op("softmax", call.variant), call.draw, {"x": x, "attn_mask": attn_mask, "out": out}, numbers)
        return (out,)

    def backward(self, run: Run, call: Call, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        (x, attn_mask), scale = saved, call.numbers[0]
        out = new_like(x, working_dtype(grads[0].dtype) if wanted[1] else x.dtype, run)
        numbers = scale, 1.0 if wanted[1] else scale, first_query(call.draw.where)
        run(
            Op("softmax", call.variant),
            call.draw,
            {"x": x, "dy": grads[0], "attn_mask": attn_mask, "out": out},
            numbers,
        )
        if not wanted[1]:
            return out, None
        return (out * scale).to(x.dtype), out.sum_to_size(attn_mask.shape).to(wanted[1])

    def composed(self, drop: Drop, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        x, attn_mask = inputs
        dtype = promoted(x, attn_mask)
        return (drop(composed_softmax(x.to(working_dtype(dtype)) * call.numbers[0], attn_mask, call)).to(dtype),)


class DropoutAddNorm(Operation):
    """Its variant is "layer" or "rms", and its number is eps. Like torch's norms, it saves the norm's input h."""

    name = "dropout_add_norm"
    inputs = ("x", "x_bias", "residual", "weight", "bias")
    outputs = ("out", "h")
    saved = ("h", "weight")
    reduces_rows = True

    def forward(self, run: Run, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        x, x_bias, residual, weight, bias = inputs
        out, h = (new_like(x, promoted(x, x_bias, residual), run, contiguous=True) for _ in range(2))
        operands = {"x": x, "bias": x_bias, "residual": residual, "weight": weight, "shift": bias}
        run(Op("norm", call.variant), call.draw, operands | {"out": out, "second_out": h}, (call.numbers[0], 0.0, 0.0))
        return out, h

    def backward(self, run: Run, call: Call, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        (h, weight), (dy, dh) = saved, grads
        dx, dresidual = new_like(h, wanted[0] or h.dtype, run), new_like(h, wanted[2], run) if wanted[2] else None
        sums = {"dbias": new_row(h, wanted[1]), "dweight": new_row(h, wanted[3]), "dshift": new_row(h, wanted[4])}
        operands = {"x": h, "dy": h.new_zeros(()).expand_as(h) if dy is None else dy, "residual": dh, "weight": weight}
        operands |= {"out": dx, "second_out": dresidual}
        run(Op("norm", call.variant), call.draw, operands | sums, (call.numbers[0], 0.0, 0.0))
        return dx, sums["dbias"], dresidual, sums["dweight"], sums["dshift"]

    def composed(self, drop: Drop, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        x, x_bias, residual, weight, bias = inputs
        h = plus(drop(plus(x, x_bias)), residual)
        wide = h.to(working_dtype(h.dtype))
        if call.variant == "layer":
            wide = wide - wide.mean(-1, keepdim=True)
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + call.numbers[0])
        return plus(normed if weight is None else normed * weight, bias).to(h.dtype), h

    def stand_ins(self, saved: Tensors, grads: Tensors, wanted: Wanted) -> Tensors:
        h, weight = saved
        return torch.zeros_like(h), h.new_zeros(h.shape[-1:]), h, weight, h.new_zeros(h.shape[-1:])


SOFTMAX_DROPOUT, DROPOUT_ADD_NORM = SoftmaxDropout(), DropoutAddNorm()
