"""Guesses which of a call's inputs hold the batch, and takes some of its samples out of them."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskless.torch._probe.trees import leaves_of, with_leaves

Cut = tuple[int | None, ...]  # Each leaf of the inputs has its batch axis here. For the batch's size that is 0.
_MOST_GUESSES = 8


def _fitting_axis(leaf: object, batch: int, axis: int) -> int | None:
    shape = leaf.shape if isinstance(leaf, Tensor) else (leaf,) if type(leaf) is int else ()
    return next((place for place in (axis, 0) if shape[place : place + 1] == (batch,)), None)


def guessed_cuts(inputs: object, batch: int, axis: int = 0) -> Iterator[Cut]:
    """Yields the likeliest first: that a tensor has the batch's length for a reason, and a number only by chance."""
    leaves = leaves_of(inputs)
    axes = [_fitting_axis(leaf, batch, axis) for leaf in leaves]
    kinds = [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else place for place, leaf in enumerate(leaves)]
    fitting = dict.fromkeys(kind for kind, own in zip(kinds, axes, strict=True) if own is not None)
    doubtful = sorted(fitting, key=lambda kind: type(kind) is int)[1:]  # The first such tensor surely has the batch.
    choices = (choice for count in range(len(doubtful) + 1) for choice in itertools.combinations(doubtful, count))
    for reversed_kinds in itertools.islice(choices, _MOST_GUESSES):
        is_cut = ((kind in reversed_kinds) == (type(kind) is int) for kind in kinds)
        yield tuple(own if flag else None for own, flag in zip(axes, is_cut, strict=True))


def selected(x: Tensor, axis: int, places: np.ndarray) -> Tensor:
    return x.index_select(axis, torch.as_tensor(places, device=x.device))


def cut_down(inputs: Any, cut: Cut, count: int, take: Callable[[Tensor, int], Tensor]) -> Any:
    """Returns the inputs for `count` samples. `take` gets each tensor that has the batch, once, with its axis."""
    axes = iter(cut)
    taken: list[tuple[Tensor, Tensor]] = []  # Dynamo can compare tensors by identity, but cannot take their ids.

    def part_of(leaf: object) -> object:
        if (axis := next(axes)) is None or not isinstance(leaf, Tensor):
            return leaf if axis is None else count
        for whole, part in taken:
            if whole is leaf:
                return part
        taken.append((leaf, take(leaf, axis)))
        return taken[-1][1]

    return with_leaves(inputs, part_of)


def rows_of(inputs: Any, cut: Cut, rows: np.ndarray, tokens: np.ndarray | None = None, width: int = 0) -> Any:
    """Returns these samples' inputs. If `tokens` is given, a tensor with `width` tokens keeps only those."""

    def take(x: Tensor, axis: int) -> Tensor:
        x, across = selected(x, axis, rows), 0 if axis else 1
        return x if tokens is None or x.shape[across : across + 1] != (width,) else selected(x, across, tokens)

    return cut_down(inputs, cut, len(rows), take)
