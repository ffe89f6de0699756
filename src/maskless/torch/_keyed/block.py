"""Opens the block of `keyed`."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import nn

from maskless._core.mask import Key, host_key
from maskless._front.rng import check_rng, key_from
from maskless.torch._keyed import passes, recall, sites
from maskless.torch._keyed.batches import Batch, Integers, checked_batch
from maskless.torch._keyed.options import checked_options, members_of
from maskless.torch._keyed.records import TRACED, KeyedBlock, Members
from maskless.torch._keyed.sites import MARK_ATTRIBUTE, Mark
from maskless.torch._keyed.survey import Survey, survey_of
from maskless.torch._keyed.watch import watch
from maskless.torch._runtime import ambient
from maskless.torch._runtime.checks import check_model
from maskless.torch._runtime.keys import Samples
from maskless.torch._sites.naming import Modules, named_modules

ambient.chooser = sites


@contextlib.contextmanager
def _marking(
    model: nn.Module, modules: Modules, survey: Survey, block: KeyedBlock, needs_extent: bool
) -> Iterator[None]:
    """Marks that compiled code has read stay, since it reads them again when a checkpoint recomputes."""
    outer, traced = TRACED.get(id(model)), id(model) if needs_extent else 0
    if needs_extent:
        TRACED[id(model)] = block.traced
        if outer is None:
            weakref.finalize(model, TRACED.pop, id(model))
    if survey.marks[0] != (traced, members := block.members):
        marks = {
            key: Mark(own, members[key].axis, members[key].may_fold, traced) for key, own in survey.numbers.items()
        }
        survey.marks = (traced, dict(members)), marks
    earlier = []
    for number, mark in survey.marks[1].items():
        attributes = modules[number][1].__dict__
        earlier.append((number, attributes, attributes.get(MARK_ATTRIBUTE)))
        attributes[MARK_ATTRIBUTE] = mark
    try:
        yield
    finally:
        if outer is not None and (not block.has_compiled_sites or passes.block_of(id(model))):
            TRACED[id(model)] = outer
        for number, attributes, old in earlier:
            if old and (not block.has_compiled_sites or passes.block_of(number)):
                attributes[MARK_ATTRIBUTE] = old
            elif not block.has_compiled_sites:
                attributes.pop(MARK_ATTRIBUTE, None)


@contextlib.contextmanager
def open_block(
    model: nn.Module,
    key: tuple[int, int],
    batch: Batch | None,
    probed: Members | None = None,
    is_watched: bool = True,
    **options: object,
) -> Iterator[KeyedBlock]:
    """Does the work of `keyed`. `probed` overrules its `options`. Whoever holds the block can give it another batch."""
    modules = named_modules(model)
    survey = survey_of(model, modules)
    checked = checked_options(modules, survey.matches, **options)
    if survey.members[0] != (chosen := checked if batch else None):
        survey.members = chosen, members_of(modules, chosen)
    block = KeyedBlock(key, survey.members[1] | (probed or {}))
    block.change_batch(batch)
    needs_extent = block.traced.lengths is not None or probed is not None  # Whoever probes also changes the batch.
    with (
        _marking(model, modules, survey, block, needs_extent),
        contextlib.nullcontext() if recall.is_repeating_a_block() else passes.opened(block),
        watch(model, modules, survey, block) if is_watched else contextlib.nullcontext(),
    ):
        yield block


def change_members(block: KeyedBlock, model: nn.Module, members: Members) -> None:
    """Says anew where some modules of an open block have the batch."""
    block.members.update(members)
    for module in model.modules():
        if id(module) in members and (mark := vars(module).get(MARK_ATTRIBUTE)):
            vars(module)[MARK_ATTRIBUTE] = mark._replace(
                axis=members[id(module)].axis, may_fold=members[id(module)].may_fold
            )


def checked_key(rng: object) -> tuple[int, int]:
    if rng is None:
        raise TypeError("rng must be an int, a Key, a generator or an int64 tensor, got None")
    check_rng(rng)
    return host_key(key_from(rng))


@contextlib.contextmanager
def keyed(
    model: nn.Module,
    rng: int | Key | torch.Tensor | torch.Generator | np.random.Generator,
    samples: Samples | Integers | None = None,
    *,
    positions: Integers | None = None,
    folded: bool | Sequence[str] = False,
    batch_axis: int | Mapping[str, int] = 0,
    unbatched: Sequence[str] = (),
) -> Iterator[None]:
    """Inside, the masks of a patched model depend only on the key, the site and each sample's id. See docs/samples.md.

    Args:
        model: A patched model, which may be compiled or wrapped for DDP or FSDP.
        rng: An int, a `Key`, a key tensor, or a generator from which one key is drawn.
        samples: One integer id in [0, 2**63) for each sample of the batch, or for each token of a packed one. Without
            ids, the key replays a whole pass.
        positions: Each token's place in its own sample, as (batch, tokens). Padding may have any.
        folded: Whether the batch axis may be the batch times something else, or the modules where it may.
        batch_axis: Where the batch is in what the model drops, or a mapping from modules to that. Attention weights
            always have it first.
        unbatched: The modules whose dropout has no batch axis: names, their last parts, or shell patterns.
    """
    check_model(model)
    batch = checked_batch(samples, positions)
    with open_block(model, checked_key(rng), batch, folded=folded, batch_axis=batch_axis, unbatched=unbatched) as block:
        yield
    if batch and batch.extent.tokens and block.tokenless_shape and not block.with_tokens:
        raise ValueError(
            f"positions must have a column for each token of what the model drops, such as {block.tokenless_shape}, "
            f"got shape {batch.extent[:2]}"
        )
