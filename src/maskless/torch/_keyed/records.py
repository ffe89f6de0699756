"""Holds what one `with keyed` was given, and gives each of its draws a key."""

import functools
import hashlib
import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskless.torch._keyed.batches import Batch, Extent
from maskless.torch._keyed.placing import Dropped
from maskless.torch._probe import generators
from maskless.torch._runtime.ambient import running


class LeftToTorchError(RuntimeError):
    """Says that torch draws a mask, which no key can choose."""


class Member(NamedTuple):
    """Says what a block knows of one module, or of one of its draws."""

    name: str
    axis: int
    may_fold: bool = False
    token_axes: tuple[int, ...] | None = None  # If running has shown them, only these axes change with the tokens.
    is_by_view: bool = False  # A folded axis holds the batch several times, and not each sample's rows in turn.


# The keys are modules' ids. An id with a count stands for one draw of that module.
Members = dict[Any, Member]
Log = dict[tuple[int, int], Dropped]


class Site(NamedTuple):
    """Records one draw of a pass."""

    module: int  # This is the module's id.
    member: Member
    key: tuple[int, int] | None = None
    batch: Batch | None = None
    block: int | None = None  # This is the number of its `KeyedBlock`.
    stamp: int | None = None


class TracedExtent:
    """Shows a batch's extent to compiled code. Its lengths are an empty tensor's, which Dynamo can make symbolic."""

    lengths: Tensor | None = None
    has_tokens = is_packed = False

    def read(self) -> Extent | None:
        if self.lengths is None:
            return None
        return Extent(self.lengths.shape[0], self.lengths.shape[1] if self.has_tokens else 0, self.is_packed)


# This holds each model's latest extent, by the model's id. Dynamo makes no length symbolic that a module leads it to.
TRACED: dict[int, TracedExtent] = {}


@functools.lru_cache(maxsize=4096)  # Keys that count the steps differ only in their seeds.
def _stream_of(stream: int, count: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{stream} {count} {name}".encode()).digest()[:8], "little")


@dataclass(eq=False)
class KeyedBlock:
    key: tuple[int, int]
    members: Members
    batch: Batch | None = None
    follows_rows: bool = True  # This turns false if there are ids, but not one for each index of every site's axis 0.
    traced: TracedExtent = field(default_factory=TracedExtent)
    states: generators.States = field(default_factory=dict)  # The generators stand here unless others have drawn.
    counts: Counter[int] = field(default_factory=Counter)
    tables: list[Tensor] = field(default_factory=list)
    has_compiled_sites: bool = False
    has_unkeyed_sites: bool = False  # Those are other models' sites, which draw their keys from the generators.
    has_cpu_noise: bool = False
    seeds_python: bool = False  # NumPy's generator and that of `random` follow the key, so they draw no noise.
    # This has the axis at which a module first dropped the tokens, by the module's id and the tensor's rank.
    with_tokens: dict[tuple[int, int], int] = field(default_factory=dict)
    tokenless_shape: tuple[int, ...] = ()  # A site dropped a tensor of this shape, in which it found no tokens.
    mapped_seed: Tensor | None = None  # Under a `vmap` of our own, this takes the place of the key's seed.
    log: Log | None = None  # Unless this is None, it gets each draw's tensor.
    number: int = field(default_factory=itertools.count().__next__)

    def change_batch(self, batch: Batch | None) -> None:
        self.batch, self.traced.lengths = batch, None
        if batch is None:
            return
        _, axes, folds, *_ = zip(*self.members.values(), strict=True)
        self.follows_rows &= not (batch.extent.is_packed or any(axes) or any(folds))
        if batch.extent.tokens or any(folds):
            rows, tokens, self.traced.is_packed = batch.extent
            self.traced.lengths, self.traced.has_tokens = torch.empty(rows, tokens, 0, device="cpu"), tokens > 0

    def next_site(self, module: int) -> Site:
        count, (seed, stream) = self.counts.get(module, 0), self.key
        member, self.counts[module] = self.members.get((module, count)) or self.members[module], count + 1
        batch, kept = self.batch, running.now.rows
        if batch is not None and kept is not None and kept.batch == batch.extent.rows:
            batch = kept.subsets.get(batch) or kept.subsets.setdefault(batch, batch.subset(kept.rows))
        return Site(module, member, (seed, _stream_of(stream, count, member.name)), batch, self.number)
