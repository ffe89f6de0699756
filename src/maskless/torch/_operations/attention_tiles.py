"""Computes attention for the Triton back end from torch's matrix products on tiles and the fused softmax kernel."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from maskless._core.mask import Draw, Ints, Where, is_table
from maskless._ops.attention import AttentionBackward, AttentionForward
from maskless._ops.softmax import SoftmaxBackward, SoftmaxForward
from maskless.torch._runtime.launch import launch
from maskless.torch._runtime.operation import working_dtype

# A tile has this many scores. Larger ones mean fewer launches, and backward adds only two float32 tiles of memory.
TILE_SIZE = 1 << 24
TILE_QUERIES = 512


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
    cuts = zip(box[len(box) - broadcast.dim() :], broadcast.shape, strict=True)
    return broadcast[tuple(cut if size > 1 else slice(None) for cut, size in cuts)]


def attend_in_tiles(call: AttentionForward[Tensor, float] | AttentionBackward[Tensor, float], draw: Draw) -> None:
    *leading, queries, keys = shape = call.dropped_shape()
    wide = working_dtype(call.query.dtype)
    whole, start = draw.where.whole or shape, draw.where.start or (0,) * len(shape)
    rows = max(1, min(queries, TILE_QUERIES, TILE_SIZE // max(1, keys)))
    with torch.autocast(call.query.device.type, enabled=False):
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
                tile_draw = draw._replace(where=Where(draw.where.shared_axes, whole, corner))
                if is_table(draw.key):
                    tile_draw = tile_draw._replace(key=_part(draw.key, (*heads[: draw.key.dim() - 1], slice(None))))
                shared: dict[str, Any] = {"scale": call.scale, "diagonal": diagonal, "causal": call.causal}
                if isinstance(call, AttentionForward):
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
