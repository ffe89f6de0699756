"""Takes eager calls straight to the kernels, using what was learnt from the first call with these layouts."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from maskless._core.mask import Draw
from maskless._ops.plan import remember
from maskless.torch._internals import direct_apply, is_plain, is_profiling, pack_hook, plain_layouts
from maskless.torch._runtime import devices
from maskless.torch._runtime.launch import Run, launch
from maskless.torch._runtime.operation import Operation, Tensors, Wanted
from maskless.torch._runtime.replay import Repeat, perform_and_record
from maskless.torch._runtime.traced import traced_gradients

_zero_where_zero = torch.ops.aten.threshold_backward.default  # Unlike a product, it drops infinities and NaN too.


def ones_for(x: Tensor) -> Tensor | None:
    """For a small tensor, torch's backward through saved factors takes half the time of one in Python.

    Factors of 16 bits would be rounded, and on a GPU each further operator is a launch.
    """
    is_exact = x.is_cpu and x.itemsize > 2 and x.is_contiguous()
    return torch.ones_like(x) if is_exact and x.numel() < devices.LEAST_FUSED else None


class Route:
    """Holds an operation and a draw for inputs of one layout. Only the key and the addresses change between calls."""

    def __init__(
        self, operation: Operation, draw: Draw, needed: Wanted, ones: Tensor | None = None, is_kept: bool = True
    ) -> None:
        """`needed` has the dtype of each input that needs a gradient. A route that is not kept records nothing."""
        self.operation, self.draw, self.needed = operation, draw, needed
        self.is_recorded, self.is_kept = any(needed), is_kept
        self.saver = operation.saver(needed) if operation.saved else None
        passed = operation.inputs.index(operation.passes_gradient_to) if operation.passes_gradient_to else None
        self.passed = passed if passed is not None and needed[passed] else None
        self.ones = ones  # The kernel drops these in the input's place.
        self.forward: Repeat = self._first_forward
        self.backwards: dict[object, Repeat] = {}  # The keys are the layouts of the saved tensors and output gradients.

    def run(self, inputs: Tensors, key: object) -> Tensors:
        if not (self.is_recorded and torch.is_grad_enabled()):
            return self.forward(inputs, key)
        if self.ones is None or pack_hook() is not None:  # A checkpoint's other run may be a registered operator's.
            return apply_fused((self, key), *inputs)
        (factors,) = self.forward((self.ones,), key)
        return (_zero_where_zero(inputs[0], factors, 0) * factors,)

    def _first_forward(self, inputs: Tensors, key: object) -> Tensors:
        outputs, self.forward = perform_and_record(self.operation.forward, self.draw._replace(key=key), inputs)
        return outputs

    def gradients(self, tensors: Tensors, key: object) -> Tensors:
        """Returns a gradient for each input. `tensors` are the saved ones, and then the outputs' gradients."""
        layouts = plain_layouts(tensors)
        repeat = self.backwards.get(layouts)
        if repeat is None or torch.is_grad_enabled() or is_profiling():
            found = self._unusual_gradients(tensors, key, layouts)
        else:
            found = repeat(tensors, key)
        if self.passed is None:
            return found
        return *found[: self.passed], tensors[len(self.operation.saved)], *found[self.passed + 1 :]

    def _unusual_gradients(self, tensors: Tensors, key: object, layouts: object) -> Tensors:
        operation, draw, count = self.operation, self.draw._replace(key=key), len(self.operation.saved)
        wanted = [None if place == self.passed else dtype for place, dtype in enumerate(self.needed)]
        if not any(wanted) or all(grad is None for grad in tensors[count:]):
            return [None] * len(wanted)
        if torch.is_grad_enabled() or layouts is None or not is_plain((), key):
            return traced_gradients(operation, draw, wanted, tensors)

        def perform(run: Run, draw: Draw, tensors: Tensors) -> Tensors:
            found = operation.backward(run, draw, wanted, tensors[:count], tensors[count:])
            return [gradient if dtype else None for gradient, dtype in zip(found, wanted, strict=True)]

        with (
            torch.profiler.record_function(f"maskless::{operation.name}_backward") if is_profiling() else nullcontext()
        ):
            if not self.is_kept:
                return perform(launch, draw, tensors)
            found, repeat = perform_and_record(perform, draw, tensors)
        remember(self.backwards, layouts, repeat)
        return found


class Fused(Function):
    """Records an eager call. It keeps only the key for backward, beside the operation's own saved tensors."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Route, object], *inputs: Tensor | None) -> Tensors:
        route, key = ctx.call = call
        outputs = route.forward(inputs, key)
        if route.saver:
            ctx.save_for_backward(*route.saver((*inputs, *outputs, None)))
            if len(outputs) > 1:
                ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        route, key = ctx.call
        return None, *route.gradients(ctx.saved_tensors + grads if route.saver else grads, key)


apply_fused = direct_apply(Fused)
