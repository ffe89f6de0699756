"""Keep decisions for a tile. `draw` is (seed, stream, threshold), as `read_draw` gives it."""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def read_draw(key: tensor, seed: tensor, stream: tensor, threshold: tensor, KEY_WORDS: tl.constexpr) -> tuple:
    """A key in device memory is read here, so the host never waits for it and a captured graph sees each new one."""
    first = seed.to(tl.int64)
    second = stream.to(tl.int64)
    if KEY_WORDS > 0:
        first = tl.load(key)
    if KEY_WORDS > 1:
        second = tl.load(key + 1)
    return first, second, threshold.to(tl.int64)


@triton.jit
def philox(low: tensor, high: tensor, seed: tensor, ROUNDS: tl.constexpr) -> tuple:
    low, high = tl.broadcast(low, high)
    return tl.philox(
        seed, low.to(tl.uint32), (low >> 32).to(tl.uint32), high.to(tl.uint32), (high >> 32).to(tl.uint32), ROUNDS
    )


@triton.jit
def reaches(draws: tensor, threshold: tensor) -> tensor:
    """p = 1 is the one threshold that needs a 33rd bit."""
    return (draws >= threshold.to(tl.uint32)) & ((threshold >> 32) == 0)


@triton.jit
def _swap_halves(word: tensor) -> tensor:
    return (word << 16) | (word >> 16)


@triton.jit
def _counters(indices: tensor) -> tensor:
    return (indices.to(tl.uint64) >> 3).to(tl.int64)


@triton.jit
def _keep_each(indices: tensor, draw: tuple) -> tensor:
    w0, w1, w2, w3 = philox(_counters(indices), draw[1], draw[0], 10)
    word = tl.where((indices & 4) == 0, tl.where((indices & 2) == 0, w0, w1), tl.where((indices & 2) == 0, w2, w3))
    return reaches(tl.where((indices & 1) == 0, _swap_halves(word), word), draw[2])


@triton.jit
def keep_tile(
    origins: tensor, start: tensor, step: tensor, draw: tuple, INDEXING: tl.constexpr, COLUMNS: tl.constexpr
) -> tensor:
    """`origins` holds each row's mask index at column 0, and the tile begins at column `start`."""
    if INDEXING == "grouped":  # consecutive from a multiple of 8, so one Philox call serves eight elements
        counters = _counters(origins + start) + tl.arange(0, COLUMNS // 8)[None, :]
        w0, w1, w2, w3 = philox(counters, draw[1], draw[0], 10)
        words = tl.interleave(tl.interleave(w0, w2), tl.interleave(w1, w3))
        keep = reaches(tl.interleave(_swap_halves(words), words), draw[2])
    elif INDEXING == "constant":
        keep = _keep_each(origins, draw)
    elif INDEXING == "scattered":
        keep = _keep_each(origins + (start + tl.arange(0, COLUMNS)[None, :]) * step, draw)
    else:
        keep = tl.full((1, 1), 1, tl.int1)
    return keep
