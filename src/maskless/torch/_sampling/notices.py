"""Warns, as a model runs inside `monte_carlo`, of switches that stay off and of passes that drop nothing."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn
from torch.compiler import is_dynamo_compiling

from maskless.torch._checkpoints import before_recomputation
from maskless.torch._internals import is_exporting, runs_while_tracing, with_side_effects
from maskless.torch._keyed import recall
from maskless.torch._probe import generators
from maskless.torch._probe.restoring import Changes
from maskless.torch._sites.naming import Modules
from maskless.torch._warnings import label, warn_once

_NOTHING_DROPPED = (
    "a pass inside monte_carlo dropped nothing, so its results have no spread from dropout. Many models are shipped "
    "with rates of 0: give a rate. `audit` shows what a pass in training draws"
)


@dataclass(eq=False)
class Listener:
    """Collects what happens in one open block."""

    model: nn.Module
    modules: Modules
    roots: set[int]  # These are the ids of the model, and of what it is a wrapper of.
    hand_made: set[int]  # These dropout modules have a rate, and draw by themselves.
    training: list[nn.Module]  # These modules must be in training.
    has_dropped: bool = False
    own_drops: int = 0  # This counts the calls of hand-made modules that changed their input.

    def progress(self) -> tuple[object, ...]:
        """Returns a value that changes whenever a mask is drawn."""
        return self.own_drops, recall.keyed_draws, generators.states()

    def check_open(self) -> None:
        if self not in _LISTENERS:
            raise RuntimeError(
                "a checkpoint recomputes a pass from a monte_carlo block that has ended, so it would drop otherwise. "
                "Run backward inside the block"
            )

    def tell(self, module: int, reason: str) -> None:
        where = label(*self.modules[module]) if module in self.modules else "the model"
        message = (
            f"monte_carlo may leave dropout off in {where}, or turn on more: {reason}. It is sure of a mask that has a "
            "module of its own, such as nn.Dropout, which is called in either mode"
        )
        warn_once(self.model, reason, message)


class _Activity:
    """Records that a pass has run. Compiled code can set this, as long as it does not read it."""

    has_run = False


_LISTENERS: list[Listener] = []
_ACTIVITY = _Activity()


def _listener_of(module: int) -> Listener | None:
    return next((each for each in reversed(_LISTENERS) if module in each.modules), None)


def listen(changes: Changes, listener: Listener) -> None:
    changes.append(lambda: _LISTENERS.remove(listener) if listener in _LISTENERS else None)
    _LISTENERS.append(listener)


@contextlib.contextmanager
def expecting_dropout(listener: Listener) -> Iterator[None]:
    """Compiled code, and a call of only a part of the model, cannot warn as they run."""
    before, _ACTIVITY.has_run = listener.progress(), False
    yield
    if _ACTIVITY.has_run and not listener.has_dropped and listener.progress() == before:
        warn_once(listener.model, "nothing", _NOTHING_DROPPED)


@runs_while_tracing
def _tell(module: int, reason: str) -> None:
    if listener := _listener_of(module) or next(reversed(_LISTENERS), None):
        listener.tell(module, reason)


def unexplained(value: object, module: object, reason: str, matters: bool) -> object:
    """Edited code calls this around a value that it cannot make true for dropout alone."""
    if matters:
        _tell(0 if is_dynamo_compiling() else id(module), reason)
    return value


def _note_run() -> None:
    _ACTIVITY.has_run = True


def refusing_late_backward(method: Callable[..., object]) -> Callable[..., object]:
    """Returns a method that no checkpoint around it can recompute after the block, when its dropout would be off."""

    @functools.wraps(method)
    def run(*args: object, **kwargs: object) -> object:
        if not is_dynamo_compiling() and args and (listener := _listener_of(id(args[0]))):
            before_recomputation(listener.check_open)
        return method(*args, **kwargs)

    return run


def observed(forward: Callable[..., object]) -> Callable[..., object]:
    """Returns a `forward` that also notes whether it has dropped."""

    @functools.wraps(forward)
    def run(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        if is_exporting():  # Nothing is drawn until the program runs.
            return forward(self, *args, **kwargs)
        with_side_effects(_note_run)
        listener = None if is_dynamo_compiling() else _listener_of(id(self))
        if listener is None or (listener.has_dropped and id(self) not in listener.roots | listener.hand_made):
            return forward(self, *args, **kwargs)
        for module in listener.training if id(self) in listener.roots else ():
            if not module.training:  # Someone has assigned to the flag.
                module.training = True
        before, out = listener.progress(), forward(self, *args, **kwargs)
        if id(self) in listener.hand_made and listener.progress() == before:
            if args and out is args[0]:
                listener.tell(id(self), "it is dropout with a rate, and yet it returned its input")
            else:
                listener.own_drops += 1  # It may have a generator of its own.
        if listener.progress() != before:
            listener.has_dropped = True
        elif id(self) in listener.roots:
            warn_once(listener.model, "nothing", _NOTHING_DROPPED)
        return out

    return run
