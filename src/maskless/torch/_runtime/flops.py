"""Tells FLOP counters what our operators cost."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from maskless.torch._internals import flop_registries


def _score_flops(query: Tensor, key: Tensor) -> int:
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2]


def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: object, out_val: object) -> int:
    return _score_flops(query, key) * (query.shape[-1] + value.shape[-1])


def _attention_backward(query: Tensor, key: Tensor, value: Tensor, *rest: Any, out_val: object) -> int:
    """Counts the products that torch's own attention with dropout makes. Recomputing the scores is not counted."""
    dquery, dkey, dvalue, dmask = map(bool, rest[-1])
    dweights = dquery or dkey or dmask
    return _score_flops(query, key) * ((dquery + dkey) * query.shape[-1] + (dvalue + dweights) * value.shape[-1])


def _linear(x: Tensor, weight: Tensor, *rest: object, out_val: object) -> int:
    return 2 * x.numel() * weight.shape[0]


def _linear_backward(x: Tensor, weight: Tensor, *rest: Any, out_val: object) -> int:
    dx, dweight, _ = map(bool, rest[-1])
    return (dx + dweight) * _linear(x, weight, out_val=out_val)


_FLOPS: dict[str, Callable[..., int]] = {
    "attention": _attention,
    "attention_backward": _attention_backward,
    "flash_attention": _attention,
    "flash_attention_backward": _attention_backward,
    "dropout_linear": _linear,
    "dropout_linear_backward": _linear_backward,
}


def tell_counters(name: str) -> None:
    """Tell each active FLOP counter what this operator of ours costs."""
    for registry in flop_registries() if name in _FLOPS else ():
        registry.setdefault(getattr(torch.ops.maskless, name), _FLOPS[name])
