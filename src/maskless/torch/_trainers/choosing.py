"""Chooses the three raw samples that a run is checked with."""

import pickle
from typing import Any

import torch

from maskless.torch._probe import generators
from maskless.torch._probe.trees import copied, tensors_of
from maskless.torch._trainers import losses
from maskless.torch._trainers.rehearsal import Rehearser, Stepping


def _tensors_in(batch: object) -> list[torch.Tensor]:
    return tensors_of(batch) or tensors_of(getattr(batch, "__dict__", ()))


def _chosen(steps: Stepping, candidates: list[Any]) -> list[Any]:
    """Returns the largest sample, one of another size and class if there is one, and the smallest."""
    if len(candidates) < 2:
        raise ValueError("its loader has fewer than two samples")
    batches = [steps.collate(copied([sample])) for sample in candidates]
    alone = list(map(_tensors_in, batches))
    sizes = [sum(x.numel() + (0 if x.is_floating_point() else int(x.count_nonzero())) for x in xs) for xs in alone]
    classes = [[x.item() for x in xs if x.numel() == 1] for xs in alone]
    # A sample without labels adds nothing to a sum or to a mean, and so would not tell them apart.
    labelled = [at for at, batch in enumerate(batches) if losses.terms_of(losses.kinds_for(batch)[0], batch, 1)]
    smallest, *others, largest = sorted(labelled if len(labelled) > 1 else range(len(alone)), key=sizes.__getitem__)
    third = max(others, default=smallest, key=lambda at: (classes[at] != classes[largest], sizes[at] != sizes[largest]))
    steps.collate(copied(chosen := [candidates[at] for at in (largest, third, smallest)]))
    return chosen


def read_samples(rehearser: Rehearser) -> tuple[list[Any], str | None] | str:
    """Returns the samples and what has drawn noise for them, or else why there are none."""
    steps, states, reason = rehearser.steps, generators.states(), ""

    def has_drawn() -> bool:
        return rehearser.snapshot.has_drawn() or generators.states() != states

    for read in steps.candidates:
        try:
            candidates = read()
            # One process reads the samples in one order, whatever its batch size.
            noisy = "data set" if has_drawn() and (steps.ranks > 1 or steps.has_workers) else None
            rehearser.snapshot.rewind()
            states, samples = generators.states(), _chosen(steps, candidates)
            pickle.dumps(samples if steps.ranks > 1 else None)  # The other ranks would wait for ever.
            return samples, "collator" if has_drawn() else noisy
        except Exception as error:
            reason = f"no samples could be collated ({error!r})"
    return reason
