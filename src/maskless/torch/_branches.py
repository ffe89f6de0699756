"""Provides `drop_branch`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from maskless._core.mask import check_p
from maskless._front.docstrings import explained
from maskless.torch._batch_norms import has_mixed_samples, is_batch_norm_function, mixes_samples
from maskless.torch._code.callees import callees_of
from maskless.torch._compiled_subsets import LEAST_RUN, Permit, TracedSubset, enlisted, obstacle_to_tracing
from maskless.torch._family import drop_path
from maskless.torch._internals import is_exporting, is_real, next_node_number, runs_while_tracing, version_of
from maskless.torch._runtime import ambient
from maskless.torch._runtime.checks import check_axes, check_tensor
from maskless.torch._runtime.draws import checked_draw
from maskless.torch._runtime.keys import Rng, Samples
from maskless.torch._runtime.operation import working_dtype
from maskless.torch._skipping.guard import BATCH_NORM
from maskless.torch._skipping.history import QUIET
from maskless.torch._subsets import (
    NOT_PLAIN,
    TOO_SMALL,
    Computed,
    Subset,
    is_too_small,
    obstacle_to_subsets,
    unit_factors,
)
from maskless.torch._tracing import attempted, peeking
from maskless.torch._warnings import warn_once

_Drop = Callable[[Tensor], Tensor]


def _check_length(name: str, value: object, length: int) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch tensor, got {type(value).__name__}")
    if not value.dim() or value.shape[0] != length:
        raise ValueError(f"{name} must have {length} samples along axis 0, got shape {tuple(value.shape)}")


def _edits_of(inputs: Sequence[Tensor | None]) -> int:
    """Returns a count that grows whenever one of these is changed in place."""
    return sum(version_of(each) or 0 for each in inputs if each is not None)


def _call(branch: Callable[..., Tensor], inputs: Sequence[Tensor | None], residual: Tensor) -> Tensor:
    """An edit of a subset would not reach the batch. It is always refused, so that no lucky mask hides it."""
    watched = inputs if is_real(inputs) else []
    edits, y = _edits_of(watched), branch(*inputs)
    if _edits_of(watched) != edits:
        raise ValueError(f"branch must not change its arguments in place, got {type(branch).__name__} that does")
    _check_length("the result of branch", y, inputs[0].shape[0])  # type: ignore[union-attr]
    check_tensor("the result of branch", y)
    if y.dim() != residual.dim():
        raise ValueError(f"the result of branch must have {residual.dim()} axes, got shape {tuple(y.shape)}")
    if any(1 != own != other != 1 for own, other in zip(y.shape[1:], residual.shape[1:], strict=True)):
        raise ValueError(f"residual must fit the result of branch, {tuple(y.shape)}, got shape {tuple(residual.shape)}")
    return y


@runs_while_tracing
def _warn(refusal: str) -> None:
    if refusal not in QUIET:
        warn_once(Subset, refusal.partition(":")[0], f"drop_branch runs its branch whole: {refusal}")


def _shows_a_batch_norm(branch: object) -> bool:
    """Dynamo cannot read a function, but there the graph shows its batch norms."""
    if isinstance(branch, nn.Module):
        return any(mixes_samples(each) for each in branch.modules())
    if torch.compiler.is_dynamo_compiling():
        return False
    return any(mixes_samples(each) or is_batch_norm_function(each) for each in callees_of(branch))


def _foreseen_refusal(branch: object, x: Tensor, residual: Tensor, p: float, least_run: int = 1) -> str:
    """The size is judged first, so that a small call does not pay for reading the branch."""
    elements = max(x.numel(), residual.numel())
    if is_too_small(elements, x.shape[0], ambient.site_rate(p, True), x.device, least_run):
        return TOO_SMALL
    return BATCH_NORM if _shows_a_batch_norm(branch) else ""


def _skipped(branch: Callable[..., Tensor], inputs: Any, residual: Tensor, p: float, drop: _Drop) -> Tensor | str:
    """Returns the sum, or why the branch is to run whole."""
    if refusal := _foreseen_refusal(branch, x := inputs[0], residual, p):
        return refusal
    subset = Subset.drawn_by(drop, x, residual.dim(), torch.float64)
    first_node = next_node_number()
    y = subset.run(_call, branch, [each if each is None else subset.of(each) for each in inputs], residual)
    if has_mixed_samples(y, first_node):  # A second run, of the whole batch, would repeat what else the branch does.
        raise ValueError(
            f"branch must treat each sample by itself, got {type(branch).__name__} that ran a batch norm in training. "
            "Freeze the norm with eval(), or write x + drop_path(branch(x), p, training)"
        )
    return Computed(y, subset).plus(residual, is_first=False)


def _judge_for(fresh: tuple[float, bool] | None) -> int:
    drop = fresh and functools.partial(drop_path, drop_prob=fresh[0], training=True, scale_by_keep=fresh[1])

    def judge(tensors: list[Tensor], numbers: list[int], refusal: str) -> Permit:
        _warn(refusal)
        return Permit(None, not refusal, drop)

    return enlisted(judge)


def _traced(
    branch: Callable[..., Tensor],
    inputs: Any,
    residual: Tensor,
    p: float,
    drop: _Drop,
    fresh: tuple[float, bool] | None,
) -> Tensor | str:
    """Does for compiled code what `_skipped` does. `fresh` has the rate and the scaling, unless there is a key."""
    if refusal := _foreseen_refusal(branch, x := inputs[0], residual, p, LEAST_RUN):
        return refusal
    factors = drop(unit_factors(x.shape[0], residual.dim(), working_dtype(residual.dtype)))
    subset = TracedSubset(factors, x.device, peeking(_judge_for, fresh), [], [])
    taken = [each if each is None else subset.of(each) for each in inputs]
    edits = peeking(_edits_of, taken)
    y = subset.run(_call, branch, taken, residual)
    if peeking(_edits_of, taken) != edits:
        raise ValueError("it changes its arguments in place")
    return residual + subset.dropped(y)


@explained(
    branch=(
        "A function or module that is called with `x` and `batched`. It must treat each sample by itself, and must "
        "be given every tensor that has a batch axis as an argument. One that holds or names a batch norm in training "
        "runs whole."
    ),
    x="The branch's input, with the samples along axis 0.",
    batched="Further arguments for the branch. Each is a tensor with the same samples along axis 0, or None.",
    p="The chance that a sample's branch is dropped, from 0 to 1.",
    residual="What the branch is added to, if that is not `x`.",
    scale_by_keep="Multiply kept samples by 1 / (1 - p).",
)
def drop_branch(
    branch: Callable[..., Tensor],
    x: Tensor,
    *batched: Tensor | None,
    p: float,
    training: bool = True,
    residual: Tensor | None = None,
    scale_by_keep: bool = True,
    rng: Rng = None,
    samples: Samples | None = None,
) -> Tensor:
    """Compute `x + drop_path(branch(x, *batched), p)`, and run the branch only on kept samples. See docs/skipping.md.

    >>> import torch
    >>> drop_branch(lambda x: print(len(x), "samples") or x, torch.ones(4, 50_000), p=0.5, rng=0)[:, 0]
    3 samples
    tensor([3., 1., 3., 3.])
    """
    if not callable(branch):
        raise TypeError(f"branch must be a function or a module, got {type(branch).__name__}")
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch tensor, got {type(x).__name__}")
    check_axes("x", x, 1)
    batch, inputs = x.shape[0], (x, *batched)
    for place, each in enumerate(batched):
        if each is not None:
            _check_length(f"batched[{place}]", each, batch)
    check_tensor("x" if residual is None else "residual", residual := x if residual is None else residual)
    _check_length("residual", residual, batch)
    for name, flag in (("training", training), ("scale_by_keep", scale_by_keep)):
        if flag not in (True, False):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    drops = check_p(p) > 0 and training
    checked_draw((batch,), p, training, rng, (), "upscale_in_train", None, samples)

    def drop(y: Tensor) -> Tensor:
        return drop_path(y, p, training, scale_by_keep, rng=rng, samples=samples)

    choosing = [each for each in (rng, samples) if isinstance(each, Tensor)]
    tensors = [each for each in (*inputs, residual, *choosing) if each is not None]
    if drops and all(each.is_cpu for each in choosing):
        if not torch.compiler.is_dynamo_compiling():
            out = obstacle_to_subsets(tensors) or _skipped(branch, inputs, residual, p, drop)
        elif is_exporting():
            out = NOT_PLAIN
        else:
            fresh = (p, scale_by_keep) if rng is None else None
            out = attempted(lambda: obstacle_to_tracing(tensors) or _traced(branch, inputs, residual, p, drop, fresh))
        if not isinstance(out, str):
            return out
        _warn(out)
    if drops and rng is None and ambient.chooser.is_keying():  # A site's key goes by the order of the draws.
        by_token = residual[..., :1] if residual.dim() > 1 else residual  # A packed row has several samples.
        factors, y = (
            drop(torch.ones_like(by_token, dtype=working_dtype(residual.dtype))),
            _call(branch, inputs, residual),
        )
        return residual + (y.where(factors != 0, 0) * factors).to(y.dtype)
    return residual + drop(_call(branch, inputs, residual))
