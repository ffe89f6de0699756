"""Counts the samples of each batch where it is collated, and takes a few raw ones without disturbing a loader."""

import copy
import functools
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from maskless.torch._probe.restoring import Changes
from maskless.torch._probe.trees import copied, tensors_of

_CANDIDATES = 12  # The check chooses its samples among this many.


class Counted(NamedTuple):
    """Carries a batch from the collator to the trainer."""

    batch: Any
    # Each row has its share of the samples, since accelerate may join the batches of an iterable and cut them again.
    shares: Tensor


def opened(delivered: Any) -> tuple[Any, int | None]:
    """Returns the batch, and how many samples it was made of if that is known."""
    if isinstance(delivered, Counted):
        return delivered.batch, round(float(delivered.shares.sum()))
    return delivered, None


class Counting:
    """Takes the place of a collator. While it is off, whoever else reads the loader gets plain batches."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.collate: Callable[[list[Any]], Any] = loader.collate_fn
        self.is_on = False
        self.first_samples: list[Any] = []
        # Reading an iterable once more could take samples from the run. A worker has a copy of its own.
        self.keeps_samples = isinstance(loader.dataset, IterableDataset) and not loader.num_workers

    def __call__(self, samples: list[Any]) -> Any:
        if not self.is_on:
            return self.collate(samples)
        if self.keeps_samples:
            self.first_samples += copied(samples[: _CANDIDATES - len(self.first_samples)])
        count, batch = len(samples), self.collate(samples)
        rows = next((len(x) for x in tensors_of(batch) if x.dim() and len(x)), 1)
        return Counted(batch, torch.full((rows,), count / rows, dtype=torch.float32, device="cpu"))

    def candidates(self, dataset: Any) -> list[Callable[[], list[Any]]]:
        """Returns ways to read some samples, from the best. Those of several joined data sets may not collate."""
        if self.keeps_samples:
            return [lambda: self.first_samples]
        if isinstance(dataset, IterableDataset):
            return [lambda: list(itertools.islice(dataset, _CANDIDATES))]

        def read(last: int) -> list[Any]:
            indices = np.linspace(0, min(last, len(dataset) - 1), _CANDIDATES, dtype=int)
            return [dataset[index] for index in np.unique(indices).tolist()]

        return [functools.partial(read, last) for last in (sys.maxsize, _CANDIDATES - 1)]


class CountedLoader:
    """Passes for a loader, and notes the count of each batch that it gives out."""

    def __init__(self, loader: DataLoader[Any], has_new_sampler: bool) -> None:
        # Workers that persist would go on counting for whoever reads the loader next.
        self._loader = copy.copy(loader) if loader.persistent_workers else loader
        self.counting, self.has_new_sampler, self._counts = Counting(loader), has_new_sampler, deque[int | None]()
        self.counting.is_on = True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_ours = name in ("_loader", "_counts", "counting", "has_new_sampler")
        vars(self).update({name: value}) if is_ours else setattr(self._loader, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._loader.__reduce_ex__(protocol)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        with Changes() as changes:
            changes.assign(self._loader, "collate_fn", self.counting)
            return self._plain(iter(self._loader))

    def _plain(self, iterator: Iterator[Any]) -> Iterator[Any]:
        counts = deque[int | None]()
        for batch, count in map(opened, iterator):
            counts.extend([count] * (batch is not None))  # Lightning skips a batch that is None.
            self._counts = counts
            yield batch
        self._counts = counts

    def next_count(self) -> int | None:
        """Returns that of the earliest batch still to be trained on, from the reader that asked last."""
        return self._counts.popleft() if self._counts else None


def collates(loader: object) -> bool:
    return isinstance(loader, DataLoader) and loader.batch_sampler is not None
