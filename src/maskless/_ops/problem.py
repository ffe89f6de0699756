"""Defines what the plan hands to a back end, once the buffers have been checked."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from maskless._core.layout import FLOATS, Axis, Buffer, Layout
from maskless._core.mask import Draw, Ints
from maskless._ops.signature import Form, New, Role, bits


@dataclass(frozen=True, eq=False)
class Host:
    """Holds what a front end hands down of its framework. Without threads of its own, it gets our pool."""

    thread_count: Callable[[], int] | None = None
    openmp_library: str | None = None  # The framework's threads are found through this library.
    allocate: Callable[[New, Ints, Any], Any] | None = None  # It takes the request, the shape and the first operand.


@dataclass(frozen=True)
class Problem:
    form: Form
    shape: Ints
    layouts: dict[str, Layout]  # These are in the order of the launch's arguments.
    index_steps: Ints
    drawn: bool
    host: Host
    key_steps: Ints  # These step through a table of keys, in words.
    key_width: int  # An entry of that table has this many words. Without a table it is 0.

    @property
    def operands(self) -> Any:
        """Returns the signature, filled with layouts."""
        return self.form.fill(self.layouts)

    @functools.cached_property
    def roles(self) -> dict[str, Role]:
        return {name: self.form.signature.ROLES[name] for name in self.layouts}

    @property
    def is_double(self) -> bool:
        return any(self.layouts[name].dtype == "float64" for name, role in self.roles.items() if role.dtypes is FLOATS)

    @property
    def is_indexed(self) -> bool:
        return self.drawn or any(role.shape is bits and not role.is_written for role in self.roles.values())

    @property
    def mask_steps(self) -> Ints:
        """Returns the mask index's steps, or zeros if the kernel needs no index, so that it keeps no loops apart."""
        return self.index_steps if self.is_indexed else (0,) * len(self.shape)

    @property
    def position_steps(self) -> Ints:
        """Returns the steps that count the queries of a causal softmax."""
        causal = getattr(self.operands, "causal", False)
        return tuple(int(causal and axis == -2) for axis in range(-len(self.shape), 0))

    @property
    def leader(self) -> str:
        """Names the output whose order in memory the kernel follows."""
        return next(name for name, role in self.roles.items() if role.is_written)

    def in_memory_order(self, axes: Sequence[Axis]) -> list[Axis]:
        """Sort one entry per axis from the leader's largest stride to its smallest."""
        strides = self.strides(self.leader)
        return [axes[axis] for axis in sorted(range(len(axes)), key=lambda axis: -abs(strides[axis]))]

    def strides(self, name: str) -> Ints:
        """Returns an operand's byte strides, broadcast to the problem's shape. A packed mask, read by index, gets 0."""
        layout = self.layouts[name]
        if self.roles[name].shape is bits:
            return (0,) * len(self.shape)
        own = tuple(stride if size > 1 else 0 for size, stride in zip(layout.shape, layout.strides, strict=True))
        return (0,) * (len(self.shape) - len(own)) + own


Launch = Callable[[Sequence[Buffer], list[int], Any], None]  # It runs a kernel on operands, their addresses and a key.
# A binder makes a launch from the draw, whose key it ignores, the first mask index, and the signature's numbers.
Binder = Callable[[Draw, int, Sequence[float]], Launch]
