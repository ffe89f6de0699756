"""Runs the draws of `sample_outputs`.

The plain way is a loop of keyed passes, each of which finds the model and its arguments as they were at first. There
are two shortcuts. Draws run side by side under `vmap`, with only the seed mapped, so whatever depends on no mask is
computed once for the group. And what comes before the first dropout is kept for later groups. In each call, a shortcut
is taken only after it has reproduced the first draw.
"""

import contextlib
import functools
import gc
import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from maskless._core.mask import signed
from maskless.torch._keyed.batches import Batch
from maskless.torch._keyed.block import open_block
from maskless.torch._keyed.probing import NOT_PROBED, Probed, probed
from maskless.torch._keyed.records import KeyedBlock, Log
from maskless.torch._keyed.sites import MisfitError
from maskless.torch._probe import generators
from maskless.torch._probe.findings import findings_about
from maskless.torch._probe.restoring import Snapshot, run_apart
from maskless.torch._probe.rows import rows_of
from maskless.torch._probe.situation import state_of, summary_of
from maskless.torch._probe.trees import Inputs, copied, is_close, leaves_of, rounds_coarsely, tensors_of
from maskless.torch._probe.watching import has_memory
from maskless.torch._sampling.footprint import Footprint
from maskless.torch._sampling.prefix import Prefix

# The draws of one group may hold this many bytes. On a CPU, larger groups are no faster. The GPU's is a guess.
CPU_BOUND, GPU_BOUND = 64 << 20, 1 << 30
_TOLERANCE = 1e-4
# Under these shares of the difference between two draws, one is rounding: in float32, and in any shorter format.
_ROUNDING_BESIDE_A_MASK, _COARSE_ROUNDING_BESIDE_A_MASK = 1e-3, 0.2
_LEAST_SHARE_OF_A_PREFIX = 0.2  # Keeping less of a pass than this would gain too little to pay for its check.


def seed_of_draw(seed: int, draw: int) -> int:
    return int.from_bytes(hashlib.sha256(f"draw {seed} {draw}".encode()).digest()[:8], "little")


def _kinds_of(draws: Log) -> set[object]:
    return {(draw, len(dropped.shape)) for draw, dropped in draws.items()}


class _Way(NamedTuple):
    group: int = 1
    prefix: Prefix | None = None


@dataclass
class Sampler:
    """Needs an open `monte_carlo` block, and gradients off."""

    model: nn.Module
    inputs: Inputs
    snapshot: Snapshot
    pick: Callable[[object], Tensor]
    key: tuple[int, int] | None  # If this is None, the masks are not keyed.
    batch: Batch | None  # If this is None, they go by place and not by id.
    axes: Sequence[int]  # The batch may lie along these axes of the inputs.
    needs_ids: bool  # The caller has given ids, so the masks must follow them.
    found: Probed = NOT_PROBED
    block: KeyedBlock | None = None  # This is the latest.

    def _call(self, seed: Tensor | None = None) -> Tensor:
        if self.block:
            self.block.mapped_seed = seed
        args, kwargs = copied(self.inputs)
        return self.pick(self.model(*args, **kwargs))

    def _run(self, draws: Sequence[int], prefix: Prefix | None = None, footprint: Footprint | None = None) -> Tensor:
        seeds = [seed_of_draw(self.key[0], draw) for draw in draws] if self.key else []
        with contextlib.ExitStack() as stack:
            stack.callback(self.snapshot.put_back)
            if self.key:
                block = open_block(self.model, (seeds[0], self.key[1]), self.batch, self.found.members)
                self.block = stack.enter_context(block)
                self.block.log = {}
                if prefix:
                    prefix.serve(self.block)
            if len(draws) == 1:
                with footprint or contextlib.nullcontext():
                    out = self._call()
                return out.clone()[None]  # The model may have returned one of its buffers.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # Torch then loops, as we would.
                return torch.vmap(self._call)(torch.tensor(list(map(signed, seeds)), device="cpu"))

    def _axes_as_alone(self, batch: Batch, found: Probed) -> list[int] | None:
        """Returns the output's axes along which the last sample gets what it gets alone. None means that this fails."""
        last = np.array([batch.extent.rows - 1])
        with contextlib.suppress(Exception):
            whole = replace(self, found=found)._run([0])[0]
            alone = replace(self, found=found, inputs=rows_of(self.inputs, found.cut, last), batch=batch.subset(last))
            own, other = (alone._run([draw])[0] for draw in (0, 1))
            is_coarse = any(x.itemsize < 4 for x in self.model.parameters()) or rounds_coarsely([own])
            share = _COARSE_ROUNDING_BESIDE_A_MASK if is_coarse else _ROUNDING_BESIDE_A_MASK
            rounding = share * float((own.float() - other.float()).nan_to_num(0, 0, 0).norm())
            parts = {axis: whole.narrow(axis, -1, 1) for axis in range(min(2, whole.dim()))}
            return [axis for axis, part in parts.items() if is_close(part, own, _TOLERANCE, rounding)]
        return None

    def _probe(self, batch: Batch) -> Probed:
        """Shapes show neither which axis of a square input is the batch, nor whether it is outermost in a fold."""
        guesses = [probed(self.model, self.model, self.inputs, *batch.extent[:2], axis) for axis in self.axes]
        is_folded = any(member.may_fold for member in guesses[0].members.values())
        if not self.needs_ids or batch.extent.rows == 1 or not (is_folded or len(guesses) > 1):
            return guesses[0]
        verdicts = []
        for guess in guesses:
            verdicts.append(axes := run_apart(functools.partial(self._axes_as_alone, batch, guess), self.model))
            if axes == [1]:
                raise MisfitError("the output must have the batch first, got it second. Move it with select")
            if axes:
                return guess
        if is_folded and verdicts[0] is not None:
            raise MisfitError(
                "a sample gets other draws alone: the model mixes samples, or folds them inside another axis"
            )
        return guesses[0]

    def _watched_draw(self) -> tuple[Tensor, Footprint]:
        footprint = Footprint(self.snapshot)
        return self._run([0], footprint=footprint), footprint

    def _first_draw(self) -> tuple[Tensor, Footprint]:
        """An earlier call's findings are used if the model and the inputs are of the same kind, and it draws alike."""
        if self.batch is None:
            return self._watched_draw()
        rows, tokens, _ = self.batch.extent
        flags = [buffer.item() for buffer in self.model.buffers() if has_memory(buffer) and buffer.numel() == 1]
        given = *[summary_of(leaf, rows) for leaf in leaves_of(self.inputs)], tokens > 0, self.needs_ids, *self.axes
        known, situation = (
            findings_about(self.model),
            (given, rows > 1, state_of(list(self.model.modules()), -1), *flags),
        )
        if earlier := known.get(situation):
            self.found = earlier
            with contextlib.suppress(MisfitError):
                drawn = self._watched_draw()
                if _kinds_of(getattr(self.block, "log", {})) <= _kinds_of(earlier.draws):
                    return drawn
        found = self._probe(self.batch)
        # An axis that grows with the batch may be folded for a larger input, as Swin's windows are.
        self.found = found._replace(members={key: one._replace(may_fold=True) for key, one in found.members.items()})
        known[situation] = self.found if found.draws else None
        return self._watched_draw()

    def _shortcuts(self, footprint: Footprint, count: int) -> list[_Way]:
        """Returns those that are worth trying, from the best."""
        if self.block is None or self.block.has_compiled_sites or not footprint.peak or count < 3:
            return []
        for generation in (1, 2):  # A full collection takes 0.2 s once transformers is loaded.
            if footprint.alive:
                gc.collect(generation)
        if footprint.alive:  # A hook keeps something of each draw, which would be of no use to it outside `vmap`.
            return []
        bound = CPU_BOUND if all(x.is_cpu for x in tensors_of(self.inputs)) else GPU_BOUND
        group = max(1, min(count, bound // footprint.peak))
        ways = [_Way(group)] if group > 1 else []
        if footprint.made_before_dropout < _LEAST_SHARE_OF_A_PREFIX * footprint.made:
            return ways
        prefix = Prefix(self.model, set(self.block.counts))
        if group == count:
            return [*ways, _Way(1, prefix)]
        return [_Way(size, prefix) for size in sorted({group, 1}, reverse=True)] + ways

    def _checked(self, way: _Way, first: Tensor, count: int) -> Tensor | None:
        """Returns the draws after the first that were made to check the shortcut, or None if it does not work.

        The first draw is made again last, so it comes after others in its group, or gets a prefix that others computed.
        """
        others = range(1, min(count, way.group * (2 if way.prefix else 1)))
        groups = [others[: way.group], [*others[way.group :], 0]] if way.prefix else [[*others, 0]]
        with contextlib.suppress(Exception):  # A fault of the model's own shows again in the plain loop.
            found = torch.cat([self._run(draws, way.prefix) for draws in groups])
            return found[:-1] if is_close(first, found[-1:], _TOLERANCE) else None
        return None

    def groups(self, count: int) -> Iterator[Tensor]:
        states, way, done = generators.states(), _Way(), 1
        first, footprint = self._first_draw()
        has_noise = self.snapshot.has_drawn() or generators.states() != states
        yield first
        for shortcut in [] if has_noise else self._shortcuts(footprint, count):
            if (found := self._checked(shortcut, first, count)) is not None:
                way, done = shortcut, 1 + len(found)
                yield found
                break
        for start in range(done, count, way.group):
            yield self._run(range(start, min(start + way.group, count)), way.prefix)
