"""Holds the arithmetic that the kernels share: the activations and their gradients, and matrix products."""

import triton
import triton.language as tl
from triton.language import tensor

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _exactly(value: tl.constexpr, like: tensor) -> tensor:
    return tl.full((1, 1), value, like.dtype)


@triton.jit
def _sigmoid(x: tensor) -> tl.tuple:
    small = tl.exp(-tl.abs(x))
    large = 1.0 / (1.0 + small)
    return tl.where(x < 0, small * large, large), small * large * large


@triton.jit
def _gate(x: tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The smooth activations are x * gate(x). Return the gate and its derivative."""
    if ACTIVATION == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * _exactly(0.7071067811865476, x))
        slope = tl.exp(-0.5 * x * x) * _exactly(0.3989422804014327, x)
    elif ACTIVATION == "gelu_tanh":
        cubic = tl.minimum(x * x, 1e4) * _exactly(0.044715, x)  # The gate is flat long before the limit.
        gate, slope = _sigmoid(x * (1.0 + cubic) * _exactly(1.5957691216057308, x))
        slope *= (1.0 + 3.0 * cubic) * _exactly(1.5957691216057308, x)
    else:
        gate, slope = _sigmoid(x)
    return gate, slope


@triton.jit
def activate(x: tensor, ACTIVATION: tl.constexpr) -> tensor:
    if ACTIVATION == "relu":
        result = tl.where(x < 0, 0.0, x)
    else:
        gate, _ = _gate(x, ACTIVATION)
        result = x * gate
    return result


@triton.jit
def activation_gradient(x: tensor, dy: tensor, ACTIVATION: tl.constexpr) -> tensor:
    if ACTIVATION == "relu":
        result = tl.where(x <= 0, 0.0, dy)
    else:
        gate, slope = _gate(x, ACTIVATION)
        result = dy * (gate + x * slope)
    return result


@triton.jit
def exp(x: tensor) -> tensor:
    """In float32 it gives 0 in place of subnormal numbers, which saves three instructions."""
    return tl.exp(x) if x.dtype.is_fp64() else tl.exp2(x * LOG2_E)


@triton.jit
def product(left: tensor, right: tensor, total: tensor, FORM: tl.constexpr) -> tensor:
    """Return `total + left @ right` in float32; `total` may be None. Three TF32 products are as exact as that."""
    if FORM.backend == "interpreter":  # It would multiply the bit patterns of bfloat16 numbers.
        result = tl.dot(left.to(tl.float32), right.to(tl.float32), total)
    elif left.dtype.is_fp32():
        result = tl.dot(left, right, total, input_precision="tf32x3" if FORM.backend == "cuda" else "ieee")
    else:
        result = tl.dot(left, right, total)
    return result
