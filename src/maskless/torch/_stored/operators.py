"""Registers the operators that programs exported in format 1 call. Each default overload hands on to the typed one."""
# ruff: noqa: E501

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from maskless.torch._operations.attention import Attention
from maskless.torch._operations.elementwise import (
    ApplyMask,
    BiasActDropout,
    BiasDropoutAdd,
    PlainDropout,
    ShiftedDropout,
)
from maskless.torch._operations.linear import DropoutLinear
from maskless.torch._operations.norm import DropoutAddNorm
from maskless.torch._operations.softmax import SoftmaxDropout
from maskless.torch._runtime.operation import Operation
from maskless.torch._runtime.schemas import LIBRARY
from maskless.torch._runtime.traced import operator_named

_SCHEMAS = """
apply_mask(Tensor? x, Tensor? mask, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers) -> Tensor[]
apply_mask_backward(Tensor? mask, Tensor? d_out, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers, int[] wanted) -> Tensor[]
attention(Tensor? query, Tensor? key, Tensor? value, Tensor? attn_mask, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers) -> Tensor[]
attention_backward(Tensor? query, Tensor? key, Tensor? value, Tensor? attn_mask, Tensor? d_out, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers, int[] wanted) -> Tensor[]
bias_act_dropout(Tensor? x, Tensor? bias, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers) -> Tensor[]
bias_act_dropout_backward(Tensor? x, Tensor? bias, Tensor? d_out, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers, int[] wanted) -> Tensor[]
bias_dropout_add(Tensor? x, Tensor? bias, Tensor? residual, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers) -> Tensor[]
bias_dropout_add_backward(Tensor? d_out, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers, int[] wanted) -> Tensor[]
dropout(Tensor? x, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers) -> Tensor[]
dropout_add_norm(Tensor? x, Tensor? x_bias, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers) -> Tensor[]
dropout_add_norm_backward(Tensor? h, Tensor? weight, Tensor? d_out, Tensor? d_h, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers, int[] wanted) -> Tensor[]
dropout_backward(Tensor? d_out, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers, int[] wanted) -> Tensor[]
dropout_linear(Tensor? x, Tensor? weight, Tensor? bias, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers) -> Tensor[]
dropout_linear_backward(Tensor? x, Tensor? weight, Tensor? d_out, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers, int[] wanted) -> Tensor[]
softmax_dropout(Tensor? x, Tensor? attn_mask, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers) -> Tensor[]
softmax_dropout_backward(Tensor? x, Tensor? attn_mask, Tensor? d_out, Tensor? rng, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str variant, float[] numbers, int[] wanted) -> Tensor[]
"""
_OPERATIONS: dict[type[Operation], Callable[[Any, list[float]], Operation]] = {
    PlainDropout: lambda variant, numbers: ShiftedDropout(*numbers) if numbers else PlainDropout(),
    BiasDropoutAdd: lambda variant, numbers: BiasDropoutAdd(),
    BiasActDropout: lambda variant, numbers: BiasActDropout(variant),
    ApplyMask: lambda variant, numbers: ApplyMask(variant == "packed"),
    SoftmaxDropout: lambda variant, numbers: SoftmaxDropout(numbers[0], variant == "causal", widens=False),
    DropoutAddNorm: lambda variant, numbers: DropoutAddNorm(numbers[0], variant == "layer", widens=False),
    DropoutLinear: lambda variant, numbers: DropoutLinear(),
    Attention: lambda variant, numbers: Attention(numbers[0] if numbers else None, variant == "causal"),
}


def _hand_on(kind: type[Operation], suffix: str, *arguments: Any) -> list[Tensor]:
    *leading, variant, numbers = arguments[:-1] if suffix else arguments
    operation, wanted = _OPERATIONS[kind](variant, numbers), arguments[-1:] if suffix else ()
    return operator_named(operation.name + suffix)(*leading, *operation.options(), *wanted)


for _schema in _SCHEMAS.strip().splitlines():
    LIBRARY.define(_schema)
for _kind in _OPERATIONS:
    LIBRARY.impl(_kind.name, functools.partial(_hand_on, _kind, ""), "CompositeImplicitAutograd")
    LIBRARY.impl(f"{_kind.name}_backward", functools.partial(_hand_on, _kind, "_backward"), "CompositeImplicitAutograd")
