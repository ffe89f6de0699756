"""Checks the ids and positions that `keyed` is given, and holds them."""

import functools
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from maskless._front.samples import checked_ids

Integers = Tensor | np.ndarray | list[list[int]]


class Extent(NamedTuple):
    """Holds all of a batch that decides which of a site's axes are its samples and its tokens."""

    rows: int
    tokens: int  # It is 0 unless masks go by token.
    is_packed: bool  # Some row holds more than one id.


class _Runs(NamedTuple):
    """Holds stretches of one sample's consecutive tokens. The last 1024 batches are kept, so they should be small."""

    lengths: np.ndarray
    ids: np.ndarray
    shifts: np.ndarray  # A shift is a token's position less its column.


@dataclass(eq=False)
class Batch:
    extent: Extent
    ids: np.ndarray  # Each row has one, which is that of its longest run.
    shifts: np.ndarray | None = None  # Each row has one, likewise.
    runs: _Runs | None = None
    has_gaps: bool = False  # Some sample's tokens are not next to one another.
    # The sites that place the batch alike share a table. An open block, and autograd, keep those alive.
    tables: weakref.WeakValueDictionary[object, Tensor] = field(default_factory=weakref.WeakValueDictionary)

    @functools.cached_property
    def last_position(self) -> int:
        assert self.runs is not None
        columns = (self.runs.lengths.cumsum() - 1) % self.extent.tokens
        return int((self.runs.shifts + columns).max(initial=0))

    @functools.cached_property
    def is_padded_on_the_left(self) -> bool:
        return self.shifts is not None and not self.extent.is_packed and bool((self.shifts < 0).any())

    def by_token(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each token's id and shift."""
        assert self.runs is not None
        ids, shifts = (np.repeat(each, self.runs.lengths).reshape(self.extent[:2]) for each in self.runs[1:])
        return ids, shifts

    def subset(self, rows: np.ndarray) -> "Batch":
        if self.runs is None:
            return batch_of_rows(self.ids[rows])
        ids, shifts = self.by_token()
        return batch_of_tokens(ids[rows], shifts[rows] + np.arange(self.extent.tokens))


def batch_of_rows(ids: np.ndarray) -> Batch:
    return Batch(Extent(len(ids), 0, False), ids)


def _changes(matrix: np.ndarray) -> np.ndarray:
    """Marks the first column, and each at which the value changes."""
    flat, marks = matrix.reshape(-1), np.empty(matrix.shape, bool)
    np.not_equal(flat[1:], flat[:-1], out=marks.reshape(-1)[1:])
    marks[:, 0] = True
    return marks


def positions_in_runs(ids: np.ndarray) -> np.ndarray:
    """Counts from 0 wherever the id changes."""
    starts = np.flatnonzero(_changes(ids))
    positions = np.arange(ids.size)
    positions -= np.repeat(starts, np.diff(starts, append=ids.size))
    return positions.reshape(ids.shape)


def batch_of_tokens(ids: np.ndarray, positions: np.ndarray) -> Batch:
    """`ids` has a column for each of the positions', or only one."""
    rows, tokens = positions.shape
    new_ids = _changes(ids)
    marks = _changes(positions - np.arange(tokens))
    marks[:, : ids.shape[1]] |= new_ids
    starts = np.flatnonzero(marks)
    (row, column), first = np.divmod(starts, tokens), positions.take(starts)
    runs = _Runs(np.diff(starts, append=marks.size), ids.take(starts if ids.shape[1] > 1 else row), first - column)
    order = np.lexsort((first < 0, first != 0, -runs.lengths, row))
    longest = order[np.searchsorted(row[order], np.arange(rows))]
    # Libraries give padding the position 0 or 1, a negative one, or that of the token before it.
    is_real = (first + runs.lengths > 0) & ((runs.lengths > 1) | ((first > 1) & (first != positions.take(starts - 1))))
    has_gaps = len(set(zip(row[is_real].tolist(), runs.ids[is_real].tolist(), strict=True))) < is_real.sum()
    extent = Extent(rows, tokens, bool(new_ids[:, 1:].any()))
    return Batch(extent, runs.ids[longest], runs.shifts[longest], runs, bool(has_gaps))


def _checked_matrix(name: str, values: object) -> np.ndarray:
    if isinstance(values, Tensor) and "int" not in str(values.dtype):
        raise TypeError(f"{name} must have an integer dtype, got {values.dtype}")
    try:
        given = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} must have rows of one length, got {values!r}") from None
    if given.dtype.kind not in "iu":
        raise TypeError(f"{name} must have an integer dtype, got {given.dtype}")
    if given.ndim != 2 or not given.shape[1]:
        raise ValueError(f"{name} must have the shape (batch, tokens), got {given.shape}")
    return given


def _has_rows(samples: object) -> bool:
    if isinstance(samples, Tensor | np.ndarray):
        return samples.ndim > 1
    return isinstance(samples, list | tuple) and any(np.ndim(each) for each in samples[:1])


def checked_batch(samples: object, positions: object) -> Batch | None:
    """Checks the arguments of `keyed`, and copies them."""
    if samples is None:
        if positions is not None:
            raise ValueError("positions needs the ids of the samples that they are in, got samples=None")
        return None
    if not _has_rows(samples):
        ids = checked_ids(samples)
        if positions is None:
            return batch_of_rows(ids)
    else:
        given = _checked_matrix("samples", samples)
        ids = checked_ids(given.reshape(-1)).reshape(given.shape)
    places = positions_in_runs(ids) if positions is None else _checked_matrix("positions", positions).astype(np.int64)
    if ids.shape != places.shape[: ids.ndim]:
        raise ValueError(
            f"positions must have a row for each of samples, whose shape is {ids.shape}, got {places.shape}"
        )
    if ids.ndim == 1 and ((restarts := ((places[:, :-1] == 0) & (places[:, 1:] == 1)).sum(1)) > 1).any():
        raise ValueError(
            f"samples must have an id for each token, since the positions of row {restarts.argmax()} start again as in "
            f"a packed batch, got shape {ids.shape}"
        )
    return batch_of_tokens(ids if ids.ndim == 2 else ids[:, None], places)
