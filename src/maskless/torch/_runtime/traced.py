"""Calls a registered operator, for whatever traces, wraps or transforms tensors.

The operators are pure: the key is drawn outside and passed as a tensor, since a compiler would merge two calls that
each drew their own.
"""

import warnings
from collections.abc import Callable

import torch

from maskless._core.mask import Draw
from maskless._core.warning import MasklessWarning
from maskless.torch._internals import in_forward_mode, is_exporting, runs_while_tracing
from maskless.torch._runtime import flops
from maskless.torch._runtime.composed import composed_forward
from maskless.torch._runtime.keys import KeySource, draw_key, key_tensor
from maskless.torch._runtime.masks import flatten_draw
from maskless.torch._runtime.onnx import is_exporting_to_onnx, standard_forward
from maskless.torch._runtime.operation import Operation, Tensors, Wanted
from maskless.torch._runtime.schemas import OVERLOAD

# An operator's `wanted` argument spells dtypes by their places here. Exported programs store these numbers.
WANTED = (None, torch.float32, torch.float64, torch.float16, torch.bfloat16)


def operator_named(name: str) -> Callable[..., list[torch.Tensor]]:
    if not torch.compiler.is_dynamo_compiling():
        flops.tell_counters(name)
    return getattr(getattr(torch.ops.maskless, name), OVERLOAD)


@runs_while_tracing
def _warn_of_export() -> None:
    warnings.warn(
        "this program is exported with maskless's dropout on. Tools that turn dropout off in an exported graph, such "
        "as torchao's move_exported_model_to_eval, do not know our operators, so it will go on dropping. For those, "
        "call unpatch(model) before the export, and use torch's dropout modules",
        MasklessWarning,
        stacklevel=1,
    )


def apply_traced(operation: Operation, draw: Draw, inputs: Tensors, rng: KeySource) -> Tensors:
    if not draw.p:
        return composed_forward(operation, draw, inputs)
    if is_exporting_to_onnx():
        return standard_forward(operation, draw, inputs, rng)
    if rng is None and is_exporting():
        _warn_of_export()
    draw = Draw(draw_key(rng, inputs[0], False), draw.p, draw.scale, draw.where)
    key, *settings = _flatten(operation, draw, inputs[0].device)
    if in_forward_mode():
        return composed_forward(operation, draw._replace(key=key), inputs)
    return operator_named(operation.name)(*inputs, key, *settings)


def traced_gradients(operation: Operation, draw: Draw, wanted: Wanted, tensors: Tensors) -> Tensors:
    device = next(tensor.device for tensor in reversed(tensors) if tensor is not None)
    settings = *_flatten(operation, draw, device), [WANTED.index(dtype) for dtype in wanted]
    found = iter(operator_named(f"{operation.name}_backward")(*tensors, *settings))
    return [next(found) if dtype else None for dtype in wanted]


def _flatten(operation: Operation, draw: Draw, device: torch.device) -> tuple[object, ...]:
    return key_tensor(draw.key, device), *flatten_draw(draw), *operation.options()
