"""Decides whether a trainer can be left to weigh its micro-batches, and how to do so if not."""

import contextlib
import math

import numpy as np

from maskless.torch._probe.rows import guessed_cuts, rows_of
from maskless.torch._probe.trees import tensors_of
from maskless.torch._trainers.comparison import Comparison, of_first_rank
from maskless.torch._trainers.losses import BY_SAMPLE, SUM, Weighing
from maskless.torch._trainers.rehearsal import Collated

_NEARLY_A_SUM, _NEARLY_A_MEAN = 0.25, 0.1
_MEAN_OVER_TOKENS = "its loss is a mean over each micro-batch's tokens. Take each sample's mean, and then theirs"


def _loss_differs(compared: Comparison, loss: float) -> bool:
    return of_first_rank(compared.steps, not math.isclose(loss, compared.plain[0].loss, rel_tol=compared.tolerance))


def _divisor(compared: Comparison) -> float:
    if len(set(compared.steps.divisors)) == 1:
        return compared.steps.divisors[0]
    divided = compared.rehearser.rehearse(compared.parts[0], compared.parts[0], loss=compared.steps.divided_loss).loss
    misses = {divisor: abs(divided * divisor - compared.plain[0].loss) for divisor in compared.steps.divisors}
    return of_first_rank(compared.steps, min(misses, key=misses.__getitem__))


def _is_a_mean(compared: Comparison) -> bool:
    """A mean stays as it is if each row is there twice, even with noise or weights. A sum or negatives do not."""
    whole = compared.parts[0]
    with contextlib.suppress(Exception):  # Not every batch has rows.
        rows = next(len(x) for x in tensors_of(whole.batch) if x.dim())
        twice = rows_of(whole.batch, next(guessed_cuts(whole.batch, rows)), np.tile(np.arange(rows), 2))
        loss = compared.rehearser.rehearse(Collated(twice, 2 * whole.samples), whole).loss
        return math.isclose(loss, compared.plain[0].loss, rel_tol=_NEARLY_A_MEAN)
    return False


def weighing_of(compared: Comparison) -> tuple[Weighing | None, str | None]:
    """Returns how to weigh micro-batches unless the trainer is best left to it, and what is then still wrong."""
    kind, whole = compared.kind, compared.parts[0]
    if not of_first_rank(compared.steps, 0 < abs(compared.plain[0].loss) < math.inf):
        return None, f"its loss for three samples is {compared.plain[0].loss}, which does not show how to weigh it"
    may_be_divided = compared.steps.counts_labels and (compared.errors[SUM] < _NEARLY_A_SUM or not compared.adds_up)
    if may_be_divided and _loss_differs(compared, compared.rehearser.rehearse(whole, compared.parts[2]).loss):
        # The trainer has divided it by the count of the whole step's labels.
        is_right = math.isclose(_divisor(compared) * compared.steps.ranks, 1)
        return None, None if is_right else "its loss is not divided by the tokens of all ranks and micro-batches"
    if not compared.adds_up:
        if not of_first_rank(compared.steps, _is_a_mean(compared)):
            return None, None
        kind = next(iter(compared.errors))
    if kind in (SUM, BY_SAMPLE) or compared.steps.counts_labels:
        return Weighing(kind, _divisor(compared)), None
    first, second = compared.terms(kind)
    return Weighing(BY_SAMPLE, _divisor(compared)), None if first == 2 * second else _MEAN_OVER_TOKENS
