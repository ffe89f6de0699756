"""Provides the `Dropout` layer of LightSeq and ColossalAI."""

import math
from dataclasses import dataclass

from maskless._core.layout import Buffer
from maskless._core.mask import Activation, Draw, check_int, check_p, scale_of
from maskless._front.frameworks import check_buffer
from maskless._front.rng import Rng
from maskless._ops.elementwise import DropoutBackward, DropoutForward
from maskless._ops.signature import Signature
from maskless.compat._buffers import Named, launch
from maskless.compat._layer import Layer

__all__ = ["Config", "Dropout"]


@dataclass
class Config:
    ratio: float
    training: bool = True

    def __post_init__(self) -> None:
        check_p(self.ratio, "ratio")


def _activation(activation_fn: str) -> Activation:
    if activation_fn not in ("relu", "gelu"):
        raise ValueError(f"activation_fn must be 'relu' or 'gelu', got {activation_fn!r}")
    return "gelu_tanh" if activation_fn == "gelu" else "relu"


class Dropout(Layer):
    """Writes into the caller's buffers. A backward call uses the mask and the ratio of the last forward call."""

    def __init__(self, config: Config, max_ele_num: int, *, rng: Rng = None) -> None:
        super().__init__(config, Config, rng)
        self._max_ele_num = check_int("max_ele_num", max_ele_num)
        self._last: tuple[object, float, int] | None = None  # It holds the last forward call's key, ratio and size.

    def dropout(self, output: Buffer, input: Buffer, bwd: bool = False) -> None:
        x, direction = Named("input", input), self._backward if bwd else self._forward
        direction(x, DropoutForward(x=x, out=Named("output", output)))

    def d_dropout(self, d_inp_out: Buffer) -> None:
        gradient = Named("d_inp_out", d_inp_out)
        self._backward(gradient, DropoutForward(x=gradient, out=gradient))

    def bias_dropout_residual(self, output: Buffer, input: Buffer, residual: Buffer, bias: Buffer) -> None:
        x, out = Named("input", input), Named("output", output)
        self._forward(x, DropoutForward(x=x, bias=Named("bias", bias), residual=Named("residual", residual), out=out))

    def d_bias_dropout_residual(self, d_input: Buffer, d_bias: Buffer, d_output: Buffer) -> None:
        dy = Named("d_output", d_output)
        self._backward(dy, DropoutBackward(dy=dy, dx=Named("d_input", d_input), dbias=Named("d_bias", d_bias)))

    def bias_act_dropout(self, output: Buffer, input: Buffer, bias: Buffer, activation_fn: str) -> None:
        x, out, activation = Named("input", input), Named("output", output), _activation(activation_fn)
        self._forward(x, DropoutForward(x=x, bias=Named("bias", bias), out=out, activation=activation))

    def d_bias_act_dropout(
        self, d_inp_out: Buffer, d_bias_out: Buffer, input: Buffer, bias: Buffer, activation_fn: str
    ) -> None:
        x, gradient, sums = Named("input", input), Named("d_inp_out", d_inp_out), Named("d_bias_out", d_bias_out)
        activation = _activation(activation_fn)
        self._backward(
            x,
            DropoutBackward(x=x, dy=gradient, bias=Named("bias", bias), dx=gradient, dbias=sums, activation=activation),
        )

    def _size(self, name: str, buffer: Buffer) -> int:
        check_buffer(name, buffer)
        size = math.prod(buffer.shape)
        if size > self._max_ele_num:
            raise ValueError(f"{name} must have at most max_ele_num={self._max_ele_num} elements, got {size}")
        return size

    def _forward(self, first: Named, call: Signature[Named, float]) -> None:
        size = self._size(*first)
        draw = self._next_draw(first.buffer)
        launch(call, draw)
        self._last = draw.key, draw.p, size
        self._draws += draw.key is not None

    def _backward(self, first: Named, call: Signature[Named, float]) -> None:
        size = self._size(*first)
        if self._last is None or self._last[2] != size:
            before = "no forward call" if self._last is None else f"a forward call on {self._last[2]}"
            raise ValueError(f"{first.name} needs a forward call of its size first, got {size} elements after {before}")
        key, ratio, _ = self._last
        launch(call, Draw(key, ratio, scale_of(ratio)))
