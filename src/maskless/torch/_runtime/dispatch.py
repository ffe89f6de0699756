"""Takes the steps that every function shares: it checks the tensors, draws the key, and chooses a route."""

import torch

from maskless._core.mask import Draw
from maskless._ops.plan import backend_setting, remember
from maskless.torch._internals import is_plain, is_profiling, plain_layouts
from maskless.torch._runtime import ambient
from maskless.torch._runtime.keys import KeySource, draw_key, tensors_in
from maskless.torch._runtime.operation import Operation, Tensors
from maskless.torch._runtime.routes import Route, ones_for
from maskless.torch._runtime.traced import apply_traced

_ROUTES: dict[tuple[object, ...], Route] = {}
_CHECKED: dict[tuple[object, ...], None] = {}  # A keyed call is checked before its site is known, and so its route.


def dispatch(operation: Operation, inputs: Tensors, draw: Draw, rng: KeySource) -> Tensors:
    """Runs the operation with a `draw` that has no key yet. Plain tensors are checked once for each layout."""
    layouts = plain_layouts(inputs)
    if draw.p and ambient.chooser.is_keying():
        if layouts is None:
            operation.check(inputs)
        elif (type(operation), layouts) not in _CHECKED:
            operation.check(inputs)
            remember(_CHECKED, (type(operation), layouts), None)
        draw, rng = ambient.chooser.placed(
            operation.dropped_shape(inputs), inputs[0].device, draw, rng, operation.inner_axes
        )
    if layouts is None or (rng is not None and (keys := tensors_in(rng)) and not is_plain(keys)):
        return _dispatch_unusual(operation, inputs, draw, rng)
    identity = layouts, draw, backend_setting(), type(operation), *operation.__dict__.values()
    route = _ROUTES.get(identity)
    if route is None:
        operation.check(inputs)
        needed = [each.dtype if each is not None and each.requires_grad else None for each in inputs]
        ones = ones_for(inputs[0]) if operation.may_save_factors and any(needed) else None
        route = remember(_ROUTES, identity, Route(operation, draw, needed, ones))
    key = draw_key(rng, inputs[0], True) if draw.p else None
    if not is_profiling():
        return route.run(inputs, key)
    with torch.profiler.record_function(f"maskless::{operation.name}"):  # Its operator would have this name.
        return route.run(inputs, key)


def _dispatch_unusual(operation: Operation, inputs: Tensors, draw: Draw, rng: KeySource) -> Tensors:
    operation.check(inputs)
    if any(hasattr(tensor, "device_mesh") for tensor in inputs):
        from maskless.torch._runtime.sharded import apply_sharded  # Its imports from torch are slow.

        return apply_sharded(operation, draw, inputs, rng, dispatch)
    return apply_traced(operation, draw, inputs, rng)
