"""Keeps the results of the modules that end before a model's first dropout, and gives them out in later draws."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import jit, nn

from maskless.torch._internals import has_hooks, version_of
from maskless.torch._keyed import passes
from maskless.torch._sampling.footprint import storages_of
from maskless.torch._sampling.outline import outlines_in
from maskless.torch._trees import copied, is_plain_data, tensors_of

_Around = Callable[..., object]  # It gets a module, that module's `forward`, and the arguments of a call.


@dataclass
class _Recorded:
    module: nn.Module
    is_kept: bool = False
    result: object = None


@contextlib.contextmanager
def _wrapping(modules: Iterable[nn.Module], around: _Around) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            attributes, forward = vars(module), module.forward
            if "forward" in attributes:
                stack.callback(attributes.__setitem__, "forward", forward)
            else:
                stack.callback(attributes.pop, "forward", None)
            attributes["forward"] = functools.update_wrapper(functools.partial(around, module, forward), forward)
        yield


def _has_inner_hooks(module: nn.Module) -> bool:
    return any(has_hooks(part) for child in module.children() for part in child.modules())


def _state_of(inputs: object) -> list[tuple[int, int | None]]:
    return [(id(each), version_of(each)) for each in tensors_of(inputs)]


class Prefix:
    """Holds the calls of one pass, in order, without those inside a call whose result is kept."""

    def __init__(self) -> None:
        self._calls: list[_Recorded] = []

    def __bool__(self) -> bool:
        return any(each.is_kept for each in self._calls)

    def recording(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        outlines, draws, is_covered = outlines_in(model), passes.keyed_draws, False

        def record(module: nn.Module, forward: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
            nonlocal is_covered
            if is_covered or passes.keyed_draws != draws:
                return forward(*args, **kwargs)
            place, call, before = len(self._calls), _Recorded(module), _state_of((args, kwargs))
            self._calls.append(call)
            # Copying the results inside a module that will be kept whole would only take time.
            is_covered = not (outlines[id(module)].may_drop or _has_inner_hooks(module))
            try:
                result = forward(*args, **kwargs)
            finally:
                is_covered = False
            if passes.keyed_draws == draws and _state_of((args, kwargs)) == before:
                others = storages_of((args, kwargs, [*module.parameters(), *module.buffers()]))
                is_new = set(storages_of(result)).isdisjoint(others)
                if is_new and is_plain_data((args, kwargs, result)) and not _has_inner_hooks(module):
                    call.is_kept, call.result = True, copied(result)
                    del self._calls[place + 1 :]
            return result

        return _wrapping([each for each in model.modules() if not isinstance(each, jit.ScriptModule)], record)

    def replaying(self) -> contextlib.AbstractContextManager[None]:
        waiting = {each.module: deque[_Recorded]() for each in self._calls if each.is_kept}
        for call in (each for each in self._calls if each.module in waiting):
            waiting[call.module].append(call)

        def replay(module: nn.Module, forward: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
            if waiting[module] and (call := waiting[module].popleft()).is_kept:
                return copied(call.result)  # The model may edit it in place.
            return forward(*args, **kwargs)

        return _wrapping(waiting, replay)
