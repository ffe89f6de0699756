"""Makes the single numbers that a module draws, as layer drop does, depend only on the step's key."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from maskless.torch._keyed.passes import set_stream
from maskless.torch._probe.restoring import Snapshot


def _seed_of(key: tuple[int, int], name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{key} {name}".encode()).digest()[:4], "little")


@contextlib.contextmanager
def python_seeded(key: tuple[int, int]) -> Iterator[None]:
    """Seeds the global generators of NumPy and `random`, and afterwards puts them back."""
    before = Snapshot([])
    try:
        np.random.seed(_seed_of(key, "numpy.random"))
        random.seed(_seed_of(key, "random.random"))
        yield
    finally:
        before.rewind()


@contextlib.contextmanager
def seeded_in(module: nn.Module, name: str, key: tuple[int, int]) -> Iterator[None]:
    """Seeds the CPU's generator for each call of the module, so that a call which is repeated draws the same."""
    outer: list[torch.Tensor] = []

    @torch.compiler.disable
    def enter(*_: object) -> None:
        outer.append(torch.default_generator.get_state())
        set_stream(torch.Generator().manual_seed(_seed_of(key, name)).get_state())

    @torch.compiler.disable
    def leave(*_: object) -> None:
        if outer:  # An earlier hook may have raised.
            set_stream(outer.pop())

    with module.register_forward_pre_hook(enter), module.register_forward_hook(leave, always_call=True):
        yield
