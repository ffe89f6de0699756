"""Runs a kernel on several threads: the framework's own if it has any, or else a pool of ours."""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from numba import config

from maskless._cpu.codegen.compile import Kernel
from maskless._ops.problem import Host

# Waking a Python thread takes about as long as one thread needs for this many elements.
_POOL_MINIMUM = 1 << 18
_forked = False


def numpy_threads() -> int:
    limits = [os.environ.get(name, "").split(",")[0].strip() for name in ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT")]
    return max(1, min([config.NUMBA_NUM_THREADS, *(int(limit) for limit in limits if limit.isdecimal())]))


def thread_count(host: Host, size: int) -> int:
    if host.thread_count is not None:
        return host.thread_count()
    return min(numpy_threads(), 1 + size // _POOL_MINIMUM)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(config.NUMBA_NUM_THREADS, thread_name_prefix="maskless")


@functools.cache
def _openmp_parallel(library: str) -> Callable[[int, bytes, int, int], None] | None:
    parallel = getattr(ctypes.CDLL(library), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        parallel.restype = None
    return parallel


def _after_fork() -> None:
    """Threads do not survive a fork, and OpenMP would wait for its lost workers forever."""
    global _forked
    _forked = True
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run_parallel(kernel: Kernel, arguments: bytes, threads: int, host: Host, buffers: object) -> None:
    """Return when all work is done. Helpers hold on to `buffers`, in case the caller is interrupted."""
    if host.openmp_library and not _forked and (parallel := _openmp_parallel(host.openmp_library)) is not None:
        parallel(kernel.address, arguments, threads, 0)
        return
    helpers = []
    with suppress(RuntimeError):  # The interpreter is shutting down, so this thread does all the work.
        for _ in range(threads - 1):
            helpers.append(_pool().submit(lambda held: kernel.call(arguments), buffers))
    kernel.call(arguments)
    for helper in helpers:
        if not helper.cancel():
            helper.result()
