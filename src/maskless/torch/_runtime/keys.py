"""Makes keys from torch's generators and tensors."""

import ctypes
import functools
import struct
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from maskless._core.mask import Key, host_key, signed
from maskless._front.rng import TORCH_WORD_LIMIT, key_from
from maskless._front.samples import key_table

Rng = int | Key | Tensor | torch.Generator | np.random.Generator | None
Samples = Sequence[int] | np.ndarray | Tensor


class Chosen(NamedTuple):
    """Takes the place of `rng`, and holds a key that has been drawn already."""

    key: tuple[int, int] | Tensor | None


class BySample(NamedTuple):
    """Takes the place of `rng` when there are ids."""

    rng: "KeySource"
    ids: np.ndarray | Tensor  # This is a checked array, or a tensor whose values cannot be read yet.


KeySource = Rng | Chosen | BySample


class _KeyBuffer(threading.local):
    @functools.cached_property
    def key(self) -> tuple[Callable[[int], Tensor], Callable[[], tuple[int, ...]]]:
        """Returns functions that fill two words as `randint` would, in half its time, and that read them."""
        with torch.inference_mode(False):
            tensor = torch.empty(2, dtype=torch.int64, device="cpu")
        words = (ctypes.c_int64 * 2).from_address(tensor.data_ptr())
        return tensor.random_, functools.partial(struct.Struct("2q").unpack, memoryview(words))


_OWN = _KeyBuffer()


def tensors_in(rng: object) -> tuple[Tensor, ...]:
    if isinstance(rng, BySample | Chosen):
        return tuple([tensor for each in rng for tensor in tensors_in(each)])
    return (rng,) if isinstance(rng, Tensor) else ()


def in_backward() -> bool:
    return bool(ModuleTracker().is_bw)


def key_tensor(key: Any, device: torch.device) -> Tensor | None:
    if type(key) is tuple:
        return torch.tensor([signed(key[0]), signed(key[1])], dtype=torch.int64, device=device)
    return None if key is None else key.to(device)


def _table_of(key: Any, ids: np.ndarray | Tensor, device: torch.device) -> Tensor:
    if type(key) is tuple and not isinstance(ids, Tensor):
        return torch.from_numpy(key_table(key, ids)).to(device, non_blocking=True)
    words, ids = key_tensor(key, device), torch.as_tensor(ids).to(device, torch.int64, non_blocking=True)
    assert words is not None
    pair = torch.nn.functional.pad(words, (0, 2 - words.shape[0]))
    return torch.cat([pair.expand(ids.shape[0], 2), ids[:, None]], 1)


def draw_key(rng: KeySource, like: Tensor, plain: bool) -> Any:
    """Returns the key, as integers for a plain CPU call. It is never the caller's tensor, which may change later."""
    if rng is None:
        if plain and like.is_cpu:
            fill, read = _OWN.key
            fill(TORCH_WORD_LIMIT)
            return read()
        return torch.randint(TORCH_WORD_LIMIT, (2,), device=like.device)
    if plain and type(rng) is int:
        return rng, 0
    device = like.device
    if type(rng) is BySample:
        return _table_of(draw_key(rng.rng, like, plain), rng.ids, device)
    if type(rng) is Chosen:
        return rng.key.to(device, non_blocking=True) if isinstance(rng.key, Tensor) else rng.key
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
