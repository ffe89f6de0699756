"""Decides which elements of a tile are kept."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from maskless._core.mask import EIGHTS_WORD, ID_WORD, LAST_COUNTER, ONES_WORD, PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS
from maskless._gpu.kernels.memory import Index, Operand, Tile, plane_base, row_bases
from maskless._gpu.runtime.work import KeyWords

_MULTIPLIER_0, _MULTIPLIER_1 = map(tl.constexpr, PHILOX_MULTIPLIERS)
_KEY_STEP_0, _KEY_STEP_1 = map(tl.constexpr, PHILOX_KEY_STEPS)
_ID_WORD, _EIGHTS_WORD, _ONES_WORD, _LAST_COUNTER = map(tl.constexpr, (ID_WORD, EIGHTS_WORD, ONES_WORD, LAST_COUNTER))


class Decider(NamedTuple):
    seed: tensor
    stream: tensor
    threshold: tensor
    table: tensor
    offset: tensor  # This is added to the mask index.
    counter_bits: tensor


@triton.jit
def read_decider(rng: KeyWords, threshold: tensor) -> Decider:
    """A key in device memory is read here, so the host never waits for it and a captured graph sees each new one."""
    zero = tl.zeros((), tl.int64)  # a cast would do, but the interpreter's leaves some 32-bit values as they are
    words = (zero + rng.address).to(tl.pointer_type(tl.int64))
    seed = tl.load(words, rng.words > 0, (zero + rng.seed).to(tl.int64))
    stream = tl.load(words + 1, rng.words > 1, (zero + rng.stream).to(tl.int64))
    return Decider(seed, stream, zero + threshold, words, zero, zero - 1)


@triton.jit
def philox(low: tensor, high: tensor, seed: tensor, ROUNDS: tl.constexpr) -> tl.tuple:
    """`tl.philox` spends two multiplications on each 64-bit product, where one will do."""
    c0, c1, c2, c3 = low.to(tl.uint32), (low >> 32).to(tl.uint32), high.to(tl.uint32), (high >> 32).to(tl.uint32)
    key_0, key_1 = seed & 0xFFFFFFFF, seed >> 32
    for number in tl.static_range(ROUNDS):
        first = c0.to(tl.uint64) * _MULTIPLIER_0
        second = c2.to(tl.uint64) * _MULTIPLIER_1
        c0 = (second >> 32).to(tl.uint32) ^ c1 ^ (key_0 + number * _KEY_STEP_0).to(tl.uint32)
        c2 = (first >> 32).to(tl.uint32) ^ c3 ^ (key_1 + number * _KEY_STEP_1).to(tl.uint32)
        c1, c3 = second.to(tl.uint32), first.to(tl.uint32)
    return c0, c1, c2, c3


@triton.jit
def first_entry(index: Index, plane: tensor, planes: tl.tuple) -> tensor:
    return plane_base(Operand(tl.zeros((), tl.int64), 0, 0, index.entry_plane_steps), plane, planes)


@triton.jit
def decider_from_table(decider: Decider, entries: tensor, FORM: tl.constexpr) -> Decider:
    seed, stream = tl.load(decider.table + entries), tl.load(decider.table + entries + 1) ^ decider.stream
    offset, counter_bits = decider.offset, decider.counter_bits
    if FORM.table_width > _ID_WORD:
        words = philox(tl.load(decider.table + entries + _ID_WORD), stream, seed, 10)
        stream = words[0].to(tl.int64) | (words[1].to(tl.int64) << 32)
    if FORM.table_width > _EIGHTS_WORD:
        offset = tl.load(decider.table + entries + _EIGHTS_WORD) * 8
    if FORM.table_width > _ONES_WORD:
        offset, counter_bits = offset + tl.load(decider.table + entries + _ONES_WORD), counter_bits & _LAST_COUNTER
    return Decider(seed, stream, decider.threshold, decider.table, offset, counter_bits)


@triton.jit
def _words_of(counters: tensor, decider: Decider) -> tl.tuple:
    return philox(counters & decider.counter_bits, decider.stream, decider.seed, 10)


@triton.jit
def _decider_of_tile(index: Index, tile: Tile, decider: Decider, FORM: tl.constexpr) -> Decider:
    if FORM.table_width:
        entries = first_entry(index, tile.plane, tile.planes)
        if FORM.has_key_for_each_row:
            entries = entries + tile.rows * index.entry_row_step
        if FORM.has_key_for_each_column:
            entries = entries + tile.columns * index.entry_column_step
        own = decider_from_table(decider, tl.minimum(entries, index.last_entry), FORM)
    else:
        own = decider
    return own


@triton.jit
def _reaches(draws: tensor, decider: Decider) -> tensor:
    """The threshold is 1 to 2**32, so that this is one 32-bit comparison."""
    return draws > (decider.threshold - 1).to(tl.uint32)


@triton.jit
def _swap_halves(word: tensor) -> tensor:
    return (word << 16) | (word >> 16)


@triton.jit
def counters_of(indices: tensor) -> tensor:
    return (indices.to(tl.uint64) >> 3).to(tl.int64)


@triton.jit
def _pick(number: tensor, w0: tensor, w1: tensor, w2: tensor, w3: tensor) -> tensor:
    return tl.where(number < 2, tl.where(number == 0, w0, w1), tl.where(number == 2, w2, w3))


@triton.jit
def _keep_each(indices: tensor, decider: Decider) -> tensor:
    w0, w1, w2, w3 = philox(counters_of(indices), decider.stream, decider.seed, 10)
    word = _pick((indices.to(tl.int32) >> 1) & 3, w0, w1, w2, w3)
    return _reaches(tl.where((indices & 1) == 0, _swap_halves(word), word), decider)


@triton.jit
def _eight_draws(
    counters: tensor, following: tensor, origins: tensor, decider: Decider, ALIGNED: tl.constexpr
) -> tl.tuple:
    """Draw for eight indices that start `origins % 8` into a counter's. The even ones come first, then the odd."""
    a0, a1, a2, a3 = _words_of(counters, decider)
    if ALIGNED:
        draws = _swap_halves(a0), _swap_halves(a1), _swap_halves(a2), _swap_halves(a3), a0, a1, a2, a3
    else:
        b0, b1, b2, b3 = _words_of(following, decider)
        by_4, by_2, by_1 = (origins & 4) != 0, (origins & 2) != 0, (origins & 1) != 0
        c0, c1, c2 = tl.where(by_4, a2, a0), tl.where(by_4, a3, a1), tl.where(by_4, b0, a2)
        c3, c4, c5 = tl.where(by_4, b1, a3), tl.where(by_4, b2, b0), tl.where(by_4, b3, b1)
        d0, d1, d2 = tl.where(by_2, c1, c0), tl.where(by_2, c2, c1), tl.where(by_2, c3, c2)
        d3, d4 = tl.where(by_2, c4, c3), tl.where(by_2, c5, c4)
        draws = (
            tl.where(by_1, d0, _swap_halves(d0)),
            tl.where(by_1, d1, _swap_halves(d1)),
            tl.where(by_1, d2, _swap_halves(d2)),
            tl.where(by_1, d3, _swap_halves(d3)),
            tl.where(by_1, _swap_halves(d1), d0),
            tl.where(by_1, _swap_halves(d2), d1),
            tl.where(by_1, _swap_halves(d3), d2),
            tl.where(by_1, _swap_halves(d4), d3),
        )
    return draws


@triton.jit
def _keep_bits(counters: tensor, decider: Decider) -> tensor:
    words, bits = _words_of(counters, decider), tl.zeros(counters.shape, tl.int32)
    for number in tl.static_range(4):
        bits = tl.where(_reaches(_swap_halves(words[number]), decider), bits | (1 << 2 * number), bits)
        bits = tl.where(_reaches(words[number], decider), bits | (2 << 2 * number), bits)
    return bits


@triton.jit
def _keep_along(origins: tensor, decider: Decider, FORM: tl.constexpr, LENGTH: tl.constexpr) -> tensor:
    """`origins` is a column, which holds the first of each row's consecutive indices."""
    eights = tl.arange(0, LENGTH // 8)[None, :]
    counters = counters_of(origins) + eights
    if FORM.is_aligned:
        w0, w1, w2, w3 = _words_of(counters, decider)
        words = tl.interleave(tl.interleave(w0, w2), tl.interleave(w1, w3))
        keep = _reaches(tl.interleave(_swap_halves(words), words), decider)
    else:  # Neighbours are seldom in one thread then, and bits are the cheapest to pass on.
        bits = _keep_bits(counters, decider)
        if FORM.has_spare_columns:
            following = tl.gather(bits, tl.broadcast_to((eights + 1) % (LENGTH // 8), bits.shape), 1)
        else:
            following = _keep_bits(counters + 1, decider)
        shifted = (bits | (following << 8)) >> (origins & 7).to(tl.int32)
        keep = tl.reshape(shifted[:, :, None] & (1 << tl.arange(0, 8))[None, None, :], (bits.shape[0], LENGTH)) != 0
    return keep


@triton.jit
def keep_tile(index: Index, tile: Tile, common: Decider, FORM: tl.constexpr) -> tensor:
    decider = _decider_of_tile(index, tile, common, FORM)
    if FORM.indexing == "along":
        keep = _keep_along(row_bases(index, tile) + tile.first_column + decider.offset, decider, FORM, FORM.columns)
    elif FORM.indexing == "down":
        columns = tile.first_column + tl.arange(0, FORM.columns)[:, None]
        origins = plane_base(index, tile.plane, tile.planes) + tile.first_row + columns * index.column_step
        keep = tl.trans(_keep_along(origins + decider.offset, decider, FORM, FORM.rows))
    elif FORM.indexing == "constant":
        keep = _keep_each(row_bases(index, tile) + decider.offset, decider)
    elif FORM.indexing == "scattered":
        keep = _keep_each(row_bases(index, tile) + tile.columns * index.column_step + decider.offset, decider)
    else:
        keep = tl.full((1, 1), 1, tl.int1)
    return keep


@triton.jit
def shuffled_columns(COLUMNS: tl.constexpr) -> tensor:
    """Order the columns so that those which one thread holds of a matrix product, two of each eight, are neighbours."""
    columns = tl.arange(0, COLUMNS)
    thread, pair, half = (columns >> 1) & 3, columns >> 3, columns & 1
    return thread * (COLUMNS // 4) + pair * 2 + half


@triton.jit
def shuffle(values: tensor) -> tensor:
    """Put a tile's columns into the order of `shuffled_columns`."""
    split = tl.reshape(values, (values.shape[0], 4, values.shape[1] // 8, 2))
    return tl.reshape(tl.permute(split, (0, 2, 1, 3)), values.shape)


@triton.jit
def unshuffle(values: tensor) -> tensor:
    split = tl.reshape(values, (values.shape[0], values.shape[1] // 8, 4, 2))
    return tl.reshape(tl.permute(split, (0, 2, 1, 3)), values.shape)


@triton.jit
def _spread(values: tensor, like: tensor) -> tensor:
    return tl.reshape(tl.broadcast_to(values, (like.shape[0], like.shape[1] // 32, 4, 4, 2)), like.shape)


@triton.jit
def _keep_by_thread(product: tensor, origins: tensor, eight: tensor, decider: Decider, ALIGNED: tl.constexpr) -> tensor:
    """Each element asks for a Philox call of its own, and LLVM merges the eight that are equal.

    A zero that is made from the product, and later folded away, makes Triton work in the product's layout, so that
    nothing passes through shared memory.
    """
    zero = (product.to(tl.uint32, bitcast=True) >> 31 >> 1).to(tl.int64)
    groups = tl.arange(0, product.shape[1] // 32)[None, :, None, None, None]
    threads = tl.arange(0, 4)[None, None, None, :, None]
    first = (counters_of(origins) + eight)[:, None, None, None, None] + threads * (product.shape[1] // 32)
    # Both are written alike, so that one group's second call merges with the next group's first.
    counters, following = zero + _spread(first + groups, product), zero + _spread(first + (groups + 1), product)
    e0, e1, e2, e3, o0, o1, o2, o3 = _eight_draws(counters, following, zero + origins[:, None], decider, ALIGNED)
    pair = _spread(tl.arange(0, 4)[None, None, :, None, None], product)
    is_even = _spread(tl.arange(0, 2)[None, None, None, None, :], product) == 0
    return _reaches(tl.where(is_even, _pick(pair, e0, e1, e2, e3), _pick(pair, o0, o1, o2, o3)), decider)


@triton.jit
def keep_shuffled(product: tensor, origins: tensor, eight: tensor, decider: Decider, ALIGNED: tl.constexpr) -> tensor:
    """Decide for a float32 product with shuffled columns, which start `8 * eight` after each row's origin."""
    if product.shape[1] < 32:  # A thread then holds less than a call's worth.
        keep = _keep_each(origins[:, None] + (8 * eight + shuffled_columns(product.shape[1]))[None, :], decider)
    else:
        keep = _keep_by_thread(product, origins, eight, decider, ALIGNED)
    return keep
