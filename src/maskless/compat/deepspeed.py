"""The `Dropout` layer of DeepSpeed's transformer kernels."""

import copy
import math
from dataclasses import dataclass
from typing import Any

from maskless._layout import check_buffer, dtype_name, is_tensor
from maskless._mask import Draw, check_int, check_p, scale_of
from maskless.compat._buffers import launch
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


def _front(name: str, buffer: Any, *shape: int) -> tuple[str, Any]:
    """A view of the buffer's first elements."""
    check_buffer(name, buffer)
    size = math.prod(shape)
    if math.prod(buffer.shape) < size:
        raise ValueError(f"{name} must have at least {size} elements, got shape {tuple(buffer.shape)}")
    if buffer.shape == shape:
        return name, buffer
    if buffer.ndim == len(shape) and buffer.shape[1:] == shape[1:]:
        return name, buffer[: shape[0]]
    if buffer.ndim > 1 and not (buffer.is_contiguous() if is_tensor(buffer) else buffer.flags.c_contiguous):
        raise ValueError(
            f"{name} must be contiguous or have rows of {shape[-1]}, got a view of shape {tuple(buffer.shape)}"
        )
    return name, buffer.reshape(-1)[:size].reshape(shape)


class Dropout(Layer):
    """Forward writes the caller's mask, and backward reads it."""

    def __init__(self, config: Config, *, rng: Any = None) -> None:
        super().__init__(config, Config, rng)
        self._mask: Any = None

    def set_mask(self, mask: Any) -> None:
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

    def forward(self, bsz: int, out: Any, vals: Any, bwd: bool = False) -> None:
        self._run(bsz, bwd, x=("vals", vals), out=("out", out))

    def forward_with_bias(self, bsz: int, vals: Any, bias: Any) -> None:
        self._run(bsz, False, x=("vals", vals), bias=("bias", bias), out=("vals", vals))

    def forward_with_bias_residual(self, bsz: int, out: Any, vals: Any, residual: Any, bias: Any) -> None:
        self._run(bsz, False, x=("vals", vals), bias=("bias", bias), residual=("residual", residual), out=("out", out))

    def backward(self, bsz: int, d_vals: Any, out: Any = None) -> None:
        self._run(bsz, True, x=("d_vals", d_vals), out=("d_vals", d_vals) if out is None else ("out", out))

    def _run(self, bsz: int, reads_mask: bool, **named: tuple[str, Any]) -> None:
        if self._mask is None:
            raise ValueError("mask must be given to set_mask before the first call, got None")
        shape = check_int("bsz", bsz), self._config.dim
        named["mask" if reads_mask else "mask_out"] = "mask", self._mask
        views = {
            operand: _front(*pair, *(shape[1:] if operand == "bias" else shape)) for operand, pair in named.items()
        }
        draw = Draw(None, 0.0, scale_of(self._ratio())) if reads_mask else self._next_draw(named["x"][1])
        launch(draw, **views)
        self._draws += draw.key is not None
