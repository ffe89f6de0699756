"""Says what attention with dropout allocates, launches and saves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from maskless._core.mask import Draw
from maskless._ops.attention import LONGEST, WIDEST_HEAD, AttentionBackward, AttentionForward
from maskless._ops.signature import New
from maskless._ops.softmax import diagonal_of
from maskless._portable.tiles import attend_in_tiles
from maskless.torch._operations.softmax import composed_softmax
from maskless.torch._runtime.launch import Run, launch, only_allocate, uses_cpu_kernels
from maskless.torch._runtime.operation import Drop, Operation, Tensors, Wanted, working_dtype
from maskless.torch._runtime.registration import register

_STATISTICS = New(torch.float32, "contiguous")


def _repeat_heads(query: Tensor, shared: Tensor) -> Tensor:
    """Returns a key or value with the query's leading shape."""
    if shared.dim() > 2 and shared.shape[-3] not in (1, query.shape[-3]):
        shared = shared.repeat_interleave(query.shape[-3] // shared.shape[-3], -3)
    if shared.shape[:-2] == query.shape[:-2]:
        return shared
    return shared.expand(*query.shape[:-2], *shared.shape[-2:])


def _sum_heads(gradient: Tensor, shared: Tensor) -> Tensor:
    if gradient.shape == shared.shape:
        return gradient.to(shared.dtype)
    if shared.dim() > 2 and shared.shape[-3] not in (1, gradient.shape[-3]):
        gradient = gradient.unflatten(-3, (shared.shape[-3], -1)).sum(-3)
    return gradient.sum_to_size(shared.shape).to(shared.dtype)


def _new_ordered_like(like: Tensor, rank: int, dtype: torch.dtype) -> New:
    """Models keep heads inside tokens in memory. Following that makes their transpose afterwards free."""
    if like.dim() > 2 and like.dim() == rank and 0 < like.stride(-3) < like.stride(-2):
        return New(dtype, (*range(rank - 3), rank - 2, rank - 3, rank - 1))
    return New(dtype, "contiguous")


def _runs_flash_kernel(inputs: Tensors) -> bool:
    """Tells whether Triton is the back end, and its attention kernels take these inputs."""
    query, key, value, attn_mask = inputs
    if uses_cpu_kernels(query):
        return False
    is_double = query.dtype is torch.float64 or (attn_mask is not None and attn_mask.dtype is torch.float64)
    # Comparing a symbolic length would put a bound on it, which an export refuses.
    is_long = any(type(length) is int and length >= LONGEST for length in (query.shape[-2], key.shape[-2]))
    return not (is_double or is_long) and 0 < query.shape[-1] <= WIDEST_HEAD and 0 < value.shape[-1] <= WIDEST_HEAD


def _has_kernel(inputs: Tensors) -> bool:
    return uses_cpu_kernels(inputs[0]) or _runs_flash_kernel(inputs)


def _as_kernels_take(inputs: Tensors) -> Tensors:
    """Returns the key and the value for a kernel, which reads them in place if they share their heads alike."""
    query, key, value, _ = inputs
    is_alike = key.shape[:-2] == value.shape[:-2] and key.dim() == query.dim() and 0 not in query.shape[:-2]
    if is_alike and _has_kernel(inputs):
        return key, value
    return _repeat_heads(query, key), _repeat_heads(query, value)


def _attend(run: Run, call: AttentionForward[Any, float] | AttentionBackward[Any, float], draw: Draw) -> None:
    if run is only_allocate or _has_kernel((call.query, call.key, call.value, call.attn_mask)):
        run(call, draw)
    else:
        only_allocate(call, draw)
        attend_in_tiles(call, draw, launch)


@dataclass
class Attention(Operation):
    """The query has the result's leading shape."""

    name = "attention"
    inputs = ("query", "key", "value", "attn_mask")
    saved: ClassVar[tuple[str, ...]] = inputs
    inner_axes = 2
    scale: float | None
    causal: bool

    def _scale(self, query: Tensor) -> float:
        return 1 / math.sqrt(query.shape[-1] or 1) if self.scale is None else self.scale

    def dropped_shape(self, inputs: Tensors) -> Sequence[int]:
        return (*inputs[0].shape[:-1], inputs[1].shape[-2])

    def can_split(self, inputs: Tensors, axis: int, pieces: int) -> bool:
        if axis == -3:  # A group of queries must stay with its key.
            heads = [each.shape[-3] for each in inputs[1:3] if each.dim() > 2]
            return all(count in (1, inputs[0].shape[-3]) or count % pieces == 0 for count in heads)
        return axis != -1

    def follows(self, name: str, axis: int) -> bool:
        return axis < -2 or name in ("query", "attn_mask")

    def forward(self, run: Run, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        return self._forward(run, draw, inputs, None)[:1]

    def _forward(self, run: Run, draw: Draw, inputs: Tensors, statistics: New | None) -> tuple[Any, ...]:
        query, key, value, attn_mask = inputs[0], *_as_kernels_take(inputs), inputs[3]
        call: AttentionForward[Any, float] = AttentionForward(
            query=query,
            key=key,
            value=value,
            attn_mask=attn_mask,
            out=_new_ordered_like(query, query.dim(), query.dtype),
            statistics=statistics,
            scale=0.0 if run is only_allocate else self._scale(query),  # The head size may be symbolic.
            diagonal=diagonal_of(draw.where),
            causal=self.causal,
        )
        _attend(run, call, draw)
        return call.out, call.statistics

    def backward(self, run: Run, draw: Draw, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        query, key, value, attn_mask = inputs = saved[:4]
        dy = query.new_zeros(()).expand(*query.shape[:-1], value.shape[-1]) if grads[0] is None else grads[0]
        statistics = None
        if _runs_flash_kernel(inputs):
            statistics = saved[4] if "statistics" in self.saved else self._forward(run, draw, inputs, _STATISTICS)[1]
        wide = working_dtype(query.dtype)
        taken = _as_kernels_take(inputs)
        dquery, dkey, dvalue = (
            _new_ordered_like(each, query.dim(), each.dtype if each is used else wide)
            for each, used in zip((query, key, value), (query, *taken), strict=True)
        )
        dmask = query.new_zeros(attn_mask.shape, dtype=wide) if wanted[3] else None
        call: AttentionBackward[Any, float] = AttentionBackward(
            query=query,
            key=taken[0],
            value=taken[1],
            attn_mask=attn_mask,
            statistics=statistics,
            dy=dy,
            dquery=dquery,
            dkey=dkey,
            dvalue=dvalue,
            dmask=dmask,
            scale=0.0 if run is only_allocate else self._scale(query),
            diagonal=diagonal_of(draw.where),
            causal=self.causal,
        )
        _attend(run, call, draw)
        if dmask is not None:
            dmask = dmask.to(wanted[3])
        return call.dquery, _sum_heads(call.dkey, key), _sum_heads(call.dvalue, value), dmask

    def composed(self, drop: Drop, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        query, key, value = (each.to(working_dtype(each.dtype)) for each in inputs[:3])
        scores = query @ _repeat_heads(query, key).mT * self._scale(query)
        weights = composed_softmax(scores, inputs[3], self.causal, draw)
        return ((drop(weights) @ _repeat_heads(query, value)).to(inputs[0].dtype),)


@dataclass
class FlashAttention(Attention):
    """Also saves two numbers for each query, which Triton's backward kernels would otherwise work out again."""

    name = "flash_attention"
    outputs = ("out", "statistics")
    saved = (*Attention.inputs, "statistics")

    def forward(self, run: Run, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        if _runs_flash_kernel(inputs):
            return self._forward(run, draw, inputs, _STATISTICS)
        return *super().forward(run, draw, inputs), _no_statistics(inputs[0])

    def composed(self, drop: Drop, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        return *super().composed(drop, draw, inputs), _no_statistics(inputs[0])


def _no_statistics(query: Tensor) -> Tensor:
    return query.new_zeros((*query.shape[:-1], 2), dtype=torch.float32)


register(Attention, FlashAttention)
