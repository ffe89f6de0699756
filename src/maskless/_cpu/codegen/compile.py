"""Turns a kernel's Python function into machine code, with Numba's code generator and in its cache folder.

Kernels emit LLVM instructions themselves, so Numba's type inference is left out. Setting that up takes most of a
second in each process, even for a cached function.
"""

import ctypes
import functools
import hashlib
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import llvmlite
import numba
from llvmlite import ir
from numba.core.caching import FunctionCache
from numba.core.codegen import CodeLibrary, JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock

from maskless._core import loading
from maskless._cpu.codegen import target
from maskless._cpu.codegen.memory import load
from maskless._cpu.codegen.simd import I64, Value, emitting
from maskless._cpu.codegen.subnormals import flushing

Fixed = TypeVar("Fixed")  # These options are fixed when a kernel is compiled.
Program = Callable[[Fixed, Value], None]

loading.hold_during_fork(global_compiler_lock)


class Kernel(NamedTuple):
    """Holds a C function that takes the address of its arguments. Each calling thread works until no item is left.

    The first word says whether to flush subnormal numbers. The program gets the rest.
    """

    address: int
    call: Callable[[int | bytes], None]
    library: CodeLibrary


@functools.cache
def _code_generator() -> JITCPUCodegen:
    return JITCPUCodegen("maskless")


@functools.cache
def _fingerprint() -> bytes | None:
    """Hashes all that a kernel's code depends on. After an upgrade it gives None, as loaded code may be a mix."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in loading.kernel_sources())).digest()
    if loading.kernel_sources() != loading.SOURCES_AT_IMPORT:
        return None
    tools = numba.__version__, llvmlite.__version__, target.TRIPLE, target.CPU_NAME, target.FEATURES
    return digest + repr(tools).encode()


def _cache_file(name: str) -> Path:
    return Path(FunctionCache(_cache_file).cache_path) / f"{name}.nbc"


def _load(name: str) -> CodeLibrary | None:
    with suppress(OSError, RuntimeError):  # The file is missing, or there is no folder that Numba can write to.
        stored = _cache_file(name).read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return _code_generator().unserialize_library(pickle.loads(stored[32:]))
    return None


def _save(name: str, library: CodeLibrary) -> None:
    """Writes one file for each kernel and renames it into place, so that processes can share the folder."""
    code = pickle.dumps(library.serialize_using_object_code())
    with suppress(OSError, RuntimeError):
        path = _cache_file(name)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(path)


def emit(module: ir.Module, name: str, program: Program[Fixed], options: Fixed) -> None:
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64]), name)
    block = Value(function.args[0])
    with emitting(function), flushing(load(block, I64) > 0):
        program(options, block + 8)


@functools.cache
def kernel(program: Program[Fixed], options: Fixed) -> Kernel:
    return loading.uninterrupted(lambda: _load_or_compile(program, options))


@functools.cache  # This second cache serves a caller who was interrupted while waiting.
def _load_or_compile(program: Program[Fixed], options: Fixed) -> Kernel:
    with global_compiler_lock:
        fingerprint = _fingerprint()
        digest = hashlib.sha256((fingerprint or b"") + repr(options).encode()).hexdigest()
        name = f"maskless_{program.__name__}_{digest[:24]}"
        library = _load(name) if fingerprint else None
        if library is None:
            library = _code_generator().create_library(name)
            library.enable_object_caching()
            module = library.create_ir_module(name)
            emit(module, name, program, options)
            library.add_ir_module(module)
            library.finalize()
            if fingerprint:
                _save(name, library)
        address = library.get_pointer_to_function(name)
    return Kernel(address, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), library)
