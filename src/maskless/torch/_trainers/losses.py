"""Knows the ways in which a batch's loss can come from those of its parts."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

SUM, BY_SAMPLE, BY_LABEL, BY_NEXT_LABEL = "sum", "mean over samples", "mean over labels", "mean over shifted labels"
_IGNORED_LABEL = -100


class Weighing(NamedTuple):
    kind: str
    divisor: float  # The trainer divides the loss by this much, apart from the mean over its ranks.


def kinds_for(batch: object) -> list[str]:
    """Returns the likeliest first."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, Tensor) or labels.is_floating_point() or not labels.dim():
        return [BY_SAMPLE, SUM]
    return [BY_LABEL, *[BY_NEXT_LABEL] * (labels.dim() > 1), BY_SAMPLE, SUM]


def terms_of(kind: str, batch: object, samples: int) -> int:
    """Counts the terms of a mean."""
    if kind not in (BY_LABEL, BY_NEXT_LABEL) or not isinstance(batch, Mapping) or "labels" not in batch:
        return samples
    return int(batch["labels"][..., kind == BY_NEXT_LABEL :].ne(_IGNORED_LABEL).sum())


def error_of(kind: str, whole: float, parts: Sequence[float], terms: Sequence[int]) -> float:
    """Returns how far the parts' losses are from giving the whole batch's, as a share of their size."""
    shares = [1 if kind == SUM else count / max(1, sum(terms)) for count in terms]
    weighed = [share * loss for share, loss in zip(shares, parts, strict=True) if share]
    return abs(sum(weighed) - whole) / max(abs(whole), *map(abs, weighed), 1e-30)


def log_weighing(kind: str) -> None:
    logging.getLogger("maskless").warning(
        "maskless: the loss is a %s, so micro-batches are weighed to give the loss of the whole step", kind
    )
