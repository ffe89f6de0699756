"""Registers each operation's two operators. Their derivatives come from a `Function`, which `torch.func` honours."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from maskless._core.mask import Ints
from maskless.torch._internals import (
    OLD_VMAP_KEY,
    TRANSFORM_KEY,
    below_autograd,
    in_forward_mode,
    is_real,
    is_transforming,
)
from maskless.torch._runtime.composed import composed_backward, composed_forward, vjp
from maskless.torch._runtime.launch import Run, launch, only_allocate
from maskless.torch._runtime.mapped import Dims, mapped_key, mapped_where, with_leading_axis
from maskless.torch._runtime.masks import flatten_draw, unflatten_draw
from maskless.torch._runtime.operation import Operation, Tensors
from maskless.torch._runtime.routes import Route
from maskless.torch._runtime.schemas import ARGUMENTS, LIBRARY, OVERLOAD
from maskless.torch._runtime.traced import WANTED, operator_named

_DRAW = ("p", "kept_scale", "shared_axes", "whole", "start")


class _Direction:
    """Holds the forward or the backward operator of an operation, with its arguments other than tensors."""

    def __init__(self, kind: type[Operation], backward: bool, arguments: Tensors) -> None:
        self.tensor_count = len(kind.saved + kind.outputs if backward else kind.inputs) + 1
        self.backward, self.settings = backward, arguments[self.tensor_count :]
        self.draw = unflatten_draw(None, *self.settings[: len(_DRAW)])
        self.operation = kind(*self.settings[len(_DRAW) : -1 if backward else None])
        self.wanted = [WANTED[number] for number in arguments[-1]] if backward else []

    def compute(self, run: Run | None, tensors: Tensors) -> list[Tensor]:
        """Computes the operator's results, from standard operations if `run` is None."""
        operation, draw, operands = self.operation, self.draw._replace(key=tensors[-1]), tensors[:-1]
        if not self.backward:
            return list(operation.forward(run, draw, operands) if run else composed_forward(operation, draw, operands))
        saved, grads = operands[: len(operation.saved)], operands[len(operation.saved) :]
        if run is None:
            return composed_backward(operation, draw, self.wanted, saved, grads)
        found = operation.backward(run, draw, self.wanted, saved, grads)
        return [gradient for gradient, dtype in zip(found, self.wanted, strict=True) if dtype]


class Registered(Function):
    """Gives an operator its derivative and its vmap rule. The last tensor is the key."""

    @staticmethod
    def forward(direction: _Direction, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        registered = operator_named(_name(type(direction.operation), direction.backward))
        with below_autograd():
            return tuple(registered(*tensors, *direction.settings))

    @staticmethod
    def setup_context(ctx: Any, inputs: Tensors, output: Tensors) -> None:
        direction, *tensors, key = inputs
        needs = zip(tensors, ctx.needs_input_grad[1:], strict=False)
        ctx.direction, ctx.needed = direction, [tensor.dtype if need else None for tensor, need in needs]
        saved = tensors if direction.backward else direction.operation.saver(ctx.needed)((*tensors, *output, None))
        # A checkpoint may run this route once and the plain one the other time, so both save the same tensors.
        ctx.own_key = (key,) if is_real((key,)) else ()
        ctx.save_for_backward(*saved, *(() if ctx.own_key else (key,)))
        ctx.set_materialize_grads(len(output) == 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        direction, tensors, needs = ctx.direction, (*ctx.saved_tensors, *ctx.own_key), ctx.needs_input_grad[1:]
        if direction.backward:
            return None, *vjp(functools.partial(direction.compute, None), tensors, needs, grads)
        route = Route(direction.operation, direction.draw, ctx.needed, is_kept=False)
        return None, *route.gradients((*tensors[:-1], *grads), tensors[-1]), None

    @staticmethod
    def vmap(info: Any, in_dims: Dims, direction: _Direction, *tensors: Tensor | None) -> tuple[Tensors, Ints]:
        results = _apply_mapped(direction, tensors, in_dims[1:], info.batch_size)
        return tuple(results), (0,) * len(results)


def _apply(direction: _Direction, *tensors: Tensor | None) -> tuple[Tensor, ...]:
    """`apply` reads the signature of `forward` on each call, which takes longer than a small kernel."""
    is_needed = torch.is_grad_enabled() or in_forward_mode() or is_transforming()
    return (Registered.apply if is_needed else Registered.forward)(direction, *tensors)


def _apply_mapped(direction: _Direction, tensors: Tensors, dims: Dims, size: int) -> Tensors:
    operation, (*operands, key) = direction.operation, tensors
    names = (*operation.saved, *operation.outputs) if direction.backward else operation.inputs
    wanted = [name for name, dtype in zip(operation.inputs, direction.wanted, strict=False) if dtype]
    mapped = [name for name, dim in zip(names, dims, strict=False) if dim is not None]
    if key is None or {*mapped, *wanted} & {*operation.parameters}:  # Kernels take one weight and sum its gradient.
        return torch.vmap(lambda *entries: direction.compute(None, entries), tuple(dims))(*tensors)
    data = [None if name in operation.parameters else each for name, each in zip(names, operands, strict=True)]
    pairs = zip(operands, with_leading_axis(data, dims[:-1], size), strict=True)
    arguments = [given if moved is None else moved for given, moved in pairs]
    arguments += [mapped_key(key, dims[-1])]
    draw = direction.draw._replace(where=mapped_where(direction.draw.where))
    settings = *flatten_draw(draw), *direction.settings[len(_DRAW) :]
    results = _apply(_Direction(type(operation), direction.backward, (*arguments, *settings)), *arguments)
    if not direction.backward:
        return results
    given = [(name, each, dim) for name, each, dim in zip(names, operands, dims, strict=False) if each is not None]
    shapes = {name: each.shape if dim is None else each.movedim(dim, 0).shape[1:] for name, each, dim in given}
    return [each.reshape(size, *shapes.get(name, each.shape[1:])) for name, each in zip(wanted, results, strict=True)]


def _name(kind: type[Operation], backward: bool) -> str:
    return f"{kind.name}_backward" if backward else kind.name


def _define(kind: type[Operation], backward: bool) -> None:
    def kernel(run: Run | None, *arguments: object) -> list[Tensor]:
        direction = _Direction(kind, backward, arguments)
        return direction.compute(run, arguments[: direction.tensor_count])

    def differentiable(*arguments: Any) -> list[Tensor]:
        direction = _Direction(kind, backward, arguments)
        tensors = arguments[: direction.tensor_count]
        if in_forward_mode():
            return direction.compute(None, tensors)
        return list(_apply(direction, *tensors))

    name = f"{_name(kind, backward)}.{OVERLOAD}"
    tensors = (*kind.saved, *(f"d_{output}" for output in kind.outputs)) if backward else kind.inputs
    arguments = [*tensors, "rng", *_DRAW, *(each.name for each in dataclasses.fields(kind)), *["wanted"] * backward]
    if ARGUMENTS.get(name) != arguments:
        raise TypeError(
            f"{kind.__name__} must have the arguments of its schema, {ARGUMENTS.get(name)}, got {arguments}"
        )
    LIBRARY.impl(name, functools.partial(kernel, launch), "CompositeExplicitAutograd")
    torch.library.register_fake(f"maskless::{name}", functools.partial(kernel, only_allocate), lib=LIBRARY)
    for key in ("Autograd", TRANSFORM_KEY):
        LIBRARY.impl(name, differentiable, key)
    # `is_grads_batched` uses an older vmap, which can only loop over operators that return one tensor.
    LIBRARY.impl(name, functools.partial(kernel, None), OLD_VMAP_KEY)


def register(*kinds: type[Operation]) -> None:
    for kind in kinds:
        _define(kind, backward=False)
        _define(kind, backward=True)
