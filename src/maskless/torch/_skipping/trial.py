"""Finds out, by running it, whether a branch gives a subset of the batch what it gives those samples in the whole.

In the whole batch one sample is NaN. That reaches any sample that it is mixed with, even through weights that are 0.
A trial has a thread of its own, which no checkpoint, hook on saved tensors or dispatch mode of the caller reaches.
"""

import contextlib
import contextvars
import gc
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from maskless.torch._runtime import ambient
from maskless.torch._skipping.belongings import Belongings
from maskless.torch._skipping.guard import Guard, Refusal
from maskless.torch._skipping.situation import inputs_for, is_batched, leaves_of, may_hide_a_batch
from maskless.torch._subsets import Subset

IDLE = "its drop path is not dropping"
MIXES = "a sample's result depends on the rest of the batch, or on its place in it"
_CHANGES_STATE = "it changes or keeps something outside itself"
_ALL_ZERO = "its result is 0, which shows nothing"
_NOT_FINITE = "its result or gradient is not finite, which shows nothing"
# A cache is filled only once, weights that start at 0 move, and the next batch may not overflow.
MAY_PASS = (_CHANGES_STATE, _ALL_ZERO, _NOT_FINITE)
# Products of another size add in another order. These are the relative differences that count as rounding. A gradient
# differs by more wherever a ReLU's input is near 0.
_IN_FLOAT32, _IN_16_BITS_OR_TF32, _IN_GRADIENTS = 1e-4, 3e-2, 0.2


class BranchCall(NamedTuple):
    """Describes a call of a branch."""

    compute: Callable[..., object]
    inputs: Sequence[object]
    sizes: tuple[int, ...]  # The inputs at these places are the batch's size.
    batch: int
    device: torch.device
    drop: Callable[[Tensor], object]
    gate: nn.Module  # This is the drop path's module, or for a function the branch's own.
    modules: list[nn.Module]  # The first is the branch's own.


class Ruling(NamedTuple):
    refusal: str  # This says why the branch must run whole, and is "" if it need not.
    rank: int = 0  # This and the dtype are those of the drop path's result.
    dtype: torch.dtype = torch.float32


def _dropped_dtype(call: BranchCall, rank: int, dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of the drop path's result, having seen it make one call of our dropout, by sample."""
    x, guard = torch.ones((2,) * rank, dtype=dtype, device="cpu"), Guard(call.modules, None)
    with guard.watching():
        out = call.drop(x)
    if not guard.operators:
        raise Refusal(IDLE)
    is_by_sample = len(guard.shared_axes) == 1 and set(range(1, rank)) <= set(guard.shared_axes[0] or ())
    if not (is_by_sample and guard.operators <= {"dropout", "_to_copy"} and isinstance(out, Tensor)):
        raise Refusal("what drops it is no longer a drop path")
    return out.dtype


def _run(call: BranchCall, rows: list[int], guard: Guard) -> list[Tensor]:
    """Returns the result for these samples, and its gradients. If that is all of them, the first is made NaN."""
    subset, leaves = Subset(call.batch, np.array(rows), len(rows), 1.0), list[Tensor]()
    poisoned = slice(1 if subset.is_everything else 0)

    def taken(value: object) -> object:
        if not (isinstance(value, Tensor) and is_batched(value, call.batch)):
            return value
        copy = subset.of(value.detach()).clone()
        if copy.is_floating_point():
            copy[poisoned] = torch.nan
            leaves.append(copy.requires_grad_())
            copy = copy.clone()  # Autograd would refuse an edit of a leaf in words of its own.
        guard.derived.add(copy.untyped_storage())
        return copy

    inputs = inputs_for(len(rows), call.inputs, call.sizes, taken)
    given = list(map(id, leaves_of(inputs)))
    with guard.watching():
        y = call.compute(*inputs)
    if given != list(map(id, leaves_of(inputs))):
        raise Refusal("it changes a list or dict that it is given")
    if not isinstance(y, Tensor) or not is_batched(y, len(rows)) or not y.is_floating_point():
        raise Refusal("its result does not have the samples of its input along axis 0")
    found = [y.detach().clone()]
    if y.requires_grad and leaves:
        # A constant would have no gradient through a norm or a softmax.
        pattern = torch.arange(y[0].numel(), device=y.device) % 7 - 2.5
        upstream = pattern.view(y.shape[1:]).to(y.dtype).expand_as(y).clone()
        upstream[poisoned] = torch.nan
        with guard.watching():
            gradients = torch.autograd.grad(y, leaves, upstream, materialize_grads=True)
        found += [each.clone() for each in gradients]
    return found


def _checked_run(call: BranchCall, rows: list[int]) -> tuple[list[Tensor], Guard]:
    guard, belongings = Guard(call.modules, call.gate), Belongings(call.modules)
    try:
        found = _run(call, rows, guard)
    finally:
        has_changed = belongings.put_back()
    if guard.derived:
        gc.collect()
    if has_changed or guard.derived:
        raise Refusal(_CHANGES_STATE)
    if guard.draws_outside_modules and call.gate is call.modules[0]:
        raise Refusal("it drops by a function, as its drop path does, so their keys would be swapped")
    return found, guard


def _is_close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    return a.shape == b.shape and bool((a.double() - b.double()).norm() <= tolerance * b.double().norm())


def _judge(call: BranchCall) -> Ruling:
    leaves, batch = leaves_of(list(call.inputs)), call.batch
    first = next(each for each in leaves if isinstance(each, Tensor) and is_batched(each, batch))
    # An idle drop path is refused at once. Any other error waits, since the branch's result may have another rank.
    with contextlib.suppress(Exception):
        _dropped_dtype(call, first.dim(), torch.float32)
    if unknown := next(filter(may_hide_a_batch, leaves), None):
        raise Refusal(f"it is given a {type(unknown).__name__}, which may hold a batch")
    # The subsets come first, so that a branch which keeps something is stopped before it sees NaN.
    subsets = [[batch - 1], *([[1, batch - 1]] if batch > 2 else [])]
    results = [_checked_run(call, rows)[0] for rows in subsets]
    whole, guard = _checked_run(call, list(range(batch)))
    if not all(each.isfinite().all() for found in results for each in found):
        raise Refusal(_NOT_FINITE)
    tolerance = _IN_16_BITS_OR_TF32 if guard.has_narrow_floats or call.device.type != "cpu" else _IN_FLOAT32
    for rows, found in zip(subsets, results, strict=True):
        for place, (part, full) in enumerate(zip(found, whole, strict=True)):
            if full[1:].isnan().any() or not _is_close(part, full[rows], _IN_GRADIENTS if place else tolerance):
                raise Refusal(MIXES)
    if not whole[0][1:].any():
        raise Refusal(_ALL_ZERO)
    return Ruling("", whole[0].dim(), _dropped_dtype(call, whole[0].dim(), whole[0].dtype))


@contextlib.contextmanager
def _generators_kept(device: torch.device) -> Iterator[None]:
    """Draws that no dispatch mode sees are undone. Those of Python and NumPy choose a course for the whole batch."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device]):
            yield
    finally:
        if random.getstate() != pythons or not all(map(np.array_equal, np.random.get_state(), numpys)):
            random.setstate(pythons)
            np.random.set_state(numpys)
            raise Refusal("it draws random numbers with NumPy or `random`")


def ruling_on(call: BranchCall) -> Ruling | None:
    """Returns None while torch is set to raise at a NaN in backward, or at waiting for a GPU."""
    if torch.is_anomaly_enabled():
        return None
    device, default_device = call.device, torch.get_default_device()
    autocasts = {
        kind: torch.get_autocast_dtype(kind) for kind in ("cpu", device.type) if torch.is_autocast_enabled(kind)
    }
    stream = None if device.type == "cpu" else torch.accelerator.current_stream(device.index)

    def trial() -> Ruling | None:
        ambient.running.now.is_trial = True
        try:
            with contextlib.ExitStack() as stack:
                if stream is not None:
                    torch.accelerator.set_stream(stream)
                if default_device.type != "cpu":
                    stack.enter_context(default_device)
                for kind, dtype in autocasts.items():
                    stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                stack.enter_context(_generators_kept(device))
                return _judge(call)
        except Refusal as refusal:
            return Ruling(str(refusal))
        except Exception as error:  # Code that counts on the whole batch can fail in any way.
            if "synchronizing" in str(error):
                return None
            return Ruling(f"it fails on a part of the batch, with {type(error).__name__}: {str(error)[:120]}")

    with ThreadPoolExecutor(1, "maskless-trial") as thread:
        return thread.submit(contextvars.copy_context().run, trial).result()
