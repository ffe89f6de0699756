"""Walks, copies and compares a model's inputs and outputs."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # These are the `args` and `kwargs` of a call.
_TOLERANCE_OF_16_BITS = 5e-2


def tensors_of(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple) and not isinstance(value, PackedSequence):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_of(each)


def with_tensors(value: Any, change: Callable[[Tensor], object]) -> Any:
    """Returns new containers, with each tensor changed. Some models write their results into the old ones."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        for name, each in value.items():  # Hugging Face's outputs refuse `update`.
            twin[name] = with_tensors(each, change)
        return twin
    if isinstance(value, Mapping):
        return {name: with_tensors(each, change) for name, each in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, PackedSequence):
        items = [with_tensors(each, change) for each in value]
        return value._make(items) if hasattr(value, "_make") else items if isinstance(value, list) else tuple(items)
    return value


def copied(value: Any) -> Any:
    """A tensor that is there twice is copied once, since torch's attention asks whether its inputs are the same."""
    copies = {id(each): each for each in tensors_of(value)}
    copies = {number: each.clone() for number, each in copies.items()}
    return with_tensors(value, lambda x: copies[id(x)])


def is_plain_data(value: object) -> bool:
    """Tells whether `copied` leaves nothing shared that could change."""
    if isinstance(value, Mapping | list | tuple) and not isinstance(value, PackedSequence):
        return all(map(is_plain_data, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor | int | float | str | torch.dtype | torch.device | None)


def is_close(expected: Tensor, found: Tensor, tolerance: float) -> bool:
    """`tolerance` is a share of the largest value, for 32 bits or more."""
    if expected.shape != found.shape or expected.dtype != found.dtype:
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(expected, found)
    largest = float(expected.nan_to_num(0, 0, 0).abs().max())
    share = tolerance if expected.itemsize > 2 else _TOLERANCE_OF_16_BITS
    return torch.allclose(found, expected, rtol=0, atol=share * largest, equal_nan=True)


def checked_inputs(args: object, kwargs: object) -> Inputs:
    """Checks the `args` and `kwargs` of a public function. One tensor stands for a tuple of it."""
    if not isinstance(args, Tensor | tuple | list):
        raise TypeError(f"args must be a tensor or a tuple of the model's arguments, got {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a mapping of the model's arguments, got {type(kwargs).__name__}")
    inputs = (args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {})
    if not any(each.dim() for each in tensors_of(inputs)):
        raise ValueError(f"args or kwargs must hold a tensor with a batch axis, got {args!r} and {kwargs!r}")
    return inputs
