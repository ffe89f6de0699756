"""Computes the gradients of flash attention. One program owns each sum, so there are no atomic additions.

With softmax weights P, dropped upstream products G = keep * (dy @ value.T) and their mean m = sum(P * G) in each row,
the scores' gradient is P * (G - m). The queries' kernel runs first, and leaves m to the others. Its loop does
without m, as (P * G) @ key - m * (P @ key), so the output need not be saved and callers may edit it.
"""

import triton
import triton.language as tl
from triton.language import tensor

from maskless._gpu.kernels.attention_forward import query_block
from maskless._gpu.kernels.functions import product
from maskless._gpu.kernels.memory import Index, Operand, divide, real_number
from maskless._gpu.kernels.philox import read_decider, shuffled_columns, unshuffle
from maskless._gpu.kernels.scores import (
    HeadMatrix,
    Heads,
    decider_of_head,
    decider_of_queries,
    dropped,
    head_of,
    hides_block,
    keep_block,
    key_ranges,
    load_rows,
    mask_places,
    powers_of,
    scores_of,
    store_rows,
)
from maskless._gpu.runtime.work import KeyWords


@triton.jit
def _by_query(
    matrix: HeadMatrix, column: tl.constexpr, first: tensor, heads: Heads, other: tl.constexpr, FORM: tl.constexpr
) -> tensor:
    rows = tl.arange(0, FORM.queries)
    places = matrix.base + column * matrix.column_step + tl.cast(first, tl.int64) * matrix.row_step
    return tl.load(places + rows * matrix.row_step, rows < heads.queries.to(tl.int32) - first, other)[:, None]


@triton.jit
def _softmax_of(statistics: HeadMatrix, first: tensor, heads: Heads, FORM: tl.constexpr) -> tl.tuple:
    """Past the last query, these give weights of 0."""
    shift = _by_query(statistics, 0, first, heads, float("inf"), FORM)
    return shift, None if FORM.folds_scale else _by_query(statistics, 1, first, heads, 0.0, FORM)


@triton.jit
def attention_queries(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand,
    dy: Operand,
    dquery: Operand,
    statistics: Operand,
    means: Operand,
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
    upstream = load_rows(head_of(dy, head, heads), first, rows, queries, FORM.value_width, FORM.value_lanes)
    upstream = upstream.to(q.dtype)

    peak, log_total = _softmax_of(head_of(statistics, head, heads), first, heads, FORM)
    mean = tl.full((FORM.queries,), 0, tl.float32)
    weighted_keys = tl.full((FORM.queries, FORM.key_lanes), 0, tl.float32)
    mean_keys = tl.full((FORM.queries, FORM.key_lanes), 0, tl.float32)
    ranges = key_ranges(mask, first, heads, FORM)
    # Blocks that need no bounds checks have a loop of their own, but not in wide heads, where a second loop spills.
    for is_checked in tl.static_range(tl.constexpr(FORM.is_wide), 2):
        for number in range(ranges[is_checked - FORM.is_wide], ranges[is_checked + 1]):
            start, at_edge = number * FORM.keys, number >= ranges[1] if FORM.is_wide else is_checked
            k = load_rows(ks, start, order, keys if is_checked else None, FORM.key_width, FORM.key_lanes)
            v = load_rows(vs, start, order, keys if is_checked else None, FORM.value_width, FORM.value_lanes)
            scores = scores_of(q, k, mask, first, start, heads, factor, at_edge, FORM)
            products = product(upstream, tl.trans(v), None, FORM)
            weights = powers_of(scores, peak, log_total, factor, FORM)
            weighted = tl.where(keep_block(scores, indices, first, start, decider, FORM), weights * products, 0.0)
            mean += tl.sum(weighted, 1)
            weighted_keys = product(weighted.to(k.dtype), k, weighted_keys, FORM)
            mean_keys = product(weights.to(k.dtype), k, mean_keys, FORM)
    gradient = (weighted_keys - mean[:, None] * mean_keys) * (factor * real_number(kept_scale, tl.float32))
    store_rows(head_of(dquery, head, heads), first, rows, queries, gradient, FORM.key_width)
    tl.store(head_of(means, head, heads).base + first + rows, mean, rows < queries - first)


@triton.jit
def _query_ranges(mask: HeadMatrix, start: tensor, heads: Heads, FORM: tl.constexpr) -> tl.tuple:
    """Return the first block of queries that sees any of these keys, the first that sees all of them, and the end."""
    unseen, high = start - heads.diagonal.to(tl.int32), tl.cdiv(heads.queries.to(tl.int32), FORM.queries)
    low = tl.minimum(tl.maximum(unseen, 0) // FORM.queries, high)
    if mask is not None:
        if FORM.mask_is_a_row:
            low = tl.where(hides_block(mask, 0, start, heads, FORM), high, low)
        else:
            while (low < high) & hides_block(mask, low * FORM.queries, start, heads, FORM):
                low += 1
            while (low < high) & hides_block(mask, tl.maximum(high - 1, 0) * FORM.queries, start, heads, FORM):
                high -= 1
    whole = tl.cdiv(tl.maximum(unseen + FORM.keys - 1, 0), FORM.queries)
    return low, tl.minimum(tl.maximum(whole, low), high), high


@triton.jit
def attention_keys(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand,
    dy: Operand,
    dkey: Operand,
    dvalue: Operand,
    statistics: Operand,
    means: Operand,
    rng: KeyWords,
    index: Index,
    heads: Heads,
    threshold: tensor,
    kept_scale: tensor,
    scale: tensor,
    IS_CAUSAL: tl.constexpr,
    IS_SHARED: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """A program takes a block of keys past the queries of all heads that share them."""
    common, factor = read_decider(rng, threshold), real_number(scale, tl.float32)
    group, block = divide(tl.program_id(0), heads.blocks)
    leader, start = group * heads.sharing, block.to(tl.int32) * FORM.keys
    rows, order = tl.arange(0, FORM.queries), shuffled_columns(FORM.keys)
    queries, keys = heads.queries.to(tl.int32), heads.keys.to(tl.int32)
    k = load_rows(head_of(key, leader, heads), start, order, keys, FORM.key_width, FORM.key_lanes)
    v = load_rows(head_of(value, leader, heads), start, order, keys, FORM.value_width, FORM.value_lanes)

    dk, dv = tl.full((FORM.key_lanes, FORM.keys), 0, tl.float32), tl.full((FORM.value_lanes, FORM.keys), 0, tl.float32)
    for member in tl.range(heads.sharing.to(tl.int32) if IS_SHARED else 1, disable_licm=True):  # Hoisting spills.
        head = leader + member
        of_head = decider_of_head(common, index, head, heads, FORM)
        qs, dys, indices = head_of(query, head, heads), head_of(dy, head, heads), head_of(index, head, heads)
        mask = None if attn_mask is None else head_of(attn_mask, head, heads)
        own_statistics, own_means = head_of(statistics, head, heads), head_of(means, head, heads)
        ranges = _query_ranges(mask, start, heads, FORM)
        for number in tl.range(ranges[0], ranges[2], disable_licm=FORM.is_wide or attn_mask is not None):
            first = number * FORM.queries
            q = load_rows(qs, first, rows, queries, FORM.key_width, FORM.key_lanes)
            upstream = load_rows(dys, first, rows, queries, FORM.value_width, FORM.value_lanes).to(q.dtype)
            scores = scores_of(
                q, k, mask, first, start, heads, factor, number < ranges[1] if IS_CAUSAL else False, FORM
            )
            products = product(upstream, tl.trans(v), None, FORM)  # This early, it needs fewer registers.
            peak, log_total = _softmax_of(own_statistics, first, heads, FORM)
            weights, mean = (
                powers_of(scores, peak, log_total, factor, FORM),
                _by_query(own_means, 0, first, heads, 0.0, FORM),
            )
            decider = decider_of_queries(of_head, index, head, first, heads, FORM)
            kept = dropped(weights, keep_block(scores, indices, first, start, decider, FORM), FORM)
            dscores = kept * products - weights * mean
            dv = product(tl.trans(upstream), kept.to(q.dtype), dv, FORM)
            dk = product(tl.trans(q), dscores.to(q.dtype), dk, FORM)
    boost = real_number(kept_scale, tl.float32)
    if FORM.backend == "cuda":  # Without this empty move, offsets for the stores are kept through the loop, and spill.
        order = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [order], tl.int32, False, 1)
    store_rows(head_of(dkey, leader, heads), start, order, keys, tl.trans(dk) * (factor * boost), FORM.key_width)
    store_rows(head_of(dvalue, leader, heads), start, order, keys, tl.trans(dv) * boost, FORM.value_width)


@triton.jit
def attention_mask(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand,
    dy: Operand,
    dmask: Operand,
    statistics: Operand,
    means: Operand,
    rng: KeyWords,
    index: Index,
    heads: Heads,
    threshold: tensor,
    kept_scale: tensor,
    scale: tensor,
    IS_ROW: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """A program adds to one block of an additive mask's gradient, over all heads and queries that share it."""
    common, factor = read_decider(rng, threshold), real_number(scale, tl.float32)
    group, block = divide(tl.program_id(0), heads.blocks)
    rows, order = tl.arange(0, FORM.queries), shuffled_columns(FORM.keys)
    queries, keys = heads.queries.to(tl.int32), heads.keys.to(tl.int32)
    across = tl.cdiv(keys, FORM.keys)
    top, start = block.to(tl.int32) // across * FORM.queries, block.to(tl.int32) % across * FORM.keys
    unseen = tl.maximum(start - heads.diagonal.to(tl.int32), 0) // FORM.queries * FORM.queries

    total = tl.full((FORM.queries, FORM.keys), 0, tl.float32)
    for member in range(heads.sharing.to(tl.int32)):
        head = group * heads.sharing + member
        of_head = decider_of_head(common, index, head, heads, FORM)
        k = load_rows(head_of(key, head, heads), start, order, keys, FORM.key_width, FORM.key_lanes)
        v = load_rows(head_of(value, head, heads), start, order, keys, FORM.value_width, FORM.value_lanes)
        for first in range(tl.maximum(top, unseen), queries if IS_ROW else top + 1, FORM.queries):
            q = load_rows(head_of(query, head, heads), first, rows, queries, FORM.key_width, FORM.key_lanes)
            upstream = load_rows(head_of(dy, head, heads), first, rows, queries, FORM.value_width, FORM.value_lanes)
            scores = scores_of(q, k, head_of(attn_mask, head, heads), first, start, heads, factor, True, FORM)
            peak, log_total = _softmax_of(head_of(statistics, head, heads), first, heads, FORM)
            weights = powers_of(scores, peak, log_total, factor, FORM)
            mean = _by_query(head_of(means, head, heads), 0, first, heads, 0.0, FORM)
            decider = decider_of_queries(of_head, index, head, first, heads, FORM)
            keep = keep_block(scores, head_of(index, head, heads), first, start, decider, FORM)
            total += weights * (tl.where(keep, product(upstream.to(q.dtype), tl.trans(v), None, FORM), 0.0) - mean)
    gradient = unshuffle(total) * real_number(kept_scale, tl.float32)
    if IS_ROW:
        gradient = tl.sum(gradient, 0, keep_dims=True)
    places, exists = mask_places(head_of(dmask, group * heads.sharing, heads), top, start, heads, FORM, IS_ROW)
    gradient += tl.load(places, exists)
    tl.debug_barrier()  # Several warps read a single row, and all must have done so before one of them writes it.
    tl.store(places, gradient, exists)
