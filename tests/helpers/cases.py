"""Each differentiable operation beside its reference, so that a fault is tested once for all of them.

`shape` is always that of the tensor that is dropped.
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import maskless.torch as ours
from maskless import _reference as reference
from support import array, assert_close, normal, tensor


class Case(NamedTuple):
    name: str
    shapes: Callable  # shape -> the inputs' shapes
    call: Callable  # (*inputs, p, training, **where)
    forward: Callable  # (*inputs, mask, p)
    backward: Callable  # (dy, *inputs, mask, p)

    def inputs(self, shape, dtype="float32"):
        return [tensor(normal(each, dtype, seed), grad=True) for seed, each in enumerate(self.shapes(shape))]

    def check(self, shape, inputs, p=0.3, rng=5, training=True, upstream=lambda dy: dy, **where):
        """Compare the output and all gradients with the reference, and return the output."""
        out = self.call(*inputs, p, training, rng=rng, **where)
        p, arrays = p * training, [array(each) for each in inputs]
        mask, dtype = reference.keep_mask(shape, p, rng, **where), str(array(out).dtype)
        assert_close(out, self.forward(*arrays, mask, p))
        dy = upstream(tensor(normal(out.shape, dtype, 99)))
        expected = self.backward(array(dy), *arrays, mask, p)
        for each, gradient, right in zip(inputs, torch.autograd.grad(out, inputs, dy), expected, strict=True):
            assert gradient.dtype == each.dtype
            assert_close(gradient, right, max(dtype, str(array(each).dtype), key=PRECISION_LOST.index))
        return out


PRECISION_LOST = ["float64", "float32", "float16", "bfloat16"]


def activation_case(name):
    return Case(
        name,
        lambda shape: [shape, shape[-1:]],
        lambda x, bias, *rest, **where: ours.bias_act_dropout(x, bias, name, *rest, **where),
        lambda x, bias, mask, p: reference.bias_act_dropout(x, bias, name, mask, p),
        lambda dy, x, bias, mask, p: reference.bias_act_dropout_backward(dy, x, bias, name, mask, p),
    )


def norm_case(name, function, centres):
    def call(x, x_bias, residual, *rest, **where):
        return function(x, residual, *rest, x_bias=x_bias, eps=0.01, **where)

    def forward(x, x_bias, residual, weight, *rest):
        *bias, mask, p = rest
        h = reference.bias_dropout_add(x, x_bias, residual, mask, p)
        return reference.norm(h, weight, bias[0] if bias else None, 0.01, centres)

    def backward(dy, x, x_bias, residual, weight, *rest):
        h = reference.bias_dropout_add(x, x_bias, residual, *rest[-2:])
        dh, *parameters = reference.norm_backward(dy, h, weight, 0.01, centres)
        return *reference.bias_dropout_add_backward(dh, *rest[-2:]), dh, *parameters[: 1 + centres]

    return Case(name, lambda shape: [shape, shape[-1:], shape] + [shape[-1:]] * (1 + centres), call, forward, backward)


def scaled_norm_case():
    def call(x, x_bias, residual, weight, row_scale, column_scale, *rest, **where):
        scales = {"row_scale": row_scale, "column_scale": column_scale}
        return ours.dropout_add_layer_norm(x, residual, weight, None, *rest, x_bias=x_bias, eps=0.01, **scales, **where)

    def forward(x, x_bias, residual, weight, *rest):
        return reference.norm(reference.scaled_dropout_add(x, x_bias, residual, *rest), weight, None, 0.01, True)

    def backward(dy, x, x_bias, residual, weight, *rest):
        dh, dweight, _ = reference.norm_backward(
            dy, reference.scaled_dropout_add(x, x_bias, residual, *rest), weight, 0.01, True
        )
        dx, dx_bias, *dscales = reference.scaled_dropout_add_backward(dh, x, x_bias, *rest)
        return dx, dx_bias, dh, dweight, *dscales

    return Case(
        "scaled_norm",
        lambda shape: [shape, shape[-1:], shape, shape[-1:], shape[:-1], shape[-1:]],
        call,
        forward,
        backward,
    )


DROPOUT = Case(
    "dropout",
    lambda shape: [shape],
    ours.dropout,
    reference.dropout,
    lambda dy, x, mask, p: [reference.dropout(dy, mask, p)],
)
BIAS_ADD = Case(
    "bias_dropout_add",
    lambda shape: [shape, shape[-1:], shape],
    ours.bias_dropout_add,
    reference.bias_dropout_add,
    lambda dy, x, bias, residual, mask, p: [*reference.bias_dropout_add_backward(dy, mask, p), dy],
)
GELU = activation_case("gelu")
LAYER_NORM = norm_case("layer_norm", ours.dropout_add_layer_norm, centres=True)
RMS_NORM = norm_case("rms_norm", ours.dropout_add_rms_norm, centres=False)
SCALED_NORM = scaled_norm_case()
SOFTMAX = Case(
    "softmax",
    lambda shape: [shape],
    lambda *arguments, **where: ours.softmax_dropout(*arguments, scale=0.7, **where),
    lambda x, mask, p: reference.softmax_dropout(x, mask, p, 0.7),
    lambda dy, x, mask, p: reference.softmax_dropout_backward(dy, x, mask, p, 0.7)[:1],
)
LINEAR = Case(
    "linear",
    lambda shape: [shape, (6, shape[-1]), (6,)],
    ours.dropout_linear,
    reference.dropout_linear,
    lambda dy, x, weight, bias, mask, p: reference.dropout_linear_backward(dy, x, weight, mask, p),
)
ATTENTION = Case(
    "attention",
    lambda shape: [(*shape[:-1], 6), (*shape[:-2], shape[-1], 6), (*shape[:-2], shape[-1], 5)],
    lambda q, k, v, p, training=True, **where: ours.scaled_dot_product_attention(
        q, k, v, None, p, scale=0.4, training=training, **where
    ),
    lambda q, k, v, mask, p: reference.attention(q, k, v, mask, p, 0.4),
    lambda dy, q, k, v, mask, p: reference.attention_backward(dy, q, k, v, mask, p, 0.4)[:3],
)

ELEMENTWISE = [DROPOUT, BIAS_ADD, GELU]
WITH_SHARED_AXES = [*ELEMENTWISE, LAYER_NORM, RMS_NORM, SCALED_NORM, SOFTMAX, LINEAR]
ALL = [*WITH_SHARED_AXES, ATTENTION]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)
