"""Provides channel dropout, alpha dropout and drop path, with the signatures, errors and warnings of torch and timm."""

import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from maskless._core.mask import Mode, Shard, check_p
from maskless._front.docstrings import explained
from maskless.torch._functional import dropout
from maskless.torch._operations.elementwise import ShiftedDropout
from maskless.torch._runtime.checks import goes_to_torch
from maskless.torch._runtime.dispatch import dispatch
from maskless.torch._runtime.draws import checked_draw
from maskless.torch._runtime.keys import Rng, Samples

# This is SELU's value at minus infinity, negated.
_SATURATION = 1.7580993408473766
_CHANNEL_RATE = "The chance that a channel is dropped, from 0 to 1."
_Own = Callable[[Tensor, float, bool, bool], Tensor]  # This is torch's own function of the same name.
_Extras = tuple[Rng, Shard | None, Samples | None]  # These are the arguments that torch's function lacks.


def feature_axes(input: Tensor, first: int, drops: bool) -> tuple[int, ...]:
    if drops and first == 2 and input.dim() < 2 and input.numel():
        raise RuntimeError("Feature dropout requires at least 2 dimensions in the input")
    return tuple(range(first, input.dim()))


def _channel_dropout(own: _Own, input: Tensor, p: float, training: bool, inplace: bool, extras: _Extras) -> Tensor:
    if goes_to_torch(input, training, extras, "input"):
        return own(input, p, training, inplace)
    drops, rank = check_p(p) > 0 and training, input.dim()
    if own is F.dropout1d and rank not in (2, 3):
        raise RuntimeError(f"dropout1d: Expected 2D or 3D input, but received a {rank}D input.")
    if own is F.dropout2d and rank == 3:
        warnings.warn(
            "dropout2d: Received a 3D input to dropout2d and assuming that channel-wise 1D dropout behavior is "
            "desired. Use dropout1d for (N, C, L) input.",
            stacklevel=3,
        )
    elif (own is F.dropout2d and rank != 4) or (own is F.dropout3d and rank not in (4, 5)):
        warnings.warn(
            f"{own.__name__}: Received a {rank}-D input to {own.__name__}, which is deprecated. "
            "Use dropout for the same result.",
            stacklevel=3,
        )
    batched = own is F.dropout2d or rank == (3 if own is F.dropout1d else 5)
    axes = feature_axes(input, 1 + batched, drops)
    rng, shard, samples = extras
    return dropout(input, p, training, inplace, rng=rng, shared_axes=axes, shard=shard, samples=samples)


@explained(p=_CHANNEL_RATE)
def dropout1d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    rng: Rng = None,
    shard: Shard | None = None,
    samples: Samples | None = None,
) -> Tensor:
    """Drop whole channels of (N, C, L) or (C, L)."""
    return _channel_dropout(F.dropout1d, input, p, training, inplace, (rng, shard, samples))


@explained(p=_CHANNEL_RATE)
def dropout2d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    rng: Rng = None,
    shard: Shard | None = None,
    samples: Samples | None = None,
) -> Tensor:
    """Drop whole channels of (N, C, H, W)."""
    return _channel_dropout(F.dropout2d, input, p, training, inplace, (rng, shard, samples))


@explained(p=_CHANNEL_RATE)
def dropout3d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    rng: Rng = None,
    shard: Shard | None = None,
    samples: Samples | None = None,
) -> Tensor:
    """Drop whole channels of (N, C, D, H, W) or (C, D, H, W)."""
    return _channel_dropout(F.dropout3d, input, p, training, inplace, (rng, shard, samples))


def _alpha_dropout(own: _Own, input: Tensor, p: float, training: bool, inplace: bool, extras: _Extras) -> Tensor:
    if goes_to_torch(input, training, extras, "input"):
        return own(input, p, training, inplace)
    axes = feature_axes(input, 2, check_p(p) > 0 and training) if own is F.feature_alpha_dropout else ()
    rng, shard, samples = extras
    draw, source = checked_draw(input.shape, p, training, rng, axes, "upscale_in_train", shard, samples)
    if not draw.p:
        return input
    # The scale and the two shifts keep a mean of 0 and a variance of 1.
    scale = ((_SATURATION**2 * draw.p + 1) * (1 - draw.p)) ** -0.5 if draw.p < 1 else 0.0
    shifts = _SATURATION * scale * draw.p, _SATURATION * scale * (draw.p - 1)
    out = dispatch(ShiftedDropout(*shifts), (input,), draw._replace(scale=scale), source)[0]
    return input.copy_(out) if inplace else out


@explained()
def alpha_dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    rng: Rng = None,
    shard: Shard | None = None,
    samples: Samples | None = None,
) -> Tensor:
    """Apply dropout that keeps mean and variance, for SELU networks. As in torch, `training` is false by default."""
    return _alpha_dropout(F.alpha_dropout, input, p, training, inplace, (rng, shard, samples))


@explained(p=_CHANNEL_RATE)
def feature_alpha_dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    rng: Rng = None,
    shard: Shard | None = None,
    samples: Samples | None = None,
) -> Tensor:
    """Apply alpha dropout to whole channels."""
    return _alpha_dropout(F.feature_alpha_dropout, input, p, training, inplace, (rng, shard, samples))


@explained(
    drop_prob="The chance that a sample, an index of axis 0, is dropped.",
    scale_by_keep="Multiply kept samples by 1 / (1 - drop_prob).",
)
def drop_path(
    x: Tensor,
    drop_prob: float = 0.0,
    training: bool = False,
    scale_by_keep: bool = True,
    *,
    rng: Rng = None,
    shard: Shard | None = None,
    samples: Samples | None = None,
) -> Tensor:
    """Drop whole samples (stochastic depth)."""
    leaves = goes_to_torch(x, training, (rng, shard, samples))
    if not (check_p(drop_prob, "drop_prob") and training):
        return x if samples is None else dropout(x, 0.0, samples=samples)  # That call checks the ids.
    if leaves:
        return torch_drop_path(x, drop_prob, scale_by_keep)
    mode: Mode = "upscale_in_train" if scale_by_keep else "downscale_in_infer"
    return dropout(x, drop_prob, rng=rng, shared_axes=tuple(range(1, x.dim())), mode=mode, shard=shard, samples=samples)


def torch_drop_path(x: Tensor, drop_prob: float, scale_by_keep: bool) -> Tensor:
    factors = F.dropout(torch.ones([x.size(0)] + [1] * (x.dim() - 1), device=x.device), drop_prob)
    return x * (factors if scale_by_keep else factors.sign()).to(x.dtype)
