"""Checks the ids for masks by sample, and makes the table of keys that the kernels read."""

import numbers
from collections.abc import Sequence

import numpy as np

from maskless._core.layout import Buffer
from maskless._core.mask import Where, check_ints, signed
from maskless._front.frameworks import is_array, is_tensor

_LARGEST = 2**63 - 1


def check_id_array(samples: Buffer) -> None:
    """Checks the dtype and the shape of an array or a tensor of ids, without reading its values."""
    if "int" not in str(samples.dtype):
        raise TypeError(f"samples must have an integer dtype, got {samples.dtype}")
    if samples.ndim != 1:
        raise ValueError(f"samples must have one axis, got shape {tuple(samples.shape)}")


def checked_ids(samples: object) -> np.ndarray:
    """Checks the ids and returns a copy, which the caller cannot change before backward."""
    if isinstance(samples, numbers.Integral):
        raise TypeError(f"samples must be a sequence of integers, got {samples!r}")
    if not (is_array(samples) or is_tensor(samples)):
        return np.array(check_ints("samples", samples), np.int64)
    check_id_array(samples)
    given = samples if isinstance(samples, np.ndarray) else samples.numpy(force=True)
    ids = given.astype(np.int64)
    if (ids < 0).any():
        raise ValueError(f"each entry of samples must be in [0, {2**63}), got {given[ids < 0][0]}")
    return ids


def longest_axis(axes: int) -> int:
    return min(2 ** (63 // max(1, axes)), _LARGEST)


def padded_where(shape: Sequence[int], where: Where, axes: int) -> Where:
    """Returns positions that do not depend on the lengths: the `axes` axes share the index's bits equally."""
    longest = longest_axis(axes)
    for axis, size in enumerate(where.whole or shape):
        # A symbolic length is left to the plan, since comparing would put a bound on it.
        if axis != where.sample_axis and type(size) is int and size > longest:
            raise ValueError(
                f"samples allows {longest} elements along each of {axes} axes, got {size} along axis {axis}"
            )
    return where._replace(whole=(longest,) * len(shape), start=where.start or (0,) * len(shape))


def sample_where(shape: Sequence[int], where: Where, count: int, inner_axes: int = 0) -> Where:
    """Returns the positions for `count` ids along axis 0. The kernel needs one key along the last `inner_axes` axes."""
    if len(shape) <= inner_axes:
        raise ValueError(f"samples needs an input with {inner_axes + 1} or more axes, got shape {tuple(shape)}")
    if count != shape[0]:
        raise ValueError(f"samples must have an id for each index of axis 0 of shape {tuple(shape)}, got {count}")
    if 0 in where.shared_axes:
        raise ValueError(f"shared_axes must not hold the axis of samples, 0, got {where.shared_axes}")
    return padded_where(shape, where._replace(shared_axes=(0, *where.shared_axes), sample_axis=0), len(shape) - 1)


def key_table(key: tuple[int, int], ids: np.ndarray) -> np.ndarray:
    table = np.empty((len(ids), 3), np.int64)
    table[:, :2], table[:, 2] = (signed(key[0]), signed(key[1])), ids
    return table
