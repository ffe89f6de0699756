"""A linear layer on a dropped input, which saves the undropped one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from maskless._ops import ELEMENTWISE
from maskless.torch._operation import Call, Drop, Operation, Run, Tensors, Wanted, new_like


class DropoutLinear(Operation):
    """It computes in the weight's dtype. Under autocast `x` may have another, so that no cast copy of it is saved."""

    name = "dropout_linear"
    inputs = ("x", "weight", "bias")
    saved = ("x", "weight")
    reduces_rows = True

    def follows(self, name: str, axis: int) -> bool:
        return name == "x"

    def forward(self, run: Run, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        x, weight, bias = inputs
        dropped = new_like(x, weight.dtype, run, contiguous=True)
        run(ELEMENTWISE, call.draw, {"x": x, "out": dropped})
        out = x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=weight.dtype)
        rows, out_rows = _as_rows(dropped), _as_rows(out)
        if bias is None:
            torch.mm(rows, weight.T, out=out_rows)
        else:
            torch.addmm(bias, rows, weight.T, out=out_rows)
        return (out,)

    def backward(self, run: Run, call: Call, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        (x, weight), dy = saved, _as_rows(grads[0])
        buffer = new_like(x, weight.dtype, run, contiguous=True)
        dx = dweight = None
        if wanted[1]:
            run(ELEMENTWISE, call.draw, {"x": x, "out": buffer})
            dweight = torch.mm(dy.T, _as_rows(buffer), out=weight.new_empty(weight.shape))
        if wanted[0]:
            torch.mm(dy, weight, out=_as_rows(buffer))
            dx = buffer if x.dtype is buffer.dtype else new_like(buffer, x.dtype, run)
            run(ELEMENTWISE, call.draw, {"x": buffer, "out": dx})
        return dx, dweight, dy.sum(0) if wanted[2] else None

    def composed(self, drop: Drop, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        x, weight, bias = inputs
        return (F.linear(drop(x).to(weight.dtype), weight, bias),)

    def stand_ins(self, saved: Tensors, grads: Tensors, wanted: Wanted) -> Tensors:
        return *saved, saved[1].new_zeros(saved[1].shape[:1])


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


DROPOUT_LINEAR = DropoutLinear()
