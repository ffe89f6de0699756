"""Finds the layout in which masks follow the samples, or else the site that fits none, and what would cure it."""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any

from maskless.torch._keyed.probing import without_numbers
from maskless.torch._keyed.sites import MisfitError
from maskless.torch._probe.restoring import Changes
from maskless.torch._trainers.comparison import Comparison, of_first_rank
from maskless.torch._trainers.run import RowLayout, Run
from maskless.torch._warnings import label

_MOST_KINDS_OF_SITE = 8


def _layouts(compared: Comparison) -> Iterator[RowLayout]:
    """Yields those that could apply. Where several are right, the first decides the masks."""
    counts = [contents and contents.count for contents in compared.contents]
    has_row_each = counts == [part.samples for part in compared.parts]
    # A later batch of tokens may be packed where these are not.
    countings = [True] if has_row_each or compared.is_packed else [False] if None in counts else [True, False]
    rows = [rows for entry, rows in compared.plain[2].rows_by_entry.items() if entry]
    turns = [size for size in range(1, max(rows, default=1) + 1) if any(not count % size for count in rows)]
    has_folds = bool(compared.run.options) or any(member.may_fold for member in compared.run.probed.values())
    choices = countings, turns or [1], [False, True][: 1 + has_folds], [False, True][: 1 + compared.run.has_met_holes]
    return itertools.starmap(RowLayout, itertools.product(*choices))


def _fault(compared: Comparison, layout: RowLayout, silenced: Collection[int]) -> str | None:
    """Returns the name of the first module whose masks depend on the layout."""
    compared.run.layout = layout
    whole, *parts = rehearsals = compared.rehearsals(silenced)
    order = [module for module in compared.plain[0].counts | whole.counts if module not in silenced]
    unlike = compared.first_unlike()
    comparable = order[: order.index(unlike)] if unlike in order else order
    faulty = {module for rehearsal in rehearsals for module in rehearsal.misfits}
    for matches, part in zip(compared.matches, parts, strict=True):
        faulty.update(module for module in matches.faults(whole.sketches, part.sketches) if module in comparable)
    # Only the loss shows a draw in a method that no hook follows, such as `training_step`.
    if (
        not faulty
        and compared.adds_up
        and compared.tolerance * 10 < compared.errors_of(rehearsals)[compared.kind] < math.inf
    ):
        faulty = set(order) - {place[0] for place in whole.sketches.vectors()}
    first = next((module for module in (*order, *faulty) if module in faulty), None)
    return of_first_rank(compared.steps, None if first is None else compared.modules[first][0])


def settle_layout(compared: Comparison, silenced: Collection[int] = ()) -> list[str]:
    """Leaves the run with a layout that passes, or else returns the first faulty module in each."""
    found = []
    for layout in _layouts(compared):
        if (name := _fault(compared, layout, silenced)) is None:
            return []
        found.append(name)
    return found


def _latest(compared: Comparison, names: list[str]) -> str:
    order = [compared.modules[module][0] for module in compared.plain[0].counts]
    return max(names, key=lambda name: order.index(name) if name in order else -1)


def _cures(compared: Comparison, name: str) -> Iterator[str]:
    """Yields only those with which the check has passed."""
    run = compared.run

    def passes_with(options: dict[str, Any]) -> bool:
        fresh = Run(run.model, run.root, options, run.pad_token)
        return not settle_layout(Comparison(fresh, compared.steps, compared.samples))

    if run.options and passes_with({}):
        yield f"leave out {' and '.join(run.options)}"
    for advice, apply in compared.steps.remedies.items():
        with Changes() as changes:
            apply(changes)
            if passes_with(run.options):
                yield advice
    names = [name]
    for _ in range(_MOST_KINDS_OF_SITE):
        kinds = set(map(without_numbers, names))
        silenced = {module for module, (own, _) in compared.modules.items() if without_numbers(own) in kinds}
        if not (faults := settle_layout(compared, silenced)):
            listed = ", ".join(own or "the model itself" for own in names)
            yield f"set the rate to 0 in {listed}, and in any modules whose names differ only in their numbers"
            return
        names.append(_latest(compared, faults))


def refusal(compared: Comparison, faults: list[str]) -> MisfitError:
    name = _latest(compared, faults)
    module = next(module for own, module in compared.modules.values() if own == name)
    cures = "; or ".join(list(_cures(compared, name))) or "none was found"
    return MisfitError(
        f"the masks of the dropout in {label(name, module)} depend on what else is in the batch, in each layout "
        f"that can be keyed. Cures that pass this check: {cures}"
    )
