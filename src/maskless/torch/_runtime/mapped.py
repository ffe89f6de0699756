"""Turns a call under `vmap` into one call with another leading axis, in which each entry keeps its own mask."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from maskless._core.mask import Where
from maskless.torch._runtime.operation import Tensors

Dims = Sequence[int | None]  # It holds the axis that `vmap` maps for each argument, or None.


def mapped_where(where: Where) -> Where:
    """Returns the positions with a new leading axis, along which the mask index stays still."""
    whole, start = ((1, *where.whole), (0, *where.start)) if where.whole else ((), ())
    return Where((0, *(axis + 1 for axis in where.shared_axes)), whole, start)


def mapped_key(key: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        return key if key.dim() == 1 else key[None]
    keys = key.movedim(dim, 0)
    return F.pad(keys, (0, 1)) if keys.shape[-1] == 1 else keys.contiguous()


def with_leading_axis(tensors: Tensors, dims: Dims, size: int) -> list[Tensor | None]:
    """Moves or adds the mapped axis in front. All get the same rank, since broadcasting would misalign that axis."""
    moved = [
        None if each is None else each.expand(size, *each.shape) if dim is None else each.movedim(dim, 0)
        for each, dim in zip(tensors, dims, strict=True)
    ]
    rank = max((each.dim() for each in moved if each is not None), default=0)
    return [None if each is None else each[(slice(None), *[None] * (rank - each.dim()))] for each in moved]
