"""Turns each form of `rng` into a key: a (seed, stream) pair, or an int64 tensor that holds one."""

import numbers
import secrets
import sys
from typing import Any, Protocol

import numpy as np

from maskless._core.mask import Key, check_int
from maskless._front.frameworks import is_tensor, loaded_torch

# Inductor computes a random integer's range in int64, so the range must fit in one.
TORCH_WORD_LIMIT = 2**63 - 1


class TorchRng(Protocol):
    """Stands for a torch generator or tensor, without importing torch."""

    @property
    def device(self) -> object: ...


Rng = int | Key | np.random.Generator | TorchRng | None


def is_generator(rng: object) -> bool:
    return isinstance(rng, np.random.Generator) or (
        "torch" in sys.modules and isinstance(rng, loaded_torch().Generator)
    )


def check_rng(rng: object, name: str = "rng") -> None:
    if rng is None or isinstance(rng, Key) or (type(rng) is int and 0 <= rng < 2**64):
        return
    if is_tensor(rng):
        if rng.dtype != loaded_torch().int64 or rng.numel() not in (1, 2):
            raise TypeError(f"{name} must hold one or two int64 values, got {rng.dtype} of shape {tuple(rng.shape)}")
    elif isinstance(rng, numbers.Integral):
        check_int(name, rng)
    elif not is_generator(rng):
        raise TypeError(f"{name} must be None, an int, a Key, a generator or an int64 tensor, got {rng!r}")


def key_from(rng: Any) -> Any:
    """Returns the key for an `rng` that has been checked. None gives fresh entropy."""
    if rng is None:
        return secrets.randbits(64), secrets.randbits(64)
    if isinstance(rng, Key):
        return rng.seed, rng.stream
    if isinstance(rng, numbers.Integral):
        return int(rng), 0
    if is_tensor(rng):
        return rng.reshape(-1)
    if isinstance(rng, np.random.Generator):
        return tuple(rng.integers(2**64, size=2, dtype=np.uint64).tolist())
    return loaded_torch().randint(TORCH_WORD_LIMIT, (2,), generator=rng, device=rng.device)
