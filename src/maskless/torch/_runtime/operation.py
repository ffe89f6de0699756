"""Says what an operation must define in order to get autograd, registration and transforms."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from maskless._core.layout import tuple_getter
from maskless._core.mask import Draw
from maskless._ops.checks import check_shapes
from maskless.torch._runtime.checks import check_axes, check_operand, check_tensor
from maskless.torch._runtime.launch import Run

Drop = Callable[..., Tensor]
Tensors = Sequence[Any]  # Each entry is a Tensor or None.
Wanted = Sequence[torch.dtype | None]  # It holds the dtype of each input's gradient, or None if none is needed.


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def promoted(first: Tensor, *others: Tensor | None) -> torch.dtype:
    dtype = first.dtype
    for other in others:
        if other is not None and other.dtype is not dtype:
            dtype = torch.promote_types(dtype, other.dtype)
    return dtype


@dataclass
class Operation:
    """A subclass's fields are its options, which become its operators' arguments."""

    name: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]]
    signature: ClassVar[type | None] = None  # Its roles give the inputs' shapes, if nobody has checked them.
    saved: ClassVar[tuple[str, ...]] = ()  # Backward may need these inputs and outputs.
    outputs: ClassVar[tuple[str, ...]] = ("out",)  # There are one or two.
    passes_gradient_to: ClassVar[str] = ""  # This input's gradient is the output's own.
    inner_axes: ClassVar[int] = 0  # The key cannot change along this many last axes. With any, rows must be whole.
    parameters: ClassVar[tuple[str, ...]] = ()  # These inputs are the same along all leading axes.
    may_save_factors: ClassVar[bool] = False  # It only drops, and nobody was promised that it saves nothing.

    def options(self) -> list[object]:
        names: Sequence[str] = self.__match_args__
        return [getattr(self, name) for name in names]

    def check(self, inputs: Tensors) -> None:
        """Raise if the inputs do not go together. This may look only at their types and layouts."""
        if self.signature is not None:
            check_tensor(self.inputs[0], inputs[0])
            given = {name: each for name, each in zip(self.inputs, inputs, strict=True) if each is not None}
            for name, each in given.items():
                check_operand(name, each, inputs[0])
            check_shapes(self.signature, given, tuple(inputs[0].shape), {})
            check_axes(self.inputs[0], inputs[0], self.inner_axes)

    def spared(self, needed: Wanted) -> tuple[str, ...]:
        """Name those of `saved` that backward can do without, when only these inputs need gradients."""
        return ()

    def saver(self, needed: Wanted) -> Callable[[Tensors], tuple[Tensor | None, ...]]:
        """Make the function that picks what to save from the inputs, followed by the outputs and a None."""
        names, spared = (*self.inputs, *self.outputs), self.spared(needed)
        return tuple_getter(operator.itemgetter, [-1 if each in spared else names.index(each) for each in self.saved])

    def forward(self, run: Run, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def backward(self, run: Run, draw: Draw, wanted: Wanted, saved: Tensors, grads: Tensors) -> Tensors:
        """Returns a gradient for each input. Those that are not wanted are ignored."""
        raise NotImplementedError

    def composed(self, drop: Drop, draw: Draw, inputs: Tensors) -> tuple[Tensor, ...]:
        """Computes forward from standard operations, with `drop(t)` for dropout. Higher derivatives come from this."""
        raise NotImplementedError

    def equivalent_inputs(self, drop: Drop, saved: Tensors, grads: Tensors) -> Tensors:
        """Give inputs at which `composed` has the derivatives that it has at the real ones."""
        # An operation is linear in what it does not save, so zeros will do for that.
        dy, known = grads[0], dict(zip(self.saved, saved, strict=True))
        zeros = {name: dy.new_zeros(dy.shape[-1:]) for name in self.parameters if name not in known}
        first = known[self.inputs[0]] if self.inputs[0] in known else torch.zeros_like(dy)
        return first, *map((known | zeros).get, self.inputs[1:])

    def dropped_shape(self, inputs: Tensors) -> Sequence[int]:
        return inputs[0].shape

    def can_split(self, inputs: Tensors, axis: int, pieces: int) -> bool:
        """Tells whether devices can each take a part of the first input along this axis, counted from the end."""
        return axis != -1 or not self.inner_axes

    def follows(self, name: str, axis: int) -> bool:
        """Tells whether this input lines up with the first on this axis, as in broadcasting."""
        return True
