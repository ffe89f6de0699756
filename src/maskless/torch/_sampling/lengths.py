"""Splits a batch that is padded on the right into parts of like length, so that little padding is computed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from maskless.torch._probe.rows import selected
from maskless.torch._probe.trees import tensors_of, with_leaves
from maskless.torch._sampling.selecting import Picked

_LEAST_SHARE_OF_THE_LONGEST = 0.8


class LikeRows(NamedTuple):
    rows: np.ndarray
    tokens: int

    @property
    def size(self) -> int:
        return len(self.rows) * self.tokens


def parts_of(is_real: np.ndarray) -> list[LikeRows]:
    """`is_real` marks the tokens that are not padding. The part with the longest rows comes first."""
    lengths = is_real.shape[1] - is_real[:, ::-1].argmax(1)
    rows, parts = np.argsort(-lengths, kind="stable"), []
    while len(rows):
        is_like = lengths[rows] >= _LEAST_SHARE_OF_THE_LONGEST * lengths[rows[0]]
        parts.append(LikeRows(rows[is_like], int(lengths[rows[0]])))
        rows = rows[~is_like]
    return parts


def joined(parts: Sequence[LikeRows], groups: Sequence[Picked]) -> Picked:
    """Puts each part's group of draws back into the batch's order."""
    places = np.argsort(np.concatenate([part.rows for part in parts]))
    pieces = zip(*map(tensors_of, groups), strict=True)
    return with_leaves(groups[0], lambda _: selected(torch.cat(next(pieces), 1), 1, places))
