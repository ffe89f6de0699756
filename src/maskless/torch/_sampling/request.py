"""Checks what `sample_outputs` and `sample_batches` are both asked for, and makes the draws of one batch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from maskless._core.mask import check_int
from maskless.torch._keyed import passes
from maskless.torch._keyed.batches import Batch
from maskless.torch._keyed.block import checked_key
from maskless.torch._keyed.features import Contents, contents_of, features_of_call
from maskless.torch._keyed.placing import OPTIONS_OF_KEYED
from maskless.torch._keyed.probing import NOT_PROBED
from maskless.torch._keyed.records import LeftToTorchError
from maskless.torch._keyed.sites import MisfitError
from maskless.torch._probe.restoring import GENERATORS, Changes, Snapshot, without_gradients
from maskless.torch._probe.trees import Inputs, leaves_of
from maskless.torch._runtime.checks import check_model
from maskless.torch._runtime.keys import Rng, draw_key
from maskless.torch._sampling.block import TURN, turn_dropout_on
from maskless.torch._sampling.sampler import Ids, Sampler
from maskless.torch._sampling.selecting import Picked, Select, collected, pick
from maskless.torch._sampling.shortcuts import groups_of_draws
from maskless.torch._sites.leftovers import named_by
from maskless.torch._sites.naming import named_modules

_SECONDS_BEFORE_A_BAR = 2


class Advice(NamedTuple):
    """Says how to call again, where the masks cannot follow the ids and where they cannot follow the key."""

    without_ids: str
    without_key: str


def progress_bar(progress: object, **options: Any) -> Any:
    from tqdm.auto import tqdm  # Nothing else needs it, and in a notebook it loads the widgets.

    if not isinstance(progress, bool):
        raise TypeError(f"progress must be True or False, got {progress!r}")
    return tqdm(leave=False, delay=_SECONDS_BEFORE_A_BAR, disable=not progress, **options)


@dataclass
class SamplingRequest:
    model: nn.Module
    draws: int
    rng: Rng
    select: Select
    rate: float | None
    only: Sequence[str]
    advice: Advice
    droppers: set[int] | None = None  # See `Sampler`.

    def __post_init__(self) -> None:
        check_model(self.model)
        self.draws = check_int("draws", self.draws, 1, 2**32)
        if not (self.select is None or callable(self.select) or type(self.select) in (str, int, tuple)):
            raise TypeError(f"select must be a name, an index, a tuple of those or a function, got {self.select!r}")
        on_cpu = torch.empty(0, device="cpu")
        self.key = draw_key(None, on_cpu, plain=True) if self.rng is None else checked_key(self.rng)

    def contents_of(self, inputs: Inputs) -> Contents | None:
        innermost = dict(named_modules(self.model).values())[""]
        return contents_of(features_of_call(innermost, *inputs))

    def draws_of(
        self,
        inputs: Inputs,
        contents: Contents | None,
        batch: Batch | None,
        axes: Sequence[int],
        ids: Ids,
        advance: Callable[[int], object] = int,
    ) -> Picked:
        """The batch may lie along any of these axes of the inputs. `advance` is told of each group's size."""
        rows = None if batch is None or ids is Ids.OPTIONAL else batch.extent.rows
        is_real = None if contents is None else contents.is_real
        with TURN, Changes() as changes, changes:
            passes.set_aside(changes)
            without_gradients(changes)
            turn_dropout_on(changes, self.model, self.rate, self.only)
            objects = [leaf for leaf in leaves_of(inputs) if not isinstance(leaf, Tensor)]
            snapshot = Snapshot(self.model.modules(), objects + named_by(self.model.modules(), GENERATORS))
            changes.append(snapshot.put_back)
            picker = functools.partial(pick, select=self.select)
            sampler = Sampler(self.model, inputs, snapshot, picker, self.key, batch, axes, ids, is_real, self.droppers)
            while True:  # Each error that the caller's arguments allow for takes away its own cause.
                try:
                    return collected(groups_of_draws(sampler, self.draws), self.draws, rows, advance)
                except MisfitError as error:
                    if ids is not Ids.OPTIONAL or sampler.batch is None:
                        reason = str(error).removesuffix(OPTIONS_OF_KEYED)
                        raise ValueError(f"{reason}. {self.advice.without_ids}") from None
                    sampler = replace(sampler, batch=None, found=NOT_PROBED)
                except LeftToTorchError as error:
                    if self.rng is not None or ids is not Ids.OPTIONAL or sampler.key is None:
                        error.add_note(self.advice.without_key)
                        raise
                    sampler = replace(sampler, key=None, batch=None, block=None)
