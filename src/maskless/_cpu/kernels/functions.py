"""Computes the exponential and the activations on vectors. The polynomials are Chebyshev fits, highest degree first."""

import math
from collections.abc import Sequence

from maskless._cpu.codegen.simd import F32, F64, I32, I64, Value, maximum, minimum, multiply_add, select

# These are the coefficients of P, where e**r = 1 + r + r**2 * P(r) for abs(r) <= ln(2) / 2.
_EXP = {
    F32: (0.001392617611993558, 0.008363173074513711, 0.041666554662050534, 0.1666657702559799, 0.5),
    F64: (
        *(2.5100375832561234e-08, 2.7620075879983367e-07, 2.7557268480310024e-06, 2.4801521322368692e-05),
        *(0.00019841269863040545, 0.0013888888917196719, 0.008333333333330065, 0.041666666666624164),
        *(0.16666666666666669, 0.5000000000000001),
    ),
}
# The normal tail is exp(-a**2 / 2) * t * P(t - 0.5), t = c / (c + a). Its relative error is 2e-8 and 4e-17.
_TAIL = {
    F32: (
        *(0.028784735970975923, -0.05236915366730187, -0.058703554004740456, 0.06076717053400146, 0.2417304169130905),
        *(0.37301960921218397, 0.3871350545502669, 0.3039485993250976, 0.18882128953992797),
    ),
    F64: (
        *(0.0004932674321206835, 0.0007748142602797652, -0.0026852790643127327, -0.0011890735674304918),
        *(0.00544203047584697, 0.0022546519169052734, -0.009034232899926635, -0.006532571337486402),
        *(0.013661085285102443, 0.020384010411519084, -0.012159878385163666, -0.0557977406282454),
        *(-0.04085092409962775, 0.07663044822050133, 0.26617685529720747, 0.4423592876615872, 0.528065171741995),
        *(0.5016530506746256, 0.3962444927759976, 0.26615300115602125, 0.15383860995001258),
    ),
}
_TAIL_PIVOT = {F32: 4.0, F64: 5.0}
_LN2_HIGH = 0.693359375  # It has few bits, so that its product with the exponent is exact.
_LN2_LOW = -2.1219444005469058277e-4
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = multiply_add(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        result = multiply_add(result, x, coefficient)
    return result


def exp_of_negative(x: Value) -> Value:
    """Returns e**x for x <= 0 or NaN. Results near the subnormal range, where some processors are slow, become 0."""
    integer, fraction_bits, exponent_bias, floor = (
        (I32, 23, 127, -80.0) if x.element == F32 else (I64, 52, 1023, -700.0)
    )
    clamped = maximum(x, floor)
    rounder = 1.5 * 2**fraction_bits + exponent_bias
    rounded = multiply_add(clamped, 1 / math.log(2), rounder)
    exponent = rounded - rounder
    rest = multiply_add(exponent, -_LN2_LOW, multiply_add(exponent, -_LN2_HIGH, clamped))
    power = (rounded.view(integer) << fraction_bits).view(x.element)
    return select(x < floor, 0.0, _polynomial(rest, (*_EXP[x.element], 1.0, 1.0)) * power)


def _gelu_gate(x: Value) -> tuple[Value, Value]:
    pivot = _TAIL_PIVOT[x.element]
    t = pivot / (abs(x) + pivot)
    bell = exp_of_negative(x * x * -0.5)
    tail = _polynomial(t - 0.5, _TAIL[x.element]) * t * bell
    return select(x < 0.0, tail, 1.0 - tail), bell * (1 / math.sqrt(2 * math.pi))


def _sigmoid(x: Value) -> tuple[Value, Value]:
    small = exp_of_negative(-abs(x))
    large = 1.0 / (small + 1.0)
    return select(x < 0.0, small * large, large), small * large * large


def _gate(activation: str, x: Value) -> tuple[Value, Value]:
    """The smooth activations are x * gate(x). Return the gate and its derivative."""
    if activation == "gelu":
        return _gelu_gate(x)
    if activation == "silu":
        return _sigmoid(x)
    square = minimum(x * x, 1e4)  # The gate is flat long before this, and inf * 0 would be NaN.
    gate, slope = _sigmoid(x * multiply_add(square, 0.044715 * _TANH_SLOPE, _TANH_SLOPE))
    return gate, slope * multiply_add(square, 3 * 0.044715 * _TANH_SLOPE, _TANH_SLOPE)


def activate(activation: str, x: Value) -> Value:
    return maximum(x, 0.0) if activation == "relu" else x * _gate(activation, x)[0]


def activation_gradient(activation: str, x: Value, dy: Value) -> Value:
    if activation == "relu":
        return select(x <= 0.0, 0.0, dy)
    gate, slope = _gate(activation, x)
    return dy * multiply_add(x, slope, gate)
