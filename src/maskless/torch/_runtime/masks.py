"""Writes a mask to memory, and registers the operator that does so."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from maskless._core.mask import Draw, Where
from maskless._front import explicit
from maskless.torch._runtime.launch import HOST
from maskless.torch._runtime.mapped import Dims, mapped_key, mapped_where
from maskless.torch._runtime.schemas import LIBRARY


def flatten_draw(draw: Draw) -> tuple[float, float, list[int], list[int], list[int]]:
    return draw.p, draw.scale, list(draw.where.shared_axes), list(draw.where.whole), list(draw.where.start)


def unflatten_draw(key: Tensor | None, p: float, scale: float, *where: Sequence[int]) -> Draw:
    shared_axes, whole, start = map(tuple, where)
    return Draw(key, p, scale, Where(shared_axes, whole, start))


def write_mask(draw: Draw, shape: Sequence[int], packed: bool, out: Tensor) -> Tensor:
    explicit.write_mask(draw, tuple(shape), packed, out, HOST, lambda sizes: out.new_empty(sizes, dtype=torch.uint8))
    return out


def _empty_mask(key: Tensor, shape: Sequence[int], dtype: torch.dtype, packed: bool, *draw: object) -> Tensor:
    return key.new_empty(explicit.stored_shape(tuple(shape), packed), dtype=dtype)


def _keep_mask(key: Tensor, shape: Sequence[int], dtype: torch.dtype, packed: bool, *draw: Any) -> Tensor:
    return write_mask(unflatten_draw(key, *draw), shape, packed, _empty_mask(key, shape, dtype, packed))


def _mapped_keep_mask(
    info: Any, in_dims: Dims, keys: Tensor, shape: Sequence[int], dtype: torch.dtype, packed: bool, *settings: Any
) -> tuple[Tensor, int]:
    draw, size = unflatten_draw(None, *settings), math.prod(shape)
    settings = flatten_draw(draw._replace(where=mapped_where(draw.where)))
    sizes = [info.batch_size, *shape]
    masks = torch.ops.maskless.keep_mask(mapped_key(keys, in_dims[0]), sizes, dtype, False, *settings)
    if packed:  # Each entry starts a new byte.
        flags = torch.nn.functional.pad(masks.view(info.batch_size, size), (0, -size % 8)).unflatten(1, (-1, 8))
        masks = (flags << torch.arange(8, dtype=dtype, device=flags.device)).sum(-1, dtype=dtype)
    return masks, 0


LIBRARY.impl("keep_mask", _keep_mask, "CompositeExplicitAutograd")
torch.library.register_fake("maskless::keep_mask", _empty_mask, lib=LIBRARY)
torch.library.register_vmap("maskless::keep_mask", _mapped_keep_mask, lib=LIBRARY)
