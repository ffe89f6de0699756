"""Holds what edited code calls. A branch runs on the kept samples if a trial has allowed that, or else whole."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from maskless.torch._fusion.parts import as_in_first_run
from maskless.torch._internals import is_real, is_replica
from maskless.torch._probe.rows import cut_down
from maskless.torch._probe.trees import tensors_of
from maskless.torch._runtime import ambient
from maskless.torch._runtime.keys import in_backward
from maskless.torch._skipping import compiled, history, trial
from maskless.torch._skipping.trial import BranchCall, Ruling
from maskless.torch._subsets import (
    NOT_PLAIN,
    TOO_SMALL,
    Computed,
    Subset,
    is_too_small,
    obstacle_to_subsets,
)

_TOO_SMALL = Ruling(TOO_SMALL)


def _ruling(call: BranchCall, site: str) -> Ruling:
    known, first = history.history_of(call.owner, site), call.first
    choice = known.choices.setdefault(history.kind_of_inputs(call), history.Choice())
    if not in_backward():
        is_idle = is_too_small(first.numel(), call.batch, known.rate_of(call), first.device)
        choice.ruling = _TOO_SMALL if is_idle else known.ruling_on(call)
    return as_in_first_run(choice, choice.ruling)


def branch(
    owner: nn.Module,
    site: str,
    gate: nn.Module,
    drop: Callable[[Any], Any],
    compute: Callable[..., Any],
    *inputs: object,
) -> Any:
    """Returns `drop(compute(*inputs))`, or a `Computed` for it. The first tensor among the inputs sets the batch."""
    if not getattr(gate, "training", False):
        return drop(compute(*inputs))
    if is_dynamo_compiling():
        return compiled.branch(owner, site, gate, drop, compute, inputs)
    if ambient.running.now.is_trial:
        return drop(compute(*inputs))
    if is_replica(owner):
        history.note_replica(owner, site)
        return drop(compute(*inputs))
    first = trial.first_with_axes(inputs)
    if first is None or not is_real((first,)):
        ruling = Ruling(NOT_PLAIN)
    elif is_too_small(first.numel(), first.shape[0], 1.0, first.device):
        ruling = _TOO_SMALL
    elif obstacle := obstacle_to_subsets(tensors_of(inputs)):
        ruling = Ruling(obstacle)
    else:
        ruling = _ruling(BranchCall(owner, gate, drop, compute, inputs, first, trial.autocasts_on(first.device)), site)
    history.note(owner, site, ruling.refusal)
    if ruling.refusal == TOO_SMALL:
        return ambient.run_with("is_in_small_branch", True, drop, compute(*inputs))
    if first is None or ruling.refusal:
        return drop(compute(*inputs))

    subset = Subset.drawn_by(drop, first, ruling.rank, ruling.dtype)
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
