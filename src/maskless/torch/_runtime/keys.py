"""Keys from torch's generators and tensors."""

import ctypes
import functools
import struct
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from maskless._core.mask import Key, host_key
from maskless._front.rng import TORCH_WORD_LIMIT, key_from

Rng = int | Key | Tensor | torch.Generator | np.random.Generator | None


class _PerThread(threading.local):
    @functools.cached_property
    def key(self) -> tuple[Callable[[int], Any], Any]:
        """A way to fill two words with the numbers that `randint` would give, in half its time, and to read them."""
        with torch.inference_mode(False):
            tensor = torch.empty(2, dtype=torch.int64, device="cpu")
        words = (ctypes.c_int64 * 2).from_address(tensor.data_ptr())
        return tensor.random_, functools.partial(struct.Struct("2q").unpack, memoryview(words))


_OWN = _PerThread()


def in_backward() -> bool:
    return bool(ModuleTracker().is_bw)


def draw_key(rng: Any, like: Tensor, plain: bool) -> Any:
    """A plain call gets a CPU key as integers. A tensor is never the caller's, who may change it before backward."""
    if rng is None:
        if plain and like.is_cpu:
            fill, read = _OWN.key
            fill(TORCH_WORD_LIMIT)
            return read()
        return torch.randint(TORCH_WORD_LIMIT, (2,), device=like.device)
    if plain and type(rng) is int:
        return rng, 0
    device = like.device
    if isinstance(rng, Tensor):
        if not rng.is_cpu and rng.device != device:
            raise ValueError(f"rng must be on the CPU or on {device} like the input, got {rng.device}")
        key = rng.reshape(-1).clone()
    elif isinstance(rng, Key | int):
        if isinstance(rng, Key) and torch.compiler.is_dynamo_compiling():
            return torch.as_tensor(rng._words, device=device).clone()  # type: ignore[attr-defined]
        return key_from(rng)
    else:
        if in_backward():
            warnings.warn(
                "rng is a generator and is drawn from during backward. Checkpointing restores only the default "
                "generators, so the recomputed mask differs and gradients are wrong: pass a key, or rng=None",
                RuntimeWarning,
                stacklevel=4,
            )
        key = key_from(rng)
        if type(key) is tuple:
            return key
    return host_key(key) if plain and key.is_cpu else key.to(device)
