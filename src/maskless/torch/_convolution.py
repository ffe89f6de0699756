"""Stands in for torch's convolutions where a compiler does not know the batch's size.

Torch chooses a convolution's layout by that size. Without one it assumes a layout that its kernels do not keep, up to
release 2.16 at least. These operators call the same kernels, and state the layout of what they return.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from maskless.torch._runtime.schemas import LIBRARY

_Lengths = int | Sequence[int]
_OPTIONS = "int[] stride, int[] padding, int[] dilation, int groups, MemoryFormat layout"


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, groups, layout = options
    out = torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)
    return out.contiguous(memory_format=layout)


def _backward(grad: Tensor, x: Tensor, weight: Tensor, wanted: list[bool], *options: Any) -> list[Tensor]:
    stride, padding, dilation, groups, layout = options
    found = torch.ops.aten.convolution_backward(
        grad, x, weight, weight.shape[:1], stride, padding, dilation, False, [0] * len(stride), groups, wanted
    )
    layouts = layout, torch.contiguous_format, torch.contiguous_format
    return [
        each.contiguous(memory_format=own)
        for each, own, is_wanted in zip(found, layouts, wanted, strict=True)
        if is_wanted
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[3:]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted, grad = list(ctx.needs_input_grad[:3]), grad.contiguous(memory_format=ctx.options[-1])
    found = iter(torch.ops.maskless.convolution_backward(grad, *ctx.saved_tensors, wanted, *ctx.options))
    return *[next(found) if is_wanted else None for is_wanted in wanted], *[None] * len(ctx.options)


LIBRARY.define(f"convolution(Tensor x, Tensor weight, Tensor? bias, {_OPTIONS}) -> Tensor")
LIBRARY.define(f"convolution_backward(Tensor grad, Tensor x, Tensor weight, bool[] wanted, {_OPTIONS}) -> Tensor[]")
for _name, _kernel in (("convolution", _forward), ("convolution_backward", _backward)):
    LIBRARY.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"maskless::{_name}", _kernel, lib=LIBRARY)
torch.library.register_autograd("maskless::convolution", _gradients, setup_context=_save, lib=LIBRARY)


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Lengths = 1,
    padding: _Lengths | str = 0,
    dilation: _Lengths = 1,
    groups: int = 1,
) -> Tensor:
    def along_each_axis(lengths: _Lengths) -> list[int]:
        given = [lengths] if isinstance(lengths, int) else list(lengths)
        return given * ((weight.dim() - 2) // len(given))

    stride, dilation = along_each_axis(stride), along_each_axis(dilation)
    if isinstance(padding, str):
        totals = [
            step * (size - 1) * (padding == "same") for step, size in zip(dilation, weight.shape[2:], strict=True)
        ]
        input = torch.nn.functional.pad(input, [side for total in reversed(totals) for side in (0, total % 2)])
        padding = [total // 2 for total in totals]
    if torch.is_autocast_enabled(kind := input.device.type) and weight.dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(kind)
        input, weight, bias = input.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype)
    is_channels_last = any(
        each.shape[1] > 1 and each.stride(1) == 1 and not each.is_contiguous() for each in (input, weight)
    )
    # Inductor too convolves images on a CPU with their channels last.
    layout = (
        torch.channels_last if weight.dim() == 4 and (is_channels_last or input.is_cpu) else torch.contiguous_format
    )
    input = input.contiguous(memory_format=layout)
    out = torch.ops.maskless.convolution(
        input, weight, bias, stride, along_each_axis(padding), dilation, groups, layout
    )
    return out if is_channels_last else out.contiguous()


def stand_in_for(target: object) -> object:
    """Returns what a graph is to call in place of this function, on a batch of unknown size."""
    if target in (torch.conv1d, torch.conv2d, torch.conv3d):
        return _convolve
    if getattr(target, "__name__", "").startswith(("conv_", "convolution")):
        raise ValueError(f"it calls {target.__name__}")  # type: ignore[attr-defined]
    return target
