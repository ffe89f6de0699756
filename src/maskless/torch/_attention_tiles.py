"""Attention for the Triton back end: torch's matrix products on tiles, with the fused softmax kernel between them."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from maskless import _ops
from maskless._mask import Ints, Where
from maskless._problem import Op
from maskless.torch._operation import Call
from maskless.torch._rowwise import first_query, working_dtype

# Scores per tile. Larger tiles mean fewer launches, and two float32 tiles are all the memory that backward adds.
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


def attend_in_tiles(call: Call, scale: float, shape: Ints, operands: dict[str, Any]) -> None:
    """Takes the operands of the CPU's attention kernel."""
    *leading, queries, keys = shape
    wide, where, backward = working_dtype(operands["query"].dtype), call.draw.where, "dy" in operands
    whole, start = where.whole or shape, where.start or (0,) * len(shape)
    rows = max(1, min(queries, TILE_QUERIES, TILE_SIZE // max(1, keys)))
    with torch.autocast(operands["query"].device.type, enabled=False):
        for heads in _head_tiles(tuple(leading), TILE_SIZE // max(1, rows * keys)):
            key, value = operands["key"][heads].to(wide), operands["value"][heads].to(wide)
            if backward:
                dkey, dvalue = key.new_zeros(key.shape), value.new_zeros(value.shape)
            for first in range(0, queries, rows):
                diagonal = first + first_query(where)
                reach = max(0, min(keys, diagonal + rows)) if call.variant == "causal" else keys
                box = (*heads, slice(first, first + rows), slice(0, reach))
                query, seen_key, seen_value = (
                    operands["query"][box[:-1]].to(wide),
                    key[..., :reach, :],
                    value[..., :reach, :],
                )
                weights = query @ seen_key.mT
                tile = {"x": weights, "out": weights}
                if operands["attn_mask"] is not None and reach:
                    tile["attn_mask"] = _part(operands["attn_mask"], box)
                if backward:
                    dy = operands["dy"][box[:-1]].to(wide)
                    dscores = dy @ seen_value.mT
                    tile |= {"dy": dscores, "out": dscores, "second_out": weights}
                corner = tuple(offset + cut.start for offset, cut in zip(start, box, strict=True))
                draw = call.draw._replace(where=Where((), whole, corner))
                _ops.run(Op("softmax", call.variant), draw, tile, (scale, 1.0, diagonal))
                if not backward:
                    operands["out"][box[:-1]] = weights @ seen_value
                    continue
                operands["dquery"][box[:-1]] = dscores @ seen_key * scale
                dkey[..., :reach, :] += dscores.mT @ query
                dvalue[..., :reach, :] += weights.mT @ dy
                if operands["dmask"] is not None:
                    dmask = _part(operands["dmask"], box)
                    dmask += dscores.sum_to_size(dmask.shape)
            if backward:
                operands["dkey"][heads], operands["dvalue"][heads] = dkey * scale, dvalue
