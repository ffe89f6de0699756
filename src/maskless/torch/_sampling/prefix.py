"""Keeps the results of the modules that end before a model's first dropout, and gives them out in later draws."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from torch import jit, nn

from maskless.torch._keyed.records import KeyedBlock
from maskless.torch._probe.trees import copied


class Prefix:
    def __init__(self, model: nn.Module, droppers: set[int]) -> None:
        self.droppers = set(droppers)
        written = (module for module in model.modules() if not isinstance(module, jit.ScriptModule))
        self._modules = [module for module in written if droppers.isdisjoint(map(id, module.modules()))]
        self._results: list[object] = []

    def serve(self, block: KeyedBlock) -> None:
        """Wraps the modules for one pass, after which a snapshot unwraps them. The first pass computes the results."""
        places, is_computing = itertools.count(), False

        def forward(own: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
            nonlocal is_computing
            if is_computing or block.counts:
                return own(*args, **kwargs)
            if (place := next(places)) == len(self._results):
                is_computing = True
                self._results.append(copied(result := own(*args, **kwargs)))
                is_computing = False
                return result  # The first draw must not differ from a plain one, even in what it shares.
            return copied(self._results[place])  # The model may edit it in place.

        for module in self._modules:
            own = module.forward
            vars(module)["forward"] = functools.update_wrapper(functools.partial(forward, own), own)
