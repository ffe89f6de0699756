"""Finds the samples and the tokens among a site's axes, and makes the table of keys that gives each its own mask."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maskless._core.mask import EIGHTS_WORD, ID_WORD, ONES_WORD, SEED_WORD, Where, signed
from maskless._front.samples import longest_axis, padded_where
from maskless.torch._keyed.batches import Batch, Extent

UNBATCHED, NO_SAMPLES = -1, -2  # These take the place of a batch axis.
_NO_TOKENS = -1
OPTIONS_OF_KEYED = (
    ". If it has no batch axis, list it in unbatched. If that axis is the batch times something else, pass "
    "folded=True. If another axis is the batch, name it in batch_axis"
)


Lying = tuple[int, bool, tuple[int, ...] | None, bool]  # These are the fields of a `Member` after its name.


class Dropped(NamedTuple):
    """Describes the tensor that a site drops."""

    shape: Sequence[int]
    shared_axes: Sequence[int]
    inner_axes: int
    is_attention: bool


class Placing(NamedTuple):
    """Says how a batch lies in a dropped tensor."""

    axis: int
    is_folded: bool = False
    token_axis: int = _NO_TOKENS  # Each token along it has its own entry. It is the batch's if tokens are folded in.
    shifts_last_axis: bool = False  # The last axis holds tokens too, which move as the entry's token does.


def placing_of(
    dropped: Dropped, axis: int, may_fold: bool, extent: Extent | None, token_axes: Sequence[int] | None = None
) -> Placing:
    """Goes by lengths, which may be symbolic. It never raises, since Dynamo runs it: `seat_of` does that."""
    shape, rank = dropped.shape, len(dropped.shape)
    if axis >= 0:  # Attention weights have the batch first in every layout.
        axis = 0 if dropped.is_attention else UNBATCHED if axis in dropped.shared_axes else axis
    if extent is None or not 0 <= axis < rank:
        return Placing(axis)
    is_folded = bool(may_fold and shape[axis] != extent.rows)
    if not extent.tokens:
        return Placing(axis, is_folded)
    # A matrix holds a vector for each sample, however long.
    candidates = range(rank) if token_axes is None else token_axes
    fitting = [each for each in candidates if rank > 2 and each != axis and shape[each] == extent.tokens]
    queries, keys = rank - 2, rank - 1
    if dropped.is_attention or (rank + is_folded > 3 and fitting[-2:] == [queries, keys]):
        return Placing(axis, is_folded, queries if queries in fitting else _NO_TOKENS, keys in fitting)
    if not fitting:
        has_tokens = is_folded and axis in candidates and shape[axis] == extent.rows * extent.tokens
        return Placing(axis, is_folded, axis if has_tokens else _NO_TOKENS)
    if fitting[0] == keys and (dropped.inner_axes or not extent.is_packed):
        return Placing(axis, is_folded, shifts_last_axis=True)
    return Placing(axis, is_folded, fitting[0])


def has_tokens(placing: Placing) -> bool:
    return placing.token_axis != _NO_TOKENS or placing.shifts_last_axis


def has_other_tokens(dropped: Dropped, placing: Placing, extent: Extent, earlier_axis: int | None) -> bool:
    """Tells whether padding would move the mask of a step of `generate`, whose tokens have no positions.

    The module has dropped the tokens at `earlier_axis`. A single new token's own features are safe.
    """
    shape, (rows, tokens, _) = dropped.shape, extent
    if len(shape) == 2 and placing.is_folded:  # OPT folds its tokens in, behind the beams.
        return not shape[placing.axis] % (rows * tokens) and not has_tokens(placing)
    if earlier_axis is None or earlier_axis in (_NO_TOKENS, placing.axis) or shape[earlier_axis] == tokens:
        return False
    length = shape[earlier_axis]
    return length == tokens + 1 or (length == 1 if has_tokens(placing) else len(shape) > 3)


def _own_axes(dropped: Dropped, placing: Placing) -> int:
    """Counts the axes of one sample, with the one that is folded into the batch's."""
    return len(dropped.shape) - (placing.axis != UNBATCHED) + placing.is_folded


def where_of(dropped: Dropped, placing: Placing, where: Where) -> Where:
    if placing.axis == NO_SAMPLES:
        return where
    if placing.axis != UNBATCHED:
        shared_axes, key_shape = tuple(sorted((placing.axis, *where.shared_axes))), table_shape(dropped, placing)
        where = Where(shared_axes, where.whole, where.start, placing.axis, key_shape)
    return padded_where(dropped.shape, where, _own_axes(dropped, placing))


def _check_lengths(dropped: Dropped, placing: Placing, extent: Extent, token_axes: Sequence[int] | None) -> None:
    shape, axis, (rows, tokens, is_packed) = tuple(dropped.shape), placing.axis, extent
    if len(shape) <= axis + dropped.inner_axes or (
        (not rows or shape[axis] % rows) if placing.is_folded else shape[axis] != rows
    ):
        raise ValueError(f"there are {rows}, for axis {axis} of shape {shape}{OPTIONS_OF_KEYED}")
    if tokens and any(shape[each] not in (tokens, rows * tokens) for each in token_axes or ()):
        raise ValueError(
            f"the positions are for {tokens} tokens, and its shape {shape} holds another number. Pad on the right"
        )
    if is_packed and (placing.token_axis == _NO_TOKENS or (dropped.is_attention and not placing.shifts_last_axis)):
        raise ValueError(
            f"a row holds several samples, so it needs an axis of {tokens} tokens (attention needs two), and its shape "
            f"is {shape}. Pad the batch in place of packing it, or set this rate to 0"
        )
    _check_places(dropped, placing, shape[axis] // rows if placing.is_folded else 0)


def _check_places(dropped: Dropped, placing: Placing, count: int) -> None:
    if count > (longest := longest_axis(_own_axes(dropped, placing))):
        raise ValueError(
            f"samples allows {longest} places along each axis of shape {tuple(dropped.shape)}, got {count}"
        )


def _check_positions(dropped: Dropped, placing: Placing, batch: Batch) -> None:
    if placing.shifts_last_axis and batch.has_gaps:
        raise ValueError("it needs each sample's tokens next to one another, and the positions have padding between")
    _check_places(dropped, placing, batch.last_position + 1)


class Seat(NamedTuple):
    """Holds all of a site's place in its batch that stays the same from step to step."""

    placing: Placing
    where: Where
    table_identity: tuple[object, ...]  # This is all of the site that its table depends on.


def _new_seat(dropped: Dropped, where: Where, lying: Lying, extent: Extent | None) -> Seat:
    axis, may_fold, token_axes, is_by_view = lying
    placing, identity = placing_of(dropped, axis, may_fold, extent, token_axes), tuple[object, ...]()
    if placing.axis >= 0 and extent:
        _check_lengths(dropped, placing, extent, token_axes)
        identity = placing, table_shape(dropped, placing), _steps(dropped, placing), is_by_view
    return Seat(placing, where_of(dropped, placing, where), identity)


_known_seat = functools.lru_cache(maxsize=4096)(_new_seat)


def seat_of(dropped: Dropped, where: Where, lying: Lying, batch: Batch | None) -> Seat:
    """Raises a ValueError that says why the batch does not fit, and what would."""
    is_symbolic = not {int}.issuperset(map(type, dropped.shape))
    seat = (_new_seat if is_symbolic else _known_seat)(dropped, where, lying, batch.extent if batch else None)
    if batch and batch.runs and seat.placing.axis >= 0 and has_tokens(seat.placing):
        _check_positions(dropped, seat.placing, batch)
    return seat


class _Steps(NamedTuple):
    """Holds how far the mask index moves for the next of a sample's folded rows, and for its next token."""

    fold: int
    token: int
    last_axis: int


def _steps(dropped: Dropped, placing: Placing) -> _Steps:
    rank, longest = len(dropped.shape), longest_axis(_own_axes(dropped, placing))
    moving = [each for each in range(rank) if each != placing.axis and each not in dropped.shared_axes]
    fold = longest ** len(moving) if placing.is_folded else 0
    token = longest ** len([each for each in moving if each > placing.token_axis])
    return _Steps(
        fold,
        fold if placing.token_axis == placing.axis else token if placing.token_axis in moving else 0,
        int(placing.shifts_last_axis and rank - 1 in moving),
    )


def table_shape(dropped: Dropped, placing: Placing) -> tuple[int, ...]:
    if placing.axis < 0:
        return (2,)
    axes, steps = (placing.axis, placing.token_axis), _steps(dropped, placing)
    last_word = ONES_WORD if any(step % 8 for step in steps) else EIGHTS_WORD if any(steps) else ID_WORD
    sizes = [size if each in axes else 1 for each, size in enumerate(dropped.shape[: max(axes) + 1])]
    return *sizes, last_word + 1


def table_of(dropped: Dropped, placing: Placing, batch: Batch, seed: int, is_by_view: bool) -> np.ndarray:
    """Returns a table whose streams are 0."""
    shape, steps, rows = table_shape(dropped, placing), _steps(dropped, placing), batch.extent.rows
    ids, shifts = batch.ids[:, None], np.zeros((rows, 1), np.int64) if batch.shifts is None else batch.shifts[:, None]
    if placing.token_axis != _NO_TOKENS:
        ids, shifts = batch.by_token()
    # The entries are made as (batch, folded rows, tokens).
    across = 2 if placing.token_axis == placing.axis else 1
    ids, shifts = np.expand_dims(ids, across), np.expand_dims(shifts, across)
    folds = np.arange(shape[placing.axis] // rows if placing.is_folded else 1)[:, None]
    table = np.zeros((rows, len(folds), ids.shape[2], shape[-1]), np.int64)
    table[..., SEED_WORD], table[..., ID_WORD] = signed(seed), ids
    for step, counts in zip(steps, (folds, shifts, shifts), strict=True):
        if step:
            table[..., ONES_WORD if step % 8 else EIGHTS_WORD] += counts * (step if step % 8 else step // 8)
    if is_by_view:
        table = table.swapaxes(0, 1)
    if 0 <= placing.token_axis < placing.axis:
        table = np.ascontiguousarray(np.moveaxis(table, 2, 0))
    assert table.size == math.prod(shape)
    return table.reshape(shape)
