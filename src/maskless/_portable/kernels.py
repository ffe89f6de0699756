"""Computes the row and elementwise signatures with standard operations, given the decisions.

Each function returns its outputs by name, in the working dtype. It writes nothing, since an output may be an input.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskless._core.mask import Activation
from maskless._ops.elementwise import AlphaForward, ApplyBits, DropoutBackward, DropoutForward, WriteBits, WriteMask
from maskless._ops.linear import LinearBackward, LinearForward
from maskless._ops.norm import NormBackward, NormForward
from maskless._ops.softmax import SoftmaxBackward, SoftmaxForward
from maskless._portable.masks import packed

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
_GRADIENTS: dict[Activation, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda dy, x: torch.where(x <= 0, 0, dy),
    "gelu": torch.ops.aten.gelu_backward,
    # Torch's cube overflows to NaN, long after the slope has become 0 or 1.
    "gelu_tanh": lambda dy, x: torch.ops.aten.gelu_backward(dy, x.clamp(-100, 100), approximate="tanh"),
    "silu": torch.ops.aten.silu_backward,
}
Results = dict[str, Tensor]


class Dropper(NamedTuple):
    keep: Tensor
    scale: float
    real: torch.dtype  # This is the working dtype.

    def __call__(self, x: Tensor) -> Tensor:
        return torch.where(self.keep, x.to(self.real) * self.scale, 0)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Torch refuses even to turn autocast off on a device that has none."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def plus(tensor: Tensor, other: Tensor | None) -> Tensor:
    return tensor if other is None else tensor + other


def times(tensor: Tensor, *factors: Tensor | None) -> Tensor:
    for factor in factors:
        tensor = tensor if factor is None else tensor * factor
    return tensor


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _column_sums(call: object, **terms: Tensor) -> Results:
    return {name: _rows(each).sum(0) for name, each in terms.items() if getattr(call, name) is not None}


def dropout_forward(call: DropoutForward[Tensor], drop: Dropper) -> Results:
    x = plus(drop.keep.new_ones((), dtype=drop.real) if call.x is None else call.x.to(drop.real), call.bias)
    out = drop(ACTIVATIONS[call.activation](x) if call.activation else x)
    return {"out": plus(out, call.residual), "mask_out": drop.keep}


def dropout_backward(call: DropoutBackward[Tensor], drop: Dropper) -> Results:
    dx = call.dy.to(drop.real) * drop.scale
    if call.activation and call.x is not None:
        dx = _GRADIENTS[call.activation](dx, plus(call.x.to(drop.real), call.bias))
    dx = torch.where(drop.keep, dx, 0)
    return {"dx": dx} | _column_sums(call, dbias=dx)


def alpha_forward(call: AlphaForward[Tensor], drop: Dropper) -> Results:
    return {"out": torch.where(drop.keep, call.x.to(drop.real) * drop.scale + call.kept_shift, call.dropped_value)}


def apply_bits(call: ApplyBits[Tensor], drop: Dropper) -> Results:
    return {"out": drop(call.x)}


def write_mask(call: WriteMask[Tensor], drop: Dropper) -> Results:
    return {"mask_out": drop.keep}


def write_bits(call: WriteBits[Tensor], drop: Dropper) -> Results:
    return {"bits_out": packed(drop.keep)}


def _standardised(h: Tensor, eps: float, centred: bool) -> tuple[Tensor, Tensor]:
    """Also returns the reciprocal of the deviation. A second pass takes off the rounding error of the mean."""
    for _ in range(2 * centred):
        h = h - h.mean(-1, keepdim=True)
    reciprocal = torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)
    return h * reciprocal, reciprocal


def norm_forward(call: NormForward[Tensor], drop: Dropper) -> Results:
    scaled = times(drop(plus(call.x.to(drop.real), call.x_bias)), call.row_scale, call.column_scale)
    h = plus(scaled, call.residual).to(call.h.dtype)  # The norm is that of `h` as backward will see it.
    standard, _ = _standardised(h.to(drop.real), call.eps, call.centred)
    return {"h": h, "out": plus(times(standard, call.weight), call.bias)}


def norm_backward(call: NormBackward[Tensor], drop: Dropper) -> Results:
    dy, (standard, reciprocal) = call.dy.to(drop.real), _standardised(call.h.to(drop.real), call.eps, call.centred)
    weighted = times(dy, call.weight)
    inner = weighted - standard * (weighted * standard).mean(-1, keepdim=True)
    dh = plus((inner - weighted.mean(-1, keepdim=True) if call.centred else inner) * reciprocal, call.dh)
    dx = drop(times(dh, call.row_scale, call.column_scale))
    results = {"dx": dx, "dresidual": dh} | _column_sums(call, dx_bias=dx, dweight=dy * standard, dbias=dy)
    if call.x is not None:
        through_x = drop(dh * plus(call.x.to(drop.real), call.x_bias))
        results["drow_scale"] = times(through_x, call.column_scale).sum(-1, keepdim=True)
        results |= _column_sums(call, dcolumn_scale=times(through_x, call.row_scale))
    return results


def masked_scores(scores: Tensor, attn_mask: Tensor | None, causal: bool, diagonal: int) -> Tensor:
    """Hidden scores become minus infinity."""
    if attn_mask is not None:
        scores = scores + attn_mask if attn_mask.is_floating_point() else torch.where(attn_mask != 0, scores, -math.inf)
    if causal:
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(diagonal)
        scores = torch.where(seen, scores, -math.inf)
    return scores


def exponentials(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's peak, or 0 if it has no key left, the exponentials after taking that off, and their sum.

    Torch's own softmax is 0.6% off in a row of ten million.
    """
    peak = scores.amax(-1, keepdim=True) if scores.shape[-1] else scores.sum(-1, keepdim=True)
    peak = torch.where(peak == -math.inf, 0, peak)
    powers = (scores - peak).exp()
    return peak, powers, powers.sum(-1, keepdim=True)


def _weights(call: SoftmaxForward[Tensor] | SoftmaxBackward[Tensor], real: torch.dtype) -> Tensor:
    scores = call.x.to(real) * call.scale
    _, powers, total = exponentials(masked_scores(scores, call.attn_mask, call.causal, int(call.diagonal)))
    return powers / torch.where(total == 0, 1, total)


def softmax_forward(call: SoftmaxForward[Tensor], drop: Dropper) -> Results:
    return {"out": drop(_weights(call, drop.real))}


def softmax_backward(call: SoftmaxBackward[Tensor], drop: Dropper) -> Results:
    weights, upstream = _weights(call, drop.real), drop(call.dy)
    dx = weights * (upstream - (weights * upstream).sum(-1, keepdim=True)) * call.gradient_scale
    return {"dx": dx} if call.out is None else {"dx": dx, "out": drop(weights)}


def linear_forward(call: LinearForward[Tensor], drop: Dropper) -> Results:
    return {"out": plus(drop(call.x) @ call.weight.to(drop.real).T, call.bias)}


def linear_backward(call: LinearBackward[Tensor], drop: Dropper) -> Results:
    dy = call.dy.to(drop.real)
    results = {} if call.dx is None else {"dx": drop(dy @ call.weight.to(drop.real))}
    return results if call.dweight is None else results | {"dweight": _rows(dy).T @ _rows(drop(call.x))}
