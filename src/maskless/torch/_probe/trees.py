"""Walks, copies and compares a model's inputs and outputs."""

import copy
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # These are the `args` and `kwargs` of a call.
ROUNDING_OF_16_BITS = 3e-2


def leaves_of(tree: object) -> list[Any]:
    if isinstance(tree, tuple | list | Mapping) and not isinstance(tree, PackedSequence):
        return [leaf for part in (tree.values() if isinstance(tree, Mapping) else tree) for leaf in leaves_of(part)]
    return [tree]


def tensors_of(tree: object) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)]


def with_leaves(tree: Any, change: Callable[[Any], object]) -> Any:
    """Returns new containers, with each leaf changed. Some models write their results into the old ones."""
    if isinstance(tree, Mapping):
        twin = copy.copy(tree) if type(tree) is not dict and isinstance(tree, MutableMapping) else {}
        for name, part in tree.items():  # Hugging Face's outputs refuse `update`.
            twin[name] = with_leaves(part, change)
        return twin
    if isinstance(tree, tuple | list) and not isinstance(tree, PackedSequence):
        return getattr(tree, "_make", type(tree))([with_leaves(part, change) for part in tree])
    return change(tree)


def copied(tree: Any) -> Any:
    """A tensor that is there twice is copied once, since torch's attention asks whether its inputs are the same."""
    tensors = {id(tensor): tensor for tensor in tensors_of(tree)}
    copies = {number: tensor.clone() for number, tensor in tensors.items()}
    return with_leaves(tree, lambda leaf: copies.get(id(leaf), leaf))


def rounds_coarsely(tensors: Iterable[Tensor]) -> bool:
    """Tells whether arithmetic on these may be shorter than float32, as a GPU's products may be."""
    floats = (x for x in tensors if x.is_floating_point())
    return torch.is_autocast_enabled("cpu") or any(x.itemsize < 4 or not x.is_cpu for x in floats)


def is_close(expected: Tensor, found: Tensor, tolerance: float, floor: float = 0) -> bool:
    """`tolerance` is a share of the expected norm, and a difference up to `floor` always counts as rounding."""
    if expected.shape != found.shape or expected.dtype != found.dtype:
        return False
    if not expected.is_floating_point():
        return torch.equal(expected, found)
    if not torch.equal(expected.isfinite(), found.isfinite()):
        return False
    share = tolerance if expected.itemsize > 2 else max(tolerance, ROUNDING_OF_16_BITS)
    expected, found = (x.nan_to_num(0, 0, 0).cpu().double() for x in (expected, found))
    return bool((found - expected).norm() <= share * expected.norm() + floor)


def checked_inputs(args: Any, kwargs: object) -> Inputs:
    """Checks the `args` and `kwargs` of a public function. One tensor or batch object stands for a tuple of it."""
    is_several = isinstance(args, tuple | list) and not isinstance(args, PackedSequence)
    if isinstance(args, Mapping | int | float | str):
        raise TypeError(f"args must be a tensor or a tuple, got {type(args).__name__}. Give a mapping as kwargs")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a mapping of the model's arguments, got {type(kwargs).__name__}")
    inputs = tuple(args) if is_several else (args,), dict(kwargs or {})
    if not any(inputs):
        raise ValueError(f"args or kwargs must hold a tensor or another batch, got {args!r} and {kwargs!r}")
    return inputs
