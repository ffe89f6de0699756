"""Tells what an operator draws, as a dispatch mode sees it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from maskless._front.rng import TORCH_WORD_LIMIT
from maskless.torch._install import is_installed
from maskless.torch._internals import Args, DispatchMode, Kwargs, Operator, arguments_by_name, is_real
from maskless.torch._runtime.devices import suits_kernels
from maskless.torch._runtime.keys import in_backward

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

    operator: str
    arguments: dict[str, Any]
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
    return bool(args[0].is_cpu) or kind not in ("attention", "recurrent dropout")


def drawn_by(func: Operator, args: Args, kwargs: dict[str, object]) -> Drawn | None:
    name, is_ours = func.overloadpacket.__name__, func.namespace == "maskless"
    arguments = arguments_by_name(func, args, kwargs)
    found = (_our_draw if is_ours else _torchs_draw)(name, arguments)
    return None if found is None else Drawn(name, arguments, *found, is_ours or _is_ours_beneath(name, args))


class Watcher(DispatchMode):
    """Runs every operator as it is, and shows each draw outside backward to a subclass."""

    supports_higher_order_operators = True

    def run(self, func: Operator, args: Args, kwargs: dict[str, object], drawn: Drawn | None) -> object:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Operator, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        kwargs = kwargs or {}
        may_draw = func.namespace == "maskless" or torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        return self.run(func, args, kwargs, drawn_by(func, args, kwargs) if may_draw and not in_backward() else None)
