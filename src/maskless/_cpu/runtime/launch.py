"""A kernel's one argument is a block of 64-bit words. The host's side and the kernel's side of it are both here."""

import math
import os
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, get_origin

import numpy as np

from maskless._core.layout import Buffer, address_of
from maskless._core.mask import Draw, host_key, split_table, threshold_of
from maskless._cpu.codegen.compile import Fixed, Program, kernel
from maskless._cpu.codegen.memory import fetch_and_add, load
from maskless._cpu.codegen.simd import F64, I32, I64, Value, Variable, call, constant, select, when, while_true
from maskless._cpu.codegen.subnormals import caller_flushes
from maskless._cpu.runtime.threads import run_parallel, thread_count
from maskless._ops.problem import Binder, Launch, Problem

_LINE = 64
_SMALL_SCRATCH = 1 << 16  # Scratch memory up to this size is part of the block, which saves an allocation.

# A kernel's own arguments are a record: a named tuple of words, of other records, and of dictionaries of words.
Word = TypeVar("Word")  # A word is an int on the host, and a Value in the kernel.
_Record = TypeVar("_Record")


def _words_of(part: int | Iterable) -> Iterator[int]:
    if isinstance(part, int):
        yield part % 2**64
    else:
        for each in part.values() if isinstance(part, dict) else part:
            yield from _words_of(each)


class Arguments:
    """Reads the block of arguments inside a kernel."""

    def __init__(self, block: Value, names: Sequence[str], number_count: int = 0) -> None:
        self._next_item, self._finished, self._next_thread = block, block + 8, block + 16
        self.table = block + 24  # This points at the table once `read` has passed the record.
        self.seed, self.stream, scratch = self._words(3)  # A table of keys has its address in place of the seed.
        self.addresses = dict(zip(names, self._words(len(names)), strict=True))
        self.threshold, self.first_index = self._words(2)
        self.scale, *self.numbers = (word.view(F64) for word in self._words(1 + number_count))
        self.item_count, self._shared_bytes, self._thread_bytes, self._shares, block_bytes = self._words(5)
        self._thread = constant(I64, 0)
        start = select(scratch.equals(0), block - 8 + block_bytes, scratch)
        self.shared_scratch = (start + (_LINE - 1)) & -_LINE

    def _words(self, count: int) -> list[Value]:
        start, self.table = self.table, self.table + 8 * count
        return [load(start + 8 * number, I64) for number in range(count)]

    def read(self, record: type[_Record], names: Sequence[str] = ()) -> _Record:
        """Reads the kernel's record, and may be called only once. `names` are the keys of the record's dictionaries."""
        fields: list[object] = []
        for kind in record.__annotations__.values():
            origin: Any = get_origin(kind) or kind
            if origin is dict:
                fields.append(dict(zip(names, self._words(len(names)), strict=True)))
            else:
                fields.append(self.read(origin, names) if hasattr(origin, "_fields") else self._words(1)[0])
        return record(*fields)

    def own_scratch(self) -> Value:
        """Claims a share of scratch memory, so call it only once. A thread that is too late for one gets no items."""
        self._thread = fetch_and_add(self._next_thread, constant(I64, 1))
        return self.shared_scratch + self._shared_bytes + self._thread * self._thread_bytes

    def items(self) -> Iterator[Value]:
        """Yields this thread's items. Free threads take the next, so the work gets done however few turn up."""
        item = Variable(self.item_count)
        with when(self._thread < self._shares):
            item.value = fetch_and_add(self._next_item, constant(I64, 1))
        with while_true(lambda: item.value < self.item_count):
            yield item.value
            item.value = fetch_and_add(self._next_item, constant(I64, 1))

    def finish_item(self) -> Value:
        """Tells whether this was the last item to finish. If so, all the others' writes are visible."""
        return (fetch_and_add(self._finished, constant(I64, 1)) + 1).equals(self.item_count)


@contextmanager
def in_turn(counter: Value, turn: Value) -> Iterator[None]:
    """Wait until `turn` items have passed this counter. They come earlier, so other threads are already at them."""
    with while_true(lambda: fetch_and_add(counter, constant(I64, 0)) < turn):
        call("SwitchToThread" if os.name == "nt" else "sched_yield", I32)
    yield
    fetch_and_add(counter, constant(I64, 1))


def _table_words(key: object) -> tuple[int, int]:
    table, stream = split_table(key)
    return address_of(table), stream


def make_binder(
    problem: Problem,
    program: Program[Fixed],
    options: Fixed,
    items: int,
    record: tuple[object, ...],
    table: Sequence[int] = (),
    shared_bytes: int = 0,
    thread_bytes: int = 0,
    most_threads: int = 2**31,
    element_cost: int = 1,
) -> Binder:
    """Compiles the program and returns its binder. `table` holds words whose count is not known at compile time.

    Scratch memory starts as zeros: `shared_bytes` for all threads, and `thread_bytes` for each. An element takes about
    `element_cost` times as long as one of plain dropout.
    """
    compiled, host, work = kernel(program, options), problem.host, math.prod(problem.shape) * element_cost
    shared_bytes, thread_bytes = (count + -count % _LINE for count in (shared_bytes, thread_bytes))
    own = array("Q", _words_of((record, table))).tobytes()
    settings = struct.Struct(f"2Q{1 + len(problem.form.signature.NUMBERS)}d5Q")
    block = struct.Struct(f"Q24x{3 + len(problem.layouts)}Q{settings.size + len(own)}s")
    shares = max(1, min(items, most_threads))
    is_small = shares == 1 and shared_bytes + thread_bytes <= _SMALL_SCRATCH
    pack = struct.Struct(f"{block.format}{shared_bytes + thread_bytes + _LINE}x").pack if is_small else block.pack
    run, words_of = compiled.call, _table_words if problem.key_width else host_key

    def bind(draw: Draw, index: int, numbers: Sequence[float]) -> Launch:
        sizes = items, shared_bytes, thread_bytes, shares, block.size
        fixed = settings.pack(threshold_of(draw.p), index, draw.scale, *numbers, *sizes) + own

        def launch(arrays: Sequence[Buffer], addresses: list[int], key: Any) -> None:
            # The kernel counts its items in the packed bytes, which nothing else has seen.
            seed, stream = key if type(key) is tuple else words_of(key)
            if is_small:
                run(pack(caller_flushes(), seed, stream, 0, *addresses, fixed))
                return
            threads = 1 if shares == 1 else thread_count(host, work)
            scratch, address = None, 0
            if shared_bytes or thread_bytes:
                scratch = np.zeros(shared_bytes + min(threads, shares) * thread_bytes + _LINE, np.uint8)
                address = scratch.ctypes.data
            arguments = pack(caller_flushes(), seed, stream, address, *addresses, fixed)
            if threads == 1:
                run(arguments)
            else:
                run_parallel(compiled, arguments, threads, host, (arrays, scratch, key))

        return launch

    return bind
