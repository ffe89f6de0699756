"""Registers the operators that programs exported in format 1 call. Each default overload hands on to the typed one."""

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


for _kind in _OPERATIONS:
    LIBRARY.impl(_kind.name, functools.partial(_hand_on, _kind, ""), "CompositeImplicitAutograd")
    LIBRARY.impl(f"{_kind.name}_backward", functools.partial(_hand_on, _kind, "_backward"), "CompositeImplicitAutograd")
