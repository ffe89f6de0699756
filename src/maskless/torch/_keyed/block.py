"""Checks the arguments of `keyed`, and opens its block."""

import contextlib
import fnmatch
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from maskless._core.mask import Key, check_int, host_key
from maskless._front.rng import check_rng, key_from
from maskless._front.samples import checked_ids
from maskless.torch._keyed import passes, sites
from maskless.torch._keyed.passes import NO_SAMPLES, UNBATCHED
from maskless.torch._keyed.sites import MARK_ATTRIBUTE, Mark
from maskless.torch._keyed.survey import Survey, survey_of
from maskless.torch._keyed.watch import watch
from maskless.torch._runtime import ambient
from maskless.torch._runtime.checks import check_model
from maskless.torch._runtime.keys import Samples
from maskless.torch._sites.naming import Modules, named_modules

ambient.chooser = sites


def _unbatched_names(patterns: object, modules: Modules, survey: Survey) -> set[str]:
    if isinstance(patterns, str) or not isinstance(patterns, Sequence | set | frozenset):
        raise TypeError(f"unbatched must be a sequence of names, got {patterns!r}")
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"each entry of unbatched must be a name, got {pattern!r}")
        if pattern not in survey.matches:
            names = [name for name, _ in modules.values()]
            forms = pattern, f"*.{pattern}"
            survey.matches[pattern] = {name for name in names for each in forms if fnmatch.fnmatchcase(name, each)}
        if not survey.matches[pattern]:
            raise ValueError(f"each entry of unbatched must name a module of the model, got {pattern!r}")
    return {name for pattern in patterns for name in survey.matches[pattern]}


@contextlib.contextmanager
def _marking(modules: Modules, survey: Survey, block: passes.KeyedBlock) -> Iterator[None]:
    """Marks that compiled code has read stay, since it reads them again when a checkpoint recomputes."""
    earlier = []
    for number, tensor in survey.marks.items():
        attributes = vars(modules[number][1])
        earlier.append((number, attributes, attributes.get(MARK_ATTRIBUTE)))
        attributes[MARK_ATTRIBUTE] = Mark(tensor, block.modules[number][1])
    try:
        yield
    finally:
        for number, attributes, mark in earlier:
            if mark and (not block.has_compiled_sites or passes.blocks_of(number)):
                attributes[MARK_ATTRIBUTE] = mark
            elif not block.has_compiled_sites:
                attributes.pop(MARK_ATTRIBUTE, None)


@contextlib.contextmanager
def keyed(
    model: nn.Module,
    rng: int | Key | torch.Tensor | torch.Generator | np.random.Generator,
    samples: Samples | None = None,
    *,
    batch_axis: int = 0,
    unbatched: Sequence[str] = (),
) -> Iterator[None]:
    """Inside, the masks of a patched model depend only on the key, the site and each sample's id. See docs/samples.md.

    Args:
        model: A patched model, which may be compiled or wrapped for DDP or FSDP.
        rng: An int, a `Key`, a key tensor, or a generator from which one key is drawn.
        samples: One integer id in [0, 2**63) for each sample of the batch. Without ids, the key replays a whole pass.
        batch_axis: Where the batch is in what the model drops. Attention weights always have it first.
        unbatched: The modules whose dropout has no batch axis: names, their last parts, or shell patterns.
    """
    check_model(model)
    if rng is None:
        raise TypeError("rng must be an int, a Key, a generator or an int64 tensor, got None")
    check_rng(rng)
    ids, axis = None if samples is None else checked_ids(samples), check_int("batch_axis", batch_axis, 0, 64)
    modules = named_modules(model)
    survey = survey_of(model, modules)
    without_batch = _unbatched_names(unbatched, modules, survey)
    axes = {
        number: (name, NO_SAMPLES if ids is None else UNBATCHED if name in without_batch else axis)
        for number, (name, _) in modules.items()
    }
    block = passes.KeyedBlock(host_key(key_from(rng)), ids, axes, ids is None or not (axis or without_batch))
    with _marking(modules, survey, block), passes.opened(block), watch(model, modules, survey, block):
        yield
