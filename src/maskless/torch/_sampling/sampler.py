"""Runs the draws of one batch.

The plain way is a loop of keyed passes, each of which finds the model and its arguments as they were at first. There
are three shortcuts. Draws run side by side under `vmap`, with only the seed mapped, so whatever depends on no mask is
computed once for the group. What comes before the first dropout is kept for later groups. And rows of like length run
together, without their padding. In each call, a shortcut is taken only after it has reproduced the first draw.
"""

import contextlib
import enum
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
from maskless.torch._probe.rows import rows_of, selected
from maskless.torch._probe.situation import state_of, summary_of
from maskless.torch._probe.trees import Inputs, copied, is_close, leaves_of, rounds_coarsely, tensors_of, with_leaves
from maskless.torch._probe.watching import has_memory
from maskless.torch._sampling.footprint import Footprint
from maskless.torch._sampling.lengths import LikeRows, joined, parts_of
from maskless.torch._sampling.prefix import Prefix
from maskless.torch._sampling.selecting import Picked

# The draws of one group may hold this many bytes. On a CPU, larger groups are no faster. The GPU's is a guess.
CPU_BOUND, GPU_BOUND = 64 << 20, 1 << 30
_TOLERANCE = 1e-4
# Under these shares of the difference between two draws, one is rounding: in float32, and in any shorter format.
_ROUNDING_BESIDE_A_MASK, _COARSE_ROUNDING_BESIDE_A_MASK = 1e-3, 0.2
_LEAST_SHARE_TO_SPARE = 0.2  # Sparing less of a pass than this would gain too little to pay for its check.
# A pass over one more part costs about 10 ms of Python. In MiniLM, tensors of this many bytes take 40 ms to compute.
LEAST_SAVED_BY_A_PART = 32 << 20


def seed_of_draw(seed: int, draw: int) -> int:
    return int.from_bytes(hashlib.sha256(f"draw {seed} {draw}".encode()).digest()[:8], "little")


def _kinds_of(draws: Log) -> set[object]:
    return {(draw, len(dropped.shape)) for draw, dropped in draws.items()}


def _are_close(expected: Picked, found: Picked) -> bool:
    return all(is_close(*pair, _TOLERANCE) for pair in zip(tensors_of(expected), tensors_of(found), strict=True))


def _rounding(own: Tensor, other: Tensor, is_coarse: bool) -> float:
    """Returns the norm up to which a difference from a draw is rounding. `other` is the next draw."""
    share = _COARSE_ROUNDING_BESIDE_A_MASK if is_coarse or rounds_coarsely([own]) else _ROUNDING_BESIDE_A_MASK
    return share * float((own.float() - other.float()).nan_to_num(0, 0, 0).norm())


def _axes_holding(row: int, is_coarse: bool, whole: Tensor, own: Tensor, other: Tensor) -> set[int]:
    """Returns the axes of a batch's output that have a sample's own output at this row. A model may squeeze that."""
    parts = {axis: whole.narrow(axis, row, 1).squeeze() for axis in range(min(2, whole.dim()))}
    rounding = _rounding(own, other, is_coarse)
    return {axis for axis, part in parts.items() if is_close(part, own.squeeze(), _TOLERANCE, rounding)}


def _shows_no_change(is_coarse: bool, first: Tensor, again: Tensor, other: Tensor) -> bool:
    """Large constants would hide a change from a share of the norm, and an `argmax` can agree by chance."""
    rounding = _rounding(first, other, is_coarse)
    return first.is_floating_point() and rounding > 0 and float((first - again).nan_to_num(0, 0, 0).norm()) <= rounding


class Ids(enum.Enum):
    """Says what the caller is promised."""

    OPTIONAL = enum.auto()  # Masks that cannot follow the ids may go by place.
    GIVEN = enum.auto()  # The masks follow the ids.
    PROVED = enum.auto()  # They do, and a sample has been seen to get the same draws alone.


class _Way(NamedTuple):
    group: int = 1
    prefix: Prefix | None = None
    parts: Sequence[LikeRows] = ()


@dataclass
class Sampler:
    """Needs an open `monte_carlo` block, and gradients off."""

    model: nn.Module
    inputs: Inputs
    snapshot: Snapshot
    pick: Callable[[object], Picked]
    key: tuple[int, int] | None  # If this is None, the masks are not keyed.
    batch: Batch | None  # If this is None, they go by place and not by id.
    axes: Sequence[int]  # The batch may lie along these axes of the inputs.
    ids: Ids
    is_real: np.ndarray | None  # This marks the tokens that are not padding.
    droppers: set[int] | None  # A pool's batches share this: the modules that dropped when a prefix passed its check.
    found: Probed = NOT_PROBED
    block: KeyedBlock | None = None  # This is the latest.
    prefix: Prefix | None = None  # The first draw has computed this.

    def _call(self, seed: Tensor | None = None) -> Picked:
        if self.block:
            self.block.mapped_seed = seed
        args, kwargs = copied(self.inputs)
        return self.pick(self.model(*args, **kwargs))

    def _run(self, draws: Sequence[int], prefix: Prefix | None = None, footprint: Footprint | None = None) -> Picked:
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
                # The model may have returned one of its buffers.
                return with_leaves(out, lambda part: part.clone()[None])
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # Torch then loops, as we would.
                return torch.vmap(self._call)(torch.tensor(list(map(signed, seeds)), device="cpu"))

    def _on_rows(self, rows: np.ndarray, tokens: int = 0) -> "Sampler":
        width = self.is_real.shape[1] if tokens and self.is_real is not None else -1
        inputs = rows_of(self.inputs, self.found.cut, rows, np.arange(tokens), width)
        return replace(self, inputs=inputs, batch=self.batch and self.batch.subset(rows))

    def _run_by(self, way: _Way, draws: Sequence[int]) -> Picked:
        if way.parts:
            return joined(way.parts, [self._on_rows(*part)._run(draws) for part in way.parts])
        return self._run(draws, way.prefix)

    def _is_coarse(self) -> bool:
        return any(x.itemsize < 4 for x in self.model.parameters())

    def _axes_as_alone(self, batch: Batch, found: Probed) -> set[int] | None:
        """Returns the outputs' axes along which a sample gets what it gets alone. None means that this fails."""
        sampler, axes = replace(self, found=found), {0, 1}
        with contextlib.suppress(Exception):
            whole = tensors_of(sampler._run([0]))
            for row in (-1, 0) if self.ids is Ids.PROVED else (-1,):
                alone = sampler._on_rows(np.array([row % batch.extent.rows]))
                for parts in zip(whole, tensors_of(alone._run([0])), tensors_of(alone._run([1])), strict=True):
                    axes &= _axes_holding(row, self._is_coarse(), *(part[0] for part in parts))
            return axes
        return None

    def _probe(self, batch: Batch) -> Probed:
        """Shapes show neither which axis of a square input is the batch, nor whether it is outermost in a fold."""
        guesses = [probed(self.model, self.model, self.inputs, *batch.extent[:2], axis) for axis in self.axes]
        needs_proof = self.ids is Ids.PROVED or any(member.may_fold for member in guesses[0].members.values())
        if self.ids is Ids.OPTIONAL or batch.extent.rows == 1 or not (needs_proof or len(guesses) > 1):
            return guesses[0]
        verdicts = []
        for guess in guesses:
            verdicts.append(axes := run_apart(functools.partial(self._axes_as_alone, batch, guess), self.model))
            if axes == {1}:
                raise MisfitError("the output must have the batch first, got it second. Move it with select")
            if axes:
                return guess
        if needs_proof and verdicts[0] is not None:
            raise MisfitError(
                "a sample gets other draws alone: the model mixes samples, draws noise, "
                "or has the batch inside another axis"
            )
        return guesses[0]

    def _watched_draw(self) -> tuple[Picked, Footprint]:
        footprint = Footprint(self.snapshot)
        self.prefix = Prefix(self.model, self.droppers) if self.droppers else None
        first = self._run([0], self.prefix, footprint)
        if self.prefix and not (self.block and self.prefix.droppers.issuperset(self.block.counts)):  # It holds a mask.
            self.prefix = None
        return first, footprint

    def _first_draw(self) -> tuple[Picked, Footprint]:
        """An earlier call's findings are used if the model and the inputs are of the same kind, and it draws alike."""
        if self.batch is None:
            return self._watched_draw()
        rows, tokens, _ = self.batch.extent
        flags = [buffer.item() for buffer in self.model.buffers() if has_memory(buffer) and buffer.numel() == 1]
        given = *[summary_of(leaf, rows) for leaf in leaves_of(self.inputs)], tokens > 0, self.ids, *self.axes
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

    def _parts(self, first: Picked, work: int) -> list[LikeRows]:
        """Returns the batch's parts by length, if they spare enough work and the shortest one gets its own outputs."""
        if self.is_real is None or self.batch is None or self.batch.runs is not None or not self.found.cut:
            return []
        parts = parts_of(self.is_real)
        saved = work * (1 - sum(part.size for part in parts) / self.is_real.size)
        if saved < max(_LEAST_SHARE_TO_SPARE * work, LEAST_SAVED_BY_A_PART * len(parts)):
            return []
        with contextlib.suppress(Exception):  # An output for each token fails here, as does a model that reads padding.
            expected = with_leaves(first, lambda whole: selected(whole, 1, parts[-1].rows))
            return parts if _are_close(expected, self._on_rows(*parts[-1])._run([0])) else []
        return []

    def _shortcuts(self, first: Picked, footprint: Footprint, count: int) -> list[_Way]:
        """Returns those that are worth trying, from the best."""
        if self.block is None or self.block.has_compiled_sites or not footprint.peak or count < 3:
            return []
        for generation in (1, 2):  # A full collection takes 0.2 s once transformers is loaded.
            if footprint.alive:
                gc.collect(generation)
        if footprint.alive:  # A hook keeps something of each draw, which would be of no use to it outside `vmap`.
            return []
        is_on_cpu = all(x.is_cpu for x in tensors_of(self.inputs))
        fitting = (CPU_BOUND if is_on_cpu else GPU_BOUND) / footprint.peak
        group = max(1, min(count, int(fitting)))
        ways = [_Way(group)] if group > 1 else []
        if footprint.made_before_dropout >= _LEAST_SHARE_TO_SPARE * footprint.made:
            prefix = self.prefix or Prefix(self.model, set(self.block.counts))
            if group == count and self.droppers is None:  # Neither a later group nor a later batch would gain.
                return [*ways, _Way(1, prefix)]
            return [_Way(size, prefix) for size in sorted({group, 1}, reverse=True)] + ways
        if is_on_cpu and self.is_real is not None and (parts := self._parts(first, footprint.made * count)):
            group = max(1, min(count, int(fitting * self.is_real.size / max(part.size for part in parts))))
            return [_Way(size, parts=parts) for size in sorted({group, 1}, reverse=True)] + ways
        return ways

    def _checked(self, way: _Way, first: Picked, count: int) -> list[Picked] | None:
        """Returns the groups of later draws that were made to check the shortcut, or None if it does not work.

        The first draw is made again last, so it comes after others in its group, or gets a prefix that others computed.
        """
        has_two_groups = way.prefix or way.group == 1
        others = range(1, min(count, way.group * (2 if has_two_groups else 1)))
        groups = [others[: way.group], [*others[way.group :], 0]] if has_two_groups else [[*others, 0]]
        with contextlib.suppress(Exception):  # A fault of the model's own shows again in the plain loop.
            *found, last = [self._run_by(way, draws) for draws in groups]
            again = with_leaves(last, lambda part: part[-1:])
            found.append(with_leaves(last, lambda part: part[:-1]))
            runs = zip(*map(tensors_of, (first, again, found[0])), strict=True)
            is_unchanged = (_shows_no_change(self._is_coarse(), *(part[0] for part in parts)) for parts in runs)
            if _are_close(first, again) and (not way.parts or all(is_unchanged)):
                return found
        return None

    def groups(self, count: int) -> Iterator[Picked]:
        states, way, done = generators.states(), _Way(), 1
        first, footprint = self._first_draw()
        has_noise = self.snapshot.has_drawn() or generators.states() != states
        yield first
        for shortcut in [] if has_noise else self._shortcuts(first, footprint, count):
            if (found := self._checked(shortcut, first, count)) is not None:
                way, done = shortcut, 1 + sum(len(tensors_of(group)[0]) for group in found)
                if way.prefix and self.droppers is not None:
                    self.droppers.update(way.prefix.droppers)
                yield from found
                break
        for start in range(done, count, way.group):
            yield self._run_by(way, range(start, min(start + way.group, count)))
