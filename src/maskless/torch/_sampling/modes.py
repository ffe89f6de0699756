"""Holds each module in the mode that `monte_carlo` needs, whoever calls `train` or `eval` meanwhile."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import nn

from maskless.torch._code import bytecode
from maskless.torch._code.members import names_in
from maskless.torch._patch.classes import own_class
from maskless.torch._sampling.influence import verdict_on_attribute
from maskless.torch._sampling.outline import DROPOUT_NAME, Outline
from maskless.torch._sampling.scope import members_of

_SWITCHES = ("train", "eval")
_PLAIN = (bool, int, float, str, dict, list, tuple, type(None))


class _PutOff:
    """Takes the place of a module's `train` or `eval`, and keeps the call for later."""

    def __init__(self, module: nn.Module, name: str, calls: dict[tuple[int, str], Callable[[], Any]]) -> None:
        self.module, self.name, self._calls = module, name, calls

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        mode = args[0] if args else kwargs.get("mode", True)
        if not isinstance(mode, bool):
            raise ValueError(f"training mode is expected to be boolean, got {mode!r}")
        module, place = self.module, (id(self.module), self.name)
        self._calls.pop(place, None)
        self._calls[place] = lambda: getattr(module, self.name)(*args, **kwargs)
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module is in no block."""
        return functools.partial, (getattr(own_class(self.module), self.name), self.module)


def is_held(module: nn.Module) -> bool:
    return isinstance(vars(module).get("train"), _PutOff)


def _own_switches(cls: type) -> list[Any]:
    return [function for _, name, function in members_of(cls) if name in _SWITCHES]


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    """Parents come first. A `train` of the module's own is called, since it may keep other state in step."""
    for module, mode in modes.items():
        if module.training != mode and _own_switches(own_class(module)):
            module.train() if mode else module.eval()
        module.training = mode


def _rates_set_by(
    module: nn.Module, outlines: dict[int, Outline], tell: Callable[[int, str], None]
) -> list[tuple[nn.Module, str]]:
    """The attributes, here and below, that the module's own `train` may set and that only dropout reads."""
    switches = _own_switches(own_class(module))
    stored = {name for each in switches for name in bytecode.stores(each.__code__)} - {"training"}
    named = {name for each in switches for name in names_in(each) | bytecode.keywords(each.__code__)} - {"training"}
    found, known = [], set()
    for part in module.modules() if named else ():
        outline = outlines[id(part)]
        for name in sorted(name for name in named & vars(part).keys() if isinstance(vars(part)[name], _PLAIN)):
            verdict = verdict_on_attribute(outline, name)
            known.add(name)
            if outline.is_dropout or verdict.kind == "dropout":
                found.append((part, name))
            elif verdict.kind != "other" and name in stored:
                tell(id(part), f"`train` sets its {name}, and {verdict.reason}")
    droppers = {name for name, child in outlines[id(module)].children if child.only_drops}
    for name in sorted(name for name in stored - known if name in droppers or DROPOUT_NAME.search(name)):
        tell(id(module), f"its `train` sets {name}")
    return found


def _in_training(module: nn.Module, rates: list[tuple[nn.Module, str]]) -> list[tuple[nn.Module, str, Any]]:
    """Only running `train` shows what it sets them to."""
    module.train()
    trained = [(part, name, copy.copy(getattr(part, name))) for part, name in rates]
    module.eval()
    return trained


@contextlib.contextmanager
def held(
    modules: list[nn.Module], training: Collection[int], outlines: dict[int, Outline], tell: Callable[[int, str], None]
) -> Iterator[None]:
    """Keep the modules with the ids in `training` in that mode, and the others in evaluation. Parents come first."""
    calls: dict[tuple[int, str], Callable[[], Any]] = {}
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [call() for call in calls.values()])
        stack.callback(_set_modes, {module: module.training for module in modules})
        rates = [(each, _rates_set_by(each, outlines, tell)) for each in modules if id(each) not in training]
        trained = [value for module, found in rates if found for value in _in_training(module, found)]
        _set_modes({module: id(module) in training for module in modules})
        for part, name, value in trained:
            stack.callback(setattr, part, name, getattr(part, name))
            setattr(part, name, value)
        for module in modules:
            for name in _SWITCHES:
                stack.callback(_put_back, vars(module), name, vars(module).get(name))
                vars(module)[name] = _PutOff(module, name, calls)
        yield


def _put_back(attributes: dict[str, Any], name: str, value: Any) -> None:
    attributes.pop(name, None)
    if value is not None:
        attributes[name] = value
