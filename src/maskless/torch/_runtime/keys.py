"""Makes keys from torch's generators and tensors."""

import ctypes
import functools
import struct
import threading
import warnings
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from maskless._core.mask import STREAM_WORD, Key, SharedTable, host_key, signed
from maskless._front.rng import TORCH_WORD_LIMIT, key_from
from maskless._front.samples import key_table
from maskless.torch._internals import is_real, without_dispatch_modes

Rng = int | Key | Tensor | torch.Generator | np.random.Generator | None
Samples = Sequence[int] | np.ndarray | Tensor


class Chosen(NamedTuple):
    """Takes the place of `rng`, and holds a key that has been drawn already."""

    key: "tuple[int, int] | Tensor | KeyedIds | SharedTable | None"


class BySample(NamedTuple):
    """Takes the place of `rng` when there are ids."""

    rng: "KeySource"
    ids: np.ndarray | Tensor  # This is a checked array, or a tensor whose values cannot be read yet.


class KeyedIds(NamedTuple):
    """Stands for a site's table of keys, as the key of a `Chosen`. Sites with one `identity` share a table."""

    stream: int
    make: Callable[[], np.ndarray]  # It makes the table with streams of 0.
    identity: object
    tables: MutableMapping[object, Tensor]
    keep_alive: Callable[[Tensor], None]

    def on_host(self) -> Tensor:
        table = self.make()
        table[..., STREAM_WORD] = signed(self.stream)
        return torch.from_numpy(table)

    def shared_with(self, like: Tensor) -> SharedTable:
        """Copies the ids once for each of a GPU's streams, since one stream does not wait for another's copy."""
        place = None if like.is_cpu else torch.accelerator.current_stream(like.device.index), self.identity
        if (table := self.tables.get(place)) is None:
            with without_dispatch_modes():  # Selective checkpointing counts on seeing the same operations in both runs.
                table = self.tables[place] = torch.from_numpy(self.make()).to(like.device, non_blocking=True)
            self.keep_alive(table)
        return SharedTable(table, self.stream)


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
    if type(rng) is BySample:
        return tensors_in(rng.rng) + tensors_in(rng.ids)
    key = rng.key if type(rng) is Chosen else rng
    return (key,) if isinstance(key, Tensor) else ()


def in_backward() -> bool:
    return bool(ModuleTracker().is_bw)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def key_tensor(key: Any, device: torch.device) -> Tensor | None:
    if type(key) is SharedTable:
        seeds, streams, *others = key.table.split(1, -1)
        return torch.cat([seeds, streams + signed(key.stream), *others], -1)
    if type(key) is tuple and device.type == "cuda" and not torch.compiler.is_compiling():
        # Filling needs no copy, for which the host would wait.
        return torch.stack([torch.full((), signed(word), dtype=torch.int64, device=device) for word in key])
    if type(key) is tuple:
        return torch.tensor([signed(key[0]), signed(key[1])], dtype=torch.int64, device=device)
    return None if key is None else key.to(device)


def _table_of(key: Any, ids: np.ndarray | Tensor, device: torch.device) -> Tensor:
    is_staged = device.type == "cuda"  # Other devices may read the source of such a copy after it has been freed.
    if is_staged and not isinstance(ids, Tensor) and is_capturing():
        raise RuntimeError(
            f"samples must be a tensor on {device} while a CUDA graph is captured, since each replay would read the "
            "host's memory after it has been freed, got ids on the host"
        )
    if type(key) is tuple and not isinstance(ids, Tensor):
        return torch.from_numpy(key_table(key, ids)).to(device, non_blocking=is_staged)
    words, ids = key_tensor(key, device), torch.as_tensor(ids).to(device, torch.int64, non_blocking=is_staged)
    assert words is not None
    pair = torch.nn.functional.pad(words, (0, 2 - words.shape[0]))
    return torch.cat([pair.expand(ids.shape[0], 2), ids[:, None]], 1)


def _chosen_key(key: Any, like: Tensor, plain: bool) -> Any:
    if type(key) is KeyedIds:
        is_shared = is_real((like,)) if like.is_cuda else plain and like.is_cpu
        key = key.shared_with(like) if is_shared else key.on_host()
    if type(key) is SharedTable:
        return key if plain else key_tensor(key, like.device)
    return key.to(like.device, non_blocking=like.is_cuda) if isinstance(key, Tensor) else key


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
    if type(rng) is Chosen:
        return _chosen_key(rng.key, like, plain)
    device = like.device
    if type(rng) is BySample:
        return _table_of(draw_key(rng.rng, like, plain), rng.ids, device)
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
