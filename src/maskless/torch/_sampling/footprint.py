"""Watches one draw of a model, to see how much memory another beside it would take."""

import weakref
from collections.abc import Iterator

import torch
from torch import UntypedStorage

from maskless.torch._internals import PLAIN_TYPES, Args, DispatchMode, Kwargs, Operator
from maskless.torch._trees import tensors_of


def storages_of(value: object) -> Iterator[UntypedStorage]:
    for each in tensors_of(value):
        if type(each) in PLAIN_TYPES and each.layout is torch.strided and not each.is_nested:
            yield each.untyped_storage()


class Footprint(DispatchMode):
    """Follows the tensors that depend on a mask. Each draw has its own, and all draws share the others."""

    def __init__(self) -> None:
        super().__init__()
        self._own = weakref.WeakSet[UntypedStorage]()
        self.alive = self.peak = 0  # These count the bytes of the draw's own tensors.
        self.made = self.made_before_dropout = 0  # These count the bytes of all new tensors, as a measure of work.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def _forget(self, size: int) -> None:
        self.alive -= size

    def __torch_dispatch__(self, func: Operator, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        out, given = func(*args, **(kwargs or {})), set(storages_of((args, kwargs)))
        is_own = func.namespace == "maskless" or any(each in self._own for each in given)
        for storage in storages_of(out):
            if is_own and storage not in self._own:
                self._own.add(storage)
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._forget, storage.nbytes())
            self.made += 0 if storage in given else storage.nbytes()
        self.peak = max(self.peak, self.alive)
        if not self.peak:
            self.made_before_dropout = self.made
        return out
