"""Finds a call's decisions, and stores what the function of its signature computes from them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskless._core.layout import FLOATS
from maskless._core.mask import Draw, Ints, Where, index_map
from maskless._ops import elementwise, linear, norm, softmax
from maskless._ops.attention import AttentionBackward, AttentionForward
from maskless._ops.plan import Call, run
from maskless._ops.problem import Binder, Host, Launch, Problem
from maskless._ops.tile_mask import WriteTileMask
from maskless._portable import kernels, masks
from maskless._portable.tiles import attend_in_tiles

_KERNELS: dict[type, Callable[[Any, kernels.Dropper], kernels.Results]] = {
    elementwise.DropoutForward: kernels.dropout_forward,
    elementwise.DropoutBackward: kernels.dropout_backward,
    elementwise.AlphaForward: kernels.alpha_forward,
    elementwise.ApplyBits: kernels.apply_bits,
    elementwise.WriteMask: kernels.write_mask,
    elementwise.WriteBits: kernels.write_bits,
    WriteTileMask: kernels.write_mask,
    norm.NormForward: kernels.norm_forward,
    norm.NormBackward: kernels.norm_backward,
    softmax.SoftmaxForward: kernels.softmax_forward,
    softmax.SoftmaxBackward: kernels.softmax_backward,
    linear.LinearForward: kernels.linear_forward,
    linear.LinearBackward: kernels.linear_backward,
}


def _decisions(call: Call, draw: Draw, shape: Ints, device: torch.device, host: Host) -> Tensor:
    if isinstance(call, WriteTileMask):
        run(WriteTileMask(mask_out=(mask := np.empty(shape, bool)), tile=call.tile), draw, host, backend="cpu")
        return masks.sent(mask, device)
    if isinstance(call, elementwise.ApplyBits):
        return masks.unpacked(call.bits).as_strided(shape, index_map(shape, draw.where)[1], draw.offset)
    if isinstance(call, elementwise.DropoutForward | elementwise.WriteBits) and call.mask is not None:
        return call.mask.bool()
    return masks.drawn(draw, shape, device, host)


def _compute(call: Call, draw: Draw, host: Host, shape: Ints | None = None) -> None:
    if isinstance(call, AttentionForward | AttentionBackward):
        attend_in_tiles(call, draw, functools.partial(_compute, host=host))
        return
    tensors = [each for each in call.operands(call) if each is not None]
    shape = call.dropped_shape() if shape is None else shape
    keep = _decisions(call, draw, shape, tensors[0].device, host).expand(shape)
    data = [getattr(call, name) for name, role in call.ROLES.items() if role.dtypes is FLOATS]
    real = torch.float64 if any(each is not None and each.dtype is torch.float64 for each in data) else torch.float32
    for name, values in _KERNELS[type(call)](call, kernels.Dropper(keep, draw.scale, real)).items():
        if (output := getattr(call, name)) is not None:
            output.copy_(values)


def prepare(problem: Problem) -> Binder:
    def bind(draw: Draw, first_index: int, numbers: Sequence[float]) -> Launch:
        placed = Draw(None, draw.p, draw.scale, Where(draw.where.shared_axes, draw.where.whole), first_index)

        def launch(tensors: Sequence[Any], addresses: list[int], key: object) -> None:
            call = problem.form.fill(dict(zip(problem.layouts, tensors, strict=True)), numbers)
            with torch.no_grad(), kernels.without_autocast(tensors[0].device):
                _compute(call, placed._replace(key=masks.key_on_host(key)), problem.host, problem.shape)

        return launch

    return bind
