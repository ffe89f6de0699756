"""Makes every thread treat subnormal numbers as the calling thread does.

`torch.set_flush_denormal` changes one thread only, and which thread takes an item is a matter of chance.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from maskless._cpu.codegen import target
from maskless._cpu.codegen.memory import load, stack_buffer, store
from maskless._cpu.codegen.simd import I8, I32, I64, Value, builder, call, select

(_SMALLEST,) = struct.unpack("d", struct.pack("q", 1))  # It is made from bits, as arithmetic may be flushing already.
_X86_BITS = 0x8040  # These are the flags "flush to zero" and "denormals are zero".
_ARM_BITS = 1 << 24


def caller_flushes() -> bool:
    return not _SMALLEST * 2.0


def _read_control() -> Value:
    if target.IS_ARM:
        return Value(call("llvm.aarch64.get.fpcr", I64))
    slot = stack_buffer(4)
    call("llvm.x86.sse.stmxcsr", ir.VoidType(), builder().inttoptr(slot.ir, I8.as_pointer()))
    return load(slot, I32)


def _write_control(control: Value) -> None:
    if target.IS_ARM:
        call("llvm.aarch64.set.fpcr", ir.VoidType(), control.ir)
        return
    slot = stack_buffer(4)
    store(slot, control)
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), builder().inttoptr(slot.ir, I8.as_pointer()))


@contextmanager
def flushing(flushes: Value) -> Iterator[None]:
    """Emit code that runs in this mode, and then gives the thread its own back."""
    if not (target.IS_ARM or target.IS_X86):  # Torch has no such setting on other processors.
        yield
        return
    own, bits = _read_control(), _ARM_BITS if target.IS_ARM else _X86_BITS
    _write_control(select(flushes, own | bits, own & ~bits))
    yield
    _write_control(own)
