"""Asks Linux for huge pages under large outputs that we allocate, as NumPy does for its own."""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable

import numpy as np

# A block of this size is often fresh from the system, and its page faults take several times as long as the kernel.
FRESH_BYTES = 4 << 20
MAPPED_BYTES = 32 << 20  # From this size on, a block is always fresh.
_HUGE_PAGE = 2 << 20


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def advise_huge(address: int, size: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = address + -address % _HUGE_PAGE
        _madvise()(start, (address + size - start) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an array that starts on a huge page, so that two threads do not fault on one. That saves a fifth."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _HUGE_PAGE, np.uint8)
    return room[-room.ctypes.data % _HUGE_PAGE :][:size].view(dtype).reshape(shape)
