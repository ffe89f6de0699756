"""The `Dropout` layer of LightSeq and ColossalAI."""

import math
from dataclasses import dataclass
from typing import Any

from maskless._layout import check_buffer
from maskless._mask import Draw, check_int, check_p, scale_of
from maskless._ops import ELEMENTWISE
from maskless._problem import Op
from maskless.compat._buffers import launch
from maskless.compat._layer import Layer

__all__ = ["Config", "Dropout"]


@dataclass
class Config:
    ratio: float
    training: bool = True

    def __post_init__(self) -> None:
        check_p(self.ratio, "ratio")


def _activation(activation_fn: str) -> Op:
    if activation_fn not in ("relu", "gelu"):
        raise ValueError(f"activation_fn must be 'relu' or 'gelu', got {activation_fn!r}")
    return Op(variant="gelu_tanh" if activation_fn == "gelu" else "relu")


class Dropout(Layer):
    """Writes into the caller's buffers. A backward call uses the mask and the ratio of the last forward call."""

    def __init__(self, config: Config, max_ele_num: int, *, rng: Any = None) -> None:
        super().__init__(config, Config, rng)
        self._max_ele_num = check_int("max_ele_num", max_ele_num)
        self._last: tuple[Any, float, int] | None = None  # key, ratio, size

    def dropout(self, output: Any, input: Any, bwd: bool = False) -> None:
        (self._backward if bwd else self._forward)(ELEMENTWISE, x=("input", input), out=("output", output))

    def d_dropout(self, d_inp_out: Any) -> None:
        self._backward(ELEMENTWISE, x=("d_inp_out", d_inp_out), out=("d_inp_out", d_inp_out))

    def bias_dropout_residual(self, output: Any, input: Any, residual: Any, bias: Any) -> None:
        self._forward(
            ELEMENTWISE,
            x=("input", input),
            bias=("bias", bias),
            residual=("residual", residual),
            out=("output", output),
        )

    def d_bias_dropout_residual(self, d_input: Any, d_bias: Any, d_output: Any) -> None:
        self._backward(ELEMENTWISE, x=("d_output", d_output), out=("d_input", d_input), dbias=("d_bias", d_bias))

    def bias_act_dropout(self, output: Any, input: Any, bias: Any, activation_fn: str) -> None:
        self._forward(_activation(activation_fn), x=("input", input), bias=("bias", bias), out=("output", output))

    def d_bias_act_dropout(self, d_inp_out: Any, d_bias_out: Any, input: Any, bias: Any, activation_fn: str) -> None:
        gradient = "d_inp_out", d_inp_out
        sums = "d_bias_out", d_bias_out
        self._backward(
            _activation(activation_fn), x=("input", input), dy=gradient, bias=("bias", bias), out=gradient, dbias=sums
        )

    def _size(self, name: str, buffer: Any) -> int:
        check_buffer(name, buffer)
        size = math.prod(buffer.shape)
        if size > self._max_ele_num:
            raise ValueError(f"{name} must have at most max_ele_num={self._max_ele_num} elements, got {size}")
        return size

    def _forward(self, op: Op, **named: tuple[str, Any]) -> None:
        size = self._size(*named["x"])
        draw = self._next_draw(named["x"][1])
        launch(draw, op, **named)
        self._last = draw.key, draw.p, size
        self._draws += draw.key is not None

    def _backward(self, op: Op, **named: tuple[str, Any]) -> None:
        size = self._size(*named["x"])
        if self._last is None or self._last[2] != size:
            before = "no forward call" if self._last is None else f"a forward call on {self._last[2]}"
            raise ValueError(
                f"{named['x'][0]} needs a forward call of its size first, got {size} elements after {before}"
            )
        key, ratio, _ = self._last
        launch(Draw(key, ratio, scale_of(ratio)), op, **named)
