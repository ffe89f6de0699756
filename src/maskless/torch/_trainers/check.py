"""Checks a run before its first weight changes: three raw samples are stepped together, and as two and one.

Without dropout, that shows what kind of loss it is and whether anything else depends on the layout. With dropout, it
shows which of the layouts that can be keyed is the right one. All ranks make the same calls on the first rank's
samples, and follow its verdicts, since a step may wait for the others.
"""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from maskless._core.warning import MasklessWarning
from maskless.torch._keyed.features import contents_of
from maskless.torch._keyed.probing import members_by_batch, without_numbers
from maskless.torch._keyed.records import LeftToTorchError
from maskless.torch._keyed.sites import MisfitError
from maskless.torch._probe.restoring import Changes, run_under
from maskless.torch._probe.rows import guessed_cuts, rows_of
from maskless.torch._probe.trees import ROUNDING_OF_16_BITS, tensors_of
from maskless.torch._sites.naming import named_modules
from maskless.torch._trainers import losses
from maskless.torch._trainers.choosing import read_samples
from maskless.torch._trainers.losses import BY_SAMPLE, SUM, Weighing
from maskless.torch._trainers.rehearsal import Part, Rehearsal, Stage, Steps
from maskless.torch._trainers.run import Layout, Run
from maskless.torch._trainers.sketches import Matches
from maskless.torch._warnings import label, warn_once

_Value = TypeVar("_Value")
_VECTOR_TOLERANCE, _LOSS_TOLERANCE, _COARSE_LOSS_TOLERANCE = 1e-3, 2e-5, 1e-2
_NEARLY_A_SUM, _NEARLY_A_MEAN = 0.25, 0.1
_MOST_KINDS_OF_SITE = 8
_MEAN_OVER_TOKENS = "its loss is a mean over each micro-batch's tokens. Take each sample's mean, and then theirs"
_MIXING_LOSS = (
    "its loss is no sum or mean over samples. It may take negatives from the batch, weigh classes, or be a mean over "
    "each micro-batch's tokens"
)


def warn_of_layout(run: Run, cause: str, topic: str = "layout") -> None:
    warn_once(run.model, topic, f"this run depends on its batch size or its number of devices, since {cause}")


def warn_unchecked(run: Run, reason: str) -> None:
    warn_once(run.model, "unchecked", f"this run is unchecked, and may depend on its batch size: {reason}")


def _of_first_rank(steps: Steps, value: _Value) -> _Value:
    holder = [value]
    if steps.ranks > 1:
        torch.distributed.broadcast_object_list(holder, 0)
    return holder[0]


class _Check:
    def __init__(self, run: Run, steps: Steps, samples: list[Any], stage: Stage | None = None) -> None:
        self.run, self.steps, self.samples, self.stage = run, steps, samples, stage or Stage(run, steps)
        self.modules = named_modules(run.model)
        self.parts = [self.stage.collated(chosen) for chosen in (samples, samples[:2], samples[2:])]
        self.contents = [contents_of(part.batch, run.pad_token) for part in self.parts]
        self.is_packed = any(contents and contents.is_packed for contents in self.contents)
        run.layout = Layout(closes_holes=True)
        run.has_met_holes = any(contents and contents.has_holes for contents in self.contents)
        self.stage.head = self.stage.rehearse(self.parts[2], self.parts[0]).last_linear
        self.plain = self._rehearsals(None)
        is_coarse = _of_first_rank(steps, self.plain[0].rounds_coarsely)
        self.tolerance = _COARSE_LOSS_TOLERANCE if is_coarse else _LOSS_TOLERANCE
        vector_tolerance = ROUNDING_OF_16_BITS if is_coarse else _VECTOR_TOLERANCE
        self.matches = [Matches(self.plain[0].sketches, part.sketches, vector_tolerance) for part in self.plain[1:]]
        self.errors = _of_first_rank(steps, self._errors(self.plain))
        self.kind = min(self.errors, key=self.errors.__getitem__)
        self.adds_up = self.errors[self.kind] <= self.tolerance
        self._find_other_sites()

    def _rehearsals(self, silenced: Collection[int] | None) -> list[Rehearsal]:
        firsts = 0, 0, self.run.contents_of(*self.parts[1]).count
        runs = zip(self.parts, firsts, strict=True)
        return [self.stage.rehearse(part, self.parts[0], first, silenced) for part, first in runs]

    def _terms(self, kind: str) -> list[int]:
        return [losses.terms_of(kind, *part) for part in self.parts[1:]]

    def _errors(self, rehearsals: list[Rehearsal]) -> dict[str, float]:
        whole, *parts = (rehearsal.loss for rehearsal in rehearsals)
        kinds = losses.kinds_for(self.parts[0].batch)
        errors = {kind: losses.error_of(kind, whole, parts, self._terms(kind)) for kind in kinds}
        return {kind: math.inf if math.isnan(error) else error for kind, error in errors.items()}

    def _find_other_sites(self) -> None:
        """Copies of one sample show where the sites outside a library's model have the batch."""
        if self.run.options or self.is_packed or all(module in self.run.probed for module in self.plain[0].counts):
            return
        copies = [self.stage.collated(self.samples[2:] * count) for count in (2, 3)]
        few, more = (self.stage.rehearse(part, part).draws for part in copies)
        self.run.probed = members_by_batch(self.modules, few, more, 2) | self.run.probed

    def _layouts(self) -> Iterator[Layout]:
        """Yields those that could apply. Where several are right, the first decides the masks."""
        counts = [contents and contents.count for contents in self.contents]
        has_row_each = counts == [part.samples for part in self.parts]
        # A later batch of tokens may be packed where these are not.
        countings = [True] if has_row_each or self.is_packed else [False] if None in counts else [True, False]
        rows = [rows for entry, rows in self.plain[2].rows_by_entry.items() if entry]
        turns = [size for size in range(1, max(rows, default=1) + 1) if any(not count % size for count in rows)]
        has_folds = bool(self.run.options) or any(member.may_fold for member in self.run.probed.values())
        choices = countings, turns or [1], [False, True][: 1 + has_folds], [False, True][: 1 + self.run.has_met_holes]
        return itertools.starmap(Layout, itertools.product(*choices))

    def _first_unlike(self) -> int | None:
        """Returns the first module whose output depends on the batch though nothing is dropped."""
        unlike = {module for matches in self.matches for module in matches.unlike}
        return next((module for module in self.plain[0].counts if module in unlike and not self.adds_up), None)

    def _fault(self, layout: Layout, silenced: Collection[int]) -> str | None:
        """Returns the name of the first module whose masks depend on the layout."""
        self.run.layout = layout
        whole, *parts = rehearsals = self._rehearsals(silenced)
        order = [module for module in self.plain[0].counts | whole.counts if module not in silenced]
        unlike = self._first_unlike()
        comparable = order[: order.index(unlike)] if unlike in order else order
        faulty = {module for rehearsal in rehearsals for module in rehearsal.misfits}
        for matches, part in zip(self.matches, parts, strict=True):
            faulty.update(module for module in matches.faults(whole.sketches, part.sketches) if module in comparable)
        # Only the loss shows a draw in a method that no hook follows, such as `training_step`.
        if not faulty and self.adds_up and self.tolerance * 10 < self._errors(rehearsals)[self.kind] < math.inf:
            faulty = set(order) - {place[0] for place in whole.sketches.vectors()}
        first = next((module for module in (*order, *faulty) if module in faulty), None)
        return _of_first_rank(self.steps, None if first is None else self.modules[first][0])

    def faults(self, silenced: Collection[int] = ()) -> list[str]:
        """Leaves the run with a layout that passes, or else returns the first faulty module in each."""
        found = []
        for layout in self._layouts():
            if (name := self._fault(layout, silenced)) is None:
                return []
            found.append(name)
        return found

    def _latest(self, names: list[str]) -> str:
        order = [self.modules[module][0] for module in self.plain[0].counts]
        return max(names, key=lambda name: order.index(name) if name in order else -1)

    def _cures(self, name: str) -> Iterator[str]:
        """Yields only those with which the check has passed."""
        run = self.run
        if run.options and not _Check(Run(run.model, run.root, {}, run.pad_token), self.steps, self.samples).faults():
            yield f"leave out {' and '.join(run.options)}"
        for advice, apply in self.steps.remedies.items():
            with Changes() as changes:
                apply(changes)
                if not _Check(Run(run.model, run.root, run.options, run.pad_token), self.steps, self.samples).faults():
                    yield advice
        names = [name]
        for _ in range(_MOST_KINDS_OF_SITE):
            kinds = set(map(without_numbers, names))
            silenced = {module for module, (own, _) in self.modules.items() if without_numbers(own) in kinds}
            if not (faults := self.faults(silenced)):
                listed = ", ".join(own or "the model itself" for own in names)
                yield f"set the rate to 0 in {listed}, and in any modules whose names differ only in their numbers"
                return
            names.append(self._latest(faults))

    def refusal(self, faults: list[str]) -> MisfitError:
        name = self._latest(faults)
        module = next(module for own, module in self.modules.values() if own == name)
        cures = "; or ".join(list(self._cures(name))) or "none was found"
        return MisfitError(
            f"the masks of the dropout in {label(name, module)} depend on what else is in the batch, in each layout "
            f"that can be keyed. Cures that pass this check: {cures}"
        )

    def _loss_differs(self, loss: float) -> bool:
        return _of_first_rank(self.steps, not math.isclose(loss, self.plain[0].loss, rel_tol=self.tolerance))

    def _divisor(self) -> float:
        if len(set(self.steps.divisors)) == 1:
            return self.steps.divisors[0]
        divided = self.stage.rehearse(self.parts[0], self.parts[0], loss=self.steps.divided_loss).loss
        misses = {divisor: abs(divided * divisor - self.plain[0].loss) for divisor in self.steps.divisors}
        return _of_first_rank(self.steps, min(misses, key=misses.__getitem__))

    def _is_a_mean(self) -> bool:
        """A mean stays as it is if each row is there twice, even with noise or weights. A sum or negatives do not."""
        whole = self.parts[0]
        with contextlib.suppress(Exception):  # Not every batch has rows.
            rows = next(len(x) for x in tensors_of(whole.batch) if x.dim())
            twice = rows_of(whole.batch, next(guessed_cuts(whole.batch, rows)), np.tile(np.arange(rows), 2))
            loss = self.stage.rehearse(Part(twice, 2 * whole.samples), whole).loss
            return math.isclose(loss, self.plain[0].loss, rel_tol=_NEARLY_A_MEAN)
        return False

    def weighing(self) -> tuple[Weighing | None, str | None]:
        """Returns how to weigh micro-batches unless the trainer is best left to it, and what is then still wrong."""
        kind, whole = self.kind, self.parts[0]
        if not _of_first_rank(self.steps, 0 < abs(self.plain[0].loss) < math.inf):
            return None, f"its loss for three samples is {self.plain[0].loss}, which does not show how to weigh it"
        may_be_divided = self.steps.counts_labels and (self.errors[SUM] < _NEARLY_A_SUM or not self.adds_up)
        if may_be_divided and self._loss_differs(self.stage.rehearse(whole, self.parts[2]).loss):
            # The trainer has divided it by the count of the whole step's labels.
            is_right = math.isclose(self._divisor() * self.steps.ranks, 1)
            return None, None if is_right else "its loss is not divided by the tokens of all ranks and micro-batches"
        if not self.adds_up:
            if not _of_first_rank(self.steps, self._is_a_mean()):
                return None, None
            kind = next(iter(self.errors))
        if kind in (SUM, BY_SAMPLE) or self.steps.counts_labels:
            return Weighing(kind, self._divisor()), None
        first, second = self._terms(kind)
        return Weighing(BY_SAMPLE, self._divisor()), None if first == 2 * second else _MEAN_OVER_TOKENS

    def has_noise(self) -> bool:
        """Numbers from NumPy or `random` are no noise if each batch takes the same ones, as layer drop does."""
        positions = {rehearsal.python_positions for rehearsal in self.plain}
        is_steady = positions == {None} or (len(positions) == 1 and self.adds_up)
        found = not is_steady or any(rehearsal.has_noise for rehearsal in self.plain), positions != {None}
        has_noise, draws_in_python = _of_first_rank(self.steps, found)
        self.run.seeds_python = draws_in_python and not has_noise
        if has_noise:  # A watched step refuses a mask of torch's, and names the module that draws anything else.
            self.stage.rehearse(self.parts[0], self.parts[0], is_watched=True)
        return has_noise

    def other_cause(self) -> str | None:
        if norms := self.plain[0].batch_norms:
            return f"{label(*self.modules[norms[0]])} is a batch norm. Freeze it, or use a norm of one sample"
        if (unlike := self._first_unlike()) is not None:
            return f"padding or other samples reach a sample's values by {label(*self.modules[unlike])}, or before it"
        return None if self.adds_up else _MIXING_LOSS


def _checked(run: Run, steps: Steps) -> Weighing | None:
    stage, found = Stage(run, steps), None
    if steps.ranks == 1 or torch.distributed.get_rank() == 0:
        found = run_under(stage.snapshot, lambda: read_samples(stage))
    if not isinstance(found := _of_first_rank(steps, found), tuple):
        warn_unchecked(run, str(found))
        return None
    samples, noisy = found
    check = _Check(run, steps, samples, stage)
    weighing, weighing_fault = check.weighing()
    if faults := check.faults():
        raise check.refusal(faults)
    if check.has_noise():
        warn_of_layout(run, "its step draws noise, which no key chooses", "noise")
    elif noisy:
        warn_of_layout(run, f"its {noisy} draws noise. Draw that before the run", "noise")
    elif cause := weighing_fault or check.other_cause():
        warn_of_layout(run, cause)
    run.is_checked = True
    return weighing


def check(run: Run, steps: Steps) -> Weighing | None:
    """Gives the run its layout, or raises. Returns how to weigh micro-batches, unless that is left to the trainer."""
    try:
        return _checked(run, steps)
    except (MisfitError, LeftToTorchError, MasklessWarning):
        raise
    except Exception as error:  # A fault of the model's own shows again in the first step.
        run.layout, run.has_met_holes = Layout(), False
        warn_unchecked(run, f"its step fails on a few samples without gradients ({error!r})")
        return None
