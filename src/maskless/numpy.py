"""Provides dropout on NumPy arrays. See docs/interface.md for the arguments that all functions share."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from maskless._core.layout import FLOATS, dtype_name
from maskless._core.mask import (
    Activation,
    Draw,
    Mode,
    Shard,
    check_activation,
    check_ints,
    check_p,
    check_where,
    host_key,
    scale_of,
)
from maskless._cpu.runtime import pages
from maskless._front import explicit
from maskless._front.docstrings import explained
from maskless._front.frameworks import NUMPY_HOST, is_array
from maskless._front.rng import Rng, check_rng, is_generator, key_from
from maskless._front.samples import checked_ids, key_table, sample_where
from maskless._ops import plan
from maskless._ops.elementwise import ApplyBits, DropoutBackward, DropoutForward

__all__ = [
    "apply_mask",
    "bias_act_dropout",
    "bias_act_dropout_backward",
    "bias_dropout_add",
    "bias_dropout_add_backward",
    "dropout",
    "keep_mask",
]

Array = np.ndarray
Samples = Sequence[int] | np.ndarray

_DX_IS_OUT = (("dx", "out"),)
_BACKWARD = {
    "dy": "The gradient of the forward call's result.",
    "rng": "The key that the forward call was given.",
    "out": "Where to write `dx`. It may be `dy`.",
}


def _check_array(name: str, array: object) -> Array:
    if not is_array(array):
        raise TypeError(f"{name} must be a NumPy array, got {type(array).__name__}")
    return array


def _result_dtype(**arrays: Array | None) -> np.dtype:
    """Check the arrays' types. The first is required, and the rest may be None."""
    dtypes = set()
    for number, (name, array) in enumerate(arrays.items()):
        if array is None and number:
            continue
        dtype = _check_array(name, array).dtype
        if dtype_name(dtype) not in FLOATS:
            raise TypeError(f"{name} must have one of the dtypes {', '.join(FLOATS)}, got {dtype}")
        dtypes.add(dtype)
    # NumPy has no rule for float16 with bfloat16, and adds them in float32.
    return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)


def _draw(
    shape: Sequence[int],
    p: float,
    training: bool,
    rng: Rng,
    shared_axes: Sequence[int],
    mode: Mode,
    shard: Shard | None,
    samples: Samples | None,
) -> Draw:
    p = check_p(p)
    where, scale = check_where(shape, shared_axes, shard), scale_of(p, training, mode)
    check_rng(rng)
    if samples is None:
        return Draw(key_from(rng) if training and p else None, p, scale, where)
    ids = checked_ids(samples)
    where = sample_where(shape, where, len(ids))
    return Draw(key_table(host_key(key_from(rng)), ids) if training and p else None, p, scale, where)


def _output(out: Array | None, like: Array, dtype: np.dtype) -> Array:
    if out is None and like.flags.c_contiguous and like.size * dtype.itemsize >= pages.MAPPED_BYTES:
        return pages.aligned_empty(like.shape, dtype)
    if out is None:
        return np.empty_like(like, dtype, order="C" if 0 in like.strides else "K", subok=False)
    if _result_dtype(out=out) != dtype:
        raise TypeError(f"out must have dtype {dtype}, got {out.dtype}")
    return out


def _require_key(p: float, rng: Rng) -> None:
    if check_p(p) and rng is None:
        raise ValueError("rng must be the key that the forward call was given, got None")
    if p and is_generator(rng):
        message = "rng is a generator: unless it is in the state that forward found it in, the gradient is wrong"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


@explained()
def dropout(
    x: Array,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    rng: Rng = None,
    shared_axes: Sequence[int] = (),
    mode: Mode = "upscale_in_train",
    shard: Shard | None = None,
    samples: Samples | None = None,
    out: Array | None = None,
) -> Array:
    """Zero each element with probability `p`, and scale the rest.

    >>> dropout(np.ones(8, np.float32), 0.5, rng=0)
    array([2., 0., 2., 2., 2., 2., 2., 2.], dtype=float32)
    """
    dtype = _result_dtype(x=x)
    if inplace and out is not None:
        raise ValueError(f"out must be None when inplace is true, got {type(out).__name__}")
    out = x if inplace else _output(out, x, dtype)
    draw = _draw(x.shape, p, training, rng, shared_axes, mode, shard, samples)
    plan.run(DropoutForward(x=x, out=out), draw, NUMPY_HOST, labels=(("out", "x"),) if inplace else ())
    return out


@explained()
def bias_dropout_add(
    x: Array,
    bias: Array | None,
    residual: Array | None,
    p: float = 0.5,
    training: bool = True,
    *,
    rng: Rng = None,
    shared_axes: Sequence[int] = (),
    mode: Mode = "upscale_in_train",
    shard: Shard | None = None,
    samples: Samples | None = None,
    out: Array | None = None,
) -> Array:
    """Compute `dropout(x + bias) + residual`, in one pass."""
    out = _output(out, x, _result_dtype(x=x, bias=bias, residual=residual))
    draw = _draw(x.shape, p, training, rng, shared_axes, mode, shard, samples)
    plan.run(DropoutForward(x=x, bias=bias, residual=residual, out=out), draw, NUMPY_HOST)
    return out


@explained(bias="Added to each row before the activation, so as long as the last axis; or None.")
def bias_act_dropout(
    x: Array,
    bias: Array | None,
    activation: Activation,
    p: float = 0.5,
    training: bool = True,
    *,
    rng: Rng = None,
    shared_axes: Sequence[int] = (),
    mode: Mode = "upscale_in_train",
    shard: Shard | None = None,
    samples: Samples | None = None,
    out: Array | None = None,
) -> Array:
    """Compute `dropout(activation(x + bias))`, in one pass."""
    check_activation(activation)
    out = _output(out, x, _result_dtype(x=x, bias=bias))
    draw = _draw(x.shape, p, training, rng, shared_axes, mode, shard, samples)
    plan.run(DropoutForward(x=x, bias=bias, out=out, activation=activation), draw, NUMPY_HOST)
    return out


@explained(**_BACKWARD)
def bias_dropout_add_backward(
    dy: Array,
    p: float,
    *,
    rng: Rng = None,
    shared_axes: Sequence[int] = (),
    mode: Mode = "upscale_in_train",
    shard: Shard | None = None,
    samples: Samples | None = None,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """Return `(dx, dbias)` for `dropout` or `bias_dropout_add`. The residual's gradient is `dy` itself."""
    _require_key(p, rng)
    dx = _output(out, dy, _result_dtype(dy=dy))
    dbias = np.empty(dy.shape[-1:], dy.dtype)
    draw = _draw(dy.shape, p, True, rng, shared_axes, mode, shard, samples)
    plan.run(DropoutBackward(dy=dy, dx=dx, dbias=dbias if dy.ndim else None), draw, NUMPY_HOST, _DX_IS_OUT)
    return dx, dbias if dy.ndim else dx.copy()


@explained(x="The forward call's input.", bias="The forward call's bias, or None.", **_BACKWARD)
def bias_act_dropout_backward(
    dy: Array,
    x: Array,
    bias: Array | None,
    activation: Activation,
    p: float,
    *,
    rng: Rng = None,
    shared_axes: Sequence[int] = (),
    mode: Mode = "upscale_in_train",
    shard: Shard | None = None,
    samples: Samples | None = None,
    out: Array | None = None,
) -> tuple[Array, Array | None]:
    """Return `(dx, dbias)` for `bias_act_dropout`, each in its input's dtype. Without a bias, `dbias` is None."""
    _require_key(p, rng)
    check_activation(activation)
    _result_dtype(dy=dy, bias=bias)
    dx = _output(out, x, _result_dtype(x=x))
    dbias = None if bias is None else np.empty(bias.shape, bias.dtype)
    draw = _draw(x.shape, p, True, rng, shared_axes, mode, shard, samples)
    call: plan.Call = DropoutBackward(x=x, dy=dy, bias=bias, dx=dx, dbias=dbias, activation=activation)
    plan.run(call, draw, NUMPY_HOST, _DX_IS_OUT)
    return dx, dbias


@explained(out="Where to write the mask, in its own dtype.")
def keep_mask(
    shape: int | Sequence[int],
    p: float,
    *,
    rng: Rng = None,
    shared_axes: Sequence[int] = (),
    shard: Shard | None = None,
    samples: Samples | None = None,
    dtype: DTypeLike = bool,
    packed: bool = False,
    out: Array | None = None,
) -> Array:
    """Return the mask that the other functions use, 1 where kept. A given `out` keeps its own dtype.

    >>> keep_mask(8, 0.5, rng=0, dtype=np.uint8), keep_mask(8, 0.5, rng=0, packed=True)
    (array([1, 0, 1, 1, 1, 1, 1, 1], dtype=uint8), array([253], dtype=uint8))
    """
    sizes = check_ints("shape", shape)
    name = explicit.check_mask_dtype(np.dtype(dtype), packed)
    if out is None:
        out = np.empty(explicit.stored_shape(sizes, packed), name)
    _check_array("out", out)
    draw = _draw(sizes, p, True, rng, shared_axes, "upscale_in_train", shard, samples)
    explicit.write_mask(draw, sizes, packed, out, NUMPY_HOST, lambda shape: np.empty(shape, np.uint8))
    return out


@explained(p="The rate that the mask was drawn at, which sets the scale.")
def apply_mask(
    x: Array,
    mask: Array,
    p: float,
    *,
    packed: bool = False,
    mode: Mode = "upscale_in_train",
    out: Array | None = None,
) -> Array:
    """Apply dropout with a given mask, in which anything but 0 keeps."""
    out = _output(out, x, _result_dtype(x=x))
    _check_array("mask", mask)
    draw = Draw(None, 0.0, scale_of(check_p(p), True, mode))
    call: plan.Call = ApplyBits(x=x, bits=mask, out=out) if packed else DropoutForward(x=x, mask=mask, out=out)
    plan.run(call, draw, NUMPY_HOST, (("bits", "mask"),))
    return out
