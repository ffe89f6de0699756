"""Finds out, by running it, whether a branch gives a subset of the batch what it gives those samples in the whole.

In the whole batch one sample is NaN. That reaches any sample that it is mixed with, even through weights that are 0.
A trial has a thread of its own, which no checkpoint, hook on saved tensors or dispatch mode of the caller reaches.
"""

import contextlib
import contextvars
import functools
import gc
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from numbers import Number
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from maskless.torch._internals import gradient_hooks
from maskless.torch._probe.restoring import CONTAINERS, GENERATORS, Changes, Snapshot
from maskless.torch._probe.rows import Cut, cut_down, guessed_cuts
from maskless.torch._probe.trees import ROUNDING_OF_16_BITS, is_close, leaves_of, tensors_of, with_leaves
from maskless.torch._runtime import ambient
from maskless.torch._sites.leftovers import named_by
from maskless.torch._skipping.guard import MIXES, Guard, Refusal
from maskless.torch._subsets import TOO_SMALL, Subset

_Result = TypeVar("_Result")
Autocasts = tuple[tuple[str, torch.dtype], ...]
_SCALES_GRADIENTS = "a parameter's gradient depends on the size of the batch"
_CHANGES_STATE = "it changes or keeps something outside itself"
_ALL_ZERO = "its result is 0, which shows nothing"
_NOT_FINITE = "its result or gradient is not finite, which shows nothing"
# A cache is filled only once, weights that start at 0 move, and the next batch may not overflow.
SHOWING_NOTHING = (_ALL_ZERO, _NOT_FINITE)
MAY_PASS = (_CHANGES_STATE, *SHOWING_NOTHING)
# Products of another size add in another order. These are the relative differences that count as rounding. A gradient
# differs by more wherever a ReLU's input is near 0.
_IN_FLOAT32, _IN_GRADIENTS = 1e-4, 0.2
_MAY_CHANGE = (*CONTAINERS, *GENERATORS)
_FEW = 4  # A gradient that is scaled by the root of the batch's size then differs by half from a single sample's.
# These cannot hold a tensor with a batch axis.
_INERT = (type(None), Number, str, slice, range, Enum, torch.dtype, torch.device, BuiltinFunctionType, nn.Module)


class BranchCall(NamedTuple):
    """Describes a call of a branch."""

    owner: nn.Module
    gate: nn.Module  # This is the drop path's module, or for a function the owner.
    drop: Callable[[Any], Any]
    compute: Callable[..., Any]
    inputs: Sequence[object]
    first: Tensor  # This is the first input that has an axis, which is the batch's.
    autocasts: Autocasts

    @property
    def batch(self) -> int:
        return self.first.shape[0]

    def modules(self) -> list[nn.Module]:
        roots = (each for each in (self.owner, *leaves_of(self.inputs)) if isinstance(each, nn.Module))
        return [part for root in roots for part in root.modules()]

    def parameters(self) -> list[nn.Parameter]:
        return [each for each in nn.ModuleList(self.modules()).parameters() if each.requires_grad]


def first_with_axes(inputs: Sequence[object]) -> Tensor | None:
    for part in inputs:
        for each in [part] if isinstance(part, Tensor) else tensors_of(part):
            if each.dim():
                return each
    return None


def autocasts_on(device: torch.device) -> Autocasts:
    kinds = dict.fromkeys(("cpu", device.type))
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind))


class Ruling(NamedTuple):
    refusal: str  # This says why the branch must run whole, and is "" if it need not.
    rank: int = 0  # This and the dtype are those of the drop path's result.
    dtype: torch.dtype = torch.float32
    cut: Cut = ()


class _Outcome(NamedTuple):
    by_sample: list[Tensor]  # These are the result, and the gradients of the inputs.
    of_parameters: Sequence[Tensor]
    guard: Guard


def _dropped(call: BranchCall, rank: int, dtype: torch.dtype) -> tuple[float, torch.dtype]:
    """Returns the drop path's rate and its result's dtype, having seen it make one call of our dropout, by sample."""
    x, guard = torch.ones((2,) * rank, dtype=dtype, device="cpu"), Guard(call.modules(), None)
    with guard.watching():
        out = call.drop(x)
    if not guard.operators:
        raise Refusal(TOO_SMALL)
    is_by_sample = len(guard.draws) == 1 and set(range(1, rank)) <= set(guard.draws[0]["shared_axes"])
    if not (is_by_sample and guard.operators <= {"dropout", "_to_copy"} and isinstance(out, Tensor)):
        raise Refusal("what drops it is no longer a drop path")
    return guard.draws[0]["p"], out.dtype


def _run(call: BranchCall, cut: Cut, rows: list[int], is_whole: bool, guard: Guard) -> _Outcome:
    """In the whole batch, the first sample is NaN. In a part of it, only the last sample has a gradient."""
    subset, leaves = Subset(call.batch, np.array(rows), len(rows), 1.0), list[Tensor]()

    def taken(x: Tensor, axis: int) -> Tensor:
        copy = subset.of(x.detach()).clone()
        if copy.is_floating_point():
            copy[: int(is_whole)] = torch.nan
            leaves.append(copy.requires_grad_())
            copy = copy.clone()  # Autograd would refuse an edit of a leaf in words of its own.
        guard.derived.put(copy, "floats" if copy.is_floating_point() else "integers")
        return copy

    # An input that all samples share is treated as a parameter, and is cut off from the graph of the real step.
    pairs = zip(leaves_of(call.inputs), cut, strict=True)
    shared = {
        id(x): x.detach().requires_grad_() for x, axis in pairs if axis is None and getattr(x, "requires_grad", False)
    }
    inputs = with_leaves(cut_down(call.inputs, cut, len(rows), taken), lambda leaf: shared.get(id(leaf), leaf))
    given = list(map(id, leaves_of(inputs)))
    with guard.watching():
        y = call.compute(*inputs)
    if given != list(map(id, leaves_of(inputs))):
        raise Refusal("it changes a list or dict that it is given")
    if not isinstance(y, Tensor) or y.shape[:1] != (len(rows),) or not y.is_floating_point():
        raise Refusal("its result does not have the samples of its input along axis 0")
    # A constant would have no gradient through a norm or a softmax.
    pattern = torch.arange(y[0].numel(), device=y.device) % 7 - 2.5
    upstream = pattern.view(y.shape[1:]).to(y.dtype).expand_as(y).clone()
    upstream[: 1 if is_whole else -1] = torch.nan if is_whole else 0

    def gradients(tensors: list[Tensor], keeps_graph: bool) -> list[Tensor]:
        if not (tensors and y.requires_grad):
            return []
        with guard.watching():
            found = torch.autograd.grad(y, tensors, upstream, retain_graph=keeps_graph, materialize_grads=True)
        return [each.clone() for each in found]

    # The way to the parameters may lead through the real step's graph, as with a weight that is made before the branch.
    of_parameters = gradients([] if is_whole else [*shared.values(), *call.parameters()], keeps_graph=True)
    return _Outcome([y.detach().clone(), *gradients(leaves, keeps_graph=False)], of_parameters, guard)


def _checked_run(call: BranchCall, cut: Cut, rows: list[int], is_whole: bool = False) -> _Outcome:
    modules = call.modules()
    guard, snapshot = Guard(modules, call.gate), Snapshot(modules, named_by(modules, _MAY_CHANGE))
    with Changes() as changes:
        for hooks in filter(None, map(gradient_hooks, call.parameters())):
            changes.append(functools.partial(hooks.update, dict(hooks)))
            hooks.clear()
        changes.append(snapshot.put_back)
        try:
            outcome, has_changed = _run(call, cut, rows, is_whole, guard), snapshot.put_back()
        finally:
            if snapshot.has_drawn():  # Such a draw chooses a course for the whole batch.
                snapshot.rewind()
                raise Refusal("it draws random numbers with NumPy, `random` or a generator of its own")
    if guard.derived:
        gc.collect()
    if has_changed or guard.derived:
        raise Refusal(_CHANGES_STATE)
    if guard.draws_outside_modules and call.gate is call.owner:
        raise Refusal("it drops by a function, as its drop path does, so their keys would be swapped")
    return outcome


def _judge_cut(call: BranchCall, cut: Cut) -> Ruling:
    # The parts come first, so that a branch which keeps something is stopped before it sees NaN.
    few = list(range(call.batch))[-_FEW:]
    alone, among_few = _checked_run(call, cut, few[-1:]), _checked_run(call, cut, few)
    rank, dtype = alone.by_sample[0].dim(), alone.by_sample[0].dtype
    form = rank, _dropped(call, rank, dtype)[1], cut
    if not all(each.isfinite().all() for each in (*alone.by_sample, *among_few.by_sample, *among_few.of_parameters)):
        return Ruling(_NOT_FINITE, *form)
    (y, *gradients), _, guard = _checked_run(call, cut, list(range(call.batch)), is_whole=True)
    tolerance = ROUNDING_OF_16_BITS if guard.has_narrow_floats or not call.first.is_cpu else _IN_FLOAT32
    own, others = alone.by_sample, few[1:]
    agree = [is_close(y[-1:], own[0], tolerance), is_close(y[others], among_few.by_sample[0][1:], tolerance)]
    agree += [is_close(full[-1:], part, _IN_GRADIENTS) for full, part in zip(gradients, own[1:], strict=True)]
    if not all(agree) or any(each[1:].isnan().any() for each in (y, *gradients)):
        raise Refusal(MIXES)
    if not y[1:].any():
        return Ruling(_ALL_ZERO, *form)
    # Some gradients are nothing but rounding, as that of the bias of attention's keys is.
    floor = tolerance * max((float(each.norm()) for each in alone.of_parameters), default=0)
    pairs = zip(alone.of_parameters, among_few.of_parameters, strict=True)
    if not all(is_close(single, same, _IN_GRADIENTS, floor) for single, same in pairs):
        raise Refusal(_SCALES_GRADIENTS)
    return Ruling("", *form)


def _may_hide_a_batch(value: object) -> bool:
    """Tells whether a subset cannot be taken of what this value holds, as with a cache of keys and values."""
    return not (isinstance(value, (Tensor, *_INERT)) or (isinstance(value, FunctionType) and not value.__closure__))


def _judge(call: BranchCall, known: Cut | None) -> Ruling:
    """A length may equal the batch's by chance, so each guess at the inputs that hold the batch is tried in turn."""
    leaves, refusals = leaves_of(call.inputs), list[str]()
    if unknown := next(filter(_may_hide_a_batch, leaves), None):
        raise Refusal(f"it is given a {type(unknown).__name__}, which may hold a batch")
    for cut in guessed_cuts(call.inputs, call.batch) if known is None else [known]:
        try:
            return _judge_cut(call, cut)
        except Refusal as refusal:
            refusals.insert(0 if str(refusal) in MAY_PASS else len(refusals), str(refusal))
        except Exception as error:  # Code that counts on the whole batch can fail in any way.
            if "synchronizing" in str(error):
                raise
            refusals.append(f"it fails on a part of the batch, with {type(error).__name__}: {str(error)[:120]}")
    return Ruling(refusals[0])


def _apart(call: BranchCall, work: Callable[[], _Result]) -> _Result:
    device, default_device = call.first.device, torch.get_default_device()
    stream = None if device.type == "cpu" else torch.accelerator.current_stream(device.index)

    def trial() -> _Result:
        ambient.running.now.is_trial = True
        with contextlib.ExitStack() as stack:
            if stream is not None:
                torch.accelerator.set_stream(stream)
            if default_device.type != "cpu":
                stack.enter_context(default_device)
            for kind, dtype in call.autocasts:
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device]))
            return work()

    with ThreadPoolExecutor(1, "maskless-trial") as thread:
        return thread.submit(contextvars.copy_context().run, trial).result()


def rate_of(call: BranchCall) -> float:
    """Returns 1 if the drop path does not tell, and leaves it to the trial to find out why."""
    try:
        return _apart(call, lambda: _dropped(call, call.first.dim(), torch.float32)[0])
    except (Refusal, Exception) as error:  # It may fail only because the branch's result has another rank.
        return 0.0 if str(error) == TOO_SMALL else 1.0


def ruling_on(call: BranchCall, known: Cut | None) -> Ruling | None:
    """Returns None while torch is set to raise at a NaN in backward, or at waiting for a GPU."""
    try:
        return None if torch.is_anomaly_enabled() else _apart(call, lambda: _judge(call, known))
    except Refusal as refusal:
        return Ruling(str(refusal))
    except RuntimeError:  # Only the error for waiting gets this far.
        return None
