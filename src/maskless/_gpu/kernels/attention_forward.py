"""Runs flash attention with dropout. A program takes a block of one head's queries past all the keys they see."""

import triton
import triton.language as tl
from triton.language import tensor

from maskless._gpu.kernels.functions import LOG2_E, product
from maskless._gpu.kernels.memory import Index, Operand, divide, real_number
from maskless._gpu.kernels.philox import read_decider, shuffled_columns
from maskless._gpu.kernels.scores import (
    Heads,
    decider_of_head,
    decider_of_queries,
    dropped,
    head_of,
    keep_block,
    key_ranges,
    load_rows,
    powers_of,
    scores_of,
    store_rows,
)
from maskless._gpu.kernels.softmax import finite, reciprocal_or_zero
from maskless._gpu.runtime.work import KeyWords


@triton.jit
def query_block(heads: Heads, FORM: tl.constexpr) -> tl.tuple:
    """Return this program's head and first query. The last come first, since in causal attention they take longest."""
    head, block = divide(tl.program_id(0), heads.blocks)
    return head, (heads.blocks.size - 1 - block).to(tl.int32) * FORM.queries


@triton.jit
def attention_forward(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand,
    out: Operand,
    statistics: Operand,
    rng: KeyWords,
    index: Index,
    heads: Heads,
    threshold: tensor,
    kept_scale: tensor,
    scale: tensor,
    FORM: tl.constexpr,
) -> None:
    head, first = query_block(heads, FORM)
    of_head = decider_of_head(read_decider(rng, threshold), index, head, heads, FORM)
    decider, factor = decider_of_queries(of_head, index, head, first, heads, FORM), real_number(scale, tl.float32)
    rows, order = tl.arange(0, FORM.queries), shuffled_columns(FORM.keys)
    queries, keys = heads.queries.to(tl.int32), heads.keys.to(tl.int32)
    ks, vs, indices = head_of(key, head, heads), head_of(value, head, heads), head_of(index, head, heads)
    mask = None if attn_mask is None else head_of(attn_mask, head, heads)
    q = load_rows(head_of(query, head, heads), first, rows, queries, FORM.key_width, FORM.key_lanes)

    peak, total = tl.full((FORM.queries,), float("-inf"), tl.float32), tl.full((FORM.queries,), 0, tl.float32)
    result = tl.full((FORM.queries, FORM.value_lanes), 0, tl.float32)
    ranges = key_ranges(mask, first, heads, FORM)
    for at_edge in tl.static_range(2):
        for number in range(ranges[at_edge], ranges[at_edge + 1]):
            start = number * FORM.keys
            k = load_rows(ks, start, order, keys if at_edge else None, FORM.key_width, FORM.key_lanes)
            scores = scores_of(q, k, mask, first, start, heads, factor, at_edge, FORM)
            higher = tl.maximum(peak, tl.max(scores, 1))
            fade = tl.where(higher == peak, 1.0, powers_of(peak, higher, None, factor, FORM))
            powers = powers_of(scores, finite(higher)[:, None], None, factor, FORM)
            peak, total = higher, total * fade + tl.sum(powers, 1)
            weights = dropped(powers, keep_block(scores, indices, first, start, decider, FORM), FORM)
            v = load_rows(vs, start, order, keys if at_edge else None, FORM.value_width, FORM.value_lanes)
            result = product(weights.to(v.dtype), v, result * fade[:, None], FORM)
    result *= (reciprocal_or_zero(total) * real_number(kept_scale, tl.float32))[:, None]
    store_rows(head_of(out, head, heads), first, rows, queries, result, FORM.value_width)
    if statistics is not None:
        own = head_of(statistics, head, heads)
        places, exists = own.base + (first + rows).to(tl.int64) * own.row_step, rows < queries - first
        shift, log_total = finite(peak), tl.where(total == 0, float("inf"), tl.log2(total))
        if FORM.folds_scale:  # Backward then reads one number. With two, it spills.
            shift, log_total = shift + log_total / (factor * LOG2_E), tl.zeros_like(log_total)
        tl.store(places, shift, exists)
        tl.store(places + own.column_step, log_total, exists)
