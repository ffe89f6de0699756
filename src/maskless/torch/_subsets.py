"""Takes the kept samples out of a batch, and adds what was computed from them back in."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from maskless.torch._internals import in_forward_mode, is_real, may_be_checkpointed
from maskless.torch._runtime import ambient
from maskless.torch._runtime.devices import has_several_gpus
from maskless.torch._runtime.keys import in_backward, is_capturing

_Result = TypeVar("_Result")
GPU_BATCH_SIZES = 8  # Each new batch size can cost a search by cuDNN, and blocks of a new size in the allocator.
# With fewer elements than this in a sample, a call for each run of samples takes longer than a second pass.
_LEAST_FOR_RUNS = 1 << 13
# A branch is skipped if its dropped samples hold this many elements on average. The host's part takes about 0.4 ms, and
# an element 15 to 80 ns on a CPU. The figure for a GPU is an estimate.
LEAST_SPARED, LEAST_SPARED_ON_A_GPU = 1 << 15, 1 << 21
LEAST_RATE = 0.05  # Below this, the trials of the first 200 steps cost more than those steps save.
TOO_SMALL = "it drops too little for skipping to gain"
CAPTURED = "a CUDA graph is captured, which needs fixed shapes"
NOT_PLAIN = "it is exported or transformed, or its tensors are not plain ones on a CPU or a GPU"
NOT_BY_ROW = "keyed has ids that are not one for each index of axis 0"


def is_too_small(elements: int, batch: int, rate: float, device: torch.device, least_run: int = 1) -> bool:
    """Tells whether skipping would save less than it costs. A branch always runs on `least_run` samples."""
    least = LEAST_SPARED if device.type == "cpu" else LEAST_SPARED_ON_A_GPU
    too_few = elements * round(rate * 100) < least * 100 or elements * (batch - least_run) < least * batch
    return batch <= least_run or rate < LEAST_RATE or too_few


def obstacle_to_subsets(tensors: Sequence[Tensor]) -> str:
    """Says why an eager call may not depend on the mask in its shapes, or returns "" if it may."""
    if not is_real(tensors) or in_forward_mode() or ambient.running.now.is_trial:
        return NOT_PLAIN
    if any(each.is_cuda for each in tensors) and is_capturing():
        return CAPTURED
    return "" if ambient.chooser.follows_rows() else NOT_BY_ROW


def unit_factors(batch: int, rank: int, dtype: torch.dtype) -> Tensor:
    """Returns ones, of which a drop path makes its factors. They are on the CPU, so that the host need not wait."""
    return torch.ones(batch, *(1,) * (rank - 1), dtype=torch.promote_types(dtype, torch.float32), device="cpu")


def _memory_order(x: Tensor) -> list[int]:
    return sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True)


class Subset:
    """Holds the samples that a branch is run on. First come the kept ones, and then dropped ones that only fill up."""

    def __init__(self, batch: int, rows: np.ndarray, kept: int, scale: float) -> None:
        self.batch, self.rows, self.kept, self.scale = batch, rows, kept, scale
        self.is_everything = kept == batch
        self._indices: dict[torch.device, Tensor] = {}

    @classmethod
    def chosen_by(cls, factors: Tensor, device: torch.device, least: int = 1) -> "Subset":
        """At least one sample is run, since DDP and FSDP wait for the gradient of every parameter."""
        values = np.array(factors.flatten().tolist())
        batch, kept = len(values), int(np.count_nonzero(values))
        step = 1 if device.type == "cpu" else math.ceil(batch / GPU_BATCH_SIZES)
        size = math.ceil(max(kept, least) / step) * step
        return cls(batch, np.argsort(values == 0, kind="stable")[:size], kept, float(values.max()))

    @classmethod
    def drawn_by(cls, drop: Callable[[Tensor], Tensor], x: Tensor, rank: int, dtype: torch.dtype) -> "Subset":
        """With several GPUs, only a GPU's own generator can repeat a checkpoint's mask, so the host waits for it."""
        ones = unit_factors(len(x), rank, dtype)
        if x.is_cuda and (may_be_checkpointed() or in_backward()) and has_several_gpus():
            ones = ones.to(x.device)
        return cls.chosen_by(drop(ones), x.device)

    def index(self, device: torch.device) -> Tensor:
        if device not in self._indices:
            self._indices[device] = torch.from_numpy(self.rows).to(device, non_blocking=True)
        return self._indices[device]

    def of(self, x: Tensor) -> Tensor:
        """Returns these samples of `x`. Their other axes keep their order in memory, so channels-last stays so."""
        if self.is_everything:
            return x
        order = [0, *(axis for axis in _memory_order(x) if axis)]
        if order == sorted(order):
            return x.index_select(0, self.index(x.device))
        return x.permute(order).index_select(0, self.index(x.device)).permute(np.argsort(order).tolist())

    def run(self, function: Callable[..., _Result], *args: object) -> _Result:
        """Calls the function on a subset's tensors. Keyed dropout inside it then gets the ids of these samples."""
        if self.is_everything:
            return function(*args)
        outer = ambient.running.now.rows
        if outer is not None and len(outer.rows) == self.batch:
            rows = ambient.KeptRows(outer.batch, outer.rows[self.rows], {})
        else:
            rows = ambient.KeptRows(self.batch, self.rows, {})
        return ambient.run_with("rows", rows, function, *args)

    def runs(self) -> Iterator[tuple[slice, slice | None]]:
        """Yields each run of neighbours in the batch, with its place in the subset, or with None if it is dropped."""
        kept, start, taken = set(self.rows[: self.kept].tolist()), 0, 0
        for is_kept, run in itertools.groupby(range(self.batch), kept.__contains__):
            length = len(list(run))
            yield slice(start, start + length), slice(taken, taken + length) if is_kept else None
            start, taken = start + length, taken + length * is_kept


class _AddBack(torch.autograd.Function):
    """Unlike `index_add`, this saves nothing."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, residual: Tensor | None, subset: Subset, order: list[int]) -> Tensor:
        ctx.subset = subset
        dtype = y.dtype if residual is None else torch.promote_types(y.dtype, residual.dtype)
        out = torch.empty_permuted((subset.batch, *y.shape[1:]), order, dtype=dtype, device=y.device)
        if residual is None:
            residual = y.new_zeros(()).expand(out.shape)
        if not subset.is_everything and not (y.is_cpu and y[0].numel() >= _LEAST_FOR_RUNS):
            index = subset.index(y.device)[: subset.kept]
            return out.copy_(residual).index_add_(0, index, y[: subset.kept].to(dtype), alpha=subset.scale)
        for in_batch, in_subset in subset.runs():
            if in_subset is None:
                out[in_batch].copy_(residual[in_batch])
            else:
                torch.add(residual[in_batch], y[in_subset], alpha=subset.scale, out=out[in_batch])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        subset, dy = ctx.subset, None
        if ctx.needs_input_grad[0]:
            dy = grad * subset.scale if subset.is_everything else subset.of(grad).mul_(subset.scale)
            if subset.kept < len(dy):
                dy[subset.kept :] = 0
        return dy, grad if ctx.needs_input_grad[1] else None, None, None


class Computed(NamedTuple):
    """Stands for the result of a drop path, of which only the subset `y` has been computed, and not yet scaled."""

    y: Tensor
    subset: Subset

    def whole(self) -> Tensor:
        return _AddBack.apply(self.y, None, self.subset, _memory_order(self.y))

    def plus(self, other: Any, is_first: bool) -> Any:
        """Adds a value to the result. As in torch, the sum is laid out in memory like its first term."""
        y, shape = self.y, (self.subset.batch, *self.y.shape[1:])
        is_usual = isinstance(other, Tensor) and is_real((other, y)) and other.is_floating_point()
        if is_usual and other.shape == shape and other.device == y.device:
            return _AddBack.apply(y, other, self.subset, _memory_order(y if is_first or 0 in other.stride() else other))
        return self.whole() + other if is_first else other + self.whole()
