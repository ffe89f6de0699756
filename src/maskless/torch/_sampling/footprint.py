"""Watches one draw of a model, to see how much memory another beside it would take."""

import weakref

from maskless.torch._probe.restoring import Saving, Snapshot
from maskless.torch._probe.trees import tensors_of
from maskless.torch._probe.watching import Call, Marks, has_memory


class Footprint(Saving):
    """Follows the tensors that depend on a mask. Each draw has its own, and all draws share the others."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        self._own = Marks[bool]()
        self.alive = self.peak = 0  # These count the bytes of the draw's own tensors.
        self.made = self.made_before_dropout = 0  # These count the bytes of all new tensors, as a measure of work.

    def _forget(self, size: int) -> None:
        self.alive -= size

    def run(self, call: Call) -> object:
        out = super().run(call)
        if getattr(call.func, "is_view", False):
            return out
        is_own = call.func.namespace == "maskless" or any(map(self._own.of, tensors_of((call.args, call.kwargs))))
        for tensor in filter(has_memory, tensors_of(out)):
            self.made += (size := tensor.untyped_storage().nbytes())
            if is_own and not self._own.of(tensor):
                self._own.put(tensor, True)
                self.alive += size
                weakref.finalize(tensor.untyped_storage(), self._forget, size)
        self.peak = max(self.peak, self.alive)
        if not self.peak:
            self.made_before_dropout = self.made
        return out
