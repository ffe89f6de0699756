"""Declares `dropout(softmax(x * scale + attn_mask))` over the last axis."""

from maskless._core.mask import Where
from maskless._ops.signature import A, BroadcastInput, Input, N, Output, Signature


class SoftmaxForward(Signature[A, N]):
    x: Input[A]
    attn_mask: BroadcastInput[A] | None = None
    out: Output[A]
    scale: N
    diagonal: N  # If causal, this is the last key that the first query sees.
    causal: bool


class SoftmaxBackward(Signature[A, N]):
    x: Input[A]
    dy: Input[A]
    attn_mask: BroadcastInput[A] | None = None
    dx: Output[A]  # This is the scores' gradient, times `gradient_scale`.
    out: Output[A] | None = None  # The kernel writes forward's result here again.
    scale: N
    gradient_scale: N
    diagonal: N
    causal: bool


def diagonal_of(where: Where) -> int:
    """Returns how far a shard's causal diagonal lies to the right of its own first element."""
    return where.start[-2] - where.start[-1] if len(where.start) > 1 else 0
