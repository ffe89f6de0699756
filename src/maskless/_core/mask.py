"""Defines which mask a call uses: keys, shards, the threshold, the scale and the index map. See docs/mask.md."""

import math
import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
TILE_MASK_ROUNDS = 8
# An entry of a table of keys has these words, or the first two, three or four of them. See `is_table`.
SEED_WORD, STREAM_WORD, ID_WORD, EIGHTS_WORD, ONES_WORD = range(5)
# An offset can put the padding before a sample's first token below index 0, so its row's counters wrap round here.
LAST_COUNTER = 2**61 - 1

Ints = tuple[int, ...]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
Mode = Literal["upscale_in_train", "downscale_in_infer"]
ACTIVATIONS, MODES = get_args(Activation), get_args(Mode)


def check_int(name: str, value: object, low: int = 0, high: int = 2**64) -> int:
    """Return `value` as an int in [low, high)."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not low <= int(value) < high:
        raise ValueError(f"{name} must be in [{low}, {high}), got {value!r}")
    return int(value)


def check_ints(name: str, values: object, low: int = 0) -> Ints:
    """Return an int or a sequence of ints as a tuple."""
    if isinstance(values, numbers.Integral):
        values = (values,)
    if not isinstance(values, tuple | list | range):
        raise TypeError(f"{name} must be a sequence of integers, got {values!r}")
    return tuple(check_int(f"each entry of {name}", value, low, 2**63) for value in values)


@dataclass(frozen=True)
class Key:
    """Names one mask with two integers in [0, 2**64).

    >>> Key(7) == Key(seed=7, stream=0)
    True
    """

    seed: int
    stream: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", check_int("seed", self.seed))
        object.__setattr__(self, "stream", check_int("stream", self.stream))
        # torch.compile takes an array as an input of the graph, where it would compile again for other integers.
        object.__setattr__(self, "_words", np.array([signed(self.seed), signed(self.stream)], np.int64))

    def __reduce__(self) -> tuple[type, Ints]:
        return Key, (self.seed, self.stream)


@dataclass(frozen=True)
class Shard:
    """Places a tensor inside a larger one: the whole tensor's shape, and where this piece starts in it.

    >>> Shard((8, 64), start=(4, 0))
    Shard(shape=(8, 64), start=(4, 0))
    """

    shape: Sequence[int]
    start: Sequence[int]

    def __post_init__(self) -> None:
        shape, start = check_ints("shape", self.shape), check_ints("start", self.start)
        if len(start) != len(shape) or any(map(operator.gt, start, shape)):
            raise ValueError(f"start must be a position in shape {shape}, got {start}")
        if math.prod(shape) > 2**64:
            raise ValueError(f"shape must have at most 2**64 elements, got {shape}")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "start", start)

    def __reduce__(self) -> tuple[type, tuple[Sequence[int], ...]]:
        return Shard, (self.shape, self.start)


# Pickles name the public path, so that private modules can move.
Key.__module__ = Shard.__module__ = "maskless"


class Where(NamedTuple):
    """Says how positions map to mask indices. `whole` and `start` are a shard's, and empty without one."""

    shared_axes: Ints = ()
    whole: Ints = ()
    start: Ints = ()
    sample_axis: int | None = None  # Kernels may ignore this shared axis, along which the key changes.
    key_shape: Ints = ()  # The table of a keyed site has this shape. A launch that is recorded holds for only one.


class Draw(NamedTuple):
    """Holds all that a kernel needs to know about its dropout."""

    key: Any  # This is (seed, stream), an int64 tensor of those, a table of keys, or None if nothing is drawn.
    p: float
    scale: float
    where: Where = Where()
    offset: int = 0  # This is added to every mask index.


EVERYWHERE = Where()
# An installation is checked with this mask. The digest is the SHA-256 of its decisions, one byte each.
KNOWN_DRAW, KNOWN_SHAPE = Draw((7, 3), 0.5, 2.0), (37, 129)
KNOWN_DIGEST = "c44a0d1ff70abf144499813011b68d456e24e136321d03b291b4009e40c0616a"


def check_p(p: float, name: str = "p") -> float:
    if type(p) is not float and (isinstance(p, bool) or not isinstance(p, numbers.Real)):
        raise TypeError(f"{name} must be a real number, got {p!r}")
    if not 0 <= p <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {p!r}")
    return float(p)


def check_activation(activation: Activation) -> Activation:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")
    return activation


def check_where(shape: Sequence[int], shared_axes: Sequence[int], shard: Shard | None) -> Where:
    """Check `shared_axes` and `shard` against the shape that they apply to."""
    if shard is None and type(shared_axes) is tuple and not shared_axes:
        return EVERYWHERE
    rank = len(shape)
    axes = check_ints("shared_axes", shared_axes, -(2**63))
    if any(not -rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) != len(axes):
        raise ValueError(f"shared_axes must be distinct axes of shape {tuple(shape)}, got {shared_axes!r}")
    axes = tuple(sorted(axis % rank for axis in axes))
    if shard is None:
        return Where(axes)
    if not isinstance(shard, Shard):
        raise TypeError(f"shard must be a maskless.Shard or None, got {shard!r}")
    if len(shard.shape) != rank or any(shard.start[i] + shape[i] > shard.shape[i] for i in range(rank)):
        raise ValueError(f"shard must have room for a piece of shape {tuple(shape)}, got {shard!r}")
    return Where(axes, tuple(shard.shape), tuple(shard.start))


def scale_of(p: float, training: bool = True, mode: Mode = "upscale_in_train") -> float:
    """Returns the factor that a kept value is multiplied by."""
    if mode == "upscale_in_train":
        return 1 / (1 - p) if training and p < 1 else 1.0
    if mode == "downscale_in_infer":
        return 1.0 if training else 1 - p
    raise ValueError(f"mode must be one of {MODES}, got {mode!r}")


def threshold_of(p: float) -> int:
    """Returns the number below which a draw is dropped. It needs 33 bits, because p = 1 gives 2**32."""
    return round(p * 4294967296.0)


def index_map(shape: Sequence[int], where: Where) -> tuple[int, Ints]:
    """Return the first element's mask index, and the step in index along each axis."""
    whole, start = where.whole or shape, where.start or (0,) * len(shape)
    steps, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape))):
        if axis not in where.shared_axes:
            steps[axis] = step
            step *= whole[axis]
    return sum(map(operator.mul, start, steps)), tuple(steps)


def signed(word: int) -> int:
    """Returns the int64 with the same bits as a 64-bit word."""
    return (word + 2**63) % 2**64 - 2**63


class SharedTable(NamedTuple):
    """Holds a table of keys whose streams are 0, and their stream. Many draws can then share one table."""

    table: Any
    stream: int


def is_table(key: object) -> bool:
    """Tells whether this is a table of keys: an int64 array whose leading axes broadcast to the data's first ones.

    Its last axis holds a seed and a stream, and for masks by sample an id, from which the kernel derives the stream.
    For masks by token it goes on with two offsets of the mask index: one that counts eights, and then one that counts
    ones. A table without the last lets a GPU kernel rely on the index's alignment.
    """
    return getattr(key, "ndim", 0) > 1 or type(key) is SharedTable


def split_table(key: Any) -> SharedTable:
    """Returns the array of either kind of table, and the word that a kernel XORs into its streams."""
    return key if type(key) is SharedTable else SharedTable(key, 0)


def host_key(key: Any) -> tuple[int, int]:
    """Returns the key as Python integers. For a tensor on a GPU this waits for the device."""
    if type(key) is tuple:
        return key
    words = [0] if key is None else key.tolist()
    return words[0] % 2**64, words[1] % 2**64 if len(words) > 1 else 0
