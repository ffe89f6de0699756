"""Makes the single numbers that a module draws, as layer drop does, depend only on the step's key."""

import contextlib
import hashlib
from collections.abc import Iterator

import torch
from torch import nn

from maskless.torch._keyed.passes import set_stream


@contextlib.contextmanager
def seeded_in(module: nn.Module, name: str, key: tuple[int, int]) -> Iterator[None]:
    """Seeds the CPU's generator for each call of the module, so that a call which is repeated draws the same."""
    outer: list[torch.Tensor] = []

    @torch.compiler.disable
    def enter(*_: object) -> None:
        digest = hashlib.sha256(f"{key} {name}".encode()).digest()
        outer.append(torch.default_generator.get_state())
        set_stream(torch.Generator().manual_seed(int.from_bytes(digest[:4], "little")).get_state())

    @torch.compiler.disable
    def leave(*_: object) -> None:
        if outer:  # An earlier hook may have raised.
            set_stream(outer.pop())

    with module.register_forward_pre_hook(enter), module.register_forward_hook(leave, always_call=True):
        yield
