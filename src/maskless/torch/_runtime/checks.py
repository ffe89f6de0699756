"""Checks the arguments that the functions share."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from maskless._core.layout import FLOATS
from maskless.torch._runtime.devices import obstacle, warn_left_to_torch


def check_tensor(name: str, x: object, like: Tensor | None = None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch tensor, got {type(x).__name__}")
    if obstacle(x):
        raise TypeError(f"{name} must be a dense {'/'.join(FLOATS)} tensor, got {obstacle(x)}")
    if like is not None or type(x) is not Tensor:
        check_beside(name, x, like)


def check_operand(name: str, x: object, like: Tensor) -> None:
    """Checks a tensor beside the input. An attention mask may also be boolean."""
    if name == "attn_mask" and isinstance(x, Tensor) and x.dtype is torch.bool:
        check_beside(name, x, like)
    else:
        check_tensor(name, x, like)


def check_beside(name: str, x: Tensor, like: Tensor | None) -> None:
    if x.is_nested or x.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {obstacle(x)}")
    if type(x).__name__ == "MaskedTensor":
        raise TypeError(f"{name} must be a dense tensor, got a MaskedTensor")
    if like is not None and x.device != like.device:
        raise ValueError(f"{name} must be on {like.device} like the input, got {x.device}")


def check_number(name: str, value: Any, low: float = -math.inf) -> float:
    if type(value) is not float:
        is_scalar = isinstance(value, Tensor) and not value.dim() and not value.requires_grad  # Torch takes those too.
        if isinstance(value, bool) or not (
            is_scalar or isinstance(value, numbers.Real | torch.SymFloat | torch.SymInt)
        ):
            raise TypeError(f"{name} must be a real number, got {value!r}")
        value = float(value)
    if not (low <= value < math.inf and value > -math.inf):
        raise ValueError(f"{name} must be finite{'' if low == -math.inf else f' and at least {low}'}, got {value!r}")
    return value


def check_axes(name: str, x: Tensor, least: int) -> None:
    if x.dim() < least:
        raise ValueError(f"{name} must have {least} or more axes, got shape {tuple(x.shape)}")


def goes_to_torch(x: object, drops: bool, own_arguments: Sequence[object], name: str = "x") -> bool:
    """Tell whether torch's function must take this input. It cannot if one of the arguments that it lacks is given."""
    reason = obstacle(x) if isinstance(x, Tensor) else "no tensor"
    if reason and all(each is None for each in own_arguments):
        if isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()):
            if drops:
                warn_left_to_torch(reason)
            return True
        if isinstance(x, torch.fx.Proxy):
            return True
    if reason:
        check_tensor(name, x)
    return False


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
