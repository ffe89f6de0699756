"""Checks of the arguments that the functions share."""

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from maskless._core.layout import FLOATS
from maskless._core.mask import Draw, check_p, check_where, scale_of
from maskless._front.rng import check_rng
from maskless._ops.plan import MOST_PLANS
from maskless.torch._internals import FLOAT32_UNDER_AUTOCAST, plain_layouts
from maskless.torch._runtime import sites
from maskless.torch._runtime.triton import triton_trouble
from maskless.torch._warnings import MasklessWarning

FLOAT_DTYPES = frozenset(getattr(torch, name) for name in FLOATS)
_Value = TypeVar("_Value")


def remember(known: dict[Any, Any], identity: Any, value: _Value) -> _Value:
    if len(known) >= MOST_PLANS:
        known.clear()
    known[identity] = value
    return value


def once_for_each_layout(check: Callable[..., _Value]) -> Callable[..., _Value]:
    """For a check of some tensors and options that looks at no values."""
    known: dict[Any, _Value] = {}

    def remembering(tensors: Sequence[Any], *options: Any) -> _Value:
        layouts = plain_layouts(tensors)
        if layouts is None:
            return check(tensors, *options)
        return known.get((layouts, options)) or remember(known, (layouts, options), check(tensors, *options))

    return remembering


def obstacle(x: Tensor) -> str:
    """Why the kernels cannot take this tensor, whatever its shape; empty if they can."""
    if x.is_nested or x.layout is not torch.strided:
        return "a nested tensor" if x.is_nested else f"a tensor of layout {x.layout}"
    if x.dtype not in FLOAT_DTYPES:
        return f"a tensor of dtype {x.dtype}"
    return "" if x.is_cpu else device_obstacle(x.device)


def device_obstacle(device: torch.device) -> str:
    if device.type != "cuda":
        return "" if device.type in ("cpu", "meta") else f"a tensor on {device.type}"
    trouble = triton_trouble(device.index or 0)
    return f"a tensor on cuda, where {trouble}" if trouble else ""


def check_tensor(name: str, x: Any, like: Tensor | None = None, shape: Sequence[int] | None = None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch tensor, got {type(x).__name__}")
    if obstacle(x):
        raise TypeError(f"{name} must be a dense {'/'.join(FLOATS)} tensor on a CPU or GPU, got {obstacle(x)}")
    if like is not None or shape is not None or type(x) is not Tensor:
        check_beside(name, x, like, shape)


def check_beside(name: str, x: Tensor, like: Tensor | None, shape: Sequence[int] | None) -> None:
    if x.is_nested or x.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {obstacle(x)}")
    if type(x).__name__ == "MaskedTensor":
        raise TypeError(f"{name} must be a dense tensor, got a MaskedTensor")
    if like is not None and x.device != like.device:
        raise ValueError(f"{name} must be on {like.device} like the input, got {x.device}")
    if shape is not None and x.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(x.shape)}")


def check_number(name: str, value: Any, low: float = -math.inf) -> float:
    if type(value) is float and low < value < math.inf:
        return value
    if isinstance(value, torch.SymFloat | torch.SymInt) or (
        isinstance(value, Tensor) and not value.dim() and not value.requires_grad
    ):
        value = float(value)  # as torch's own functions do
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    number = float(value)
    if not (low <= number < math.inf and number > -math.inf):
        bound = "" if low == -math.inf else f" and at least {low}"
        raise ValueError(f"{name} must be finite{bound}, got {value!r}")
    return number


def check_axes(name: str, x: Tensor, least: int) -> None:
    if x.dim() < least:
        raise ValueError(f"{name} must have {least} or more axes, got shape {tuple(x.shape)}")


def check_optional(x: Tensor, residual: Any = None, **rows: Any) -> None:
    """Check the input, a residual of its shape, and tensors that are one of its rows long."""
    check_tensor("x", x)
    if residual is not None:
        check_tensor("residual", residual, x, x.shape)
    for name, row in rows.items():
        if row is not None:
            if not x.dim():
                raise ValueError(f"{name} needs an input with at least one axis, got shape ()")
            check_tensor(name, row, x, x.shape[-1:])


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, MasklessWarning, stacklevel=4)


def warn_left_to_torch(reason: str) -> None:
    sites.refuse(f"it drops {reason}", "Drop a plain float tensor there, or set the rate to 0")
    if not torch.compiler.is_compiling():
        _warn_once(f"maskless leaves dropout on {reason} to torch")


def any_given(*arguments: Any) -> bool:
    return any(each is not None for each in arguments)


def goes_to_torch(x: Any, drops: bool, customised: bool, name: str = "x") -> bool:
    """For functions that torch has too: whether its own must take this input. Anything else bad is an error."""
    if isinstance(x, Tensor):
        reason = obstacle(x)
        if not reason:
            return False
        if not customised and (x.is_floating_point() or x.is_complex()):
            if drops:
                warn_left_to_torch(reason)
            return True
    elif isinstance(x, torch.fx.Proxy) and not customised:
        return True
    check_tensor(name, x)
    return False


_USUAL_DRAWS: dict[float, Draw] = {}


def usual_draw(p: float) -> Draw:
    """Kept, because making one takes half a microsecond."""
    if is_dynamo_compiling():
        return Draw(None, p, scale_of(p))
    return _USUAL_DRAWS.get(p) or remember(_USUAL_DRAWS, p, Draw(None, p, scale_of(p)))


def check_draw(shape: Sequence[int], p: Any, training: bool, rng: Any, shared_axes: Any, mode: Any, shard: Any) -> Draw:
    """The draw, still without its key. Its `p` is 0 if nothing is dropped."""
    if rng is not None and not (type(rng) is int and 0 <= rng < 2**64):
        check_rng(rng)
    is_everywhere = shard is None and type(shared_axes) is tuple and not shared_axes
    if is_everywhere and training and type(p) is float and 0 < p < 1 and mode == "upscale_in_train":
        return usual_draw(p)
    p = check_p(p)
    where = check_where(shape, shared_axes, shard)
    return Draw(None, p if training else 0.0, scale_of(p, training, mode), where)


def autocast_widens(name: str, x: Tensor) -> bool:
    """Whether torch's operator of this name would give float32 for 16-bit data here."""
    device = "cuda" if x.is_cuda else "cpu"
    return (device, name) in FLOAT32_UNDER_AUTOCAST and torch.is_autocast_enabled(device)


def check_model(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
