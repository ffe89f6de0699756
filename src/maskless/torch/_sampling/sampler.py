"""Runs the draws of `sample_outputs`.

The plain way is a loop of keyed passes. There are two shortcuts. Draws run side by side under `vmap`, with only the
seed mapped, so whatever depends on no mask is computed once for the group. And what comes before the first dropout is
kept for later groups. A shortcut is taken only after it has reproduced the first draw.
"""

import contextlib
import gc
import hashlib
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from maskless._core.mask import signed
from maskless.torch._internals import is_compiled_module, version_of
from maskless.torch._keyed import generators
from maskless.torch._keyed.batches import Batch
from maskless.torch._keyed.block import open_block
from maskless.torch._keyed.probing import members_from_copies
from maskless.torch._keyed.records import KeyedBlock, Member
from maskless.torch._keyed.survey import survey_of
from maskless.torch._sampling.footprint import Footprint
from maskless.torch._sampling.prefix import Prefix
from maskless.torch._sites.naming import named_modules
from maskless.torch._trees import Inputs, copied, is_close, tensors_of, with_tensors

# The draws of one group may hold this many bytes. On a CPU, larger groups are no faster. The GPU's is a guess.
CPU_BOUND, GPU_BOUND = 64 << 20, 1 << 30
_TOLERANCE = 1e-4


def seed_of_draw(seed: int, draw: int) -> int:
    return int.from_bytes(hashlib.sha256(f"draw {seed} {draw}".encode()).digest()[:8], "little")


class _Way(NamedTuple):
    group: int = 1
    prefix: Prefix | None = None


@dataclass
class _Findings:
    """Holds what a call has found out about a model, for later calls with the same kind of inputs."""

    kind: object
    members: dict[int, Member]
    # Draws side by side have proved right. With inputs of these shapes, each took this many bytes.
    shapes: list[torch.Size] = field(default_factory=list)
    peak: int = 0

    def bytes_for(self, shapes: list[torch.Size]) -> float:
        """Allows for attention, whose memory grows with the square of a length."""
        pairs = [zip(*each, strict=True) for each in zip(shapes, self.shapes, strict=True)]
        growth = max(math.prod(max(1, new / max(1, old)) for new, old in each) for each in pairs)
        return self.peak * growth**2


@dataclass
class Sampler:
    """Needs an open `monte_carlo` block, and gradients off."""

    model: nn.Module
    inputs: Inputs
    input_axis: int
    pick: Callable[[object], Tensor]
    key: tuple[int, int]
    batch: Batch
    count: int

    def _block(self, seed: int) -> contextlib.AbstractContextManager[KeyedBlock]:
        return open_block(self.model, (seed, self.key[1]), self.batch, self._findings.members)

    def call(self) -> Tensor:
        args, kwargs = copied(self.inputs)
        return self.pick(self.model(*args, **kwargs))

    def _run(self, first: int, way: _Way) -> Tensor:
        """Returns the group of draws that starts at `first`."""
        seeds = [seed_of_draw(self.key[0], draw) for draw in range(first, min(first + way.group, self.count))]
        with (
            self._block(seeds[0] if len(seeds) == 1 else self.key[0]) as block,
            way.prefix.replaying() if way.prefix else contextlib.nullcontext(),
        ):
            if len(seeds) == 1:
                return self.call()[None]

            def with_seed(seed: Tensor) -> Tensor:
                block.mapped_seed = seed
                return self.call()

            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # Torch then loops, as we would.
                return torch.vmap(with_seed)(torch.tensor(list(map(signed, seeds)), device="cpu"))

    def _attempt(self, way: _Way) -> Tensor | None:
        """Returns None if the model does not run this way. A fault of its own shows again in the plain loop."""
        try:
            return self._run(0, way)
        except Exception:
            return None

    def _recall(self) -> None:
        survey = survey_of(self.model, named_modules(self.model))
        rates = [each for module in self.model.modules() for each in vars(module).values() if type(each) is float]
        layouts = with_tensors(self.inputs, lambda x: (x.dim(), x.dtype, x.device))
        kind = repr(layouts), self.input_axis, rates
        if not isinstance(findings := survey.findings, _Findings) or findings.kind != kind:
            members = members_from_copies(self.model, self.model, self.inputs, self.batch.extent.rows, self.input_axis)
            # An axis that grows with the batch may be folded for a larger input, as Swin's windows are.
            members = {number: each._replace(may_fold=True) for number, each in members.items()}
            findings = survey.findings = _Findings(kind, members)
        self._findings = findings

    def _state(self) -> tuple[object, ...]:
        buffers = [(id(each), version_of(each)) for each in self.model.buffers()]
        return buffers, generators.states(), generators.python_positions()

    def _first_draw(self, bound: int) -> tuple[Tensor, list[_Way], int]:
        """Returns the draw, the shortcuts that are worth trying, from the best, and the bytes that a draw takes."""
        prefix, before = Prefix(), self._state()
        with self._block(seed_of_draw(self.key[0], 0)) as block, prefix.recording(self.model), Footprint() as footprint:
            first = self.call()
        first = first.clone()[None]
        if block.has_compiled_sites or not footprint.peak or self._state() != before:
            return first, [], 0
        if footprint.alive:
            gc.collect()
        # What the model or a hook keeps of a draw would be of no use to it, outside `vmap`.
        group = 1 if footprint.alive else max(1, min(self.count, bound // footprint.peak))
        # Alone, the prefix must save more than the draw that tries it out.
        is_worth_keeping = footprint.made_before_dropout * (self.count - 1) > footprint.made
        ways = [_Way(1, prefix)] if prefix and is_worth_keeping else []
        if group > 1:
            ways = [_Way(group, prefix), *ways, _Way(group)] if prefix else [_Way(group)]
        return first, ways, footprint.peak

    def _start(self) -> tuple[Tensor, _Way]:
        """Returns the first draws, and the way to the others."""
        self._recall()
        if self.count == 1 or any(map(is_compiled_module, self.model.modules())):
            return self._run(0, _Way()), _Way()
        findings, shapes = self._findings, [each.shape for each in tensors_of(self.inputs)]
        bound = CPU_BOUND if all(each.is_cpu for each in tensors_of(self.inputs)) else GPU_BOUND
        is_one_group = findings.peak and findings.bytes_for(shapes) * self.count <= bound
        if is_one_group and (everything := self._attempt(_Way(self.count))) is not None:
            return everything, _Way()
        findings.peak = 0
        first, ways, peak = self._first_draw(bound)
        for way in ways:
            if (found := self._attempt(way)) is not None and is_close(first, found[:1], _TOLERANCE):
                if way.group > 1:
                    findings.shapes, findings.peak = shapes, peak
                return found, way
        return first, _Way()

    def groups(self) -> Iterator[Tensor]:
        found, way = self._start()
        yield found
        yield from (self._run(first, way) for first in range(len(found), self.count, way.group))
