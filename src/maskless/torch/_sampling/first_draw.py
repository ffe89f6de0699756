"""Makes a batch's first draw, after finding out how the model's masks can follow the ids."""

import contextlib
import functools
from dataclasses import replace

import numpy as np
from torch import Tensor

from maskless.torch._keyed.batches import Batch
from maskless.torch._keyed.probing import Probed, probed
from maskless.torch._keyed.records import Log
from maskless.torch._keyed.sites import MisfitError
from maskless.torch._probe.findings import findings_about
from maskless.torch._probe.restoring import run_apart
from maskless.torch._probe.situation import state_of, summary_of
from maskless.torch._probe.trees import is_close, leaves_of, tensors_of
from maskless.torch._probe.watching import has_memory
from maskless.torch._sampling.footprint import Footprint
from maskless.torch._sampling.prefix import Prefix
from maskless.torch._sampling.sampler import TOLERANCE, Ids, Sampler
from maskless.torch._sampling.selecting import Picked


def _axes_holding(row: int, whole: Tensor, own: Tensor, rounding: float) -> set[int]:
    """Returns the axes of a batch's output that have a sample's own output at this row. A model may squeeze that."""
    parts = {axis: whole.narrow(axis, row, 1).squeeze() for axis in range(min(2, whole.dim()))}
    return {axis for axis, part in parts.items() if is_close(part, own.squeeze(), TOLERANCE, rounding)}


def _axes_as_alone(sampler: Sampler, batch: Batch) -> set[int] | None:
    """Returns the outputs' axes along which a sample gets what it gets alone. None means that this fails."""
    axes = {0, 1}
    with contextlib.suppress(Exception):
        wholes = tensors_of(sampler.run([0]))
        for row in (-1, 0) if sampler.ids is Ids.PROVED else (-1,):
            alone = sampler.on_rows(np.array([row % batch.extent.rows]))
            for whole, own, other in zip(wholes, tensors_of(alone.run([0])), tensors_of(alone.run([1])), strict=True):
                axes &= _axes_holding(row, whole[0], own[0], sampler.rounding(own, other))
        return axes
    return None


def _probe(sampler: Sampler, batch: Batch) -> Probed:
    """Shapes show neither which axis of a square input is the batch, nor whether it is outermost in a fold."""
    model = sampler.model
    guesses = [probed(model, model, sampler.inputs, *batch.extent[:2], axis) for axis in sampler.axes]
    needs_proof = sampler.ids is Ids.PROVED or any(member.may_fold for member in guesses[0].members.values())
    if sampler.ids is Ids.OPTIONAL or batch.extent.rows == 1 or not (needs_proof or len(guesses) > 1):
        return guesses[0]
    verdicts = []
    for guess in guesses:
        axes = run_apart(functools.partial(_axes_as_alone, replace(sampler, found=guess), batch), model)
        if axes == {1}:
            raise MisfitError("the output must have the batch first, got it second. Move it with select")
        if axes:
            return guess
        verdicts.append(axes)
    if needs_proof and verdicts[0] is not None:
        raise MisfitError(
            "a sample gets other draws alone: the model mixes samples, draws noise, "
            "or has the batch inside another axis"
        )
    return guesses[0]


def _watched_draw(sampler: Sampler) -> tuple[Picked, Footprint]:
    footprint = Footprint(sampler.snapshot)
    prefix = Prefix(sampler.model, sampler.droppers) if sampler.droppers else None
    first = sampler.run([0], prefix, footprint)
    holds_no_mask = prefix and sampler.block and prefix.droppers.issuperset(sampler.block.counts)
    sampler.prefix = prefix if holds_no_mask else None
    return first, footprint


def _kinds_of(draws: Log) -> set[object]:
    return {(draw, len(dropped.shape)) for draw, dropped in draws.items()}


def _situation_of(sampler: Sampler, batch: Batch) -> object:
    rows, tokens, _ = batch.extent
    flags = [buffer.item() for buffer in sampler.model.buffers() if has_memory(buffer) and buffer.numel() == 1]
    given = *[summary_of(leaf, rows) for leaf in leaves_of(sampler.inputs)], tokens > 0, sampler.ids, *sampler.axes
    return given, rows > 1, state_of(list(sampler.model.modules()), -1), *flags


def first_draw(sampler: Sampler) -> tuple[Picked, Footprint]:
    """An earlier call's findings are used if the model and the inputs are of the same kind, and it draws alike."""
    if sampler.batch is None:
        return _watched_draw(sampler)
    known, situation = findings_about(sampler.model), _situation_of(sampler, sampler.batch)
    if earlier := known.get(situation):
        sampler.found = earlier
        with contextlib.suppress(MisfitError):
            drawn = _watched_draw(sampler)
            if _kinds_of(getattr(sampler.block, "log", {})) <= _kinds_of(earlier.draws):
                return drawn
    found = _probe(sampler, sampler.batch)
    # An axis that grows with the batch may be folded for a larger input, as Swin's windows are.
    sampler.found = found._replace(members={key: one._replace(may_fold=True) for key, one in found.members.items()})
    known[situation] = sampler.found if found.draws else None
    return _watched_draw(sampler)
