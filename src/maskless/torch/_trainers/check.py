"""Checks a run before its first weight changes, and says what else depends on its layout. See docs/trainers.md."""

import torch

from maskless._core.warning import MasklessWarning
from maskless.torch._keyed.records import LeftToTorchError
from maskless.torch._keyed.sites import MisfitError
from maskless.torch._probe.restoring import run_under
from maskless.torch._trainers.choosing import read_samples
from maskless.torch._trainers.comparison import Comparison, of_first_rank
from maskless.torch._trainers.layouts import refusal, settle_layout
from maskless.torch._trainers.losses import Weighing
from maskless.torch._trainers.rehearsal import Rehearser, Stepping
from maskless.torch._trainers.run import RowLayout, Run
from maskless.torch._trainers.weighing import weighing_of
from maskless.torch._warnings import label, warn_once

_MIXING_LOSS = (
    "its loss is no sum or mean over samples. It may take negatives from the batch, weigh classes, or be a mean over "
    "each micro-batch's tokens"
)


def warn_of_layout(run: Run, cause: str, topic: str = "layout") -> None:
    warn_once(run.model, topic, f"this run depends on its batch size or its number of devices, since {cause}")


def warn_unchecked(run: Run, reason: str) -> None:
    warn_once(run.model, "unchecked", f"this run is unchecked, and may depend on its batch size: {reason}")


def _has_noise(compared: Comparison) -> bool:
    """Numbers from NumPy or `random` are no noise if each batch takes the same ones, as layer drop does."""
    positions = {rehearsal.python_positions for rehearsal in compared.plain}
    is_steady = positions == {None} or (len(positions) == 1 and compared.adds_up)
    found = not is_steady or any(rehearsal.has_noise for rehearsal in compared.plain), positions != {None}
    has_noise, draws_in_python = of_first_rank(compared.steps, found)
    compared.run.seeds_python = draws_in_python and not has_noise
    if has_noise:  # A watched step refuses a mask of torch's, and names the module that draws anything else.
        compared.rehearser.rehearse(compared.parts[0], compared.parts[0], is_watched=True)
    return has_noise


def _other_cause(compared: Comparison) -> str | None:
    if norms := compared.plain[0].batch_norms:
        return f"{label(*compared.modules[norms[0]])} is a batch norm. Freeze it, or use a norm of one sample"
    if (unlike := compared.first_unlike()) is not None:
        return f"padding or other samples reach a sample's values by {label(*compared.modules[unlike])}, or before it"
    return None if compared.adds_up and not compared.rehearser.class_weights.are_unequal else _MIXING_LOSS


def _checked(run: Run, steps: Stepping) -> Weighing | None:
    rehearser, found = Rehearser(run, steps), None
    if steps.ranks == 1 or torch.distributed.get_rank() == 0:
        found = run_under(rehearser.snapshot, lambda: read_samples(rehearser))
    if not isinstance(found := of_first_rank(steps, found), tuple):
        warn_unchecked(run, str(found))
        return None
    samples, noisy = found
    compared = Comparison(run, steps, samples, rehearser)
    weighing, weighing_fault = weighing_of(compared)
    if faults := settle_layout(compared):
        raise refusal(compared, faults)
    if _has_noise(compared):
        warn_of_layout(run, "its step draws noise, which no key chooses", "noise")
    elif noisy:
        warn_of_layout(run, f"its {noisy} draws noise. Draw that before the run", "noise")
    elif cause := weighing_fault or _other_cause(compared):
        warn_of_layout(run, cause)
    run.is_checked = True
    return weighing


def check(run: Run, steps: Stepping) -> Weighing | None:
    """Gives the run its layout, or raises. Returns how to weigh micro-batches, unless that is left to the trainer."""
    try:
        return _checked(run, steps)
    except (MisfitError, LeftToTorchError, MasklessWarning):
        raise
    except Exception as error:  # A fault of the model's own shows again in the first step.
        run.layout, run.has_met_holes = RowLayout(), False
        warn_unchecked(run, f"its step fails on a few samples without gradients ({error!r})")
        return None
