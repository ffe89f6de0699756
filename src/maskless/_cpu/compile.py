"""Turns a kernel's Python function into machine code, with Numba's code generator and in its cache folder.

Kernels emit LLVM instructions themselves, so Numba's type inference is left out. Setting that up takes most of a
second in each process, even for a cached function.
"""

import ctypes
import functools
import hashlib
import pickle
import uuid
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock

from maskless._cpu import target
from maskless._cpu.simd import I64, Value, emitting

Program = Callable[[Any, Value], None]


class Kernel(NamedTuple):
    """A C function that takes the address of its arguments. Each thread that calls it works until no item is left."""

    address: int
    call: Callable[[int], None]
    library: Any


@functools.cache
def _code_generator() -> Any:
    return JITCPUCodegen("maskless")


@functools.cache
def _fingerprint() -> bytes:
    """Covers every file that shapes a kernel, so that no edit or upgrade leaves a stale one in use."""
    here = Path(__file__).parent
    sources = [path.read_bytes() for path in sorted([*here.glob("*.py"), *here.parent.glob("_*.py")])]
    return hashlib.sha256(
        b"".join(sources) + repr((numba.__version__, target.CPU_NAME, target.FEATURES)).encode()
    ).digest()


def _cache_file(name: str) -> Path:
    return Path(FunctionCache(_cache_file).cache_path) / f"{name}.nbc"


def _load(name: str) -> Any:
    with suppress(OSError, RuntimeError):  # no such file, or no folder that Numba can write to
        stored = _cache_file(name).read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return _code_generator().unserialize_library(pickle.loads(stored[32:]))
    return None


def _save(name: str, library: Any) -> None:
    """One file per kernel, renamed into place, so that processes can share the folder."""
    code = pickle.dumps(library.serialize_using_object_code())
    with suppress(OSError, RuntimeError):
        path = _cache_file(name)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(path)


def emit(module: Any, name: str, program: Program, options: Hashable) -> None:
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64]), name)
    with emitting(function):
        program(options, Value(function.args[0]))


@functools.cache
def kernel(program: Program, options: Hashable) -> Kernel:
    name = f"maskless_{program.__name__}_{hashlib.sha256(_fingerprint() + repr(options).encode()).hexdigest()[:24]}"
    with global_compiler_lock:
        library = _load(name)
        if library is None:
            library = _code_generator().create_library(name)
            library.enable_object_caching()
            module = library.create_ir_module(name)
            emit(module, name, program, options)
            library.add_ir_module(module)
            library.finalize()
            _save(name, library)
        address = library.get_pointer_to_function(name)
    return Kernel(address, ctypes.CFUNCTYPE(None, ctypes.c_uint64)(address), library)
