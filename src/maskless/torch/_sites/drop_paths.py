"""Recognises a drop path by a trial in which we see each operator and choose each random number.

It must draw once, a number for each sample; make factors of those, one by one; and only multiply its input by them.
"""

import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from maskless.torch._code.references import is_library
from maskless.torch._probe.findings import remembered
from maskless.torch._probe.watching import Call, Marks, TrialWatcher
from maskless.torch._sites.trials import (
    MOST_STEPS,
    Subject,
    Values,
    callable_with,
    is_worth_trying,
    made_up,
    plain_values,
    tried,
    values_in_training,
)

_ENDS = (1e-6, 1 - 1e-6)  # These are the least and the greatest uniform numbers that a trial hands out.
_MARGIN = 1e-4  # A trial looks this far to each side of a threshold, where a rate that is nearly right would show.
_LONG_AXIS = 67
_TYPICAL_VALUES: dict[tuple[Subject, Values], Values] = {}


class DropPathForm(NamedTuple):
    """Describes how a drop path treats its input."""

    p: float
    scales: bool
    by_sample: bool  # If this is false, one decision holds for the whole batch.
    dtype: torch.dtype  # This is the dtype of its result.


class _Script(TrialWatcher):
    """Hands out the given uniform numbers, and raises at anything that a drop path would not do."""

    def __init__(self, x: Tensor, uniform: Sequence[float]) -> None:
        super().__init__()
        self.uniform, self.drawn, self.steps = uniform, 0, iter(range(MOST_STEPS))
        self.contents = Marks[str]({x.untyped_storage(): "data"})

    def _draw(self, name: str, arguments: dict[str, Any]) -> Tensor:
        like = arguments["self"] if "self" in arguments else torch.empty(arguments["size"], dtype=arguments["dtype"])
        out = like if name.endswith("_") else torch.empty_like(like, dtype=arguments.get("dtype"))
        bounds = arguments.get("from", 0), arguments.get("to", 1)
        if self.drawn or out.shape[:1].numel() != out.numel() or bounds != (0, 1):
            raise ValueError("it draws more than one uniform number for each sample")
        self.drawn = out.numel()
        uniform = torch.tensor(self.uniform[: out.numel()], dtype=torch.float64).view(out.shape)
        self.contents.put(out, "random")
        return out.copy_(uniform < arguments.get("p", like) if name.startswith("bernoulli") else uniform)

    def run(self, call: Call) -> object:
        next(self.steps)
        name, func = call.name.rstrip("_"), call.func
        if name in ("rand", "rand_like", "uniform", "bernoulli"):
            return self._draw(call.name, call.arguments)
        read = min(filter(None, map(self.contents.of, call.read())), default="")  # Data outweighs random numbers.
        is_allowed = name in ("mul", "div") if read == "data" else not read or torch.Tag.pointwise in func.tags
        if not (is_allowed or func.is_view or name == "_to_copy") or torch.Tag.nondeterministic_seeded in func.tags:
            raise ValueError(f"it calls {name}")
        out = call.run()
        if read:
            self.contents.put(out, read)
        return out


def _run(call: Callable[[Tensor], Tensor], x: Tensor, uniform: Sequence[float]) -> tuple[Tensor, int]:
    with _Script(x, uniform) as script:
        return call(x), script.drawn


def _factors(
    call: Callable[[Tensor], Tensor], inner: Sequence[int], uniform: Sequence[float]
) -> tuple[np.ndarray, bool]:
    """Returns what a sample is multiplied by for each of these numbers, and whether each sample drew its own."""
    x = made_up(len(uniform), *inner).requires_grad_(torch.is_grad_enabled())
    out, drawn = _run(call, x, uniform)
    if drawn == 1 and len(uniform) > 1:
        return np.concatenate([_factors(call, inner, [each])[0] for each in uniform]), False
    # At a rate of 1, some divide 0 by 0.
    factors = (out / x).detach().nan_to_num(0).reshape(len(x), -1).numpy()
    is_unchanged = x.equal(made_up(*x.shape)) and (out.shape, out.requires_grad) == (x.shape, x.requires_grad)
    if drawn != len(x) or not is_unchanged or not np.allclose(factors, factors[:, :1], rtol=1e-5):
        raise ValueError("it does more than multiply each sample")
    return factors[:, 0], True


@remembered
def _result_dtype(subject: Subject, values: Values, rank: int, dtype: torch.dtype) -> torch.dtype | None:
    """Returns the result's dtype if it acts alike on any shape, with gradients and without. No rate changes this."""

    def trial() -> torch.dtype | None:
        call, small = callable_with(subject, values), (2,) * (rank - 1)
        shapes = [(*small[:axis], _LONG_AXIS, *small[axis + 1 :])[: rank - 1] for axis in range(rank)]
        found = [_factors(call, shape, _ENDS)[0] for shape in shapes]
        with torch.no_grad():
            found.append(np.concatenate([_factors(call, (1,) * (rank - 1), [each])[0] for each in _ENDS]))
        is_alike = all(np.allclose(each, found[0]) for each in found)
        return _run(call, made_up(2, *small).to(dtype), _ENDS)[0].dtype if is_alike else None

    return tried(trial)


@remembered
def drop_path_form(subject: Subject, values: Values, rank: int, dtype: torch.dtype) -> DropPathForm | None:
    """Returns the form if, with these values, the code is a drop path whose rate is one of them or 1 minus one."""
    given = [float(value) for _, value in values if isinstance(value, float | int) and not isinstance(value, bool)]
    rates = [rate for value in given for rate in (value, 1 - value) if 0 < rate <= 1]
    beside_thresholds = [each + side for rate in rates for each in (rate, 1 - rate) for side in (-_MARGIN, _MARGIN)]
    points = np.array([*_ENDS, *beside_thresholds]).clip(*_ENDS)
    found = tried(lambda: _factors(callable_with(subject, values), (2,) * (rank - 1), list(points))) if rates else None
    if found is None:
        return None
    factors, by_sample = found
    for p in rates:
        scale = 1 / (1 - p) if p < 1 else 1.0
        scales = bool(abs(factors.max() - scale) <= abs(factors.max() - 1))
        expected = [kept * (scale if scales else 1) for kept in (points >= p, points < 1 - p)]
        if any(np.allclose(factors, each, rtol=1e-5) for each in expected):
            # The first rate that is seen serves for the trials of shapes, so that a schedule costs one trial a step.
            others = tuple(each for each in values if type(each[1]) is not float)
            result = _result_dtype(subject, _TYPICAL_VALUES.setdefault((subject, others), values), rank, dtype)
            return None if result is None else DropPathForm(p, scales, by_sample, result)
    return None


def _is_one_at_some_rate(subject: Subject, values: Values) -> bool:
    """A rate of 0 shows nothing, so each value that may be the rate is also tried at another."""
    places = [name for name, value in values if value is None or type(value) in (float, int)]
    changed = [tuple((name, 0.25 if name == place else value) for name, value in values) for place in places]
    is_idle = any(value is None or (type(value) in (float, int) and value in (0, 1)) for _, value in values)
    choices = changed if subject.cls is None else [values, *(changed if is_idle else ())]
    return any(drop_path_form(subject, each, rank, torch.float32) for each in choices for rank in (3, 4, 2, 5))


def is_drop_path_forward(subject: Subject, module: nn.Module) -> bool:
    """Tells whether this `forward` is a drop path in training, with the module's attributes as they are."""
    values = values_in_training(subject, module)
    return values is not None and subject.function.__code__.co_argcount == 2 and _is_one_at_some_rate(subject, values)


@remembered
def is_drop_path_function(function: FunctionType) -> bool:
    """Tells whether it is a drop path when one argument after the tensor is a rate, and its flags are true."""
    subject, code = Subject(function), function.__code__
    if code.co_argcount + code.co_kwonlyargcount < 2 or is_library(function) or not is_worth_trying(subject):
        return False
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())[1:]
    # A 1 serves as a true flag, and is also tried as the rate.
    values = plain_values(
        (each.name, 1 if each.default in (each.empty, False) else each.default) for each in parameters
    )
    return values is not None and _is_one_at_some_rate(subject, values)
