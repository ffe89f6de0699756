"""Provides the elementwise functions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskless._core.layout import FLOATS, MASK_DTYPES, describe, dtype_name, layout_of
from maskless._core.mask import Activation, Draw, Mode, Shard, check_activation, check_ints, check_p, scale_of
from maskless._front import explicit
from maskless._front.docstrings import explained
from maskless._ops.checks import check_shape
from maskless._ops.elementwise import DropoutForward
from maskless.torch._internals import is_plain
from maskless.torch._operations.elementwise import (
    BIAS_DROPOUT_ADD,
    PATCHED_DROPOUT,
    PLAIN_DROPOUT,
    ApplyMask,
    BiasActDropout,
)
from maskless.torch._runtime import ambient
from maskless.torch._runtime.checks import check_beside, check_tensor, goes_to_torch
from maskless.torch._runtime.devices import obstacle
from maskless.torch._runtime.dispatch import dispatch
from maskless.torch._runtime.draws import checked_draw, usual_draw
from maskless.torch._runtime.keys import Chosen, KeySource, Rng, Samples, draw_key, key_tensor, tensors_in
from maskless.torch._runtime.launch import launch
from maskless.torch._runtime.masks import flatten_draw, write_mask


@explained()
def dropout(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    rng: Rng = None,
    shared_axes: Sequence[int] = (),
    mode: Mode = "upscale_in_train",
    shard: Shard | None = None,
    samples: Samples | None = None,
) -> Tensor:
    """Zero each element with probability `p`, and scale the rest. With nothing to do, it returns `x` itself.

    >>> import torch
    >>> dropout(torch.ones(8), 0.5, rng=0)
    tensor([2., 0., 2., 2., 2., 2., 2., 2.])
    """
    if type(x) is not Tensor or obstacle(x):
        is_usual = shared_axes == () and mode == "upscale_in_train"
        if goes_to_torch(x, training, (rng, shard, samples, None if is_usual else mode)):
            return F.dropout(x, p, training, inplace)
    draw, source = checked_draw(x.shape, p, training, rng, shared_axes, mode, shard, samples)
    if not draw.p and draw.scale == 1:
        return x
    return _dropout_in_place(x, draw, source) if inplace else dispatch(PLAIN_DROPOUT, (x,), draw, source)[0]


def dropout_of_checked(x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """Applies dropout for a caller who knows that the kernels take `x`, and that something is dropped."""
    draw = usual_draw(p)
    return _dropout_in_place(x, draw, None) if inplace else dispatch(PATCHED_DROPOUT, (x,), draw, None)[0]


class _InPlace(torch.autograd.Function):
    """Records an in-place call without making it, so that autograd can refuse before anything is written."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, draw: Draw, key: object) -> Tensor:
        ctx.mark_dirty(x)
        ctx.draw, ctx.key = draw, key
        return x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return dispatch(PLAIN_DROPOUT, (dy,), ctx.draw, Chosen(ctx.key))[0], None, None


def _dropout_in_place(x: Tensor, draw: Draw, rng: KeySource) -> Tensor:
    if not is_plain((x, *tensors_in(rng))) or x.is_inference() != torch.is_inference_mode_enabled():
        return x.copy_(dispatch(PLAIN_DROPOUT, (x,), draw, rng)[0])
    if not x.is_contiguous() and layout_of("x", describe(x), FLOATS).may_overlap_itself():
        raise ValueError(f"x must not overlap itself when inplace is true, got strides {x.stride()}")
    if draw.p and ambient.chooser.is_keying():
        draw, rng = ambient.chooser.placed(x.shape, x.device, draw, rng)
    key = draw_key(rng, x, plain=True) if draw.p else None
    _InPlace.apply(x, draw, key)
    launch(DropoutForward(x=x, out=x), draw._replace(key=key))
    return x


@explained()
def bias_dropout_add(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    p: float = 0.5,
    training: bool = True,
    *,
    rng: Rng = None,
    shared_axes: Sequence[int] = (),
    mode: Mode = "upscale_in_train",
    shard: Shard | None = None,
    samples: Samples | None = None,
) -> Tensor:
    """Compute `dropout(x + bias) + residual`, in one pass each way."""
    check_tensor("x", x)
    draw, source = checked_draw(x.shape, p, training, rng, shared_axes, mode, shard, samples)
    return dispatch(BIAS_DROPOUT_ADD, (x, bias, residual), draw, source)[0]


@explained(bias="Added to each row before the activation, so as long as the last axis; or None.")
def bias_act_dropout(
    x: Tensor,
    bias: Tensor | None,
    activation: Activation,
    p: float = 0.5,
    training: bool = True,
    *,
    rng: Rng = None,
    shared_axes: Sequence[int] = (),
    mode: Mode = "upscale_in_train",
    shard: Shard | None = None,
    samples: Samples | None = None,
) -> Tensor:
    """Compute `dropout(activation(x + bias))`, in one pass each way."""
    check_tensor("x", x)
    draw, source = checked_draw(x.shape, p, training, rng, shared_axes, mode, shard, samples)
    return dispatch(BiasActDropout(check_activation(activation)), (x, bias), draw, source)[0]


@explained(
    out="Where to write the mask, in its own dtype.",
    device="Where to make it. By default a key tensor's device, or else torch's default.",
)
def keep_mask(
    shape: int | Sequence[int],
    p: float,
    *,
    rng: Rng = None,
    shared_axes: Sequence[int] = (),
    shard: Shard | None = None,
    samples: Samples | None = None,
    dtype: torch.dtype | type[bool] = torch.bool,
    packed: bool = False,
    out: Tensor | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """Return the mask that the other functions use, 1 where kept. A given `out` keeps its own dtype.

    >>> keep_mask(8, 0.5, rng=0, packed=True)
    tensor([253], dtype=torch.uint8)
    """
    symbolic = isinstance(shape, tuple | list) and any(isinstance(size, torch.SymInt) for size in shape)
    sizes = tuple(shape) if symbolic else check_ints("shape", shape)  # type: ignore[arg-type]
    stored = getattr(torch, explicit.check_mask_dtype(torch.bool if dtype is bool else dtype, packed))
    if out is None and device is None and isinstance(rng, Tensor):
        device = rng.device
    draw, source = checked_draw(sizes, p, True, rng, shared_axes, "upscale_in_train", shard, samples)
    if out is None:
        result = torch.empty(explicit.stored_shape(sizes, packed), dtype=stored, device=device)
    else:
        _check_mask("out", out, None if device is None else torch.empty(0, device=device), sizes, packed)
        result = out
    if draw.p and ambient.chooser.is_keying():
        draw, source = ambient.chooser.placed(sizes, result.device, draw, source)
    plain = is_plain((result, *tensors_in(source)))
    key = draw_key(source, result, plain) if draw.p else None
    if plain:
        torch.autograd.graph.increment_version(write_mask(draw._replace(key=key), sizes, packed, result))
        return result
    key = key_tensor((0, 0) if key is None else key, result.device)
    mask = torch.ops.maskless.keep_mask(key, list(sizes), result.dtype, packed, *flatten_draw(draw))
    return mask if out is None else out.copy_(mask)


def _check_mask(name: str, mask: object, like: Tensor | None, shape: Sequence[int], packed: bool) -> None:
    if not isinstance(mask, Tensor):
        raise TypeError(f"{name} must be a torch tensor, got {type(mask).__name__}")
    dtypes = ("uint8",) if packed else MASK_DTYPES
    if dtype_name(mask.dtype) not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {', '.join(dtypes)}, got {mask.dtype}")
    if mask.requires_grad:
        raise ValueError(f"{name} is a mask, which has no gradient, got a tensor with requires_grad=True")
    check_beside(name, mask, like)
    check_shape(name, mask.shape, explicit.stored_shape(tuple(shape), packed))


@explained(p="The rate that the mask was drawn at, which sets the scale.")
def apply_mask(x: Tensor, mask: Tensor, p: float, *, packed: bool = False, mode: Mode = "upscale_in_train") -> Tensor:
    """Apply dropout with a given mask, in which anything but 0 keeps."""
    check_tensor("x", x)
    _check_mask("mask", mask, x, x.shape, packed)
    if packed and hasattr(x, "device_mesh"):
        raise TypeError("mask must not be packed when x is a DTensor, got packed=True")
    draw = Draw(None, 0.0, scale_of(check_p(p), True, mode))
    return dispatch(ApplyMask(bool(packed)), (x, mask), draw, None)[0]
