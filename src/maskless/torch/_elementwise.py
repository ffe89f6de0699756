"""The elementwise operations: what each allocates, launches and saves."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from maskless._explicit import READ_PACKED
from maskless._ops import ELEMENTWISE
from maskless._problem import Op
from maskless.torch._operation import Call, Drop, Operation, Run, Tensors, Wanted, new_like, new_row, plus, promoted

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class Dropout(Operation):
    """With two numbers, it adds the first to kept values and puts the second in place of dropped ones."""

    name = "dropout"
    inputs = ("x",)

    def forward(self, run: Run, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        x = inputs[0]
        out = new_like(x, x.dtype, run)
        if call.numbers:
            run(Op(variant="affine"), call.draw, {"x": x, "out": out}, (*call.numbers, 0.0))
        else:
            run(ELEMENTWISE, call.draw, {"x": x, "out": out})
        return (out,)

    def backward(self, run: Run, call: Call, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        return self.forward(run, Call(call.draw), grads)

    def composed(self, drop: Drop, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        return (drop(inputs[0], *call.numbers),)

    def stand_ins(self, saved: Tensors, grads: Tensors, wanted: Wanted) -> Tensors:
        return (torch.zeros_like(grads[0]),)


class BiasDropoutAdd(Operation):
    name = "bias_dropout_add"
    inputs = ("x", "bias", "residual")
    passes_gradient_to = "residual"

    def forward(self, run: Run, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        x, bias, residual = inputs
        out = new_like(x, promoted(*inputs), run)
        run(ELEMENTWISE, call.draw, {"x": x, "bias": bias, "residual": residual, "out": out})
        return (out,)

    def backward(self, run: Run, call: Call, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        dy = grads[0]
        dx, dbias = new_like(dy, wanted[0] or dy.dtype, run), new_row(dy, wanted[1])
        run(ELEMENTWISE, call.draw, {"x": dy, "out": dx, "dbias": dbias})
        return dx, dbias, None

    def composed(self, drop: Drop, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        x, bias, residual = inputs
        return (plus(drop(plus(x, bias)), residual),)

    def stand_ins(self, saved: Tensors, grads: Tensors, wanted: Wanted) -> Tensors:
        dy = grads[0]
        return torch.zeros_like(dy), dy.new_zeros(dy.shape[-1:]), None


class BiasActDropout(Operation):
    name = "bias_act_dropout"
    inputs = saved = ("x", "bias")

    def forward(self, run: Run, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        x, bias = inputs
        out = new_like(x, promoted(x, bias), run)
        run(Op(variant=call.variant), call.draw, {"x": x, "bias": bias, "out": out})
        return (out,)

    def backward(self, run: Run, call: Call, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        x, bias = saved
        dx, dbias = new_like(x, x.dtype, run), new_row(x, wanted[1])
        run(Op(variant=call.variant), call.draw, {"x": x, "dy": grads[0], "bias": bias, "out": dx, "dbias": dbias})
        return dx, dbias

    def composed(self, drop: Drop, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        return (drop(_ACTIVATIONS[call.variant](plus(*inputs))),)


class ApplyMask(Operation):
    name = "apply_mask"
    inputs = ("x", "mask")
    saved = ("mask",)

    def forward(self, run: Run, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        x, mask = inputs
        out = new_like(x, x.dtype, run)
        run(READ_PACKED if call.variant else ELEMENTWISE, call.draw, {"x": x, "mask": mask, "out": out})
        return (out,)

    def backward(self, run: Run, call: Call, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        return *self.forward(run, call, (grads[0], saved[0])), None

    def composed(self, drop: Drop, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        x, mask = inputs
        if call.variant:
            bits = mask[:, None] >> torch.arange(8, dtype=torch.uint8, device=mask.device) & 1
            mask = bits.flatten()[: x.numel()].view(x.shape)
        return (torch.where(mask != 0, drop(x), 0),)

    def stand_ins(self, saved: Tensors, grads: Tensors, wanted: Wanted) -> Tensors:
        return torch.zeros_like(grads[0]), saved[0]


DROPOUT, BIAS_DROPOUT_ADD, BIAS_ACT_DROPOUT, APPLY_MASK = Dropout(), BiasDropoutAdd(), BiasActDropout(), ApplyMask()
