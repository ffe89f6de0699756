"""Asks Linux for huge pages under large outputs that we allocate, as NumPy does for its own."""

import ctypes
import functools
import mmap
from typing import Any

# A block of this size is often fresh from the system, and its page faults take several times as long as the kernel.
FRESH_BYTES = 4 << 20
_HUGE_PAGE = 2 << 20


@functools.cache
def _madvise() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def advise_huge(address: int, size: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = address + -address % _HUGE_PAGE
        _madvise()(start, (address + size - start) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
