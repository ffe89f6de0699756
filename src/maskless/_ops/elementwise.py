"""Declares the kernels that treat each element by itself."""

from maskless._core.mask import Activation
from maskless._ops.signature import (
    A,
    BitsInput,
    BitsOutput,
    ColumnSums,
    Input,
    MaskInput,
    MaskOutput,
    N,
    Output,
    PerColumn,
    Signature,
)


class DropoutForward(Signature[A, N]):
    """Computes `dropout(activation(x + bias)) + residual`. Without `x`, it drops ones. A `mask` replaces the draw."""

    x: Input[A] | None = None
    bias: PerColumn[A] | None = None
    residual: Input[A] | None = None
    mask: MaskInput[A] | None = None
    out: Output[A]
    mask_out: MaskOutput[A] | None = None
    activation: Activation | None = None


class DropoutBackward(Signature[A, N]):
    """Only an activation needs `x` and `bias`."""

    x: Input[A] | None = None
    dy: Input[A]
    bias: PerColumn[A] | None = None
    dx: Output[A]
    dbias: ColumnSums[A] | None = None
    activation: Activation | None = None


class AlphaForward(Signature[A, N]):
    x: Input[A]
    out: Output[A]
    kept_shift: N
    dropped_value: N


class ApplyBits(Signature[A, N]):
    """Applies dropout with a packed mask."""

    x: Input[A]
    bits: BitsInput[A]
    out: Output[A]


class WriteMask(Signature[A, N]):
    mask_out: MaskOutput[A]


class WriteBits(Signature[A, N]):
    """Packs a flat `mask`, or else the draw."""

    mask: MaskInput[A] | None = None
    bits_out: BitsOutput[A]


ELEMENTWISE = DropoutForward, DropoutBackward, AlphaForward, ApplyBits, WriteMask, WriteBits
