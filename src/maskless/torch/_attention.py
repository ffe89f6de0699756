"""Attention with dropout: what it allocates, launches and saves."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from maskless import _ops
from maskless._problem import Op
from maskless.torch._attention_tiles import attend_in_tiles
from maskless.torch._operation import Call, Drop, Operation, Run, Tensors, Wanted, skip
from maskless.torch._rowwise import composed_softmax, first_query, working_dtype

# Heads that add to one slice of the mask's gradient run on one thread, so it is given at least this many slices.
_MASK_SLICES = 16


def _repeat_heads(query: Tensor, shared: Tensor) -> Tensor:
    """A key or value with the query's leading shape."""
    if shared.dim() > 2 and shared.shape[-3] not in (1, query.shape[-3]):
        shared = shared.repeat_interleave(query.shape[-3] // shared.shape[-3], -3)
    return shared.expand(*query.shape[:-2], *shared.shape[-2:])


def _sum_heads(gradient: Tensor, shared: Tensor) -> Tensor:
    if shared.dim() > 2 and shared.shape[-3] not in (1, gradient.shape[-3]):
        gradient = gradient.unflatten(-3, (shared.shape[-3], -1)).sum(-3)
    return gradient.sum_to_size(shared.shape).to(shared.dtype)


def _new_ordered_like(like: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
    """Models keep heads inside tokens in memory. Following that makes their transpose afterwards free."""
    if like.dim() > 2 and like.dim() == len(shape) and 0 < like.stride(-3) < like.stride(-2):
        rank = len(shape)
        return torch.empty_permuted(
            shape, (*range(rank - 3), rank - 2, rank - 3, rank - 1), dtype=dtype, device=like.device
        )
    return like.new_empty(shape, dtype=dtype)


def _scale(call: Call, query: Tensor) -> float:
    return call.numbers[0] if call.numbers else 1 / math.sqrt(query.shape[-1] or 1)


def _attend(run: Run, call: Call, inputs: Tensors, others: dict[str, Any]) -> None:
    if run is skip:
        return
    query, key, value, attn_mask = inputs
    operands = {"query": query, "key": _repeat_heads(query, key), "value": _repeat_heads(query, value)}
    operands |= {"attn_mask": attn_mask} | others
    shape = (*query.shape[:-1], key.shape[-2])
    if _ops.uses_cpu_kernels(query.device.type):
        numbers = _scale(call, query), 0.0, first_query(call.draw.where)
        run(Op("attention", call.variant), call.draw, operands, numbers, shape=shape)
    else:
        attend_in_tiles(call, _scale(call, query), shape, operands)


class Attention(Operation):
    """The query has the result's leading shape. Its one optional number is the scale."""

    name = "attention"
    inputs = saved = ("query", "key", "value", "attn_mask")

    def dropped_shape(self, inputs: Tensors) -> Sequence[int]:
        return (*inputs[0].shape[:-1], inputs[1].shape[-2])

    def can_split(self, inputs: Tensors, axis: int, pieces: int) -> bool:
        if axis == -3:  # a group of queries must stay with its key
            heads = [each.shape[-3] for each in inputs[1:3] if each.dim() > 2]
            return all(count in (1, inputs[0].shape[-3]) or count % pieces == 0 for count in heads)
        return axis != -1

    def follows(self, name: str, axis: int) -> bool:
        return axis < -2 or name in ("query", "attn_mask")

    def forward(self, run: Run, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        query, _, value, _ = inputs
        out = _new_ordered_like(query, (*query.shape[:-1], value.shape[-1]), query.dtype)
        _attend(run, call, inputs, {"out": out})
        return (out,)

    def backward(self, run: Run, call: Call, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        query, key, value, attn_mask = saved
        leading, wide = query.shape[:-2], working_dtype(query.dtype)
        dquery, dkey, dvalue = (
            _new_ordered_like(each, (*leading, *each.shape[-2:]), each.dtype if each.shape[:-2] == leading else wide)
            for each in (query, key, value)
        )
        dmask = None
        if wanted[3]:
            shape = [1] * (query.dim() - attn_mask.dim()) + list(attn_mask.shape)
            for axis in reversed(range(len(leading))):
                if query.is_cpu and math.prod(shape[:-2]) < _MASK_SLICES:
                    shape[axis] = leading[axis]
            dmask = query.new_zeros(shape, dtype=wide)
        _attend(run, call, saved, {"dy": grads[0], "dquery": dquery, "dkey": dkey, "dvalue": dvalue, "dmask": dmask})
        if dmask is not None:
            dmask = dmask.sum_to_size(attn_mask.shape).to(wanted[3])
        return dquery, _sum_heads(dkey, key), _sum_heads(dvalue, value), dmask

    def composed(self, drop: Drop, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        query, key, value = (each.to(working_dtype(each.dtype)) for each in inputs[:3])
        weights = composed_softmax(query @ _repeat_heads(query, key).mT * _scale(call, query), inputs[3], call)
        return ((drop(weights) @ _repeat_heads(query, value)).to(inputs[0].dtype),)


ATTENTION = Attention()
