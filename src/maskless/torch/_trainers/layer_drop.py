"""Makes the single numbers that a module draws, as layer drop does, depend only on the step's key."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator

import torch
from torch import nn

from maskless.torch._internals import cpu_generator_state, set_reported_seed
from maskless.torch._keyed.generators import CPU
from maskless.torch._keyed.records import KeyedBlock


def _set_stream(state: torch.Tensor, block: KeyedBlock) -> None:
    """Keeps the reported seed, which is the pass's cursor. The block's watch does not take the change for a draw."""
    cursor, is_current = torch.initial_seed(), block.states.get(CPU) == cpu_generator_state()
    torch.default_generator.set_state(state)
    set_reported_seed(cursor)
    if is_current:
        block.states[CPU] = cpu_generator_state()


@contextlib.contextmanager
def seeded_in(module: nn.Module, name: str, block_now: Callable[[], KeyedBlock]) -> Iterator[None]:
    """Seeds the CPU's generator for each call of the module, so that a call which is repeated draws the same."""
    outer: list[torch.Tensor] = []

    @torch.compiler.disable
    def enter(*_: object) -> None:
        digest = hashlib.sha256(f"{block_now().key} {name}".encode()).digest()
        outer.append(torch.default_generator.get_state())
        _set_stream(torch.Generator().manual_seed(int.from_bytes(digest[:4], "little")).get_state(), block_now())

    @torch.compiler.disable
    def leave(*_: object) -> None:
        if outer:  # An earlier hook may have raised.
            _set_stream(outer.pop(), block_now())

    with module.register_forward_pre_hook(enter), module.register_forward_hook(leave, always_call=True):
        yield
