"""Holds each module in the mode that `monte_carlo` needs, whoever calls `train` or `eval` meanwhile."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection
from types import FunctionType
from typing import NamedTuple

from torch import nn

from maskless.torch._code import bytecode
from maskless.torch._code.members import names_in
from maskless.torch._patch.classes import own_class
from maskless.torch._probe.findings import remembered
from maskless.torch._probe.restoring import Changes
from maskless.torch._sampling.influence import verdict_on_attribute
from maskless.torch._sampling.outline import DROPOUT_NAME, Outline
from maskless.torch._sampling.scope import methods_and_properties

Tell = Callable[[int, str], None]  # It warns about the module with this id.
_SWITCHES = ("train", "eval")
_DEAF = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.LayerNorm)  # These never read `training`.
_PLAIN = (bool, int, float, str, dict, list, tuple, type(None))


class _Switch(NamedTuple):
    module: nn.Module
    name: str
    args: tuple[object, ...]
    kwargs: dict[str, object]


class _Off(int):
    """Acts as a false `training` flag, and holds the calls that are put off. Restoring a saved flag restores those."""

    calls: tuple[_Switch, ...] = ()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return bool, ()


class _Calls:
    """Holds the calls of `train` and `eval` that wait for the block's end.

    Lightning saves every flag, calls `eval`, and assigns the flags back. To see that, the calls are kept in the flag of
    one module whose code never reads it.
    """

    def __init__(self, keeper: nn.Module | None) -> None:
        self._keeper, self._restored = nn.Module() if keeper is None else keeper, set[nn.Module]()

    @property
    def waiting(self) -> tuple[_Switch, ...]:
        return getattr(self._keeper.training, "calls", ())

    def add(self, call: _Switch) -> None:
        waiting, inside = self.waiting, set(call.module.modules())
        # A module that is given the mode which it shows, after an `eval`, is being put back by code that had saved it.
        is_shown = call.name == "train" and call.args[:1] == (call.module.training,)
        if is_shown and waiting and waiting[-1][:2] == (call.module, "eval"):
            waiting, self._restored = waiting[:-1], inside
        elif not (is_shown and (call.module.training or call.module in self._restored)):
            earlier = [each for each in waiting[:-1] if each[:2] != call[:2]]
            waiting, self._restored = (*earlier, *waiting[-1:], call), set()
        flag = _Off()
        flag.calls = waiting
        self._keeper.training = flag  # type: ignore[assignment]


class _PutOff:
    """Takes the place of a module's `train` or `eval`, and keeps the call for later."""

    def __init__(self, module: nn.Module, name: str, calls: _Calls) -> None:
        self.module, self.name, self._calls = module, name, calls

    def __call__(self, *args: object, **kwargs: object) -> nn.Module:
        mode = args[0] if args else kwargs.get("mode", True)
        if not isinstance(mode, bool | _Off):
            raise ValueError(f"training mode is expected to be boolean, got {mode!r}")
        self._calls.add(_Switch(self.module, self.name, (*map(bool, args[:1]), *args[1:]), kwargs))
        return self.module

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the module is in no block."""
        return functools.partial, (getattr(own_class(self.module), self.name), self.module)


def _is_a_switch(name: str, function: FunctionType) -> bool:
    """Tells whether this `train` or `eval` sets the mode. Some models mean a training loop or an evaluation by it."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    needed = [each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
    return needed in ([], ["mode"] if name == "train" else [])


def _own_switches(module: nn.Module) -> dict[str, FunctionType | None]:
    """Returns the module's own `train` and `eval`, with None for one that is something else under that name."""
    cls = type(module)
    return {} if cls.train is nn.Module.train and cls.eval is nn.Module.eval else _switches_of(own_class(module))


@remembered
def _switches_of(cls: type) -> dict[str, FunctionType | None]:
    own = [(name, function) for _, name, function in methods_and_properties(cls) if name in _SWITCHES]
    return {name: function if _is_a_switch(name, function) else None for name, function in reversed(own)}


def _set_mode(module: nn.Module, mode: bool) -> None:
    own = _own_switches(module)
    if own and all(own.values()):
        module.train(True) if mode else module.eval()
    module.training = mode


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    """Parents come first. A `train` of the module's own is called, since it may keep other state in step."""
    for module, mode in modes.items():
        if module.training != mode:
            _set_mode(module, mode)
        elif module.training is not mode:
            module.training = mode


def _rates_set_by(module: nn.Module, outlines: dict[int, Outline], tell: Tell) -> list[tuple[nn.Module, str]]:
    """Finds the attributes, here and below, that the module's own `train` may set and that only dropout reads."""
    if not (switches := list(filter(None, _own_switches(module).values()))):
        return []
    stored = {name for each in switches for name in bytecode.stores(each.__code__)} - {"training"}
    named = {name for each in switches for name in names_in(each) | bytecode.keywords(each.__code__)} - {"training"}
    found, known = [], set()
    for part in module.modules():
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


def _values_of(rates: list[tuple[nn.Module, str]]) -> list[tuple[nn.Module, str, object]]:
    return [(part, name, copy.copy(getattr(part, name))) for part, name in rates]


def _assign(values: list[tuple[nn.Module, str, object]]) -> None:
    for part, name, value in values:
        setattr(part, name, value)


def _replay(calls: list[_Switch]) -> None:
    for module, name, args, kwargs in calls:
        getattr(module, name)(*args, **kwargs)


def _put_back(own: dict[nn.Module, dict[str, object]]) -> None:
    for module, attributes in own.items():
        for name in _SWITCHES:
            vars(module).pop(name, None)
        vars(module).update(attributes)


def hold_modes(
    changes: Changes, modules: list[nn.Module], training: Collection[int], outlines: dict[int, Outline], tell: Tell
) -> None:
    """Keeps the modules with the ids in `training` in that mode, and the others in evaluation. Parents come first."""
    modules = [each for each in modules if hasattr(each, "training")]  # A frozen one has no mode.
    waiting: list[_Switch] = []
    rates = {each: _rates_set_by(each, outlines, tell) for each in modules if id(each) not in training}
    changes.append(functools.partial(_replay, waiting))
    changes.append(functools.partial(_assign, _values_of([rate for found in rates.values() for rate in found])))
    changes.append(functools.partial(_set_modes, {module: module.training for module in modules}))
    trained = []
    for module in filter(rates.get, rates):  # Only running its `train` shows what that sets the rates to.
        if not module.training:
            _set_mode(module, True)
        trained += _values_of(rates[module])
    _set_modes({module: id(module) in training for module in modules})
    _assign(trained)
    calls = _Calls(next((each for each in modules if type(each) in _DEAF), None))
    own = {module: {name: vars(module)[name] for name in _SWITCHES if name in vars(module)} for module in modules}
    changes += [lambda: waiting.extend(calls.waiting), functools.partial(_put_back, own)]
    for module in modules:
        switches = _own_switches(module)
        for name in _SWITCHES:
            if switches.get(name, True):
                vars(module)[name] = _PutOff(module, name, calls)
