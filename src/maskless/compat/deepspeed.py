"""Provides the `Dropout` layer of DeepSpeed's transformer kernels."""

import copy
import math
from dataclasses import dataclass

from numpy import ndarray

from maskless._core.layout import Buffer, dtype_name
from maskless._core.mask import Draw, check_int, check_p, scale_of
from maskless._front.frameworks import check_buffer
from maskless._front.rng import Rng
from maskless._ops.elementwise import DropoutForward
from maskless.compat._buffers import Named, launch
from maskless.compat._layer import Layer

__all__ = ["Config", "Dropout"]


@dataclass
class Config:
    ratio: float
    dim: int
    training: bool = True

    def __post_init__(self) -> None:
        check_p(self.ratio, "ratio")
        check_int("dim", self.dim)


def _front(name: str, buffer: Buffer, *shape: int) -> Named:
    """Returns a view of the buffer's first elements."""
    check_buffer(name, buffer)
    size = math.prod(shape)
    if math.prod(buffer.shape) < size:
        raise ValueError(f"{name} must have at least {size} elements, got shape {tuple(buffer.shape)}")
    if buffer.shape == shape:
        return Named(name, buffer)
    if buffer.ndim == len(shape) and buffer.shape[1:] == shape[1:]:
        return Named(name, buffer[: shape[0]])
    if buffer.ndim > 1 and not (buffer.flags.c_contiguous if isinstance(buffer, ndarray) else buffer.is_contiguous()):
        raise ValueError(
            f"{name} must be contiguous or have rows of {shape[-1]}, got a view of shape {tuple(buffer.shape)}"
        )
    return Named(name, buffer.reshape(-1)[:size].reshape(*shape))


class Dropout(Layer):
    """Forward writes the caller's mask, and backward reads it."""

    def __init__(self, config: Config, *, rng: Rng = None) -> None:
        super().__init__(config, Config, rng)
        self._mask: Buffer | None = None

    def set_mask(self, mask: Buffer) -> None:
        if mask is None:
            raise ValueError("mask must be a uint8 buffer, got None")
        check_buffer("mask", mask)
        if dtype_name(mask.dtype) != "uint8":
            raise TypeError(f"mask must have dtype uint8, got {mask.dtype}")
        self._mask = mask

    def set_dimension(self, dim: int) -> None:
        self._config.dim = check_int("dim", dim)

    def get_config(self) -> Config:
        return copy.copy(self._config)

    def forward(self, bsz: int, out: Buffer, vals: Buffer, bwd: bool = False) -> None:
        self._run(bsz, bwd, x=Named("vals", vals), out=Named("out", out))

    def forward_with_bias(self, bsz: int, vals: Buffer, bias: Buffer) -> None:
        self._run(bsz, False, x=Named("vals", vals), bias=Named("bias", bias), out=Named("vals", vals))

    def forward_with_bias_residual(self, bsz: int, out: Buffer, vals: Buffer, residual: Buffer, bias: Buffer) -> None:
        self._run(bsz, False, Named("vals", vals), Named("out", out), Named("bias", bias), Named("residual", residual))

    def backward(self, bsz: int, d_vals: Buffer, out: Buffer | None = None) -> None:
        gradient = Named("d_vals", d_vals)
        self._run(bsz, True, x=gradient, out=gradient if out is None else Named("out", out))

    def _run(
        self, bsz: int, reads_mask: bool, x: Named, out: Named, bias: Named | None = None, residual: Named | None = None
    ) -> None:
        if self._mask is None:
            raise ValueError("mask must be given to set_mask before the first call, got None")
        shape = check_int("bsz", bsz), self._config.dim
        call: DropoutForward[Named, float] = DropoutForward(
            x=_front(*x, *shape),
            bias=_front(*bias, shape[1]) if bias else None,
            residual=_front(*residual, *shape) if residual else None,
            out=_front(*out, *shape),
        )
        if reads_mask:
            call.mask, draw = _front("mask", self._mask, *shape), Draw(None, 0.0, scale_of(self._ratio()))
        else:
            call.mask_out, draw = _front("mask", self._mask, *shape), self._next_draw(x.buffer)
        launch(call, draw)
        self._draws += draw.key is not None
