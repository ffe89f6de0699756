"""Makes stand-ins for drop paths that are written by hand. A call runs ours only where a trial showed no difference."""

import functools
from collections.abc import Callable, Iterable
from types import FunctionType

import torch
from torch import Tensor, nn

from maskless.torch._functional import dropout
from maskless.torch._internals import is_exporting
from maskless.torch._runtime import ambient, devices
from maskless.torch._sites.drop_paths import drop_path_form
from maskless.torch._sites.trials import Subject, Values, attributes_read_by, plain_values, values_in
from maskless.torch._stand_ins import drops, has_own_functions
from maskless.torch._tracing import peeking


def _is_left_to_original(x: object) -> bool:
    """Ours adds a tenth to a small ViT's step: a compiler cannot fuse it, and eagerly it runs more Python."""
    if torch.compiler.is_dynamo_compiling():
        is_small = isinstance(x, Tensor) and x.numel() < devices.LEAST_IN_A_COMPILED_PATH and not is_exporting()
    else:
        is_small = ambient.running.now.is_in_small_branch
    return is_small and ambient.running.now.rate is None and not ambient.chooser.is_keying()


def _attempt_for(subject: Subject) -> Callable[[object, Iterable[tuple[str | int, object]]], Tensor | None]:
    """Makes a function of the input and the other values that drops, or returns None to leave that to the original."""

    def form_of(values: Values, rank: int, dtype: torch.dtype) -> tuple[float, bool, bool, torch.dtype] | None:
        form = drop_path_form(subject, values, rank, dtype)
        return form and (form.p, form.scales, form.by_sample, form.dtype)

    def attempt(x: object, given: Iterable[tuple[str | int, object]]) -> Tensor | None:
        values = plain_values(given)
        if values is None or not isinstance(x, Tensor) or has_own_functions(x) or not x.dim():
            return None
        question = values, x.dim(), x.dtype  # Where layers with other rates share code, Dynamo makes a rate symbolic.
        form = peeking(form_of, *question) if torch.compiler.is_dynamo_compiling() else form_of(*question)
        if form is None or not drops(x, p := 1.0 * form[0]):  # Dynamo cannot tell the type of the bare number.
            return None
        _, scales, by_sample, dtype = form
        shared_axes = tuple(range(1 if by_sample else 0, x.dim()))
        out = dropout(x, p, shared_axes=shared_axes, mode="upscale_in_train" if scales else "downscale_in_infer")
        return out if dtype is x.dtype else out.to(dtype)

    return attempt


def function_stand_in(function: FunctionType) -> Callable[..., object]:
    attempt, first = _attempt_for(Subject(function)), function.__code__.co_varnames[0]

    @functools.wraps(function)
    def stand_in(*args: object, **kwargs: object) -> object:
        x = args[0] if args else kwargs.get(first)
        if _is_left_to_original(x):
            return function(*args, **kwargs)
        others: list[tuple[str | int, object]] = [*enumerate(args[1:])]
        others += [(name, value) for name, value in kwargs.items() if name != first]
        out = attempt(x, others)
        return function(*args, **kwargs) if out is None else out

    return stand_in


def forward_stand_in(subject: Subject, otherwise: Callable[..., object]) -> Callable[..., object]:
    attempt, names = _attempt_for(subject), attributes_read_by(subject)

    @functools.wraps(subject.function)
    def stand_in(self: nn.Module, *args: object, **kwargs: object) -> object:
        inputs = (*args, *kwargs.values())
        may_drop = len(inputs) == 1 and (self.training or "training" not in names)
        if may_drop and _is_left_to_original(inputs[0]):
            return subject.function(self, *args, **kwargs)
        out = attempt(inputs[0], values_in(self, names)) if may_drop else None
        return otherwise(self, *args, **kwargs) if out is None else out

    return stand_in
