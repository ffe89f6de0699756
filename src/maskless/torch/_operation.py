"""What an operation must define in order to get autograd, registration and transforms."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskless._cpu.pages import FRESH_BYTES, advise_huge
from maskless._mask import Draw

Run = Callable[..., None]  # `_ops.run`, or `skip`
Drop = Callable[..., Tensor]
Tensors = Sequence[Any]  # each a Tensor or None
Wanted = Sequence[torch.dtype | None]  # for each input, its gradient's dtype, or None if none is needed


class Call(NamedTuple):
    """An operation's arguments other than tensors."""

    draw: Draw
    variant: str = ""
    numbers: Sequence[float] = ()


def skip(*arguments: Any, **keywords: Any) -> None:
    """Takes the place of the kernels when tensors have only shapes."""


def new_like(like: Tensor, dtype: torch.dtype, run: Run, contiguous: bool = False) -> Tensor:
    if contiguous:
        tensor = torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)
    else:
        tensor = torch.empty_like(like) if dtype is like.dtype else torch.empty_like(like, dtype=dtype)
    if run is not skip and tensor.nbytes >= FRESH_BYTES and tensor.is_cpu:
        advise_huge(tensor.data_ptr(), tensor.nbytes)
    return tensor


def new_row(like: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    return None if dtype is None else like.new_empty(like.shape[-1:], dtype=dtype)


def promoted(first: Tensor, *others: Tensor | None) -> torch.dtype:
    dtype = first.dtype
    for other in others:
        if other is not None and other.dtype is not dtype:
            dtype = torch.promote_types(dtype, other.dtype)
    return dtype


def plus(tensor: Tensor, other: Tensor | None) -> Tensor:
    return tensor if other is None else tensor + other


class Operation:
    name: str
    inputs: tuple[str, ...]
    saved: tuple[str, ...] = ()  # the inputs and outputs that backward needs
    outputs: tuple[str, ...] = ("out",)
    passes_gradient_to = ""  # an input whose gradient is the output's own
    reduces_rows = False  # whether the last axis must be whole on each device

    def forward(self, run: Run, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def backward(self, run: Run, call: Call, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        """One entry per input. Those that are not wanted are ignored."""
        raise NotImplementedError

    def composed(self, drop: Drop, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        """The same from standard operations, with `drop(t)` for dropout. Higher derivatives come from this."""
        raise NotImplementedError

    def stand_ins(self, saved: Tensors, grads: Tensors, wanted: Wanted) -> Tensors:
        """Inputs at which `composed` has the derivatives that it has at the real ones."""
        return saved

    def dropped_shape(self, inputs: Tensors) -> Sequence[int]:
        return inputs[0].shape

    def can_split(self, inputs: Tensors, axis: int, pieces: int) -> bool:
        """Whether devices can each take a part of the first input along this axis, counted from the end."""
        return axis != -1 or not self.reduces_rows

    def follows(self, name: str, axis: int) -> bool:
        """Whether this input lines up with the first on this axis, as in broadcasting."""
        return True

    def to_save(self, inputs: Tensors, outputs: Tensors) -> list[Any]:
        names, tensors = self.inputs + self.outputs, (*inputs, *outputs)
        return [tensors[names.index(name)] for name in self.saved]
