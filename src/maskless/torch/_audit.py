"""`audit`: run a step, and see who draws each mask."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from maskless._front.rng import TORCH_WORD_LIMIT
from maskless.torch._install import is_installed
from maskless.torch._internals import DispatchMode, arguments_by_name, is_real
from maskless.torch._runtime.checks import check_model, obstacle
from maskless.torch._runtime.keys import in_backward

# By the name of the function that the model calls, since below it torch has only `bernoulli_`.
_KINDS = {
    "dropout": "dropout",
    "alpha_dropout": "alpha dropout",
    "feature_alpha_dropout": "alpha dropout",
    **dict.fromkeys(("dropout1d", "dropout2d", "dropout3d", "feature_dropout"), "channel dropout"),
    **dict.fromkeys(("scaled_dot_product_attention", "multi_head_attention_forward"), "attention"),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), "recurrent dropout"),
}


class AuditSite(NamedTuple):
    """One kind of draw in one module, and how often it happened."""

    module: str  # the innermost that was running; "" for the model itself
    kind: str
    rate: float | None  # None for random numbers that have no rate, such as `torch.rand`'s
    drawn_by: str  # "maskless" or "torch"
    calls: int


@dataclass
class Audit:
    """`sites` is in the order of each one's first draw."""

    sites: list[AuditSite]

    def __str__(self) -> str:
        lines = []
        for module, kind, rate, drawn_by, calls in self.sites:
            at = "" if rate is None else f" at {rate:g}"
            lines.append(f"{module or 'the model itself'}: {calls} x {kind}{at}, drawn by {drawn_by}")
        return "\n".join(lines) or "Nothing was drawn."


Audit.__module__ = AuditSite.__module__ = "maskless.torch"


class _Calls(TorchFunctionMode):
    """Knows which of torch's dropout functions is running."""

    kind = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = "" if str(func).startswith("maskless.") else getattr(func, "__name__", "")
        outer, self.kind = self.kind, _KINDS.get(name.rstrip("_"), "")
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.kind = outer


def _our_draw(name: str, arguments: dict[str, Any]) -> tuple[str, float | None] | None:
    if not arguments["p"] or name.endswith("_backward"):
        return None
    kind = {"alpha_dropout": "alpha dropout", "flash_attention": "attention"}.get(name, name)
    if name == "dropout":
        sample_axis = arguments["rng"].dim() - 2
        if axes := [axis for axis in arguments["shared_axes"] if axis != sample_axis]:
            kind = "channel dropout" if 1 not in axes else "drop path"
    return kind, arguments["p"]


def _torchs_draw(name: str, arguments: dict[str, Any]) -> tuple[str, float | None] | None:
    if name == "randint" and arguments["high"] == TORCH_WORD_LIMIT and list(arguments["size"][-1:]) == [2]:
        return None  # one of our keys
    if arguments.get("training") is False:
        return None
    if name.startswith("bernoulli"):
        keep = arguments.get("p")
        return "bernoulli", round(1 - keep, 12) if isinstance(keep, float) else None
    if "train" in arguments or "dropout_p" in arguments:
        rate = arguments.get("p", arguments.get("dropout_p", arguments.get("dropout")))
        drops = rate and arguments.get("train") is not False
        return ("attention" if "dropout_p" in arguments else "dropout", rate) if drops else None
    return name.rstrip("_"), None


def _is_ours_beneath(name: str, args: Any) -> bool:
    """In inference mode we see torch's operator whole, before it reaches the kernel that `install` gave it."""
    kind = _KINDS.get(name.rstrip("_"))
    if kind is None or not is_installed() or obstacle(args[0]) or not is_real(args[:1]):
        return False
    return bool(args[0].is_cpu) or kind not in ("attention", "recurrent dropout")


class _Draws(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, calls: _Calls) -> None:
        super().__init__()
        self.names = {id(module): name for name, module in model.named_modules()}
        self.calls, self.thread, self.running = calls, threading.get_ident(), [""]
        self.counts: Counter[tuple[str, str, float | None, str]] = Counter()

    def enter(self, module: nn.Module, *rest: Any) -> None:
        if threading.get_ident() == self.thread and id(module) in self.names:
            self.running.append(self.names[id(module)])

    def leave(self, module: nn.Module, *rest: Any) -> None:
        if threading.get_ident() == self.thread and id(module) in self.names:
            self.running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_ours = kwargs or {}, func.namespace == "maskless"
        if (is_ours or torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())) and not in_backward():
            name = func.overloadpacket.__name__
            draw = (_our_draw if is_ours else _torchs_draw)(name, arguments_by_name(func, args, kwargs))
            if draw is not None:
                drawn_by = "maskless" if is_ours or _is_ours_beneath(name, args) else "torch"
                self.counts[self.running[-1], self.calls.kind or draw[0], draw[1], drawn_by] += 1
        return func(*args, **kwargs)


def audit(model: nn.Module, step: Callable[[], Any]) -> Audit:
    """Call `step()` once, eagerly, and tell who drew random numbers where. Recomputations are not counted.

    >>> model = nn.Sequential(nn.Dropout(0.1))
    >>> print(audit(model, lambda: model(torch.ones(4))))
    0: 1 x dropout at 0.1, drawn by torch
    """
    check_model(model)
    if not callable(step):
        raise TypeError(f"step must be a function of no arguments, got {type(step).__name__}")
    calls = _Calls()
    draws = _Draws(model, calls)
    with contextlib.ExitStack() as stack:
        stack.enter_context(register_module_forward_pre_hook(draws.enter))
        stack.enter_context(register_module_forward_hook(draws.leave, always_call=True))
        with torch.compiler.set_stance("force_eager"), calls, draws:
            step()
    return Audit([AuditSite(*site, count) for site, count in draws.counts.items()])
