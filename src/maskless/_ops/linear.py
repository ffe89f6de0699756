"""Declares `linear(dropout(x), weight, bias)` for a weight of few rows. Only the Triton back end has this kernel."""

from typing import Annotated

from maskless._core.mask import Ints
from maskless._ops.signature import A, Input, N, Operands, Output, Role, Signature

LARGEST_RANK = 64


def _weights(operands: Operands, shape: Ints) -> Ints:
    return (*operands["weight"].shape[:1], shape[-1])


def _biases(operands: Operands, shape: Ints) -> Ints:
    return operands["weight"].shape[:1]


def _results(operands: Operands, shape: Ints) -> Ints:
    return (*shape[:-1], *operands["weight"].shape[:1])


class LinearForward(Signature[A, N]):
    x: Input[A]
    weight: Annotated[A, Role(_weights)]
    bias: Annotated[A, Role(_biases)] | None = None
    out: Annotated[A, Role(_results, is_written=True)]


class LinearBackward(Signature[A, N]):
    x: Input[A]
    weight: Annotated[A, Role(_weights)]
    dy: Annotated[A, Role(_results)]
    dx: Output[A] | None = None
    dweight: Annotated[A, Role(_weights, is_written=True)] | None = None  # It must be new and contiguous.
