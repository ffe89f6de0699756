"""Stand-ins for drop paths that are written by hand. A call runs ours only where a trial showed no difference."""

import functools
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from maskless.torch._functional import dropout
from maskless.torch._internals import runs_while_tracing
from maskless.torch._sites.probing import Settings, Subject, attributes_read_by, drop_path_form, settings_of, values_in
from maskless.torch._stand_ins import drops, has_own_functions

# It takes the input and the other values, and gives None where the call is left to the original.
Attempt = Callable[[Any, Iterable[tuple[str | int, Any]]], Tensor | None]


def _attempt_for(subject: Subject) -> Attempt:
    @runs_while_tracing
    def form_of(settings: Settings, rank: int, dtype: torch.dtype) -> tuple[Any, ...]:
        return tuple(drop_path_form(subject, settings, rank, dtype) or ())

    def attempt(x: Any, values: Iterable[tuple[str | int, Any]]) -> Tensor | None:
        settings, value = settings_of(values)
        if settings is None or not isinstance(x, Tensor) or has_own_functions(x) or not x.dim():
            return None
        if not (form := form_of(settings, x.dim(), x.dtype)):
            return None
        has_keep_rate, scales, by_sample, dtype = form
        p = 1 - value if has_keep_rate else value
        if not drops(x, p):
            return None
        shared_axes = tuple(range(1 if by_sample else 0, x.dim()))
        out = dropout(x, p, shared_axes=shared_axes, mode="upscale_in_train" if scales else "downscale_in_infer")
        return out if dtype is x.dtype else out.to(dtype)

    return attempt


def function_stand_in(function: FunctionType) -> Callable[..., Any]:
    attempt = _attempt_for(Subject(function))

    @functools.wraps(function)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        out = attempt(args[0], [*enumerate(args[1:]), *kwargs.items()]) if args else None
        return function(*args, **kwargs) if out is None else out

    return stand_in


def forward_stand_in(subject: Subject, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    attempt, names = _attempt_for(subject), attributes_read_by(subject)

    @functools.wraps(subject.function)
    def stand_in(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = (*args, *kwargs.values())
        may_drop = len(inputs) == 1 and (self.training or "training" not in names)
        out = attempt(inputs[0], values_in(self, names)) if may_drop else None
        return otherwise(self, *args, **kwargs) if out is None else out

    return stand_in
