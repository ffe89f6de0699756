"""Declares attention with dropout. Its weights have the shape (..., queries, keys).

The key, the value and their gradients may have fewer entries along a leading axis. Each then serves a group of queries.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from maskless._core.layout import Axis, merge_axes
from maskless._core.mask import Ints
from maskless._ops.problem import Problem
from maskless._ops.signature import A, BroadcastInput, BroadcastSum, N, Operands, Role, Signature

WIDEST_HEAD, LONGEST = 256, 2**29  # Triton's kernels take no more, and their positions have 32 bits.
_SHARED = ("key", "value", "dkey", "dvalue")


def _shared_axes(operands: Operands, shape: Ints) -> Ints:
    """Returns the key's leading axes where they divide those of the weights, and the weights' own elsewhere."""
    own = operands["key"].shape[:-2]
    if len(own) != len(shape) - 2:
        return shape[:-2]
    return tuple(mine if mine and size and size % mine == 0 else size for mine, size in zip(own, shape, strict=False))


def _queries(operands: Operands, shape: Ints) -> Ints:
    return (*shape[:-1], operands["query"].shape[-1])


def _keys(operands: Operands, shape: Ints) -> Ints:
    return (*_shared_axes(operands, shape), shape[-1], operands["query"].shape[-1])


def _values(operands: Operands, shape: Ints) -> Ints:
    return (*_shared_axes(operands, shape), shape[-1], operands["value"].shape[-1])


def _results(operands: Operands, shape: Ints) -> Ints:
    return (*shape[:-1], operands["value"].shape[-1])


def folds_scale(itemsize: int, has_additive_mask: bool, scale: float) -> bool:
    """Tells whether a GPU leaves the scores unscaled. A query's first statistic then holds the second one too."""
    return itemsize == 2 and not has_additive_mask and scale > 1e-30


def _statistics(operands: Operands, shape: Ints) -> Ints:
    """Each query keeps a number subtracted from its scores, and the log2 of their exponentials' sum after that."""
    return (*shape[:-1], 2)


class _AttentionOperands(Signature[A, N]):
    query: Annotated[A, Role(_queries)]
    key: Annotated[A, Role(_keys)]
    value: Annotated[A, Role(_values)]
    attn_mask: BroadcastInput[A] | None = None
    scale: N
    diagonal: N  # If causal, this is the last key that the first query sees.
    causal: bool

    def dropped_shape(self: Any) -> Ints:
        return (*self.query.shape[:-1], self.key.shape[-2])


class AttentionForward(_AttentionOperands[A, N]):
    out: Annotated[A, Role(_results, is_written=True)]
    statistics: Annotated[A, Role(_statistics, is_written=True, dtypes=("float32",))] | None = None


class AttentionBackward(_AttentionOperands[A, N]):
    statistics: Annotated[A, Role(_statistics, dtypes=("float32",))] | None = None
    dy: Annotated[A, Role(_results)]
    dquery: Annotated[A, Role(_queries, is_written=True)]
    dkey: Annotated[A, Role(_keys, is_written=True)]
    dvalue: Annotated[A, Role(_values, is_written=True)]
    dmask: BroadcastSum[A] | None = None  # The kernel adds to this.


def dmask_kind(problem: Problem) -> Literal["", "rows", "one row"]:
    """Says how the mask's gradient is summed. A row's score gradients sum to 0, so a mask equal along it gets none."""
    if "dmask" not in problem.layouts or not problem.shape[-2] or not problem.strides("dmask")[-1]:
        return ""
    return "rows" if problem.strides("dmask")[-2] else "one row"


def head_loops(problem: Problem, strides: Mapping[str, Ints], summed: str = "") -> tuple[list[Axis], list[Axis]]:
    """Returns the loops over all heads, outermost first: those along which the operand `summed` moves, and the rest."""
    loops = []
    for axis, (size, shared) in enumerate(zip(problem.shape[:-2], problem.layouts["key"].shape, strict=False)):
        group = size // shared if shared else 1
        steps = {name: each[axis] for name, each in strides.items()}
        loops.append(Axis(shared, tuple(step if name in _SHARED else step * group for name, step in steps.items())))
        loops.append(Axis(group, tuple(0 if name in _SHARED else step for name, step in steps.items())))
    if not summed or 0 in problem.shape[:-2]:
        return merge_axes(loops), []
    place = list(strides).index(summed)
    own, sharing = [axis for axis in loops if axis.steps[place]], [axis for axis in loops if not axis.steps[place]]
    return merge_axes(own), merge_axes(sharing)
