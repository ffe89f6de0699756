"""Implements `rate` and `only`: it chooses the sites, and sets the attributes that hold their rates.

A rate that no attribute holds, such as a literal, is replaced as it is used: see `ambient.site_rate`.
"""

import contextlib
import numbers
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from maskless._core.mask import check_p
from maskless.torch._code.members import methods_of, names_in, reached_from_forward
from maskless.torch._keyed.options import names_matching
from maskless.torch._probe.findings import remembered
from maskless.torch._probe.restoring import Changes, run_apart
from maskless.torch._sampling.influence import verdict_on_attribute
from maskless.torch._sampling.outline import DROPOUT_NAME, Outline
from maskless.torch._sites.leftovers import scripted_dropout_in
from maskless.torch._sites.naming import Modules
from maskless.torch._sites.trials import made_up
from maskless.torch._warnings import label

_RATE_NAME = re.compile(r"(?!.*(keep|surviv))(p$|.*(drop|prob|rate))")
_SHAPES = (2048, 2, 14, 14), (2048, 16, 16), (2048, 64)  # With a mask for each sample, the mean is then good to 3%.


class Selection(NamedTuple):
    """Says which modules drop, by their ids."""

    rate: float | None
    by_pattern: dict[str, list[int]]
    chosen: set[int]
    around: set[int]  # These are chosen, or hold a module that is.

    def rate_in(self, module: nn.Module, outline: Outline) -> float | None:
        """Returns the rate of the module's own draws, or None to leave them as they are."""
        # Hugging Face's attention does not call its dropout module, and only takes the rate from it.
        borrows = "p" in _names_read_by(outline.cls) and any(id(each) in self.chosen for each in module.children())
        return self.rate if id(module) in self.chosen or borrows else 0.0


def selection_of(modules: Modules, rate: float | None, only: object) -> Selection | None:
    """Checks the arguments. Returns None if every site keeps its rate."""
    checked = None if rate is None else check_p(rate, "rate")
    if checked == 0:
        raise ValueError(f"rate must be above 0, or nothing would drop, got {rate!r}")
    matches: dict[str, set[str]] = {}
    names_matching("only", only, modules, matches)
    if checked is None and not matches:
        return None
    by_pattern = {
        pattern: [number for number, (name, _) in modules.items() if name in names]
        for pattern, names in matches.items()
    }
    tops = [number for found in by_pattern.values() for number in found] or modules
    chosen = {id(part) for number in tops for part in modules[number][1].modules()}
    around = {number for number, (_, each) in modules.items() if not chosen.isdisjoint(map(id, each.modules()))}
    return Selection(checked, by_pattern, chosen, around)


def check_sites(selection: Selection, modules: Modules, outlines: dict[int, Outline]) -> None:
    scripted = {number for number in selection.chosen if scripted_dropout_in(modules[number][1])}
    for pattern, found in selection.by_pattern.items():
        if not any(outlines[number].may_drop or number in scripted for number in found):
            raise ValueError(f"each entry of only must name a module that has dropout, got {pattern!r}")
    if selection.rate is not None and scripted:
        raise ValueError(f"rate cannot be set in {label(*modules[min(scripted)])}, which is in TorchScript")


@remembered
def _names_read_by(cls: type) -> frozenset[str]:
    return frozenset(name for *_, each in methods_of(cls) for name in names_in(each))


@remembered
def _is_a_rate(outline: Outline, name: str) -> bool:
    if issubclass(outline.cls, nn.MultiheadAttention | nn.RNNBase) and name == "dropout":
        return True
    return outline.is_dropout or (outline.may_drop and verdict_on_attribute(outline, name).kind == "dropout")


def _is_a_chance(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) <= 1


def rate_names(module: nn.Module, outline: Outline) -> list[str]:
    """Names the attributes that hold a rate, and decide nothing but dropout."""
    named = (name for name, value in vars(module).items() if _RATE_NAME.match(name) and _is_a_chance(value))
    return [name for name in named if _is_a_rate(outline, name)]


class _Woken(float):
    """Acts as the block's rate in a configuration. A copy has the configuration's own, so that is what gets saved."""

    own: float

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (self.own,)


def _settings(selection: Selection, module: nn.Module, outline: Outline) -> Iterator[tuple[object, str, float]]:
    rate = selection.rate if id(module) in selection.chosen else 0.0
    if rate is None:
        return
    yield from ((module, name, rate) for name in rate_names(module, outline))
    # All modules read one configuration, so it gets the rate. Those that are not chosen get 0 as they draw.
    if rate and (config := vars(module).get("config")) is not None:
        names = filter(DROPOUT_NAME.search, _names_read_by(outline.cls))
        for name in (name for name in names if type(getattr(config, name, None)) is float):
            woken = _Woken(rate)
            woken.own = getattr(config, name)
            yield config, name, woken


def set_rates(changes: Changes, selection: Selection, modules: Modules, outlines: dict[int, Outline]) -> None:
    for number, (_, module) in modules.items():
        for owner, name, rate in list(_settings(selection, module, outlines[number])):
            changes.assign(owner, name, rate)


def _factors_at(rate: float, module: nn.Module, names: list[str], shape: tuple[int, ...]) -> torch.Tensor:
    def run() -> torch.Tensor:
        vars(module).update(dict.fromkeys(names, rate), training=True)
        return module.forward(made_up(*shape)) / made_up(*shape)

    return run_apart(run, module)


def follows_its_rate(module: nn.Module, outline: Outline) -> bool:
    """Tells whether setting its rate sets all of a hand-made dropout, which may keep `1 - p` or a scale from before.

    If it reads more than flags and counts beside its rate, a higher rate must drop more and keep the mean.
    """
    names, read = rate_names(module, outline), reached_from_forward(outline.cls)
    others = [getattr(module, name) for name in read.intersection([*vars(module), *dict(module.named_buffers())])]
    if not names or sum(not isinstance(value, int | str | None) for value in others) <= len(names):
        return bool(names)
    for shape in _SHAPES:
        with contextlib.suppress(Exception):
            low, high = (_factors_at(rate, module, names, shape) for rate in (0.1, 0.6))
            return bool(high.count_nonzero() < 0.85 * low.count_nonzero() and abs(high.mean() / low.mean() - 1) < 0.25)
    return False
