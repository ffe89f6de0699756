"""Loads and compiles kernels so that Ctrl-C, a fork or an upgrade cannot harm the caller's process."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

_Result = TypeVar("_Result")
_own_lock = threading.RLock()
_locks = [_own_lock]  # These are in the order in which a compiling thread takes them.
_held: "list[threading.RLock]" = []


def hold_during_fork(lock: "threading.RLock") -> None:
    """Makes every fork wait for this reentrant lock, which compilation takes."""
    _locks.append(lock)


def _before_fork() -> None:
    for lock in _locks:
        lock.acquire()
        _held.append(lock)


def _after_fork() -> None:
    for lock in [_held.pop() for _ in range(len(_held))]:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def uninterrupted(work: Callable[[], _Result]) -> _Result:
    """Do `work` on a thread of its own, which no signal handler runs on, and have any fork wait for it.

    LLVM calls back into Python, where a KeyboardInterrupt would be swallowed and leave a library half loaded. A forked
    child would inherit locks that nobody releases.
    """

    def locked() -> _Result:
        with _own_lock:
            return work()

    with ThreadPoolExecutor(1, "maskless-loader") as loader:
        try:
            result = loader.submit(locked)
        except RuntimeError:  # The interpreter is shutting down.
            return locked()
        return result.result()


def kernel_sources() -> dict[Path, tuple[int, int]]:
    """Give every file that shapes a CPU kernel, with its size and its time of change as they are now."""
    package = Path(__file__).parents[1]
    paths = sorted(path for folder in ("_core", "_ops", "_cpu") for path in (package / folder).rglob("*.py"))
    return {path: (found.st_size, found.st_mtime_ns) for path in paths for found in [path.stat()]}


SOURCES_AT_IMPORT = kernel_sources()
