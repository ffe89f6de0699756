"""Runs draws of one batch, each of which finds the model and its arguments as they were at first."""

import contextlib
import enum
import hashlib
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from maskless._core.mask import signed
from maskless.torch._keyed.batches import Batch
from maskless.torch._keyed.block import open_block
from maskless.torch._keyed.probing import NOT_PROBED, Probed
from maskless.torch._keyed.records import KeyedBlock
from maskless.torch._probe.restoring import Snapshot
from maskless.torch._probe.rows import rows_of
from maskless.torch._probe.trees import Inputs, copied, rounds_coarsely, with_leaves
from maskless.torch._sampling.footprint import Footprint
from maskless.torch._sampling.prefix import Prefix
from maskless.torch._sampling.selecting import Picked

TOLERANCE = 1e-4
# Under these shares of the difference between two draws, one is rounding: in float32, and in any shorter format.
_ROUNDING_BESIDE_A_MASK, _COARSE_ROUNDING_BESIDE_A_MASK = 1e-3, 0.2


def seed_of_draw(seed: int, draw: int) -> int:
    return int.from_bytes(hashlib.sha256(f"draw {seed} {draw}".encode()).digest()[:8], "little")


class Ids(enum.Enum):
    """Says what the caller is promised."""

    OPTIONAL = enum.auto()  # Masks that cannot follow the ids may go by place.
    GIVEN = enum.auto()  # The masks follow the ids.
    PROVED = enum.auto()  # They do, and a sample has been seen to get the same draws alone.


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

    def run(self, draws: Sequence[int], prefix: Prefix | None = None, footprint: Footprint | None = None) -> Picked:
        """Several draws run under `vmap` with only the seed mapped, so what depends on no mask is computed once."""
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
            return self._mapped_call(torch.tensor(list(map(signed, seeds)), device="cpu"))

    def _mapped_call(self, seeds: Tensor) -> Picked:
        """A Ctrl-C can make `vmap` fail as it ends, which would pass for a model that cannot be mapped."""
        earlier = sys.exception()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # Torch then loops, as we would.
                return torch.vmap(self._call)(seeds)
        except RuntimeError as error:
            if error.__context__ is earlier or not isinstance(error.__context__, KeyboardInterrupt):
                raise
        # Dropping the first one lets the exit that it stopped run now, before the thread is restored.
        raise KeyboardInterrupt

    def on_rows(self, rows: np.ndarray, tokens: int = 0) -> "Sampler":
        width = self.is_real.shape[1] if tokens and self.is_real is not None else -1
        inputs = rows_of(self.inputs, self.found.cut, rows, np.arange(tokens), width)
        return replace(self, inputs=inputs, batch=self.batch and self.batch.subset(rows))

    def rounding(self, own: Tensor, other: Tensor) -> float:
        """Returns the norm up to which a difference from a draw is rounding. `other` is the next draw."""
        is_coarse = any(x.itemsize < 4 for x in self.model.parameters()) or rounds_coarsely([own])
        share = _COARSE_ROUNDING_BESIDE_A_MASK if is_coarse else _ROUNDING_BESIDE_A_MASK
        return share * float((own.float() - other.float()).nan_to_num(0, 0, 0).norm())
