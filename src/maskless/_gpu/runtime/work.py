"""Defines what a kernel's host code hands to the launcher.

An argument is a leaf or a tuple of them. An int is 64 bits wide and never compiled in, so lengths need no new kernel.
None, a `Constant` and any argument whose name is in capitals are compiled in. Records are annotated as a kernel sees
them, with a `tensor` for each leaf.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from triton import JITFunction
from triton.language import tensor

from maskless._gpu.blocks import Block


@dataclass(frozen=True)
class Address:
    """Stands for the address of an operand or of scratch memory, as an argument or as an operand's first field."""

    name: str


@dataclass(frozen=True)
class Constant:
    value: int


class Eights(int):
    """Tells the compiler that an int is a multiple of 8, which lets it move 16 bytes at a time."""


@dataclass(frozen=True)
class Short:
    """Passes an int, or `Eights`, in 32 bits."""

    value: int


class Unsigned(int):
    """Passes an int of up to 64 bits."""


class KeyWords(NamedTuple):
    """Every kernel takes this as `rng`. The first `words` of the key are read from device memory, at `address`.

    A table of keys is at `address` too, with `words` 0. Its streams are XORed with `stream`.
    """

    address: tensor
    words: tensor
    seed: tensor
    stream: tensor


class Settings(NamedTuple):
    threshold: int  # It is 0 if nothing is dropped.
    first_index: int
    kept_scale: float
    numbers: dict[str, float]  # These are the signature's.
    backend: str  # It is "cuda", "hip" or "interpreter".

    @property
    def is_interpreted(self) -> bool:
        return self.backend == "interpreter"

    def arguments(self) -> dict[str, int]:
        """Numbers travel as the bits of a float64, because the interpreter would round a float to float32."""
        numbers = {"kept_scale": self.kept_scale, **self.numbers}
        bits = {name: struct.unpack("q", struct.pack("d", number))[0] for name, number in numbers.items()}
        return bits | {"threshold": self.threshold}


class Stage(NamedTuple):
    """Describes one launch. Arguments that are left out are None."""

    kernel: JITFunction
    programs: int
    block: Block
    arguments: dict[str, object]


class Work(NamedTuple):
    stages: list[Stage]
    scratch: dict[str, tuple[int, str]]  # Each buffer has a length and a dtype, and starts with any contents.
