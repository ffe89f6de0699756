"""Puts back what running a model, or preparing it, has changed."""

import contextlib
import functools
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from maskless.torch._internals import PLAIN_TYPES, thread_restorer
from maskless.torch._probe import generators
from maskless.torch._probe.watching import Call, Marks, Watcher, has_memory

_Result = TypeVar("_Result")
CONTAINERS = (dict, list, set, deque)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# This reaches the tensors of a key-value cache that a module holds. Anything further off may be another thread's.
_MOST_LEVELS = 4
_MOST_ITEMS = 1000  # The entries of a longer container, such as a vocabulary, are not looked into.
_MOST_COPIED = 1 << 16  # A buffer of up to this many elements is copied at once, since compiled code writes unseen.
_NEVER_CHANGING = {bool, int, float, str, type(None)}


class Changes(list[Callable[[], object]]):
    """Holds a step to undo each change, which is added before the change is made, and does no harm if it is repeated.

    Enter it twice, as in `with Changes() as changes, changes:`. Then a Ctrl-C while undoing leaves nothing behind.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def undo(self) -> None:
        while self:
            try:
                self[-1]()
            except Exception:
                self.pop()
                self.undo()
                raise
            self.pop()

    def assign(self, owner: object, name: str, value: object) -> None:
        earlier = getattr(owner, name)
        self.append(lambda: setattr(owner, name, earlier))
        setattr(owner, name, value)

    def shadow(self, owner: object, name: str, value: object) -> None:
        """Hides a method of the owner, and afterwards leaves it no attribute that it did not have."""
        own = vars(owner)
        self.append(functools.partial(own.update, {name: own[name]}) if name in own else lambda: own.pop(name, None))
        own[name] = value


def _contents(container: Any) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _is_plumbing(value: object) -> bool:
    """Tells whether it is one of Python's or torch's own objects, such as a logger, a queue or a process group."""
    package = str(type(value).__module__).partition(".")[0]
    return package != "types" and (package in sys.stdlib_module_names or package in ("torch", "maskless"))


def _position_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _as_bytes(position: Any) -> bytes:
    return bytes(position.tolist()) if isinstance(position, Tensor) else pickle.dumps(position)


class Snapshot:
    """Notes the attributes of some modules, what those and other objects hold, and where their generators stand."""

    def __init__(self, modules: Iterable[nn.Module], others: Iterable[object] = ()) -> None:
        self._containers: dict[int, tuple[Any, list[object]]] = {}
        self._empty: list[Any] = []  # Each module has a dozen of these, for its hooks.
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._values: list[tuple[Tensor, Tensor]] = []
        self._uncopied = Marks[list[Tensor]]()
        self._positions: dict[Any, Any] = {source: _position_of(source) for source in (random, np.random)}
        for module in modules:
            if isinstance(module, torch.jit.ScriptModule):
                self._note(tuple(module.buffers()), _MOST_LEVELS)
            elif not isinstance(module, nn.modules.lazy.LazyModuleMixin):  # Its first call makes it another module.
                self._note(vars(module), _MOST_LEVELS)
        for other in others:
            self._note(other, _MOST_LEVELS + 2)

    def _note(self, value: Any, levels: int) -> None:
        if isinstance(value, CONTAINERS):
            if not value:
                self._empty.append(value)
            elif levels and id(value) not in self._containers:
                self._note_container(value, levels)
        elif isinstance(value, Tensor):
            self._note_tensor(value)
        elif isinstance(generator := getattr(value, "__self__", value) if callable(value) else value, GENERATORS):
            with contextlib.suppress(NotImplementedError):  # The system's generator has no state.
                self._positions[generator] = _position_of(generator)
        elif isinstance(value, tuple):
            for part in value[:_MOST_ITEMS]:
                self._note(part, levels)
        elif hasattr(value, "__dict__") and not callable(value) and not _is_plumbing(value):
            self._note(vars(value), levels)

    def _note_container(self, container: Any, levels: int) -> None:
        contents = _contents(container)
        parts = [part for part in contents[-_MOST_ITEMS:] if type(part) not in _NEVER_CHANGING]
        # Sharded parameters are swapped for whole ones by code that keeps its own record of that.
        subclassed = (part for part in parts if isinstance(part, Tensor) and type(part) not in PLAIN_TYPES)
        if not any(isinstance(part, nn.Parameter) for part in subclassed):
            self._containers[id(container)] = container, contents
        for part in parts:
            self._note(part, levels - 1)

    def _note_tensor(self, tensor: Tensor) -> None:
        if has_memory(tensor):
            self._tensors.append((tensor, data := tensor.data))
            if type(tensor) is Tensor and data.numel() <= _MOST_COPIED:
                self._values.append((data, data.clone()))
            else:
                self._uncopied.setdefault(data.untyped_storage(), []).append(data)

    def copy_before_writing(self, tensor: Tensor) -> None:
        for data in self._uncopied.pop(tensor.untyped_storage(), ()) if has_memory(tensor) else ():
            self._values.append((data, data.clone()))

    def put_back(self) -> bool:
        """Restores all but the generators, and tells whether anything had changed. It may be called again."""
        has_changed = False
        for container, old in (*self._containers.values(), *((filled, []) for filled in filter(None, self._empty))):
            new = _contents(container)
            if len(new) != len(old) or not all(map(operator.is_, new, old)):
                has_changed = True
                _refill(container, old)
        for tensor, data in self._tensors:
            is_reshaped = tensor.shape != data.shape  # That happens to a parameter only as it is sharded or gathered.
            if type(tensor) is Tensor if is_reshaped else tensor.data_ptr() != data.data_ptr():
                has_changed, tensor.data = True, data
        for data, values in self._values:
            if not torch.equal(data, values):
                with torch.inference_mode(data.is_inference()):
                    data.copy_(values)
        return has_changed

    def has_drawn(self) -> bool:
        """Tells whether a generator has moved that no dispatch mode shows: a held one, NumPy's or Python's."""
        return any(_as_bytes(_position_of(source)) != _as_bytes(old) for source, old in self._positions.items())

    def rewind(self) -> None:
        for source, position in self._positions.items():
            if isinstance(source, np.random.Generator):
                source.bit_generator.state = position
            else:
                (source.setstate if hasattr(source, "setstate") else source.set_state)(position)


def _refill(container: Any, contents: list[object]) -> None:
    if not isinstance(container, dict):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
        return
    old = dict(zip(contents, contents[len(contents) // 2 :], strict=False))
    for key in container.keys() - old.keys():  # Another thread may be reading a module's other attributes.
        del container[key]
    if not all(map(operator.is_, container, old)):
        container.clear()
    container.update(old)


class Saving(Watcher):
    """Gives a snapshot the values of its parameters and large buffers, just before they are written to."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    def run(self, call: Call) -> object:
        for tensor in call.written():
            self._snapshot.copy_before_writing(tensor)
        return call.run()


def run_apart(work: Callable[[], _Result], model: nn.Module, others: Iterable[object] = ()) -> _Result:
    return run_under(Snapshot(model.modules(), others), work)


def run_under(snapshot: Snapshot, work: Callable[[], _Result], is_repeat: bool = False) -> _Result:
    """Does the work without gradients, and then puts back the snapshot and all generators.

    Work that repeats earlier work writes to the same tensors, and is spared the search for those.

    This is no context manager, since a Ctrl-C can put the exit of one off until the model has changed again.
    """
    with Changes() as changes, changes:
        changes += [snapshot.put_back, snapshot.rewind, generators.restorer()]
        without_gradients(changes)
        with contextlib.nullcontext() if is_repeat else Saving(snapshot):
            return work()


def without_gradients(changes: Changes) -> None:
    changes += [thread_restorer(), torch.clear_autocast_cache]  # Weights that were cast meanwhile would get none later.
    torch.set_grad_enabled(False)
