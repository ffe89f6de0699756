"""Runs a branch of compiled code on the kept samples. Their count is a symbol, so that one graph serves every mask.

That graph also serves a call that must run whole: its rows are then all of the batch.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskless.torch import _convolution
from maskless.torch._batch_norms import takes_batch_statistics
from maskless.torch._internals import in_forward_mode, is_transforming
from maskless.torch._runtime import ambient
from maskless.torch._runtime.devices import has_several_gpus
from maskless.torch._runtime.keys import draw_key, in_backward, is_capturing
from maskless.torch._runtime.operation import working_dtype
from maskless.torch._runtime.schemas import LIBRARY
from maskless.torch._subsets import CAPTURED, NOT_BY_ROW, NOT_PLAIN, Subset
from maskless.torch._tracing import (
    calls_on,
    compiles_for_cuda_graphs,
    conditions_on,
    is_plain_fake,
    peeking,
    redirect_calls_on,
    unknown_length,
)

LEAST_RUN = 2  # A compiler treats a length of 1 apart, as it may be broadcast.
NESTED = "it is compiled, and lies inside a branch that is skipped"
_RACED = (
    "a checkpoint recomputes a compiled branch with another mask, as happens when several GPUs recompute at the same "
    "time. Run it eagerly, or use patch(model, skip=False), or give drop_branch a key"
)
_MOST_REMEMBERED = 1 << 14


class Permit(NamedTuple):
    """Says how one call of a compiled branch is to run."""

    place: object  # This tells the branch from others.
    may_skip: bool
    drop: Callable[[Tensor], Any] | None  # It draws a fresh mask, and is None if the mask comes from a given key.


# A judge gets the call's tensors and integers, and why it must run whole, or "". A graph holds its judge's index.
Judge = Callable[[list[Tensor], list[int], str], Permit]
_JUDGES: list[Judge] = []
# A checkpoint's second run must follow its first. This tells whether each call skipped, with any factors from a GPU.
_FIRST_RUNS = OrderedDict[object, tuple[bool, Tensor | None]]()


def enlisted(judge: Judge) -> int:
    _JUDGES.append(judge)
    return len(_JUDGES) - 1


def _obstacle_in(tensors: Sequence[Tensor]) -> str:
    is_plain = all(is_plain_fake(each) and each.device.type in ("cpu", "cuda") for each in tensors)
    if not is_plain or is_transforming() or in_forward_mode():
        return NOT_PLAIN
    return CAPTURED if any(each.is_cuda for each in tensors) and compiles_for_cuda_graphs() else ""


def obstacle_to_tracing(tensors: Sequence[Tensor]) -> str:
    """Does for code that Dynamo traces what `obstacle_to_subsets` does for an eager call."""
    if ambient.running.now.rows is not None or ambient.running.now.traced_rows is not None:
        return NESTED
    return peeking(_obstacle_in, tensors) or ("" if ambient.chooser.follows_rows() else NOT_BY_ROW)


def _call_stamp(factors: Tensor) -> Tensor:
    """Returns a number that only a checkpoint's second run gets again. In `keyed`, each draw leaves a new seed."""
    number = hash(torch.initial_seed() if ambient.chooser.is_keying() else draw_key(None, factors, plain=True))
    return torch.tensor(number, device="cpu")


def _captured_factors(permit: Permit, factors: Tensor, device: torch.device) -> Tensor:
    """A replay would repeat a mask that the host has drawn, and could copy nothing from the host."""
    if permit.drop is not None:
        return permit.drop(torch.ones_like(factors, device=device))
    return torch.stack([factors.new_full((), each, device=device) for each in factors.flatten().tolist()])


def _kept_rows(
    factors: Tensor, stamp: Tensor, device: torch.device, judge: int, tensors: list[Tensor], numbers: list[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the rows on the host and on the device, and there each sample's place among them or -1, and factor."""
    is_captured, batch = device.type == "cuda" and is_capturing(), len(factors)
    permit = _JUDGES[judge](tensors, numbers, CAPTURED if is_captured else "")
    call = permit.place, device, int(stamp), hash(tuple(factors.flatten().tolist()))
    if not (in_backward() and call in _FIRST_RUNS):
        if in_backward() and permit.drop is not None and has_several_gpus():
            raise RuntimeError(_RACED)
        _FIRST_RUNS[call] = permit.may_skip, _captured_factors(permit, factors, device) if is_captured else None
        _FIRST_RUNS.move_to_end(call)
        if len(_FIRST_RUNS) > _MOST_REMEMBERED:
            _FIRST_RUNS.popitem(last=False)
    skips, captured = _FIRST_RUNS[call]
    if captured is not None:
        on_host, rows, places = (torch.arange(batch, device=each) for each in ("cpu", device, device))
        return on_host, rows, places, captured.reshape(factors.shape).clone()
    chosen = Subset.chosen_by(factors, device, LEAST_RUN).rows if skips else np.arange(batch)
    inverse = np.full(batch, -1)
    inverse[chosen] = np.arange(len(chosen))
    on_host = torch.tensor(chosen, device="cpu")
    to_device = functools.partial(Tensor.to, device=device, non_blocking=True, copy=True)
    return on_host, to_device(on_host), to_device(torch.tensor(inverse, device="cpu")), to_device(factors)


def _empty_kept_rows(factors: Tensor, stamp: Tensor, device: torch.device, *rest: object) -> tuple[Tensor, ...]:
    count = unknown_length(LEAST_RUN, batch := factors.shape[0])
    indices = stamp.new_empty(count), stamp.new_empty(count, device=device), stamp.new_empty(batch, device=device)
    return *indices, factors.new_empty(factors.shape, device=device)


LIBRARY.define(
    "call_stamp(Tensor factors) -> Tensor", tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe)
)
LIBRARY.impl("call_stamp", _call_stamp, "CompositeExplicitAutograd")
torch.library.register_fake("maskless::call_stamp", lambda x: x.new_empty((), dtype=torch.int64), lib=LIBRARY)
LIBRARY.define(
    "kept_rows(Tensor factors, Tensor stamp, Device device, int judge, Tensor[] tensors, SymInt[] numbers) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout),
)
LIBRARY.impl("kept_rows", _kept_rows, "CompositeExplicitAutograd")
torch.library.register_fake("maskless::kept_rows", _empty_kept_rows, lib=LIBRARY)


def _picked(x: Tensor, index: Tensor) -> Tensor:
    """Returns these samples of `x`, and 0 where the index is -1."""
    return torch.where((index >= 0).view(-1, *(1,) * (x.dim() - 1)), x[index.clamp(min=0)], 0)


class _Taking(torch.autograd.Function):
    """Both directions only read by index, which a compiler fuses. Autograd's own would add into zeros atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x[rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _picked(grad, *ctx.saved_tensors), None, None


class _Spreading(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, rows: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return _picked(y, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad[ctx.saved_tensors[0]], None, None


def _prepare_graph(count: int) -> None:
    if conditions := conditions_on(count):
        raise ValueError(f"it fixes the count of samples, with {conditions[0]}")
    if any(map(takes_batch_statistics, calls_on(count))):
        raise ValueError("it has a batch norm, which mixes samples in training")
    redirect_calls_on(count, _convolution.stand_in_for)


class TracedSubset:
    """Holds the samples that a compiled branch is run on."""

    def __init__(
        self, factors: Tensor, device: torch.device, judge: int, tensors: Sequence[Tensor], numbers: Sequence[int]
    ) -> None:
        stamp, shown = torch.ops.maskless.call_stamp(factors), [each.detach() for each in tensors]
        found = torch.ops.maskless.kept_rows(factors, stamp, device, judge, shown, numbers)
        self.on_host, self.rows, self.places, self.factors = found
        self.count = self.rows.shape[0]

    def of(self, x: Tensor) -> Tensor:
        return _Taking.apply(x, self.rows, self.places) if x.requires_grad else x[self.rows]

    def run(self, function: Callable[..., Tensor], *args: object) -> Tensor:
        return ambient.run_with("traced_rows", (self.on_host, self.places.shape[0]), function, *args)

    def dropped(self, y: Tensor) -> Tensor:
        """Returns the drop path's result for the whole batch, given the branch's for these samples."""
        spread = _Spreading.apply(y, self.rows, self.places).to(working_dtype(y.dtype))
        peeking(_prepare_graph, self.count)
        return (torch.where(self.factors != 0, spread, 0) * self.factors.to(spread.dtype)).to(y.dtype)
