"""Tries each way into the library on many architectures. Each must be right or speak up, and not both."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from tqdm import tqdm

import maskless.torch as ml
from architectures import BATCH, Architecture, architectures, by_sample
from architectures import run as run_on
from maskless.torch import _subsets

Run = Callable[[nn.Module], Tensor]
RIGHT, SPOKE_UP, SILENT, FALSE_ALARM = "right", "spoke up", "silently wrong", "false alarm"


class OtherDraws(TorchDispatchMode):
    """Counts torch's draws of several numbers, which `audit` does not tell from layer drop's single ones."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if func.__name__.startswith(("rand", "uniform", "normal")) and not func.__name__.startswith("randint"):
            self.count += out.numel() > 1
        return out


def is_close(expected: Tensor, found: Tensor) -> bool:
    return expected.shape == found.shape and bool(
        (found - expected).nan_to_num().norm() <= 1e-3 * found.nan_to_num().norm()
    )


def sites(model: nn.Module, run: Run) -> tuple[list[ml.AuditSite], int]:
    torch.manual_seed(0)  # Which experts of a mixture run, and so which sites draw, depends on the masks before them.
    with OtherDraws() as others:
        found = ml.audit(model, lambda: run(model)).sites
    return sorted(site for site in found if site.rate is not None), others.count


def outcome(check: Callable[[], bool | None]) -> tuple[str, str]:
    """A check gives None where only noise differs, of which a warning may tell or not."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            is_right = check()
        except (RuntimeError, ValueError) as error:
            if not any(word in str(error) for word in ("keyed", "monte_carlo", "leave out samples", "the ids")):
                raise
            return SPOKE_UP, str(error)
    said = [str(each.message) for each in caught if each.category is ml.MasklessWarning]
    return (FALSE_ALARM if is_right else SPOKE_UP, said[0]) if said else (SILENT if is_right is False else RIGHT, "")


@torch.no_grad()
def outcomes(architecture: Architecture) -> dict[str, tuple[str, str]]:
    model, batch = architecture.build()
    run = partial(run_on, batch)
    report = ml.patch(model, fuse=False)  # `audit` names a fused site after its kernel
    trained = sites(model.train(), run)
    ml.unpatch(model)

    def samples_as_in_training() -> bool | None:
        with ml.monte_carlo(model.eval()):
            masks, others = sites(model, run)
        return masks == trained[0] and (others == trained[1] or None)

    def repeats() -> bool:
        ml.patch(model.train())
        results = []
        for key in (1, 1, 2, 1):
            with ml.keyed(model, key):
                results.append(run(model))
        return results[0].equal(results[1]) and results[0].equal(results[3]) and not results[0].equal(results[2])

    def samples_as_alone() -> bool | None:
        """Some models give a sample another result alone, also without dropout."""
        last = {name: x[-1:] for name, x in batch.items()}
        whole, alone = (
            ml.sample_outputs(model, (), given, draws=3, rng=0, samples=ids, select=by_sample, progress=False)
            for given, ids in ((batch, range(BATCH)), (last, [BATCH - 1]))
        )
        is_independent = is_close(run(model.eval())[-1:], run_on(last, model))
        return is_close(whole[:, -1:], alone) or (False if is_independent else None)

    def skips_nothing_that_counts() -> bool | None:
        """A branch that runs whole is right too, so its warning is no false alarm."""
        results = []
        for skip in (False, True, True, True):
            report = ml.patch(model.train(), skip=skip)
            torch.manual_seed(0)
            with mock.patch.object(_subsets, "LEAST_SPARED", 0), ml.keyed(model, 1, range(BATCH)):
                results.append(run(model))
        return all(is_close(results[0], found) for found in results) and (None if report.not_skipped else True)

    torchs = {site.module for site in trained[0] if site.drawn_by == "torch"}
    is_listed = torchs <= report.left.keys() and bool(report.left or not trained[1])
    skipping = {"`skip=True`": skips_nothing_that_counts} if "drop path" in report.taken.values() else {}
    return {
        "the report": (
            SILENT if not is_listed else SPOKE_UP if torchs or trained[1] else RIGHT,
            str(report.left or ""),
        ),
        "`monte_carlo`": outcome(samples_as_in_training),
        "`keyed`": outcome(repeats),
        "`sample_outputs`": outcome(samples_as_alone),
    } | {name: outcome(check) for name, check in skipping.items()}


def findings() -> Iterator[tuple[str, str, bool]]:
    counts: dict[tuple[str, str], Counter[str]] = {}
    for architecture in tqdm(list(architectures()), "architectures"):
        for check, (verdict, text) in outcomes(architecture).items():
            counts.setdefault((check, architecture.library), Counter())[verdict] += 1
            if verdict != RIGHT:
                tqdm.write(f"{architecture.name}, {check}: {verdict}. {text}")
    for (check, library), found in sorted(counts.items()):
        text = ", ".join(f"{found[each]} {each}" for each in (RIGHT, SPOKE_UP, SILENT, FALSE_ALARM))
        yield f"{check}, on {found.total()} architectures of {library}", text, not found[SILENT] + found[FALSE_ALARM]
