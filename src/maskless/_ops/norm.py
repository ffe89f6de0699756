"""Declares the layer or RMS norm of `h = dropout(x + x_bias) * row_scale * column_scale + residual`."""

from maskless._ops.signature import A, ColumnSums, Input, N, Output, PerColumn, PerRow, RowSums, Signature


class NormForward(Signature[A, N]):
    x: Input[A]
    x_bias: PerColumn[A] | None = None
    residual: Input[A] | None = None
    weight: PerColumn[A] | None = None
    bias: PerColumn[A] | None = None
    row_scale: PerRow[A] | None = None
    column_scale: PerColumn[A] | None = None
    out: Output[A]
    h: Output[A]
    eps: N
    centred: bool


class NormBackward(Signature[A, N]):
    h: Input[A]
    dy: Input[A]
    dh: Input[A] | None = None  # This is the gradient that reached `h` past the norm.
    weight: PerColumn[A] | None = None
    x: Input[A] | None = None  # Only the scales' gradients need this and its bias.
    x_bias: PerColumn[A] | None = None
    row_scale: PerRow[A] | None = None
    column_scale: PerColumn[A] | None = None
    dx: Output[A]
    dresidual: Output[A] | None = None
    dx_bias: ColumnSums[A] | None = None
    dweight: ColumnSums[A] | None = None
    dbias: ColumnSums[A] | None = None
    drow_scale: RowSums[A] | None = None
    dcolumn_scale: ColumnSums[A] | None = None
    eps: N
    centred: bool
