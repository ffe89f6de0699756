"""The eager way down: straight to the kernels, by what was learnt from the first call with these layouts."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from maskless._core.mask import Draw
from maskless.torch._internals import direct_apply, is_plain, is_profiling, plain_layouts
from maskless.torch._runtime.checks import remember
from maskless.torch._runtime.launch import Run
from maskless.torch._runtime.operation import Operation, Tensors, Wanted
from maskless.torch._runtime.replay import Repeat, perform_and_record
from maskless.torch._runtime.tools import profiled
from maskless.torch._runtime.traced import traced_gradients


class Route:
    """An operation and a draw, for inputs of one layout. Only the key and the addresses change between calls."""

    __slots__ = ("backwards", "draw", "forward", "is_recorded", "needed", "operation", "passed", "saves")

    def __init__(self, operation: Operation, draw: Draw, needed: Wanted) -> None:
        """`needed` has the dtype of each input that needs a gradient."""
        self.operation, self.draw, self.needed = operation, draw, needed
        self.is_recorded, self.saves = any(needed), bool(operation.saved)
        passed = operation.passed_place
        self.passed = passed if passed is not None and needed[passed] else None
        self.forward: Repeat = self._first_forward
        self.backwards: dict[Any, Repeat] = {}  # by the layouts of the saved tensors and the outputs' gradients

    def _first_forward(self, inputs: Tensors, key: Any) -> Tensors:
        outputs, self.forward = perform_and_record(self.operation.forward, self.draw._replace(key=key), inputs)
        return outputs

    def gradients(self, tensors: Tensors, key: Any) -> Tensors:
        """One for each input. `tensors` are the saved ones, and then the outputs' gradients."""
        layouts = plain_layouts(tensors)
        repeat = self.backwards.get(layouts)
        if repeat is None or torch.is_grad_enabled() or is_profiling():
            found = self._unusual_gradients(tensors, key, layouts)
        else:
            found = repeat(tensors, key)
        if self.passed is None:
            return found
        return *found[: self.passed], tensors[len(self.operation.saved)], *found[self.passed + 1 :]

    def _unusual_gradients(self, tensors: Tensors, key: Any, layouts: Any) -> Tensors:
        operation, draw, count = self.operation, self.draw._replace(key=key), len(self.operation.saved)
        wanted = [None if place == self.passed else dtype for place, dtype in enumerate(self.needed)]
        if not any(wanted) or all(grad is None for grad in tensors[count:]):
            return [None] * len(wanted)
        if torch.is_grad_enabled() or layouts is None or not is_plain((), key):
            return traced_gradients(operation, draw, wanted, tensors)

        def perform(run: Run, draw: Draw, tensors: Tensors) -> Tensors:
            found = operation.backward(run, draw, wanted, tensors[:count], tensors[count:])
            return [gradient if dtype else None for gradient, dtype in zip(found, wanted, strict=True)]

        found, repeat = profiled(f"{operation.name}_backward", perform_and_record, perform, draw, tensors)
        remember(self.backwards, layouts, repeat)
        return found


ROUTES: dict[Any, Route] = {}


def new_route(identity: Any, operation: Operation, draw: Draw, inputs: Tensors) -> Route:
    needed = [each.dtype if each is not None and each.requires_grad else None for each in inputs]
    return remember(ROUTES, identity, Route(operation, draw, needed))


class Fused(Function):
    """Only the key stays behind, beside the operation's own saved tensors."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Route, Any], *inputs: Any) -> Tensors:
        route, key = ctx.call = call
        outputs = route.forward(inputs, key)
        if route.saves:
            ctx.save_for_backward(*route.operation.to_save((*inputs, *outputs)))
            if len(outputs) > 1:
                ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        route, key = ctx.call
        return None, *route.gradients(ctx.saved_tensors + grads if route.saves else grads, key)


apply_fused = direct_apply(Fused)
