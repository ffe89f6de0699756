"""Defines the elementwise operations."""

from dataclasses import dataclass

import torch
from torch import Tensor

from maskless._core.mask import Activation, Draw
from maskless._ops.elementwise import AlphaForward, ApplyBits, DropoutBackward, DropoutForward
from maskless._portable.kernels import ACTIVATIONS, plus
from maskless.torch._runtime.launch import Run, new, new_contiguous
from maskless.torch._runtime.operation import Drop, Operation, Tensors, Wanted, promoted
from maskless.torch._runtime.registration import register


@dataclass
class PlainDropout(Operation):
    name = "dropout"
    inputs = ("x",)

    def forward(self, run: Run, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        x = inputs[0]
        run(call := DropoutForward(x=x, out=new(x.dtype)), draw)
        return (call.out,)

    def backward(self, run: Run, draw: Draw, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        return PlainDropout.forward(self, run, draw, grads)

    def composed(self, drop: Drop, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        return (drop(inputs[0]),)


class PatchedDropout(PlainDropout):
    may_save_factors = True


@dataclass
class ShiftedDropout(PlainDropout):
    name = "alpha_dropout"
    kept_shift: float
    dropped_value: float

    def forward(self, run: Run, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        x = inputs[0]
        call = AlphaForward(x=x, out=new(x.dtype), kept_shift=self.kept_shift, dropped_value=self.dropped_value)
        run(call, draw)
        return (call.out,)

    def composed(self, drop: Drop, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        return (drop(inputs[0], self.kept_shift, self.dropped_value),)


@dataclass
class BiasDropoutAdd(Operation):
    name = "bias_dropout_add"
    inputs = ("x", "bias", "residual")
    signature = DropoutForward
    parameters = ("bias",)
    passes_gradient_to = "residual"
    contiguous: bool | None = None  # Unless this is true, the result has the layout of x.

    def forward(self, run: Run, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        x, bias, residual = inputs
        out = (new_contiguous if self.contiguous else new)(promoted(*inputs))
        run(call := DropoutForward(x=x, bias=bias, residual=residual, out=out), draw)
        return (call.out,)

    def backward(self, run: Run, draw: Draw, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        dy = grads[0]
        run(call := DropoutBackward(dy=dy, dx=new(wanted[0] or dy.dtype), dbias=new_contiguous(wanted[1])), draw)
        return call.dx, call.dbias, None

    def composed(self, drop: Drop, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        x, bias, residual = inputs
        return (plus(drop(plus(x, bias)), residual),)


@dataclass
class BiasActDropout(Operation):
    name = "bias_act_dropout"
    inputs = saved = ("x", "bias")
    signature = DropoutForward
    parameters = ("bias",)
    activation: Activation

    def forward(self, run: Run, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        x, bias = inputs
        run(call := DropoutForward(x=x, bias=bias, out=new(promoted(x, bias)), activation=self.activation), draw)
        return (call.out,)

    def backward(self, run: Run, draw: Draw, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        (x, bias), dbias = saved, new_contiguous(wanted[1])
        call = DropoutBackward(x=x, dy=grads[0], bias=bias, dx=new(x.dtype), dbias=dbias, activation=self.activation)
        run(call, draw)
        return call.dx, call.dbias

    def composed(self, drop: Drop, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        return (drop(ACTIVATIONS[self.activation](plus(*inputs))),)


@dataclass
class ApplyMask(Operation):
    name = "apply_mask"
    inputs = ("x", "mask")
    saved = ("mask",)
    packed: bool

    def forward(self, run: Run, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        (x, mask), out = inputs, new(inputs[0].dtype)
        call: ApplyBits[Tensor] | DropoutForward[Tensor]
        call = ApplyBits(x=x, bits=mask, out=out) if self.packed else DropoutForward(x=x, mask=mask, out=out)
        run(call, draw)
        return (call.out,)

    def backward(self, run: Run, draw: Draw, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        return *self.forward(run, draw, (grads[0], saved[0])), None

    def composed(self, drop: Drop, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        x, mask = inputs
        if self.packed:
            bits = (mask[:, None] >> torch.arange(8, dtype=torch.uint8, device=mask.device)) & 1
            mask = bits.flatten()[: x.numel()].view(x.shape)
        return (torch.where(mask.bool(), drop(x), 0),)


PLAIN_DROPOUT, PATCHED_DROPOUT, BIAS_DROPOUT_ADD = PlainDropout(), PatchedDropout(), BiasDropoutAdd()

register(PlainDropout, ShiftedDropout, BiasDropoutAdd, BiasActDropout, ApplyMask)
