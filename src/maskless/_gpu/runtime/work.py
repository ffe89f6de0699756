"""What a kernel's host code hands to the launcher.

An argument is a leaf or a tuple of them. An int is 64 bits wide and never compiled in, so lengths need no new kernel.
None, a `Constant` and any argument whose name is in capitals are compiled in.
"""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from maskless._gpu.blocks import Block


@dataclass(frozen=True)
class Buffer:
    """The address of an operand, or of scratch memory. It is an argument, or the first field of an operand."""

    name: str


@dataclass(frozen=True)
class Constant:
    value: int


class Eights(int):
    """An int that the compiler is told is a multiple of 8. That lets it move 16 bytes at a time."""


@dataclass(frozen=True)
class Short:
    """An int, or `Eights`, that is passed in 32 bits."""

    value: int


class Unsigned(int):
    """An int of up to 64 bits."""


class KeyWords(NamedTuple):
    """Each kernel's argument `rng`. The first `words` of the key are read from device memory, at `address`.

    A table of keys is at `address` too, with `words` 0.
    """

    address: Any
    words: Any
    seed: Any
    stream: Any


class Settings(NamedTuple):
    threshold: int  # 0 if nothing is dropped
    first_index: int
    kept_scale: float
    numbers: dict[str, float]  # the signature's
    backend: str  # "cuda", "hip" or "interpreter"

    @property
    def is_interpreted(self) -> bool:
        return self.backend == "interpreter"

    def arguments(self) -> dict[str, int]:
        """Numbers travel as the bits of a float64, because the interpreter would round a float to float32."""
        numbers = {"kept_scale": self.kept_scale, **self.numbers}
        bits = {name: struct.unpack("q", struct.pack("d", number))[0] for name, number in numbers.items()}
        return bits | {"threshold": self.threshold}


class Stage(NamedTuple):
    """One launch. Arguments that are left out are None."""

    kernel: Any
    programs: int
    block: Block
    arguments: dict[str, Any]


class Work(NamedTuple):
    stages: list[Stage]
    scratch: dict[str, tuple[int, str]]  # each buffer's length and dtype. They start with any contents
