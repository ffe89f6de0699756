"""Implements `audit`, which runs a step and sees who draws each mask."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from maskless.torch._internals import Args, Kwargs
from maskless.torch._probe.watching import FRESH_KEY, KINDS, Call, Watcher
from maskless.torch._runtime.checks import check_model
from maskless.torch._runtime.keys import in_backward


class AuditSite(NamedTuple):
    """Records one kind of draw in one module, and how often it happened."""

    module: str  # This names the innermost module that was running, and is "" for the model itself.
    kind: str
    rate: float | None  # It is None for random numbers that have no rate, such as `torch.rand`'s.
    drawn_by: str  # It is "maskless" or "torch".
    calls: int


@dataclass
class Audit:
    """Holds what `audit` found. `sites` is in the order of each one's first draw."""

    sites: list[AuditSite]

    def __str__(self) -> str:
        lines = []
        for module, kind, rate, drawn_by, calls in self.sites:
            at = "" if rate is None else f" at {rate:g}"
            lines.append(f"{module or 'the model itself'}: {calls} x {kind}{at}, drawn by {drawn_by}")
        return "\n".join(lines) or "Nothing was drawn."


class _RunningFunction(TorchFunctionMode):
    """Knows which of torch's dropout functions is running."""

    kind = ""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs = None,
    ) -> object:
        name = "" if str(func).startswith("maskless.") else getattr(func, "__name__", "")
        outer, self.kind = self.kind, KINDS.get(name.rstrip("_"), "")
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.kind = outer


class _Draws(Watcher):
    def __init__(self, model: nn.Module, calls: _RunningFunction) -> None:
        super().__init__()
        self.names = {id(module): name for name, module in model.named_modules()}
        self.calls, self.thread, self.running = calls, threading.get_ident(), [""]
        self.counts: Counter[tuple[str, str, float | None, str]] = Counter()

    def enter(self, module: nn.Module, *rest: object) -> None:
        if threading.get_ident() == self.thread and id(module) in self.names:
            self.running.append(self.names[id(module)])

    def leave(self, module: nn.Module, *rest: object) -> None:
        if threading.get_ident() == self.thread and id(module) in self.names:
            self.running.pop()

    def run(self, call: Call) -> object:
        if (drawn := call.drawn()) and drawn.kind != FRESH_KEY and not in_backward():
            drawn_by = "maskless" if drawn.is_ours else "torch"
            self.counts[self.running[-1], self.calls.kind or drawn.kind, drawn.rate, drawn_by] += 1
        return call.run()


def audit(model: nn.Module, step: Callable[[], object]) -> Audit:
    """Call `step()` once, eagerly, and tell who drew random numbers where. Recomputations are not counted.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Dropout(0.1))
    >>> print(audit(model, lambda: model(torch.ones(4))))
    0: 1 x dropout at 0.1, drawn by torch
    """
    check_model(model)
    if not callable(step):
        raise TypeError(f"step must be a function of no arguments, got {type(step).__name__}")
    calls = _RunningFunction()
    draws = _Draws(model, calls)
    with contextlib.ExitStack() as stack:
        stack.enter_context(register_module_forward_pre_hook(draws.enter))
        stack.enter_context(register_module_forward_hook(draws.leave, always_call=True))
        with torch.compiler.set_stance("force_eager"), calls, draws:
            step()
    return Audit([AuditSite(*site, count) for site, count in draws.counts.items()])
