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
_TORCHS_WINDOWS_OPENMP = "libiomp5md.dll"
# A team runs the function at an address, with its argument, on so many threads.
_Team = Callable[[int, bytes, int], None]
_forked = False


def numpy_threads() -> int:
    limits = [os.environ.get(name, "").split(",")[0].strip() for name in ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT")]
    return max(1, min([config.NUMBA_NUM_THREADS, *(int(limit) for limit in limits if limit.isdecimal())]))


def thread_count(host: Host, work: int) -> int:
    """`work` counts the elements of plain dropout that would take as long as this call."""
    limit = numpy_threads() if host.thread_count is None else host.thread_count()
    return limit if _team_of(host) else min(limit, 1 + work // _POOL_MINIMUM)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(config.NUMBA_NUM_THREADS, thread_name_prefix="maskless")


def _gnu_team(library: str) -> _Team | None:
    parallel = getattr(ctypes.CDLL(library), "GOMP_parallel", None)
    if parallel is None:
        return None
    parallel.argtypes, parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return lambda address, arguments, threads: parallel(address, arguments, threads, 0)


def _microsoft_team() -> _Team | None:
    """Windows finds no symbol through a library's dependencies, so this asks the OpenMP that torch has loaded."""
    find = ctypes.CDLL("kernel32").GetModuleHandleW
    find.argtypes, find.restype = (ctypes.c_wchar_p,), ctypes.c_void_p
    handle = find(_TORCHS_WINDOWS_OPENMP)
    library = ctypes.CDLL(_TORCHS_WINDOWS_OPENMP, handle=handle) if handle else None
    set_size, fork = (getattr(library, name, None) for name in ("_vcomp_set_num_threads", "_vcomp_fork"))
    if set_size is None or fork is None:
        return None
    fork.argtypes, fork.restype = (ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p), None

    def run(address: int, arguments: bytes, threads: int) -> None:
        set_size(threads)  # This holds for the calling thread's next team only.
        fork(True, 1, address, arguments)

    return run


@functools.cache
def _team_through(library: str) -> _Team | None:
    return _microsoft_team() if os.name == "nt" else _gnu_team(library)


def _team_of(host: Host) -> _Team | None:
    return _team_through(host.openmp_library) if host.openmp_library and not _forked else None


def _after_fork() -> None:
    """Threads do not survive a fork, and OpenMP would wait for its lost workers forever."""
    global _forked
    _forked = True
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run_parallel(kernel: Kernel, arguments: bytes, threads: int, host: Host, buffers: object) -> None:
    """Return when all work is done. Helpers hold on to `buffers`, in case the caller is interrupted."""
    if team := _team_of(host):
        team(kernel.address, arguments, threads)
        return
    helpers = []
    with suppress(RuntimeError):  # The interpreter is shutting down, so this thread does all the work.
        for _ in range(threads - 1):
            helpers.append(_pool().submit(lambda held: kernel.call(arguments), buffers))
    kernel.call(arguments)
    for helper in helpers:
        if not helper.cancel():
            helper.result()
