"""Notes what a branch could change besides tensors' values, so that a trial can tell, and can put it back."""

import operator
from collections import deque
from collections.abc import Collection
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from maskless.torch._code import bytecode
from maskless.torch._code.members import by_class, methods_of, reached_from_forward
from maskless.torch._code.references import is_library, resolve, with_helpers
from maskless.torch._sites.naming import original_of

_CONTAINERS = (dict, list, set, deque)
# This reaches a list in an object that a module holds. Anything further off may be another thread's to change.
_MOST_LEVELS = 3


@by_class
def _code_of(cls: type) -> list[FunctionType]:
    reached = reached_from_forward(cls)
    return list(with_helpers(*(each for _, name, each in methods_of(cls) if name in reached and not is_library(each))))


def _named_by(cls: type) -> list[object]:
    """Returns the containers that a class holds, or that its code names outside itself."""
    named = [resolve(each, load.reference) for each in _code_of(cls) for load in bytecode.loads(each.__code__)]
    held = [value for name, value in vars(cls).items() if not name.startswith("__")]
    return [each for each in (*named, *held) if isinstance(each, _CONTAINERS)]


def _contents(container: Any) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class Belongings:
    def __init__(self, modules: Collection[nn.Module]) -> None:
        self._containers: dict[int, tuple[Any, list[object]]] = {}
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        for module in modules:
            self._note(vars(module), _MOST_LEVELS)
        for cls in {original_of(type(module)) for module in modules}:
            for container in _named_by(cls):
                self._note(container, 1)

    def _note(self, value: object, levels: int) -> None:
        if isinstance(value, Tensor):
            self._tensors[id(value)] = value, value.data
        elif isinstance(value, _CONTAINERS) and levels and id(value) not in self._containers:
            self._containers[id(value)] = value, (contents := _contents(value))
            for each in contents:
                self._note(each, levels - 1)
        elif levels > 1 and not callable(value) and not isinstance(value, ModuleType) and not is_library(type(value)):
            self._note(getattr(value, "__dict__", None), levels)

    def put_back(self) -> bool:
        """Restores whatever has changed, and tells whether anything had."""
        has_changed = False
        for container, old in self._containers.values():
            new = _contents(container)
            if len(new) != len(old) or not all(map(operator.is_, new, old)):
                has_changed = True
                container.clear()
                if isinstance(container, dict):
                    container.update(dict(zip(old, old[len(old) // 2 :], strict=False)))
                else:
                    (container.update if isinstance(container, set) else container.extend)(old)
        for tensor, data in self._tensors.values():
            if type(data) is Tensor and data.layout is torch.strided and not data.is_set_to(tensor):
                has_changed, tensor.data = True, data
        return has_changed
