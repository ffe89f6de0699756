"""The operations as standard torch ones around a mask in memory.

This is slow. It serves what the kernels do not compute: forward mode, and derivatives of the backward pass.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from maskless._core.mask import Draw, Where
from maskless._front import explicit
from maskless.torch._runtime.launch import HOST
from maskless.torch._runtime.mapped import mapped_key, mapped_where
from maskless.torch._runtime.operation import Operation, Tensors, Wanted

LIBRARY = torch.library.Library("maskless", "DEF")
_DRAW_SCHEMA = "float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start"


def flatten_draw(draw: Draw) -> tuple[Any, ...]:
    return draw.p, draw.scale, list(draw.where.shared_axes), list(draw.where.whole), list(draw.where.start)


def unflatten_draw(key: Any, p: float, scale: float, *where: Sequence[int]) -> Draw:
    shared_axes, whole, start = map(tuple, where)
    return Draw(key, p, scale, Where(shared_axes, whole, start))


def write_mask(draw: Draw, shape: Sequence[int], packed: bool, out: Tensor) -> Tensor:
    explicit.write_mask(draw, tuple(shape), packed, out, HOST, lambda sizes: out.new_empty(sizes, dtype=torch.uint8))
    return out


def _empty_mask(key: Tensor, shape: Sequence[int], dtype: torch.dtype, packed: bool, *draw: Any) -> Tensor:
    return key.new_empty(explicit.stored_shape(tuple(shape), packed), dtype=dtype)


def _keep_mask(key: Tensor, shape: Sequence[int], dtype: torch.dtype, packed: bool, *draw: Any) -> Tensor:
    return write_mask(unflatten_draw(key, *draw), shape, packed, _empty_mask(key, shape, dtype, packed))


def _mapped_keep_mask(
    info: Any, in_dims: Any, keys: Tensor, shape: Sequence[int], dtype: torch.dtype, packed: bool, *settings: Any
) -> tuple[Tensor, int]:
    draw, size = unflatten_draw(None, *settings), math.prod(shape)
    settings = flatten_draw(draw._replace(where=mapped_where(draw.where)))
    sizes = [info.batch_size, *shape]
    masks = torch.ops.maskless.keep_mask(mapped_key(keys, in_dims[0]), sizes, dtype, False, *settings)
    if packed:  # each entry starts a new byte
        flags = torch.nn.functional.pad(masks.view(info.batch_size, size), (0, -size % 8)).unflatten(1, (-1, 8))
        masks = (flags << torch.arange(8, dtype=dtype, device=flags.device)).sum(-1, dtype=dtype)
    return masks, 0


LIBRARY.define(f"keep_mask(Tensor key, SymInt[] shape, ScalarType dtype, bool packed, {_DRAW_SCHEMA}) -> Tensor")
LIBRARY.impl("keep_mask", _keep_mask, "CompositeExplicitAutograd")
torch.library.register_fake("maskless::keep_mask", _empty_mask, lib=LIBRARY)
torch.library.register_vmap("maskless::keep_mask", _mapped_keep_mask, lib=LIBRARY)


def composed_forward(operation: Operation, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
    def drop(x: Tensor, shift: float = 0.0, dropped: float = 0.0) -> Tensor:
        kept = x if draw.scale == 1 else x * draw.scale
        if draw.key is None:
            return kept
        mask = torch.ops.maskless.keep_mask(draw.key, list(x.shape), torch.bool, False, *flatten_draw(draw))
        return torch.where(mask, kept + shift if shift else kept, dropped)

    return operation.composed(drop, draw, inputs)


def vjp(function: Callable[[Tensors], Tensors], at: Tensors, needed: Sequence[Any], grads: Tensors) -> list[Any]:
    """The gradients of the needed entries of `at`, and None for the rest. A missing upstream gradient is zero."""
    places = [place for place, need in enumerate(needed) if need]

    def of_needed(*tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(places, tensors, strict=True))
        return tuple(function([given.get(place, tensor) for place, tensor in enumerate(at)]))

    outputs, pull = torch.func.vjp(of_needed, *(at[place] for place in places))[:2]
    pairs = zip(outputs, grads, strict=True)
    upstream = tuple(torch.zeros_like(output) if grad is None else grad.to(output.dtype) for output, grad in pairs)
    found = dict(zip(places, pull(upstream), strict=True))
    return [found.get(place) for place in range(len(at))]


def composed_backward(operation: Operation, draw: Draw, wanted: Wanted, saved: Tensors, grads: Tensors) -> list[Tensor]:
    at = operation.stand_ins(saved, grads, wanted)
    found = vjp(lambda inputs: composed_forward(operation, draw, inputs), at, wanted, grads)
    return [gradient.to(dtype) for gradient, dtype in zip(found, wanted, strict=True) if dtype]
