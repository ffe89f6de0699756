"""Steps three samples together, and as two and one, with nothing dropped.

All ranks make the same calls on the first rank's samples and follow its verdicts, as a step may wait for the others.
"""

import math
from collections.abc import Collection
from typing import Any, TypeVar

import torch

from maskless.torch._keyed.features import contents_of
from maskless.torch._keyed.probing import members_by_batch
from maskless.torch._probe.trees import ROUNDING_OF_16_BITS
from maskless.torch._sites.naming import named_modules
from maskless.torch._trainers import losses
from maskless.torch._trainers.rehearsal import Rehearsal, Rehearser, Stepping
from maskless.torch._trainers.run import RowLayout, Run
from maskless.torch._trainers.sketches import Matches

_Value = TypeVar("_Value")
_VECTOR_TOLERANCE, _LOSS_TOLERANCE, _COARSE_LOSS_TOLERANCE = 1e-3, 2e-5, 1e-2


def of_first_rank(steps: Stepping, value: _Value) -> _Value:
    holder = [value]
    if steps.ranks > 1:
        torch.distributed.broadcast_object_list(holder, 0)
    return holder[0]


class Comparison:
    def __init__(self, run: Run, steps: Stepping, samples: list[Any], rehearser: Rehearser | None = None) -> None:
        self.run, self.steps, self.samples, self.rehearser = run, steps, samples, rehearser or Rehearser(run, steps)
        self.modules = named_modules(run.model)
        self.parts = [self.rehearser.collated(chosen) for chosen in (samples, samples[:2], samples[2:])]
        self.contents = [contents_of(part.batch, run.pad_token) for part in self.parts]
        self.is_packed = any(contents and contents.is_packed for contents in self.contents)
        run.layout = RowLayout(closes_holes=True)
        run.has_met_holes = any(contents and contents.has_holes for contents in self.contents)
        self.rehearser.head = self.rehearser.rehearse(self.parts[2], self.parts[0]).last_linear
        self.plain = self.rehearsals(None)
        self.is_coarse = is_coarse = of_first_rank(steps, self.plain[0].rounds_coarsely)
        self.tolerance = _COARSE_LOSS_TOLERANCE if is_coarse else _LOSS_TOLERANCE
        vector_tolerance = ROUNDING_OF_16_BITS if is_coarse else _VECTOR_TOLERANCE
        self.matches = [Matches(self.plain[0].sketches, part.sketches, vector_tolerance) for part in self.plain[1:]]
        self.errors = of_first_rank(steps, self.errors_of(self.plain))
        self.kind = min(self.errors, key=self.errors.__getitem__)
        self.adds_up = self.errors[self.kind] <= self.tolerance
        self._find_other_sites()

    def rehearsals(self, silenced: Collection[int] | None) -> list[Rehearsal]:
        firsts = 0, 0, self.run.contents_of(*self.parts[1]).count
        runs = zip(self.parts, firsts, strict=True)
        return [self.rehearser.rehearse(part, self.parts[0], first, silenced) for part, first in runs]

    def terms(self, kind: str) -> list[int]:
        return [losses.terms_of(kind, *part) for part in self.parts[1:]]

    def errors_of(self, rehearsals: list[Rehearsal]) -> dict[str, float]:
        whole, *parts = (rehearsal.loss for rehearsal in rehearsals)
        kinds = losses.kinds_for(self.parts[0].batch)
        errors = {kind: losses.error_of(kind, whole, parts, self.terms(kind)) for kind in kinds}
        return {kind: math.inf if math.isnan(error) else error for kind, error in errors.items()}

    def _find_other_sites(self) -> None:
        """Copies of one sample show where the sites outside a library's model have the batch."""
        if self.run.options or self.is_packed or all(module in self.run.probed for module in self.plain[0].counts):
            return
        copies = [self.rehearser.collated(self.samples[2:] * count) for count in (2, 3)]
        few, more = (self.rehearser.rehearse(part, part).draws for part in copies)
        self.run.probed = members_by_batch(self.modules, few, more, 2) | self.run.probed

    def first_unlike(self) -> int | None:
        """Returns the first module whose output depends on the batch though nothing is dropped."""
        unlike = {module for matches in self.matches for module in matches.unlike}
        is_harmless = self.adds_up and not self.is_coarse  # A loss that agrees closely has not been touched by it.
        return next((module for module in self.plain[0].counts if module in unlike and not is_harmless), None)
