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
from maskless.torch._probe import situation
from maskless.torch._probe.rows import cut_down
from maskless.torch._probe.trees import leaves_of
from maskless.torch._runtime.keys import in_backward
from maskless.torch._skipping import trial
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
        self.rulings: dict[object, tuple[Ruling, int]] = {}  # Each is there with the count of steps that have used it.
        self.attempts = 0  # This counts the trials in a row that have ended in a refusal that may pass.
        self.refusal = ""  # This is from the latest ruling that stands.
        self.has_drifted = False  # A later trial has overturned an earlier one.


# This maps each module to its branches' histories. They are not attributes, so copies and pickles start without any.
_HISTORIES = WeakIdKeyDictionary()


def refusal_at(owner: nn.Module, name: str) -> str:
    """Returns why running has shown that the branch must run whole, or "" if it has not."""
    return _HISTORIES.get(owner, {}).get(name, _History()).refusal


def _tried(history: _History, call: BranchCall, key: object) -> Ruling:
    """A skipped branch is tried again after 1, 2, 4, 8... steps, since data and counters can change its course."""
    earlier, uses = history.rulings.get(key, (None, 0))
    if earlier is None and len(history.rulings) >= _MOST_RULINGS:
        return Ruling("its inputs or its modules keep changing")
    if earlier is not None and (earlier.refusal or uses.bit_count() > 1):
        ruling: Ruling | None = earlier
    elif situation.ENTRY_BY_SAMPLE in leaves_of(key):  # A short list is more likely a shape, which is worth no warning.
        ruling = _NOT_NOW if call.batch <= situation.SMALL else Ruling("it has a list with an entry for each sample")
    elif (ruling := trial.ruling_on(call, earlier and earlier.cut)) is not None:
        history.attempts = history.attempts + 1 if ruling.refusal in trial.MAY_PASS else 0
    if ruling is None or (ruling is not earlier and 0 < history.attempts < _MOST_ATTEMPTS):
        return _NOT_NOW
    history.has_drifted = earlier is not None and not earlier.refusal and ruling.refusal not in ("", trial.IDLE)
    history.rulings[key] = ruling, uses + 1
    return ruling


def _ruling(history: _History, call: BranchCall, inputs: object) -> Ruling:
    # A FLOP counter's hooks only note which module is running.
    is_unhooked = all(isinstance(getattr(hook, "__self__", None), ModuleTracker) for hook in global_hooks())
    if history.has_drifted or not is_unhooked:
        return _NOT_NOW
    kind = call.device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    ruling = _tried(history, call, (inputs, autocast, situation.state_of(call.modules, call.batch)))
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
    gate: nn.Module,
    drop: Callable[[Any], Any],
    compute: Callable[..., Any],
    *inputs: object,
) -> Any:
    """Returns `drop(compute(*inputs))`, or a `Computed` for it. The first tensor among the inputs sets the batch."""
    if not getattr(gate, "training", False):
        return drop(compute(*inputs))
    if is_dynamo_compiling():
        _warn(type(owner), COMPILED)
        return drop(compute(*inputs))
    leaves = leaves_of(inputs)
    tensors = [each for each in leaves if isinstance(each, Tensor)]
    first = next((each for each in tensors if each.dim()), None)
    if first is None or not can_take_subsets(tensors) or (batch := len(first)) < 2 or is_replica(owner):
        return drop(compute(*inputs))

    history = _HISTORIES.setdefault(owner, {}).setdefault(name, _History())
    given = min(batch, 3), *[situation.summary_of(each, batch) for each in (*inputs, *leaves)]
    choice = history.choices.setdefault(given, _Choice())
    if not in_backward():
        modules = [part for root in (owner, *leaves) if isinstance(root, nn.Module) for part in root.modules()]
        call = BranchCall(compute, inputs, batch, first.device, drop, gate, modules)
        choice.ruling = _ruling(history, call, given)
    ruling = as_in_first_run(choice, choice.ruling)
    if ruling.refusal:
        return drop(compute(*inputs))

    subset = Subset.chosen_by(drop(unit_factors(batch, ruling.rank, ruling.dtype)), first.device)
    y = subset.run(compute, *cut_down(inputs, ruling.cut, len(subset.rows), lambda x, _: subset.of(x)))
    if not isinstance(y, Tensor) or y.shape[:1] != subset.rows.shape:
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
