"""Keeps what trials have found of each branch, decides when to try it again, and notes how it last ran."""

import itertools
import weakref
from collections.abc import Iterable

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from maskless.torch._code.references import content_of
from maskless.torch._internals import global_hooks
from maskless.torch._probe import situation
from maskless.torch._probe.trees import leaves_of
from maskless.torch._runtime import ambient
from maskless.torch._skipping import trial
from maskless.torch._skipping.guard import BATCH_NORM
from maskless.torch._skipping.trial import BranchCall, Ruling
from maskless.torch._subsets import NOT_BY_ROW, NOT_PLAIN, TOO_SMALL
from maskless.torch._warnings import warn_once

HISTORIES_ATTRIBUTE = "_maskless_histories"
_MOST_RULINGS = 64  # A branch gets this many in all, since each trial costs about as much as a step of it.
_MOST_ATTEMPTS = 4  # A refusal that may pass stands after this many trials.
NOT_NOW = Ruling("no trial could vouch for its latest step")
# The report tells of these. They are no surprise, and there is nothing to mend.
QUIET = ("", BATCH_NORM, NOT_BY_ROW, NOT_NOW.refusal, NOT_PLAIN, TOO_SMALL)
_NUMBERS = itertools.count()


class Choice:
    """Holds the latest ruling for one kind of input. A checkpoint's second run must follow its first."""

    ruling = NOT_NOW


class History:
    """Holds what is known of one branch of one module."""

    def __init__(self) -> None:
        self.choices: dict[object, Choice] = {}
        self.rulings: dict[object, tuple[Ruling, int]] = {}  # Each is there with the count of steps that have used it.
        self.traced: dict[object, Ruling] = {}  # These are from made-up inputs, and only give a graph its form.
        self.rates: dict[object, float] = {}
        self.attempts = 0  # This counts the trials in a row that have ended in a refusal that may pass.
        self.refusal = ""  # This says why its latest call in training ran whole.
        self.drift = ""  # This is the refusal of a later trial that has overturned an earlier one.

    def rate_of(self, call: BranchCall) -> float:
        """Asks the drop path again only when a number that could hold its rate has changed."""
        if has_global_hooks():
            return 1.0
        held = (*vars(call.gate).values(), *map(content_of, getattr(call.drop, "__closure__", None) or ()))
        key = id(call.gate), ambient.running.now.rate, *[round(each, 2) for each in held if type(each) is float]
        if key not in self.rates:
            self.rates = {key: trial.rate_of(call)}
        return self.rates[key]

    def _tried(self, call: BranchCall, key: object) -> Ruling:
        """A skipped branch is tried again after 1, 2, 4, 8... steps, since data and counters can change its course."""
        earlier, uses = self.rulings.get(key, (None, 0))
        if earlier is None and len(self.rulings) >= _MOST_RULINGS:
            return Ruling("its inputs or its modules keep changing")
        if earlier is not None and (earlier.refusal or uses.bit_count() > 1):
            ruling: Ruling | None = earlier
        elif situation.ENTRY_BY_SAMPLE in leaves_of(key):  # A short list is more likely a shape, and worth no warning.
            ruling = NOT_NOW if call.batch <= situation.SMALL else Ruling("it has a list with an entry for each sample")
        elif (ruling := trial.ruling_on(call, earlier and earlier.cut)) is not None:
            self.attempts = self.attempts + 1 if ruling.refusal in trial.MAY_PASS else 0
        if ruling is None or (ruling is not earlier and 0 < self.attempts < _MOST_ATTEMPTS):
            return NOT_NOW
        if earlier is not None and not earlier.refusal and ruling.refusal != TOO_SMALL:
            self.drift = ruling.refusal
        self.rulings[key] = ruling, uses + 1
        return ruling

    def ruling_on(self, call: BranchCall) -> Ruling:
        if self.drift:
            return Ruling(self.drift)
        return NOT_NOW if has_global_hooks() else self._tried(call, situation_of(call))


class Histories:
    """Holds a module's histories. Compiled code passes on `number`, so that layers can share one graph."""

    def __init__(self, owner: nn.Module, sites: Iterable[str]) -> None:
        self.owner, self.number = weakref.ref(owner), torch.tensor(number := next(_NUMBERS), device="cpu")
        self.by_site = {site: History() for site in sites}
        BY_NUMBER[number] = self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the module starts without any."""
        return tuple, ()


BY_NUMBER = weakref.WeakValueDictionary[int, Histories]()


def histories_of(owner: nn.Module, sites: Iterable[str] = ()) -> Histories:
    found = vars(owner).get(HISTORIES_ATTRIBUTE)
    if not (isinstance(found, Histories) and found.owner() is owner):
        found = vars(owner)[HISTORIES_ATTRIBUTE] = Histories(owner, sites)
    return found


def history_of(owner: nn.Module, site: str) -> History:
    by_site = histories_of(owner).by_site
    return by_site.get(site) or by_site.setdefault(site, History())


def has_global_hooks() -> bool:
    """A FLOP counter's hooks do not count, as they only note which module is running."""
    return not all(isinstance(getattr(hook, "__self__", None), ModuleTracker) for hook in global_hooks())


def kind_of_inputs(call: BranchCall) -> object:
    parts = (*call.inputs, *leaves_of(call.inputs))
    return min(call.batch, 3), *[situation.summary_of(each, call.batch) for each in parts]


def situation_of(call: BranchCall) -> object:
    return kind_of_inputs(call), call.autocasts, situation.state_of(call.modules(), call.batch)


def warn_of(cls: type, refusal: str) -> None:
    if refusal not in QUIET:
        warn_once(cls, refusal.partition(":")[0], f"a branch in {cls.__name__} is not skipped: {refusal}")


def note(owner: nn.Module, site: str, refusal: str) -> None:
    """Records how the branch runs now: whole for this reason, or with "" on the kept samples."""
    history_of(owner, site).refusal = refusal
    warn_of(type(owner), refusal)


def note_replica(replica: nn.Module, site: str) -> None:
    """A replica shares its original's attributes."""
    shared = vars(replica).get(HISTORIES_ATTRIBUTE)
    if isinstance(shared, Histories) and (original := shared.owner()) is not None:
        history_of(original, site).refusal = "DataParallel runs copies of it"
