"""Computes the operations as standard torch ones around a mask in memory.

This is slow. It serves what the kernels do not compute: forward mode, and derivatives of the backward pass.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from maskless._core.mask import Draw
from maskless.torch._runtime.masks import flatten_draw
from maskless.torch._runtime.operation import Drop, Operation, Tensors, Wanted


def _drop_with(draw: Draw) -> Drop:
    def drop(x: Tensor, shift: float = 0.0, dropped: float = 0.0) -> Tensor:
        kept = x if draw.scale == 1 else x * draw.scale
        if draw.key is None:
            return kept
        mask = torch.ops.maskless.keep_mask(draw.key, list(x.shape), torch.bool, False, *flatten_draw(draw))
        return torch.where(mask, kept + shift if shift else kept, dropped)

    return drop


def composed_forward(operation: Operation, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
    return operation.composed(_drop_with(draw), draw, inputs)


def vjp(function: Callable[[Tensors], Tensors], at: Tensors, needed: Sequence[object], grads: Tensors) -> Tensors:
    """Returns the gradients of the needed entries of `at`, and None for the rest. A missing upstream gradient is 0."""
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
    at = operation.equivalent_inputs(_drop_with(draw), saved, grads)
    found = vjp(lambda inputs: composed_forward(operation, draw, inputs), at, wanted, grads)
    return [gradient.to(dtype) for gradient, dtype in zip(found, wanted, strict=True) if dtype]
