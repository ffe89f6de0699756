"""Computes the operations around torch's own dropout, for which ONNX has an operator. Its runtime draws the masks."""

import sys

import torch
from torch import Tensor

from maskless._core.mask import Draw, scale_of
from maskless.torch._internals import runs_while_tracing
from maskless.torch._runtime.operation import Operation, Tensors


@runs_while_tracing
def is_exporting_to_onnx() -> bool:
    """No export can be running before `torch.onnx` is imported, which is slow."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def standard_forward(operation: Operation, draw: Draw, inputs: Tensors, rng: object) -> tuple[Tensor, ...]:
    if rng is not None or draw.where.whole:
        raise ValueError(
            "rng, samples and shard must be None in an export to ONNX, and the export must be outside keyed, since the "
            "runtime draws masks of its own"
        )

    def drop(x: Tensor, shift: float = 0.0, dropped: float = 0.0) -> Tensor:
        if draw.p == 1:  # ONNX allows only rates below 1.
            return torch.full_like(x, dropped)
        # `install` takes over `F.dropout`, and leaves this one alone.
        # ONNX Runtime removes a `Dropout` node whose mask nothing reads, even one that is on.
        if draw.scale == scale_of(draw.p) and not (draw.where.shared_axes or shift or dropped):
            y, is_kept = torch.native_dropout(x, draw.p, True)
            return torch.where(is_kept, y, 0.0)
        corner = x[tuple(slice(1 if axis in draw.where.shared_axes else None) for axis in range(x.dim()))]
        # The exporter would fold the dropout of a constant into one fixed mask, so these values depend on the data.
        is_kept = torch.native_dropout(corner.isnan().float(), draw.p, True)[1]
        return torch.where(is_kept, x * draw.scale + shift, dropped)

    return operation.composed(drop, draw, inputs)
