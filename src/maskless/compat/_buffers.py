"""Runs a kernel on buffers that the caller owns."""

import sys
from typing import Any

from maskless import _keys, _ops
from maskless._layout import check_buffer, dtype_name, is_tensor
from maskless._mask import Draw
from maskless._problem import OUTPUTS, Op


def launch(draw: Draw, op: Op = _ops.ELEMENTWISE, /, **named: tuple[str, Any]) -> None:
    """Each keyword is a kernel's operand, with the interface's name for it and the buffer."""
    written = []
    for operand, (name, buffer) in named.items():
        check_buffer(name, buffer)
        if operand in OUTPUTS and is_tensor(buffer):
            if buffer.requires_grad and sys.modules["torch"].is_grad_enabled():
                raise ValueError(f"{name} is written outside autograd, got a tensor with requires_grad=True")
            written.append(buffer)
    inputs = [named[operand][1].dtype for operand in ("x", "dy", "residual") if operand in named]
    if inputs and dtype_name(named["out"][1].dtype) not in map(dtype_name, inputs):
        raise TypeError(f"{named['out'][0]} must have its input's dtype {inputs[0]}, got {named['out'][1].dtype}")
    labels = tuple([(operand, name) for operand, (name, _) in named.items()])
    _ops.run(op, draw, {operand: buffer for operand, (_, buffer) in named.items()}, labels=labels)
    if written:
        sys.modules["torch"].autograd.graph.increment_version(written)


def fresh_key(buffer: Any) -> Any:
    """From the default generator of the buffer's framework and device."""
    if is_tensor(buffer):
        return sys.modules["torch"].randint(_keys.TORCH_WORD_LIMIT, (2,), device=buffer.device)
    return _keys.key_from(None)


def on_gpu(value: Any) -> bool:
    return is_tensor(value) and not value.is_cpu
