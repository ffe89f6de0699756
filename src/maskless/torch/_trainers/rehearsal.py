"""Runs the user's own step on one batch, at rates of our choosing, and leaves no trace of that."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from maskless._core.mask import Draw
from maskless.torch._internals import BatchNorm
from maskless.torch._keyed import passes, sites
from maskless.torch._keyed.records import Log
from maskless.torch._keyed.sites import MisfitError
from maskless.torch._probe import generators
from maskless.torch._probe.restoring import Changes, Snapshot, run_under
from maskless.torch._probe.trees import copied, rounds_coarsely, tensors_of
from maskless.torch._probe.watching import Call, Watcher
from maskless.torch._runtime import ambient
from maskless.torch._runtime.keys import Chosen
from maskless.torch._trainers.run import Run
from maskless.torch._trainers.sketches import Sketches

_KEY = 0, 0
# Every site drops at this rate, so that a wrong mask stands out from the rounding of bfloat16 however low its own is.
_RATE = 0.3
_MEAN = 1  # Torch's operators have this number for `reduction="mean"`.


@dataclass
class Stepping:
    """Describes a trainer to the check."""

    wrapped: nn.Module  # This holds the model and all its wrappers.
    collate: Callable[[list[Any]], Any]
    candidates: Sequence[Callable[[], list[Any]]]
    # This gives a batch's loss as one whole step on one rank, whose terms are counted in the second batch.
    loss: Callable[[Any, Any], float]
    # This gives its loss as one micro-batch of this run, which is the former over one of the divisors.
    divided_loss: Callable[[Any, Any], float] | None
    divisors: Sequence[float]
    ranks: int
    has_workers: bool
    counts_labels: bool  # The trainer sees all of a step's labels before its first micro-batch.
    state: Sequence[object]  # A step may change these objects, or draw from their generators.
    remedies: Mapping[str, Callable[[Changes], object]] = field(default_factory=dict)


def ignore(*args: object, **kwargs: object) -> None:
    """Takes the place of a method that the check must not reach."""


class Collated(NamedTuple):
    batch: Any
    samples: int


@dataclass
class Rehearsal:
    """Takes the place of `keyed`'s chooser for one step, and holds what that step did."""

    run: Run
    silenced: Collection[int] | None  # These modules drop nothing. None stands for all.
    head: int | None  # This linear layer's output is moved.
    last_linear: int | None = None
    loss: float = 0
    draws: Log = field(default_factory=dict)
    counts: Counter[int] = field(default_factory=Counter)
    sketches: Sketches = field(default_factory=Sketches)
    misfits: list[int] = field(default_factory=list)
    batch_norms: list[int] = field(default_factory=list)
    rows_by_entry: Counter[int] = field(default_factory=Counter)
    rounds_coarsely: bool = False
    has_noise: bool = False
    python_positions: tuple[int, int] | None = None  # This is None if neither generator has moved.

    def __getattr__(self, name: str) -> Any:
        return getattr(sites, name)

    def placed(
        self, shape: Sequence[int], device: torch.device, draw: Draw, rng: Any, inner_axes: int = 0
    ) -> tuple[Draw, Any]:
        module = id(ambient.running.now.module)
        if rng is not None or passes.block_of(module) is not self.run.block:
            return sites.placed(shape, device, draw, rng, inner_axes)
        self.draws[module, self.counts[module]] = sites.dropped_here(shape, draw, inner_axes)
        self.counts[module] += 1
        self.rounds_coarsely |= torch.is_autocast_enabled(device.type)  # A model's own hook runs outside its autocast.
        if self.silenced is not None and module not in self.silenced:
            try:
                return sites.placed(shape, device, draw._replace(p=_RATE, scale=1 / (1 - _RATE)), rng, inner_axes)
            except MisfitError:  # A sharded model would not recover from a pass that stops halfway.
                self.misfits.append(module)
        return draw._replace(p=0.0, scale=1.0), Chosen(_KEY)

    def note_output(self, module: nn.Module, args: object, output: object) -> None:
        self.rounds_coarsely |= rounds_coarsely(tensors_of(output))
        if id(module) in self.counts and passes.block_of(id(module)) is self.run.block:
            self.sketches.add(id(module), output, self.run.real_tokens)

    def tilt(self, linear: nn.Module, args: object, output: Any) -> Any:
        """A new model gives all classes the same loss, which any weighing of them would fit."""
        self.last_linear = id(linear)
        if id(linear) != self.head or type(output) is not torch.Tensor:
            return None
        return output + (2 * torch.cos(2.4 * torch.arange(output.shape[-1], device=output.device))).to(output.dtype)

    def freeze(self, batch_norm: nn.Module, args: object) -> None:
        """It would hide all that comes after it, and refuse a batch of one."""
        if batch_norm.training:
            self.batch_norms.append(id(batch_norm))
            batch_norm.training = False


class _ClassWeights(Watcher):
    """Sees a mean that is divided by its classes' weights, which samples of one class would not show."""

    are_unequal = False

    def run(self, call: Call) -> object:
        if call.name.startswith("nll_loss") and call.arguments["reduction"] == _MEAN:
            self.are_unequal |= (weight := call.arguments["weight"]) is not None and bool(weight.ne(weight[0]).any())
        return call.run()


class Rehearser:
    def __init__(self, run: Run, steps: Stepping) -> None:
        self.run, self.steps = run, steps
        self.head: int | None = None
        self._has_run, self.class_weights = False, _ClassWeights()
        self.snapshot = Snapshot({*steps.wrapped.modules(), *run.model.modules()}, steps.state)

    def collated(self, samples: list[Any]) -> Collated:
        return Collated(run_under(self.snapshot, lambda: self.steps.collate(copied(samples))), len(samples))

    def rehearse(
        self,
        part: Collated,
        whole: Collated,
        first_place: int = 0,
        silenced: Collection[int] | None = None,
        loss: Callable[[Any, Any], float] | None = None,
        is_watched: bool = False,
    ) -> Rehearsal:
        rehearsal = Rehearsal(self.run, silenced, self.head)
        step = functools.partial(loss or self.steps.loss, copied(part.batch), whole.batch)
        run_under(self.snapshot, lambda: self._step(rehearsal, part, first_place, step, is_watched), self._has_run)
        self._has_run = True
        return rehearsal

    def _step(
        self, rehearsal: Rehearsal, part: Collated, first: int, step: Callable[[], float], is_watched: bool
    ) -> None:
        for module in self.run.model.modules():  # The hooks go when the model is put back.
            if isinstance(module, nn.Linear):
                module.register_forward_hook(rehearsal.tilt)
            if isinstance(module, BatchNorm):
                module.register_forward_pre_hook(rehearsal.freeze)
            elif not isinstance(module, torch.jit.ScriptModule | nn.modules.lazy.LazyModuleMixin):
                module.register_forward_hook(rehearsal.note_output)
        contents = self.run.contents_of(*part)
        states, positions = generators.states(), generators.python_positions()
        with (
            Changes() as changes,
            torch.compiler.set_stance("force_eager"),
            self.run.micro_batch(_KEY, first + np.arange(contents.count), contents, is_watched),
            contextlib.nullcontext() if self._has_run else self.class_weights,
        ):
            changes.assign(ambient, "chooser", rehearsal)
            self.run.block.follows_rows = False  # A skipped branch would show only the samples that are kept.
            rehearsal.loss = step()
        rehearsal.rows_by_entry = self.run.rows_by_entry
        if (moved := generators.python_positions()) != positions:
            rehearsal.python_positions = moved
        has_held_noise = rehearsal.python_positions is None and self.snapshot.has_drawn()
        rehearsal.has_noise = has_held_noise or generators.states() != states
