"""Holds what the attention kernels share: one head's operands, and the scores of a block of queries and keys.

Softmax ignores the order of the keys, so each block of them is taken in the order that gives a thread whole Philox
calls (`shuffled_columns`).
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from maskless._core.mask import EIGHTS_WORD
from maskless._gpu.kernels.functions import LOG2_E, product
from maskless._gpu.kernels.memory import Divisor, Index, Operand, plane_base
from maskless._gpu.kernels.philox import (
    Decider,
    decider_from_table,
    first_entry,
    keep_shuffled,
    shuffle,
    shuffled_columns,
)


@dataclass(frozen=True)
class AttentionForm:
    """Holds what is compiled into an attention kernel. `queries` and `keys` are the sizes of a block."""

    queries: int
    keys: int
    key_width: int
    value_width: int
    drops: bool
    table_width: int  # It is 0 without a table of keys.
    has_key_for_each_query: bool
    is_aligned: bool  # Each query's first mask index is a multiple of 8.
    folds_scale: bool  # A positive scale joins the exponent's factor, if there is no additive mask.
    mask_is_a_row: bool  # All queries share it, as they do a padding mask.
    backend: str

    @property
    def has_offsets(self) -> bool:
        return self.table_width > EIGHTS_WORD

    @property
    def key_lanes(self) -> int:
        return max(16, triton.next_power_of_2(self.key_width))

    @property
    def value_lanes(self) -> int:
        return max(16, triton.next_power_of_2(self.value_width))

    @property
    def is_wide(self) -> int:
        """Give 1 if the heads are so wide that backward is short of registers, and otherwise 0."""
        return int(max(self.key_width, self.value_width) > 64)


class Heads(NamedTuple):
    queries: tensor
    keys: tensor
    diagonal: tensor  # The first query sees up to this key. Unless attention is causal, it is past the end.
    blocks: Divisor  # Each head has this many programs.
    planes: tuple[Divisor, ...]  # There is one for each axis of heads. Those that share the summed output come first.
    sharing: tensor  # This many heads share one.


class HeadMatrix(NamedTuple):
    """Steps have 32 bits if offsets within a block fit in that. 64-bit ones take so many registers that they spill."""

    base: tensor
    row_step: tensor
    column_step: tensor


@triton.jit
def head_of(operand: Operand, head: tensor, heads: Heads) -> HeadMatrix:
    return HeadMatrix(plane_base(operand, head, heads.planes), operand.row_step, operand.column_step)


@triton.jit
def decider_of_head(decider: Decider, index: Index, head: tensor, heads: Heads, FORM: tl.constexpr) -> Decider:
    if FORM.table_width and not FORM.has_key_for_each_query:
        own = decider_from_table(decider, first_entry(index, head, heads.planes), FORM)
    else:
        own = decider
    return own


@triton.jit
def decider_of_queries(
    decider: Decider, index: Index, head: tensor, first: tensor, heads: Heads, FORM: tl.constexpr
) -> Decider:
    """Goes on from the head's decider to that of its block of queries from `first`."""
    if FORM.has_key_for_each_query:
        queries = (first + tl.arange(0, FORM.queries)[:, None]).to(tl.int64)
        entries = first_entry(index, head, heads.planes) + queries * index.entry_row_step
        own = decider_from_table(decider, tl.minimum(entries, index.last_entry), FORM)
    else:
        own = decider
    return own


@triton.jit
def _places(matrix: HeadMatrix, first: tensor, rows: tensor, columns: tensor) -> tensor:
    within = rows[:, None] * matrix.row_step + columns[None, :] * matrix.column_step
    return matrix.base + tl.cast(first, tl.int64) * matrix.row_step + within


@triton.jit
def load_rows(
    matrix: HeadMatrix, first: tensor, rows: tensor, count: tensor, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> tensor:
    """Load the rows `first + rows`, with 0 outside the matrix. `count` is None if they are known to exist."""
    columns = tl.arange(0, LANES)
    if count is None and WIDTH == LANES:
        values = tl.load(_places(matrix, first, rows, columns))
    else:
        exists = (columns < WIDTH)[None, :]
        if count is not None:
            exists = exists & (rows < count - first)[:, None]
        values = tl.load(_places(matrix, first, rows, columns), exists, 0.0)
    return values


@triton.jit
def store_rows(
    matrix: HeadMatrix, first: tensor, rows: tensor, count: tensor, values: tensor, WIDTH: tl.constexpr
) -> None:
    columns = tl.arange(0, values.shape[1])
    exists = (rows < count - first)[:, None] & (columns < WIDTH)[None, :]
    tl.store(_places(matrix, first, rows, columns), values.to(matrix.base.dtype.element_ty), exists)


@triton.jit
def mask_places(
    mask: HeadMatrix, first: tensor, start: tensor, heads: Heads, FORM: tl.constexpr, IS_ROW: tl.constexpr
) -> tl.tuple:
    """Return addresses for the block of queries from `first` and of keys from `start`, and which of them exist."""
    rows, columns = tl.arange(0, 1 if IS_ROW else FORM.queries), tl.arange(0, FORM.keys)
    exists = (columns < heads.keys.to(tl.int32) - start)[None, :]
    if not IS_ROW:
        exists = exists & (rows < heads.queries.to(tl.int32) - first)[:, None]
    moved = HeadMatrix(mask.base + tl.cast(start, tl.int64) * mask.column_step, mask.row_step, mask.column_step)
    return _places(moved, first, rows, columns), exists


@triton.jit
def _load_mask(mask: HeadMatrix, first: tensor, start: tensor, heads: Heads, FORM: tl.constexpr) -> tensor:
    places, exists = mask_places(mask, first, start, heads, FORM, FORM.mask_is_a_row)
    return tl.load(places, exists, float("-inf") if mask.base.dtype.element_ty.is_floating() else 0)


@triton.jit
def hides_block(mask: HeadMatrix, first: tensor, start: tensor, heads: Heads, FORM: tl.constexpr) -> tensor:
    values = _load_mask(mask, first, start, heads, FORM)
    shown = values.to(tl.float32) != float("-inf") if mask.base.dtype.element_ty.is_floating() else values != 0
    return tl.max(shown.to(tl.int32)) == 0


@triton.jit
def key_ranges(mask: HeadMatrix, first: tensor, heads: Heads, FORM: tl.constexpr) -> tl.tuple:
    """Return the first block of keys that these queries see, the first that needs bounds checks, and the end.

    Blocks that are hidden whole are cut off both ends.
    """
    keys, last_seen = heads.keys.to(tl.int32), first + heads.diagonal.to(tl.int32)
    low, high = tl.zeros((), tl.int32), tl.cdiv(tl.minimum(tl.maximum(last_seen + FORM.queries, 0), keys), FORM.keys)
    if mask is not None:
        while (low < high) & hides_block(mask, first, low * FORM.keys, heads, FORM):
            low += 1
        while (low < high) & hides_block(mask, first, tl.maximum(high - 1, 0) * FORM.keys, heads, FORM):
            high -= 1
    edge = tl.minimum(tl.maximum(last_seen + 1, 0), keys) // FORM.keys
    return low, tl.minimum(tl.maximum(edge, low), high), high


@triton.jit
def scores_of(
    q: tensor,
    k: tensor,
    mask: HeadMatrix,
    first: tensor,
    start: tensor,
    heads: Heads,
    scale: tensor,
    at_edge: tensor,
    FORM: tl.constexpr,
) -> tensor:
    """Hidden scores are minus infinity. Scores are not yet scaled if `FORM.folds_scale`."""
    scores = product(q, tl.trans(k), None, FORM)
    if not FORM.folds_scale:
        scores *= scale
    if mask is not None:
        values = shuffle(_load_mask(mask, first, start, heads, FORM))
        if mask.base.dtype.element_ty.is_floating():
            scores += values.to(tl.float32)
        else:
            scores = tl.where(values != 0, scores, float("-inf"))
    if at_edge:
        last_seen = tl.minimum(
            first + heads.diagonal.to(tl.int32) + tl.arange(0, FORM.queries), heads.keys.to(tl.int32) - 1
        )
        scores = tl.where(shuffled_columns(FORM.keys)[None, :] <= (last_seen - start)[:, None], scores, float("-inf"))
    return scores


@triton.jit
def powers_of(scores: tensor, peak: tensor, less: tensor | None, scale: tensor, FORM: tl.constexpr) -> tensor:
    """Return the exponentials of scores less their row's finite `peak`, divided by `2 ** less` if that is given."""
    # The peak goes first. Scaling it would round off a large score's distance from it, and could overflow.
    exponents = (scores - peak) * (scale * LOG2_E if FORM.folds_scale else LOG2_E)
    return tl.exp2(exponents if less is None else exponents - less)


@triton.jit
def dropped(values: tensor, keep: tensor, FORM: tl.constexpr) -> tensor:
    """The empty move stops LLVM from selecting after a rounding to 16 bits, where that takes three instructions."""
    kept = tl.where(keep, values, 0.0)
    if FORM.drops and FORM.backend == "cuda":
        kept = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [kept], tl.float32, True, 1)
    return kept


@triton.jit
def keep_block(
    scores: tensor, index: HeadMatrix, first: tensor, start: tensor, decider: Decider, FORM: tl.constexpr
) -> tensor:
    if FORM.drops:
        origins = index.base + (first + tl.arange(0, FORM.queries)).to(tl.int64) * index.row_step
        origins += (
            tl.reshape(decider.offset, origins.shape)
            if FORM.has_key_for_each_query and FORM.has_offsets
            else decider.offset
        )
        keep = keep_shuffled(scores, origins, tl.cast(start, tl.int32) >> 3, decider, FORM.is_aligned)
    else:
        keep = tl.full((1, 1), 1, tl.int1)
    return keep
