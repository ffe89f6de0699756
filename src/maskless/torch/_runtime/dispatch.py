"""The steps that every function shares: check the tensors, draw the key, and choose the way down."""

import warnings
from typing import Any

import torch

from maskless._core.mask import Draw
from maskless._ops.plan import backend_setting
from maskless.torch._internals import is_plain, is_profiling, plain_layouts, runs_while_tracing
from maskless.torch._runtime import sites
from maskless.torch._runtime.keys import draw_key, tensors_in
from maskless.torch._runtime.operation import Operation, Tensors
from maskless.torch._runtime.routes import ROUTES, apply_fused, new_route
from maskless.torch._runtime.tools import profiled
from maskless.torch._runtime.traced import apply_traced
from maskless.torch._warnings import MasklessWarning


def dispatch(operation: Operation, inputs: Tensors, draw: Draw, rng: Any) -> Tensors:
    """`draw` has no key yet. Plain tensors are checked once for each layout."""
    if draw.p and sites.is_keying():
        operation.check(inputs)
        draw, rng = sites.placed(operation.dropped_shape(inputs), inputs[0].device, draw, rng, operation.inner_axes)
    layouts = plain_layouts(inputs)
    if layouts is None or not (rng is None or type(rng) is int or is_plain(tensors_in(rng))):
        return _dispatch_unusual(operation, inputs, draw, rng)
    identity = layouts, draw, backend_setting(), type(operation), *operation.__dict__.values()
    route = ROUTES.get(identity)
    if route is None:
        operation.check(inputs)
        route = new_route(identity, operation, draw, inputs)
    key = draw_key(rng, inputs[0], True) if draw.p else None
    if route.is_recorded and torch.is_grad_enabled():
        if is_profiling():
            return profiled(operation.name, apply_fused, (route, key), *inputs)
        return apply_fused((route, key), *inputs)
    return profiled(operation.name, route.forward, inputs, key)


@runs_while_tracing
def _warn_of_export() -> None:
    warnings.warn(
        "this program is exported with maskless's dropout on. Tools that turn dropout off in an exported graph, such "
        "as torchao's move_exported_model_to_eval, do not know our operators, so it will go on dropping. For those, "
        "call unpatch(model) before the export, and use torch's dropout modules",
        MasklessWarning,
        stacklevel=1,
    )


def _dispatch_unusual(operation: Operation, inputs: Tensors, draw: Draw, rng: Any) -> Tensors:
    operation.check(inputs)
    if any(hasattr(tensor, "device_mesh") for tensor in inputs):
        from maskless.torch._runtime.sharded import apply_sharded  # torch.distributed.tensor is slow to import

        return apply_sharded(operation, draw, inputs, rng, dispatch)
    if draw.p and rng is None and torch.compiler.is_exporting():
        _warn_of_export()
    if draw.p:
        draw = Draw(draw_key(rng, inputs[0], False), draw.p, draw.scale, draw.where)
    return apply_traced(operation, draw, inputs)
