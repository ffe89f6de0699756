"""Provides dropout, a residual and a norm, as one function."""

from collections.abc import Sequence
from typing import Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from maskless._core.mask import Mode, Shard
from maskless._front.docstrings import explained
from maskless._ops.checks import check_shape
from maskless.torch._operations.norm import DropoutAddNorm, ScaledDropoutAddNorm
from maskless.torch._runtime.autocast import autocast_widens
from maskless.torch._runtime.checks import check_number, check_tensor
from maskless.torch._runtime.devices import FLOAT_DTYPES
from maskless.torch._runtime.dispatch import dispatch
from maskless.torch._runtime.draws import checked_draw
from maskless.torch._runtime.keys import Rng, Samples
from maskless.torch._runtime.operation import Tensors

_ARGUMENTS = {
    "weight": "Multiplies each row after the norm, or None.",
    "x_bias": "Added to each row of `x` before dropout, or None.",
    "row_scale": "Multiplies each row after dropout. It broadcasts to `x.shape[:-1]`, or is None.",
    "column_scale": "Multiplies each column after dropout, as LayerScale does; or None.",
    "eps": "Added under the square root.",
    "prenorm": "Return the norm and its input `h`, which is the next block's residual.",
    "out_dtype": "The norm's dtype, whatever that of `h`. By default the same, or float32 where autocast gives that.",
}
# These are the arguments of `checked_draw` after the shape.
_Settings = tuple[float, bool, Rng, Sequence[int], Mode, Shard | None, Samples | None]


class _NormKeywords(TypedDict, total=False):
    """Holds the keywords that do not decide the type of the result."""

    x_bias: Tensor | None
    row_scale: Tensor | None
    column_scale: Tensor | None
    eps: float
    out_dtype: torch.dtype | None
    rng: Rng
    shared_axes: Sequence[int]
    mode: Mode
    shard: Shard | None
    samples: Samples | None


def _dropout_add_norm(
    centred: bool, inputs: Tensors, eps: float, prenorm: bool, out_dtype: torch.dtype | None, settings: _Settings
) -> Tensor | tuple[Tensor, Tensor]:
    x = inputs[0]
    if type(x) is not Tensor or x.is_nested:  # The operation checks the rest, once for each layout.
        check_tensor("x", x)
    if out_dtype is not None and not (isinstance(out_dtype, torch.dtype) and out_dtype in FLOAT_DTYPES):
        raise TypeError(f"out_dtype must be torch's float32, float64, float16 or bfloat16, or None, got {out_dtype!r}")
    widens = autocast_widens("layer_norm" if centred else "rms_norm", x)
    draw, source = checked_draw(x.shape, *settings, DropoutAddNorm.inner_axes)
    if (row_scale := inputs[-2]) is not None:
        check_tensor("row_scale", row_scale)
        check_shape("row_scale", row_scale.shape, x.shape[:-1], broadcasts=True)
        inputs = *inputs[:-2], row_scale.expand(x.shape[:-1])[..., None], inputs[-1]
    kind, used = (DropoutAddNorm, inputs[:-2]) if row_scale is inputs[-1] is None else (ScaledDropoutAddNorm, inputs)
    eps = eps if type(eps) is float and 0 <= eps < 1 else check_number("eps", eps, 0)
    out, h = dispatch(kind(eps, centred, widens, out_dtype), used, draw, source)
    return (out, h) if prenorm else out


@overload
def dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    p: float = ...,
    training: bool = ...,
    *,
    prenorm: Literal[False] = ...,
    **options: Unpack[_NormKeywords],
) -> Tensor: ...


@overload
def dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    p: float = ...,
    training: bool = ...,
    *,
    prenorm: Literal[True],
    **options: Unpack[_NormKeywords],
) -> tuple[Tensor, Tensor]: ...


@overload
def dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    p: float = ...,
    training: bool = ...,
    *,
    prenorm: bool,
    **options: Unpack[_NormKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...


@explained(bias="Added to each row after the norm, or None.", **_ARGUMENTS)
def dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    p: float = 0.5,
    training: bool = True,
    *,
    x_bias: Tensor | None = None,
    row_scale: Tensor | None = None,
    column_scale: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    out_dtype: torch.dtype | None = None,
    rng: Rng = None,
    shared_axes: Sequence[int] = (),
    mode: Mode = "upscale_in_train",
    shard: Shard | None = None,
    samples: Samples | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Give the layer norm of `h = dropout(x + x_bias) + residual` over the last axis; with `prenorm`, that and `h`."""
    settings = p, training, rng, shared_axes, mode, shard, samples
    inputs = x, x_bias, residual, weight, bias, row_scale, column_scale
    return _dropout_add_norm(True, inputs, eps, prenorm, out_dtype, settings)


@overload
def dropout_add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    p: float = ...,
    training: bool = ...,
    *,
    prenorm: Literal[False] = ...,
    **options: Unpack[_NormKeywords],
) -> Tensor: ...


@overload
def dropout_add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    p: float = ...,
    training: bool = ...,
    *,
    prenorm: Literal[True],
    **options: Unpack[_NormKeywords],
) -> tuple[Tensor, Tensor]: ...


@overload
def dropout_add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    p: float = ...,
    training: bool = ...,
    *,
    prenorm: bool,
    **options: Unpack[_NormKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...


@explained(**_ARGUMENTS)
def dropout_add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    p: float = 0.5,
    training: bool = True,
    *,
    x_bias: Tensor | None = None,
    row_scale: Tensor | None = None,
    column_scale: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    out_dtype: torch.dtype | None = None,
    rng: Rng = None,
    shared_axes: Sequence[int] = (),
    mode: Mode = "upscale_in_train",
    shard: Shard | None = None,
    samples: Samples | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Give the RMS norm of `h = dropout(x + x_bias) + residual` over the last axis; with `prenorm`, that and `h`."""
    settings = p, training, rng, shared_axes, mode, shard, samples
    inputs = x, x_bias, residual, weight, None, row_scale, column_scale
    return _dropout_add_norm(False, inputs, eps, prenorm, out_dtype, settings)
