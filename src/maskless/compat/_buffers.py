"""Runs a kernel on buffers that the caller owns."""

from typing import NamedTuple, TypeGuard

from maskless._core.layout import Buffer, TensorLike, dtype_name
from maskless._core.mask import Draw
from maskless._front.frameworks import NUMPY_HOST, check_buffer, is_tensor, loaded_torch, torch_host
from maskless._front.rng import TORCH_WORD_LIMIT, key_from
from maskless._ops import plan
from maskless._ops.signature import Form, Signature


class Named(NamedTuple):
    """Holds a buffer, and the interface's name for it."""

    name: str
    buffer: Buffer


def launch(call: Signature[Named, float], draw: Draw) -> None:
    given: dict[str, Named] = {name: each for name, each in zip(call.ROLES, call.operands(call), strict=True) if each}
    outputs = [each for operand, each in given.items() if call.ROLES[operand].is_written]
    for name, buffer in given.values():
        check_buffer(name, buffer)
    for name, buffer in outputs:
        if is_tensor(buffer) and buffer.requires_grad and loaded_torch().is_grad_enabled():
            raise ValueError(f"{name} is written outside autograd, got a tensor with requires_grad=True")
    roles = [(call.ROLES[operand], each) for operand, each in given.items()]
    inputs = [each.buffer.dtype for role, each in roles if role.is_data and not role.is_written]
    if inputs and dtype_name(outputs[0].buffer.dtype) not in map(dtype_name, inputs):
        raise TypeError(f"{outputs[0].name} must have its input's dtype {inputs[0]}, got {outputs[0].buffer.dtype}")
    buffers = Form(type(call), call.statics(call)).fill({operand: each.buffer for operand, each in given.items()})
    host = torch_host() if is_tensor(outputs[0].buffer) else NUMPY_HOST
    plan.run(buffers, draw, host, tuple((operand, each.name) for operand, each in given.items()))
    if written := [buffer for _, buffer in outputs if is_tensor(buffer)]:
        loaded_torch().autograd.graph.increment_version(written)


def fresh_key(buffer: Buffer) -> object:
    """Draws a key from the default generator of the buffer's framework and device."""
    if is_tensor(buffer):
        return loaded_torch().randint(TORCH_WORD_LIMIT, (2,), device=buffer.device)
    return key_from(None)


def on_gpu(value: object) -> TypeGuard[TensorLike]:
    return is_tensor(value) and not value.is_cpu
