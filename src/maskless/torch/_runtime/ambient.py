"""Holds what surrounds a call that has no `rng`: the module that is running, and whoever chooses keys for it.

`keyed` puts its chooser here when it is imported, so that nothing on the way to a kernel has to import `keyed`.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from maskless._core.mask import Draw
from maskless.torch._internals import with_side_effects
from maskless.torch._runtime.keys import KeySource

_P = ParamSpec("_P")
_Result = TypeVar("_Result")


class KeyChooser(Protocol):
    def is_keying(self) -> bool:
        """Tell whether a draw now may be a keyed one, or repeat one. Only then are the others worth asking."""

    def is_keyed_here(self, device: torch.device) -> bool:
        """Tell whether the running module is one of a keyed model's."""

    def placed(
        self, shape: Sequence[int], device: torch.device, draw: Draw, rng: KeySource, inner_axes: int = 0
    ) -> tuple[Draw, KeySource]:
        """Give the draw and the `rng` to go on with. A call that has ids of its own keeps them."""

    def follows_rows(self) -> bool:
        """Tell whether a subset of a batch, taken along axis 0, would get its own part of the batch's keyed masks."""

    def refuse(self, reason: str, cure: str) -> None:
        """Raise if the running module is keyed. Call this before torch draws a mask in our place."""


class KeptRows(NamedTuple):
    """Says which samples of a batch the running branch was given."""

    batch: int
    rows: np.ndarray
    subsets: dict[Any, Any]  # This maps each keyed batch to those samples' part of it.


class _Surroundings:
    def __init__(self) -> None:
        self.module: nn.Module | None = None
        self.heads = 0  # This counts the heads of attention weights whose first axis holds the batch too.
        self.rows: KeptRows | None = None
        self.traced_rows: tuple[Tensor, int] | None = None  # Compiled code has its rows in a tensor, beside the batch.
        self.rate: float | None = None  # `monte_carlo` gives the running module's draws this rate.
        self.is_in_small_branch = False  # The running drop path is that of a branch that is too small to skip.
        self.is_trial = False  # This thread only tries a branch out, so it neither keys nor skips.


class _Running(threading.local):
    def __init__(self) -> None:
        self.now = _Surroundings()  # Dynamo follows changes to a plain object, but not to a thread's own attributes.


chooser = cast(KeyChooser, None)
running = _Running()


def site_rate(p: Any, is_on: object) -> Any:
    """Returns the rate to use in place of `p`. A call that is off keeps its own."""
    return p if running.now.rate is None or not is_on else running.now.rate


def _swap(name: str, value: object) -> object:
    earlier = getattr(now := running.now, name)
    setattr(now, name, value)
    return earlier


def _traced_swap(name: str, value: object) -> object:
    return with_side_effects(_swap, name, value)


def run_with(
    name: str, value: object, function: Callable[_P, _Result], /, *args: _P.args, **kwargs: _P.kwargs
) -> _Result:
    swap = _traced_swap if torch.compiler.is_dynamo_compiling() else _swap
    outer = swap(name, value)
    try:
        return function(*args, **kwargs)
    finally:
        swap(name, outer)


def run_in(module: nn.Module, function: Callable[_P, _Result], /, *args: _P.args, **kwargs: _P.kwargs) -> _Result:
    """Call the function, whose draws are then that module's."""
    return run_with("module", module, function, *args, **kwargs) if chooser.is_keying() else function(*args, **kwargs)
