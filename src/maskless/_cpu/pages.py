"""Asks Linux for huge pages under large outputs that we allocate."""

import ctypes
import mmap

# glibc maps blocks of this size afresh each time, and their page faults take several times as long as the kernel.
FRESH_BYTES = 32 << 20
_HUGE_PAGE = 2 << 20


def advise_huge(address: int, size: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = address + -address % _HUGE_PAGE
        length = (address + size - start) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
