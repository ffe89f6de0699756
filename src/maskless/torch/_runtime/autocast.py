"""Follows torch's rules for autocast, which our operators are not subject to by themselves."""

from typing import Any

import torch
from torch import Tensor

from maskless.torch._internals import FLOAT32_UNDER_AUTOCAST


def autocast(like: Tensor, *tensors: Any) -> list[Any]:
    """Cast as autocast does for a matrix product."""
    device = "cpu" if like.is_cpu else like.device.type
    has_autocast = like.is_cpu or like.is_cuda or torch.amp.is_autocast_available(device)
    if not (has_autocast and torch.is_autocast_enabled(device)):
        return list(tensors)
    dtype = torch.get_autocast_dtype(device)
    eligible = (torch.float32, torch.float16, torch.bfloat16)
    return [each.to(dtype) if isinstance(each, Tensor) and each.dtype in eligible else each for each in tensors]


def autocast_widens(name: str, x: Tensor) -> bool:
    """Tells whether torch's operator of this name would give float32 for 16-bit data here."""
    device = "cpu" if x.is_cpu or x.is_meta else x.device.type
    return (device, name) in FLOAT32_UNDER_AUTOCAST and torch.is_autocast_enabled(device)
