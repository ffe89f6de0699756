"""The way down for whatever traces, wraps or transforms tensors: it sees a registered operator.

The operators are pure: the key is drawn outside and passed as a tensor, since a compiler would merge two calls that
each drew their own.
"""

from typing import Any

import torch

from maskless._core.mask import Draw
from maskless.torch._internals import in_forward_mode
from maskless.torch._runtime.composed import composed_forward, flatten_draw
from maskless.torch._runtime.keys import key_tensor
from maskless.torch._runtime.operation import Operation, Tensors, Wanted
from maskless.torch._runtime.tools import operator_named

# How an operator's `wanted` argument spells dtypes. Exported programs store these numbers.
WANTED = (None, torch.float32, torch.float64, torch.float16, torch.bfloat16)


def apply_traced(operation: Operation, draw: Draw, inputs: Tensors) -> Tensors:
    if draw.key is None:
        return composed_forward(operation, draw, inputs)
    key, *settings = _flatten(operation, draw, inputs[0].device)
    if in_forward_mode():
        return composed_forward(operation, draw._replace(key=key), inputs)
    return operator_named(operation.name)(*inputs, key, *settings)


def traced_gradients(operation: Operation, draw: Draw, wanted: Wanted, tensors: Tensors) -> Tensors:
    device = next(tensor.device for tensor in reversed(tensors) if tensor is not None)
    settings = *_flatten(operation, draw, device), [WANTED.index(dtype) for dtype in wanted]
    found = iter(operator_named(f"{operation.name}_backward")(*tensors, *settings))
    return [next(found) if dtype else None for dtype in wanted]


def _flatten(operation: Operation, draw: Draw, device: torch.device) -> tuple[Any, ...]:
    return key_tensor(draw.key, device), *flatten_draw(draw), *operation.options()
