"""Shows each operator of a pass to a watcher, with what it draws and writes, and follows memory through the pass."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar

import torch
from torch import Tensor, UntypedStorage

from maskless._front.rng import TORCH_WORD_LIMIT
from maskless.torch._install import is_installed
from maskless.torch._internals import (
    PLAIN_TYPES,
    Args,
    DispatchMode,
    Kwargs,
    Operator,
    TrialMode,
    arguments_by_name,
    is_real,
    written_by,
)
from maskless.torch._probe.trees import tensors_of
from maskless.torch._runtime.devices import is_too_small_to_gain, suits_kernels

_Mark = TypeVar("_Mark")
# Kinds go by the name of the function that the model calls, since below it torch has only `bernoulli_`.
KINDS = {
    "dropout": "dropout",
    "alpha_dropout": "alpha dropout",
    "feature_alpha_dropout": "alpha dropout",
    **dict.fromkeys(("dropout1d", "dropout2d", "dropout3d", "feature_dropout"), "channel dropout"),
    **dict.fromkeys(("scaled_dot_product_attention", "multi_head_attention_forward"), "attention"),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), "recurrent dropout"),
}
_TAGGED_WITHOUT_DRAWING = ("_fused_sdp_choice", "_nested_tensor_softmax", "_flash_attention_forward_no_dropout")
FRESH_KEY = "a key"  # Our own dropout makes this kind of draw when nothing gives it a key.


class Drawn(NamedTuple):
    """Describes what one call of an operator draws."""

    kind: str
    rate: float | None
    is_ours: bool


def _our_draw(name: str, arguments: dict[str, Any]) -> tuple[str, float | None] | None:
    if not arguments.get("p") or name.endswith("_backward"):
        return None
    kind = {"alpha_dropout": "alpha dropout", "flash_attention": "attention"}.get(name, name)
    if name == "dropout":
        key = arguments["rng"]  # A table by token may also change along an axis after that of the samples.
        sample_axis = max((axis for axis in arguments["shared_axes"] if axis < key.dim() - 1), default=None)
        if axes := [axis for axis in arguments["shared_axes"] if axis != sample_axis]:
            kind = "channel dropout" if 1 not in axes else "drop path"
    return kind, arguments["p"]


def _torchs_draw(name: str, arguments: dict[str, Any]) -> tuple[str, float | None] | None:
    if name == "randint" and arguments["high"] == TORCH_WORD_LIMIT and list(arguments["size"][-1:]) == [2]:
        return FRESH_KEY, None
    if arguments.get("training") is False or name.startswith(_TAGGED_WITHOUT_DRAWING):
        return None
    if name.startswith("bernoulli"):
        keep = arguments.get("p")
        return "bernoulli", round(1 - keep, 12) if isinstance(keep, float) else None
    if "train" in arguments or "dropout_p" in arguments:
        rate = arguments.get("p", arguments.get("dropout_p", arguments.get("dropout")))
        drops = rate and arguments.get("train") is not False
        return ("attention" if "dropout_p" in arguments else "dropout", rate) if drops else None
    return name.rstrip("_"), None


def _is_ours_beneath(name: str, args: Sequence[Any]) -> bool:
    """In inference mode we see torch's operator whole, before it reaches the kernel that `install` gave it."""
    kind = KINDS.get(name.rstrip("_"))
    if kind is None or not is_installed() or not suits_kernels(args[0]) or not is_real(args[:1]):
        return False
    return args[0].is_cpu or not (kind in ("attention", "recurrent dropout") or is_too_small_to_gain(args[0]))


class Call:
    """Describes a call of an operator, which has yet to run."""

    def __init__(self, func: Operator, args: Args, kwargs: Kwargs) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs or {}
        self.name = func.__name__.partition(".")[0]

    @property
    def arguments(self) -> dict[str, Any]:
        return arguments_by_name(self.func, self.args, self.kwargs)

    def drawn(self) -> Drawn | None:
        is_ours = self.func.namespace == "maskless"
        if not is_ours and torch.Tag.nondeterministic_seeded not in getattr(self.func, "tags", ()):
            return None
        found = (_our_draw if is_ours else _torchs_draw)(self.name, self.arguments)
        return None if found is None else Drawn(*found, is_ours or _is_ours_beneath(self.name, self.args))

    def read(self) -> list[Tensor]:
        """Returns the tensors whose values it uses. Any others only lend their form."""
        if self.name.startswith("new_") or self.name.endswith("_like"):
            return []
        return tensors_of(self.args[:1] if self.name.endswith("_as") else (self.args, self.kwargs))

    def written(self) -> list[Tensor]:
        """The schemas of batch norms do not own up to their statistics."""
        is_gathering = "batch_norm" in self.name and self.arguments.get("training")
        names = ["running_mean", "running_var"] if is_gathering else written_by(self.func)
        return tensors_of([self.arguments.get(name) for name in names])

    def run(self, **changed: object) -> Any:
        args = self.args
        if changed:
            args = [changed.pop(name, value) for name, value in zip(self.arguments, args, strict=False)]
        return self.func(*args, **self.kwargs | changed)


def has_memory(value: Any) -> TypeGuard[Tensor]:
    return type(value) in PLAIN_TYPES and value.layout is torch.strided and not (value.is_nested or value.is_meta)


class Marks(weakref.WeakKeyDictionary[UntypedStorage, _Mark]):
    """Marks tensors by their memory, so that views and edits in place need no rule. A mark goes when that is freed."""

    def of(self, value: object) -> _Mark | None:
        return self.get(value.untyped_storage()) if has_memory(value) else None

    def put(self, tree: object, mark: _Mark) -> None:
        self.update((tensor.untyped_storage(), mark) for tensor in tensors_of(tree) if has_memory(tensor))


def _show(watcher: Any, func: Operator, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
    return watcher.run(Call(func, args, kwargs))


class Watcher(DispatchMode):
    """Gives each operator of a real pass to the `run` of a subclass."""

    supports_higher_order_operators = True
    __torch_dispatch__ = _show

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code stays compiled, so a checkpoint's second run is like its first."""
        return True


class TrialWatcher(TrialMode):
    """Does so for a trial, in which compiled code runs eagerly."""

    __torch_dispatch__ = _show
