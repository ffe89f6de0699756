"""Writes every operation in slow, obvious NumPy. This is the definition that the kernels are tested against.

Functions take the mask as a boolean array and compute in float64, except `dropout`, whose rounding is specified.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from maskless._core.mask import Key, Shard

Array = np.ndarray


def philox(low: ArrayLike, high: ArrayLike, seed: int, rounds: int = 10) -> Array:
    """Computes Philox4x32 for the counter (low, high), both 64 bits. The four words are on the last axis."""
    low, high = np.broadcast_arrays(np.asarray(low, np.uint64), np.asarray(high, np.uint64))
    c0, c1, c2, c3 = low % 2**32, low >> 32, high % 2**32, high >> 32
    k0, k1 = seed % 2**32, seed >> 32
    for _ in range(rounds):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (second >> 32) ^ c1 ^ k0, second % 2**32, (first >> 32) ^ c3 ^ k1, first % 2**32
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return np.stack([c0, c1, c2, c3], axis=-1)


def draws(indices: Array, key: Key) -> Array:
    block = philox(indices // 8, key.stream, key.seed)
    word = np.take_along_axis(block, (indices % 8 // 2).astype(np.intp)[..., None], axis=-1)[..., 0]
    return np.where(indices % 2 == 1, word, (word >> 16) | (word % 2**16 << 16))


def sample_key(key: Key, sample: int) -> Key:
    low, high = philox([sample], key.stream, key.seed)[0, :2].tolist()
    return Key(key.seed, low + high * 2**32)


def keep_mask(
    shape: Sequence[int],
    p: float,
    rng: Key | int,
    shared_axes: Sequence[int] = (),
    shard: Shard | None = None,
    samples: Sequence[int] | None = None,
) -> Array:
    key = rng if isinstance(rng, Key) else Key(rng)
    shard = shard or Shard(shape, [0] * len(shape))
    shared = {axis % len(shape) for axis in shared_axes}
    if samples is not None:
        rank = len(shape) - 1
        padded = Shard([min(2 ** (63 // rank), 2**63 - 1) for _ in range(rank)], shard.start[1:])
        masks = [keep_mask(shape[1:], p, sample_key(key, n), [axis - 1 for axis in shared], padded) for n in samples]
        return np.array(masks, bool).reshape(shape)
    indices = np.zeros(shape, np.uint64)
    for axis, positions in enumerate(np.indices(shape, np.uint64, sparse=True)):
        if axis not in shared:
            indices = indices * shard.shape[axis] + positions + shard.start[axis]
    return (draws(indices.reshape(-1), key) >= round(p * 2**32)).reshape(shape)


def dropout(x: Array, mask: Array, p: float, mode: str = "upscale_in_train") -> Array:
    real: type[np.floating] = np.float64 if x.dtype == np.float64 else np.float32
    scale = 1 / (1 - p) if mode == "upscale_in_train" and p < 1 else 1
    with np.errstate(all="ignore"):
        return np.where(mask, x.astype(real) * real(scale), real(0)).astype(x.dtype)


def _wide(x: Array | None, missing: float = 0.0) -> Array:
    return np.asarray(missing if x is None else x).astype(np.float64)


def _sum_of_rows(x: Array) -> Array:
    return x.sum(axis=tuple(range(x.ndim - 1)))


def activation_and_slope(activation: str, x: Array) -> tuple[Array, Array]:
    if activation == "relu":
        return np.maximum(x, 0), (x > 0).astype(np.float64)
    if activation == "gelu":
        gate = np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2)) / 2
        gate_slope = np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
    elif activation == "gelu_tanh":
        tanh = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
        gate, gate_slope = (1 + tanh) / 2, (1 - tanh**2) / 2 * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x**2)
    else:
        gate = (1 + np.tanh(x / 2)) / 2
        gate_slope = gate * (1 - gate)
    return x * gate, gate + x * gate_slope


def bias_dropout_add(x: Array, bias: Array | None, residual: Array | None, mask: Array, p: float) -> Array:
    return dropout(np.asarray(_wide(x) + _wide(bias)), mask, p) + _wide(residual)


def bias_dropout_add_backward(dy: Array, mask: Array, p: float) -> tuple[Array, Array]:
    dx = dropout(_wide(dy), mask, p)
    return dx, _sum_of_rows(dx)


def scaled_dropout_add(
    x: Array, bias: Array | None, residual: Array | None, rows: Array, columns: Array, mask: Array, p: float
) -> Array:
    return bias_dropout_add(x, bias, None, mask, p) * _wide(rows)[..., None] * _wide(columns) + _wide(residual)


def scaled_dropout_add_backward(
    dy: Array, x: Array, bias: Array | None, rows: Array, columns: Array, mask: Array, p: float
) -> tuple[Array, Array, Array, Array]:
    """Give the gradients of `x`, its bias, and the scales of the rows and of the columns."""
    through_x = _wide(dy) * bias_dropout_add(x, bias, None, mask, p)
    rows, columns = _wide(rows)[..., None], _wide(columns)
    dx, dbias = bias_dropout_add_backward(_wide(dy) * rows * columns, mask, p)
    return dx, dbias, (through_x * columns).sum(-1), _sum_of_rows(through_x * rows)


def bias_act_dropout(x: Array, bias: Array | None, activation: str, mask: Array, p: float) -> Array:
    return dropout(np.asarray(activation_and_slope(activation, _wide(x) + _wide(bias))[0]), mask, p)


def bias_act_dropout_backward(
    dy: Array, x: Array, bias: Array | None, activation: str, mask: Array, p: float
) -> tuple[Array, Array]:
    dx = dropout(_wide(dy), mask, p) * activation_and_slope(activation, _wide(x) + _wide(bias))[1]
    return dx, _sum_of_rows(dx)


def tile_mask(
    shape: Sequence[int],
    p: float,
    group: Sequence[int],
    tile: Sequence[int],
    itemsize: int,
    seed: int,
    offset: int,
    simd: int,
) -> Array:
    """Returns XeTLA's mask, which is True where dropped. `group` and `tile` are (rows, columns)."""
    (tile_rows, tile_columns), line = tile, 64 // itemsize
    rows, columns = np.indices(shape)
    linear = rows // tile_rows * (math.ceil(shape[1] / group[1]) * group[1] // tile_columns) + columns // tile_columns
    y, x = rows % tile_rows, columns % tile_columns
    block_columns, block_rows = tile_columns if tile_columns < line else math.gcd(tile_columns, line), min(tile_rows, 8)
    top = y // block_rows * block_rows
    height = np.minimum(block_rows, tile_rows - top)
    e = top * tile_columns + x // block_columns * height * block_columns + (y - top) * block_columns + x % block_columns
    words = philox((e // (4 * simd)).astype(np.uint64) + np.uint64(offset), linear * simd + e % simd, seed, rounds=8)
    return np.take_along_axis(words, (e // simd % 4)[..., None], axis=-1)[..., 0] < int(float(np.float32(p)) * 2**32)


def _softmax(x: Array, scale: float, attn_mask: Array | None, is_causal: bool) -> Array:
    scores = _wide(x) * scale
    if attn_mask is not None:
        scores = np.where(attn_mask, scores, -np.inf) if attn_mask.dtype == bool else scores + _wide(attn_mask)
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)


def softmax_dropout(
    x: Array, mask: Array, p: float, scale: float = 1.0, attn_mask: Array | None = None, is_causal: bool = False
) -> Array:
    return dropout(_softmax(x, scale, attn_mask, is_causal), mask, p)


def softmax_dropout_backward(
    dy: Array,
    x: Array,
    mask: Array,
    p: float,
    scale: float = 1.0,
    attn_mask: Array | None = None,
    is_causal: bool = False,
) -> tuple[Array, Array]:
    """Returns the gradients of `x` and of an additive mask that has `x`'s shape."""
    weights, upstream = _softmax(x, scale, attn_mask, is_causal), dropout(_wide(dy), mask, p)
    dscores = weights * (upstream - (weights * upstream).sum(-1, keepdims=True))
    return dscores * scale, dscores


def attention(query: Array, key: Array, value: Array, mask: Array, p: float, scale: float, **masking: Any) -> Array:
    return softmax_dropout(_wide(query) @ _wide(key).mT, mask, p, scale, **masking) @ _wide(value)


def attention_backward(
    dy: Array, query: Array, key: Array, value: Array, mask: Array, p: float, scale: float, **masking: Any
) -> tuple[Array, Array, Array, Array]:
    """Returns the gradients of the query, key, value and an additive mask, none of them summed over broadcast axes."""
    dy, query, key, value = map(_wide, (dy, query, key, value))
    dx, dmask = softmax_dropout_backward(dy @ value.mT, query @ key.mT, mask, p, scale, **masking)
    return dx @ key, dx.mT @ query, softmax_dropout(query @ key.mT, mask, p, scale, **masking).mT @ dy, dmask


def _row_mean(x: Array) -> Array:
    return x.sum(-1, keepdims=True) / max(1, x.shape[-1])


def _standardise(h: Array, eps: float, centres: bool) -> tuple[Array, Array]:
    centred = _wide(h) - centres * _row_mean(_wide(h))
    deviation = np.sqrt(_row_mean(centred**2) + eps)
    return centred / deviation, deviation


def norm(h: Array, weight: Array | None, bias: Array | None, eps: float, centres: bool) -> Array:
    """Returns the layer norm if `centres`, or else the RMS norm. `h` comes from `bias_dropout_add`."""
    return _standardise(h, eps, centres)[0] * _wide(weight, 1.0) + _wide(bias)


def norm_backward(dy: Array, h: Array, weight: Array | None, eps: float, centres: bool) -> tuple[Array, Array, Array]:
    """Returns the gradients of h, the weight and the bias."""
    (normed, deviation), upstream = _standardise(h, eps, centres), _wide(dy) * _wide(weight, 1.0)
    dh = (upstream - centres * _row_mean(upstream) - normed * _row_mean(upstream * normed)) / deviation
    return dh, _sum_of_rows(_wide(dy) * normed), _sum_of_rows(_wide(dy))


def dropout_linear(x: Array, weight: Array, bias: Array | None, mask: Array, p: float) -> Array:
    return dropout(_wide(x), mask, p) @ _wide(weight).T + _wide(bias)


def dropout_linear_backward(dy: Array, x: Array, weight: Array, mask: Array, p: float) -> tuple[Array, Array, Array]:
    dweight = np.tensordot(_wide(dy), dropout(_wide(x), mask, p), (tuple(range(x.ndim - 1)),) * 2)
    return dropout(_wide(dy) @ _wide(weight), mask, p), dweight, _sum_of_rows(_wide(dy))
