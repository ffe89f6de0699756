"""Computes attention from torch's matrix products on tiles, with any back end's softmax kernel between them."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from maskless._core.mask import Draw, Ints, SharedTable, Where, is_table, split_table
from maskless._ops.attention import AttentionBackward, AttentionForward, folds_scale
from maskless._ops.plan import Call
from maskless._ops.softmax import SoftmaxBackward, SoftmaxForward
from maskless._portable.kernels import exponentials, masked_scores, without_autocast

# A tile has this many scores. Larger ones mean fewer launches, and backward adds only two float32 tiles of memory.
TILE_SIZE = 1 << 24
TILE_QUERIES = 512
AttentionCall = AttentionForward[Tensor, float] | AttentionBackward[Tensor, float]


def _head_tiles(leading: Ints, most: int) -> Iterator[tuple[slice, ...]]:
    """Cover the leading axes with boxes of at most `most` heads."""
    extents = []
    for size in reversed(leading):
        extents.append(max(1, min(size, most)))
        most //= extents[-1]
    cuts = (
        [slice(at, at + extent) for at in range(0, size, extent)]
        for size, extent in zip(leading, extents[::-1], strict=True)
    )
    return itertools.product(*cuts)


def _part(broadcast: Tensor, box: tuple[slice, ...]) -> Tensor:
    cuts = zip(box[len(box) - broadcast.ndim :], broadcast.shape, strict=True)
    return broadcast[tuple(cut if size > 1 else slice(None) for cut, size in cuts)]


def _key_of(key: object, box: tuple[slice, ...]) -> object:
    if not is_table(key):
        return key
    table, stream = split_table(key)
    part = _part(table, (*box[: table.ndim - 1], slice(None)))
    return SharedTable(part, stream) if stream else part


def _statistics(scores: Tensor, call: AttentionCall) -> Tensor:
    """Returns what Triton's backward kernels read."""
    peak, _, total = exponentials(scores)
    log_total = torch.where(total == 0, math.inf, total.log2())
    if folds_scale(call.key.itemsize, call.attn_mask is not None and call.attn_mask.is_floating_point(), call.scale):
        peak, log_total = (peak + log_total * math.log(2)) / call.scale, torch.zeros_like(log_total)
    return torch.cat([peak, log_total], -1)


def _for_each_query_head(shared: Tensor, leading: Ints) -> Tensor:
    for axis, (own, size) in enumerate(zip(shared.shape, leading, strict=False)):
        shared = shared if own in (1, size) else shared.repeat_interleave(size // own, axis)
    return shared.expand(*leading, *shared.shape[-2:])


def _summed_over_groups(gradient: Tensor, shape: Ints) -> Tensor:
    for axis, own in enumerate(shape[:-2]):
        gradient = gradient.unflatten(axis, (own, -1)).sum(axis + 1)
    return gradient


def attend_in_tiles(call: AttentionCall, draw: Draw, launch: Callable[[Call, Draw], None]) -> None:
    """`launch` runs a softmax kernel."""
    leading, wide = call.query.shape[:-2], torch.promote_types(call.query.dtype, torch.float32)
    whole = copy.copy(call)
    whole.key, whole.value = (_for_each_query_head(each, leading) for each in (call.key, call.value))
    names = ("key", "value") if isinstance(call, AttentionBackward) and call.key.shape[:-2] != leading else ()
    for name in names:
        setattr(whole, f"d{name}", call.key.new_empty(getattr(whole, name).shape, dtype=wide))
    _attend(whole, draw, launch, wide)
    for name in names:
        getattr(call, f"d{name}").copy_(_summed_over_groups(getattr(whole, f"d{name}"), call.key.shape))


def _attend(call: AttentionCall, draw: Draw, launch: Callable[[Call, Draw], None], wide: torch.dtype) -> None:
    """Each head of queries has a key and a value of its own."""
    *leading, queries, keys = shape = call.dropped_shape()
    whole, start = draw.where.whole or shape, draw.where.start or (0,) * len(shape)
    rows = max(1, min(queries, TILE_QUERIES, TILE_SIZE // max(1, keys)))
    with without_autocast(call.query.device):
        for heads in _head_tiles(tuple(leading), TILE_SIZE // max(1, rows * keys)):
            key, value = call.key[heads].to(wide), call.value[heads].to(wide)
            if isinstance(call, AttentionBackward):
                dkey, dvalue = key.new_zeros(key.shape), value.new_zeros(value.shape)
            for first in range(0, queries, rows):
                diagonal = first + int(call.diagonal)
                reach = max(0, min(keys, diagonal + rows)) if call.causal else keys
                box = (*heads, slice(first, first + rows), slice(0, reach))
                query, seen_key, seen_value = call.query[box[:-1]].to(wide), key[..., :reach, :], value[..., :reach, :]
                weights = query @ seen_key.mT
                mask = _part(call.attn_mask, box) if call.attn_mask is not None and reach else None
                corner = tuple(offset + cut.start for offset, cut in zip(start, box, strict=True))
                where = Where(draw.where.shared_axes, whole, corner)
                tile_draw = draw._replace(key=_key_of(draw.key, box), where=where)
                shared: dict[str, Any] = {"scale": call.scale, "diagonal": diagonal, "causal": call.causal}
                if isinstance(call, AttentionForward):
                    if call.statistics is not None:
                        scores = masked_scores(weights * call.scale, mask, call.causal, diagonal)
                        call.statistics[box[:-1]] = _statistics(scores, call)
                    launch(SoftmaxForward(x=weights, attn_mask=mask, out=weights, **shared), tile_draw)
                    call.out[box[:-1]] = weights @ seen_value
                    continue
                dy = call.dy[box[:-1]].to(wide)
                dscores = dy @ seen_value.mT
                tile: SoftmaxBackward[Tensor, float] = SoftmaxBackward(
                    x=weights, dy=dscores, attn_mask=mask, dx=dscores, out=weights, gradient_scale=1.0, **shared
                )
                launch(tile, tile_draw)
                call.dquery[box[:-1]] = dscores @ seen_key * call.scale
                dkey[..., :reach, :] += dscores.mT @ query
                dvalue[..., :reach, :] += weights.mT @ dy
                if call.dmask is not None:
                    dmask = _part(call.dmask, box)
                    dmask += dscores.sum_to_size(dmask.shape)
            if isinstance(call, AttentionBackward):
                call.dkey[heads], call.dvalue[heads] = dkey * call.scale, dvalue
