"""Holds what edited code calls. A branch runs on the kept samples if a trial has allowed that, or else whole."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.module_tracker import ModuleTracker
from torch.utils.weak import WeakIdKeyDictionary

from maskless.torch._fusion.parts import as_in_first_run
from maskless.torch._internals import global_hooks, is_replica, runs_while_tracing
from maskless.torch._runtime.keys import in_backward
from maskless.torch._skipping import situation, trial
from maskless.torch._skipping.guard import BATCH_NORM, COMPILED
from maskless.torch._skipping.trial import BranchCall, Ruling
from maskless.torch._subsets import Computed, Subset, can_take_subsets, unit_factors
from maskless.torch._warnings import warn_once

_MOST_RULINGS = 64  # A branch gets this many in all, since each trial costs about as much as a step of it.
_MOST_ATTEMPTS = 4  # A refusal that may pass stands after this many trials.
_NOT_NOW = Ruling(trial.IDLE)


class _Choice:
    """Holds the latest ruling for one kind of input. A checkpoint's second run must follow its first."""

    ruling = _NOT_NOW


class _History:
    """Holds what is known of one branch of one module."""

    def __init__(self) -> None:
        self.choices: dict[object, _Choice] = {}
        self.rulings: dict[object, Ruling] = {}
        self.attempts = 0  # This counts the trials in a row that have ended in a refusal that may pass.
        self.refusal = ""  # This is from the latest ruling that stands.


# This maps each module to its branches' histories. They are not attributes, so copies and pickles start without any.
_HISTORIES = WeakIdKeyDictionary()


def refusal_at(owner: nn.Module, name: str) -> str:
    """Returns why running has shown that the branch must run whole, or "" if it has not."""
    return _HISTORIES.get(owner, {}).get(name, _History()).refusal


def _ruling(history: _History, call: BranchCall, inputs: object) -> Ruling:
    # A FLOP counter's hooks only note which module is running.
    if not all(isinstance(getattr(hook, "__self__", None), ModuleTracker) for hook in global_hooks()):
        return _NOT_NOW
    kind = call.device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    key = inputs, autocast, *(situation.state_of(each, call.batch) for each in call.modules)
    ruling = history.rulings.get(key)
    if ruling is None and len(history.rulings) >= _MOST_RULINGS:
        ruling = Ruling("its inputs or its modules keep changing")
    elif ruling is None:
        if (ruling := trial.ruling_on(call)) is None:
            return _NOT_NOW
        history.attempts = history.attempts + 1 if ruling.refusal in trial.MAY_PASS else 0
        if 0 < history.attempts < _MOST_ATTEMPTS:
            return ruling
        history.rulings[key] = ruling
    if ruling.refusal != trial.IDLE:
        history.refusal = ruling.refusal
        if ruling.refusal not in ("", BATCH_NORM):  # The report has told of a batch norm.
            _warn(type(call.modules[0]), ruling.refusal)
    return ruling


@runs_while_tracing
def _warn(cls: type, refusal: str) -> None:
    warn_once(cls, refusal.partition(":")[0], f"a branch in {cls.__name__} is not skipped: {refusal}")


def branch(
    owner: nn.Module,
    name: str,
    sizes: tuple[int, ...],
    gate: nn.Module,
    drop: Callable[[Any], Any],
    compute: Callable[..., Any],
    *inputs: object,
) -> Any:
    """Returns `drop(compute(*inputs))`, or a `Computed` for it.

    The first tensor among the inputs sets the batch, and `sizes` has the places of those that may be its size.
    """
    if not getattr(gate, "training", False):
        return drop(compute(*inputs))
    if is_dynamo_compiling():
        _warn(type(owner), COMPILED)
        return drop(compute(*inputs))
    leaves = situation.leaves_of(inputs)
    tensors = [each for each in leaves if isinstance(each, Tensor)]
    first = next((each for each in tensors if each.dim()), None)
    if first is None or not can_take_subsets(tensors) or (batch := len(first)) < 2 or is_replica(owner):
        return drop(compute(*inputs))

    history = _HISTORIES.setdefault(owner, {}).setdefault(name, _History())
    sizes = tuple(place for place in sizes if type(inputs[place]) is int and inputs[place] == batch)
    given = min(batch, 3), sizes, situation.summary_of(inputs, batch)
    choice = history.choices.setdefault(given, _Choice())
    if not in_backward():
        modules = list(situation.modules_around(owner, leaves))
        call = BranchCall(compute, inputs, sizes, batch, first.device, drop, gate, modules)
        choice.ruling = _ruling(history, call, given)
    ruling = as_in_first_run(choice, choice.ruling)
    if ruling.refusal:
        return drop(compute(*inputs))

    subset = Subset.chosen_by(drop(unit_factors(batch, ruling.rank, ruling.dtype)), first.device)
    taken = {id(each): subset.of(each) for each in tensors if situation.is_batched(each, batch)}
    y = subset.run(compute, *situation.inputs_for(len(subset.rows), inputs, sizes, lambda x: taken.get(id(x), x)))
    if not situation.is_batched(y, len(subset.rows)):
        raise RuntimeError(
            f"a branch in {type(owner).__name__} was given {len(subset.rows)} samples, and returned another number, "
            "as it did not in its trial. Use patch(model, skip=False)"
        )
    return Computed(y.to(ruling.dtype), subset)


def whole(value: Any) -> Any:
    return value.whole() if type(value) is Computed else value


def add(first: Any, second: Any) -> Any:
    if type(second) is Computed:
        return second.plus(whole(first), is_first=False)
    return first.plus(second, is_first=True) if type(first) is Computed else first + second


def iadd(first: Any, second: Any) -> Any:
    """A drop path's result is new, so adding to it in place differs from a plain sum only in keeping its dtype."""
    return add(first, second).to(first.y.dtype) if type(first) is Computed else operator.iadd(first, second)
