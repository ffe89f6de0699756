"""Recognises dropout that is written by hand, by running it on made-up input.

Only code that draws random numbers and can do nothing but compute is tried. It runs on a bare twin of its module, on
a thread of its own and with a generator of its own, so that neither the model nor the process notices.
"""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskless._core import loading
from maskless.torch._code import bytecode
from maskless.torch._code.members import methods_of, properties_of, reached_from_forward
from maskless.torch._code.references import is_library, resolve, with_helpers
from maskless.torch._sites.catalogue import ONE_NUMBER, draws_in, is_random, kind_by_name, torch_name

_Result = TypeVar("_Result")
Settings = tuple[tuple[str | int, Any], ...]  # a module's attributes, or a function's arguments after the tensor
RATE, COMPLEMENT = "<rate>", "<1 - rate>"  # in settings, these take the place of the first float and of 1 minus it
_RATES = (0.05, 0.4, 0.9)
_SAMPLES, _BATCHES, _SIGMAS = 1 << 15, 1000, 5
_BATCH = 1 << 12  # twice the elements of a trial's input. Torch would wake its threads for more
_PURE_MODULES = ("torch", "math", "builtins", "typing", "types", "collections")
_WITH_EFFECTS = {"print", "open", "input", "exec", "eval", "setattr", "save", "seed", "manual_seed", "set_rng_state"}


class Subject(NamedTuple):
    """A function of a tensor. With a class it is that one's `forward`, and its settings are attributes."""

    function: Any  # a plain function, which a type checker would take for a method here
    cls: type | None = None


class DropPathForm(NamedTuple):
    """How a drop path treats its input."""

    has_keep_rate: bool  # whether its first float is the chance of keeping
    scales: bool
    by_sample: bool  # otherwise one decision holds for the whole batch
    dtype: torch.dtype  # of its result


def _code_of(subject: Subject) -> list[FunctionType]:
    if subject.cls is None:
        return list(with_helpers(subject.function))
    reached, members = reached_from_forward(subject.cls), (*methods_of(subject.cls), *properties_of(subject.cls))
    return list(with_helpers(subject.function, *(each for _, name, each in members if name in reached - {"forward"})))


def _is_pure(value: Any) -> bool:
    """A variable of the program is not, since it could change what the code does after we have tried it."""
    if isinstance(value, FunctionType) and not is_library(value):
        return True  # its own code is looked at too
    if kind_by_name(torch_name(value)):
        return False
    kinds = FunctionType | BuiltinFunctionType | type
    home = value.__name__ if isinstance(value, ModuleType) else value.__module__ if isinstance(value, kinds) else None
    return isinstance(value, torch.dtype) or str(home).partition(".")[0] in _PURE_MODULES


@functools.lru_cache(maxsize=4096)
def is_worth_trying(subject: Subject) -> bool:
    """Whether the code draws random numbers, and running it can change nothing outside."""
    functions = _code_of(subject) if isinstance(subject.function, FunctionType) else []
    return bool({name for each in functions for name in draws_in(each)} - {ONE_NUMBER}) and not any(
        bytecode.stores(each.__code__)
        or bytecode.imports(each.__code__)
        or bytecode.names(each.__code__) & _WITH_EFFECTS
        or not all(_is_pure(resolve(each, load.reference)) for load in bytecode.loads(each.__code__))
        for each in functions
    )


@functools.lru_cache(maxsize=1024)
def attributes_read_by(subject: Subject) -> tuple[str, ...]:
    """The names that may be attributes of its module, and not methods."""
    names = {name for each in _code_of(subject) for name in bytecode.names(each.__code__)}
    return tuple(sorted(name for name in names if not hasattr(inspect.getattr_static(subject.cls, name, 0), "__get__")))


def settings_of(values: Iterable[tuple[str | int, Any]]) -> tuple[Settings | None, float]:
    """Take the rate out, so that one trial serves all rates. There are no settings if a value could hold state."""
    settings: list[tuple[str | int, Any]] = []
    rate = None
    for name, value in values:
        if value is None or isinstance(value, int | str):
            settings.append((name, value))
        elif not isinstance(value, numbers.Real):
            return None, 0.0
        elif rate is None:
            rate = float(value)
            settings.append((name, RATE))
        else:
            settings.append((name, COMPLEMENT if abs(rate + float(value) - 1) < 1e-12 else float(value)))
    return tuple(settings), rate or 0.0


def values_in(module: nn.Module, names: Iterable[str]) -> list[tuple[str | int, Any]]:
    return [(name, getattr(module, name)) for name in names if name in module.__dict__ or hasattr(type(module), name)]


class _OwnGenerator(TorchFunctionMode):
    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = {"generator": self.generator} if is_random(getattr(func, "__name__", "").partition(".")[0]) else {}
        return func(*args, **(kwargs or {}) | own)


def _callable_with(subject: Subject, settings: Settings, rate: float) -> Callable[[Tensor], Any]:
    values = {name: rate if value == RATE else 1 - rate if value == COMPLEMENT else value for name, value in settings}
    named = {name: value for name, value in values.items() if isinstance(name, str)}
    if subject.cls is None:
        return lambda x: subject.function(x, *(value for name, value in values.items() if name not in named), **named)
    twin: Any = object.__new__(subject.cls)
    nn.Module.__init__(twin)
    vars(twin).update(named)
    return functools.partial(subject.function, twin)


def _tried(trial: Callable[[], _Result]) -> _Result | None:
    def attempt() -> _Result | None:
        try:
            with _OwnGenerator():
                return trial()
        except Exception:  # code that does not take our input may raise anything
            return None

    return loading.uninterrupted(attempt)


def _made_up(*shape: int) -> Tensor:
    """No value is 0 and no two neighbours are alike, so a mask and a shuffle both show."""
    return (torch.arange(math.prod(shape), device="cpu", dtype=torch.float32).view(shape) % 13 - 6.3).requires_grad_()


def _factors(call: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    """What the call multiplies each element by. It raises unless that is all that the call does."""
    given = x.clone()
    out = call(given)
    (factors,) = torch.autograd.grad(out, x, torch.ones_like(x))
    if not (given.equal(x) and torch.allclose(out, x * factors)):
        raise ValueError("it does more than multiply")
    return factors


def _is_near(found: np.ndarray, share: float) -> bool:
    return abs(found.mean() - share) <= _SIGMAS * math.sqrt(share * (1 - share) / len(found))


def _form_at(call: Callable[[Tensor], Any], value: float, rank: int) -> tuple[bool, bool, bool] | None:
    x = _made_up(max(2, _BATCH >> rank), *(2,) * (rank - 1))
    first, x = _factors(call, x).view(len(x), -1), x.detach()
    if not first.eq(first[:, :1]).all():
        return None
    by_sample = bool(first.min() < first.max())
    x = x if by_sample else x[:1]
    runs = [(call(x) / x).view(len(x), -1)[:, 0].numpy() for _ in range(_SAMPLES // len(x) if by_sample else _BATCHES)]
    if len(set(map(np.count_nonzero, runs))) == 1:
        return None  # it keeps a subset of a fixed size
    factors = np.concatenate(runs)
    kept = factors != 0
    for has_keep_rate, keep in ((False, 1 - value), (True, value)):
        is_independent = _is_near(kept[0::2] == kept[1::2], keep**2 + (1 - keep) ** 2)
        for scale in (1.0, 1 / keep) if _is_near(kept, keep) and is_independent else ():
            if np.allclose(factors, kept * scale, rtol=1e-4):
                return has_keep_rate, scale != 1, by_sample
    return None


@functools.lru_cache(maxsize=4096)
def drop_path_form(subject: Subject, settings: Settings, rank: int, dtype: torch.dtype) -> DropPathForm | None:
    """None unless, at every rate, it keeps or drops each index of axis 0 whole and independently."""

    def trial() -> DropPathForm | None:
        forms = [_form_at(_callable_with(subject, settings, _RATES[0]), _RATES[0], rank)]
        if forms[0] is None:
            return None
        forms += [_form_at(_callable_with(subject, settings, value), value, rank) for value in _RATES[1:]]
        out = _callable_with(subject, settings, _RATES[1])(_made_up(*(2,) * rank).to(dtype))
        return DropPathForm(*forms[0], out.dtype) if len(set(forms)) == 1 else None

    return _tried(trial)


def _is_a_drop_path(subject: Subject, values: list[tuple[str | int, Any]]) -> bool:
    settings = settings_of(values)[0]
    if settings is None or RATE not in dict(settings).values():
        return False
    return any(drop_path_form(subject, settings, rank, torch.float32) for rank in (3, 4, 2, 5))


def _with_a_rate(values: list[tuple[str | int, Any]], names: Iterable[str | int]) -> list[list[tuple[str | int, Any]]]:
    return [[(name, 0.5 if name == chosen else value) for name, value in values] for chosen in names]


def is_drop_path_forward(subject: Subject, module: nn.Module) -> bool:
    """Whether this `forward` is a drop path in training, with the module's attributes as they are."""
    if not is_worth_trying(subject) or subject.function.__code__.co_argcount != 2:
        return False
    values = [(name, name == "training" or value) for name, value in values_in(module, attributes_read_by(subject))]
    unset = [name for name, value in values if value is None or (type(value) is int and not value)]
    return any(_is_a_drop_path(subject, each) for each in (values, *_with_a_rate(values, unset)))


@functools.lru_cache(maxsize=4096)
def is_drop_path_function(function: FunctionType) -> bool:
    """Whether it is a drop path when one argument after the tensor is a rate, and its flags are true."""
    subject, code = Subject(function), function.__code__
    if code.co_argcount + code.co_kwonlyargcount < 2 or is_library(function) or not is_worth_trying(subject):
        return False
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())[1:]
    values: list[tuple[str | int, Any]] = [
        (each.name, True if each.default is each.empty or each.default is False else each.default)
        for each in parameters
    ]
    return any(_is_a_drop_path(subject, each) for each in _with_a_rate(values, dict(values)))


@functools.lru_cache(maxsize=1024)
def _only_masks(subject: Subject, settings: Settings, rate: float) -> bool:
    def trial(shape: tuple[int, ...]) -> bool:
        call, x = _callable_with(subject, settings, rate), _made_up(*shape).detach()
        factors = call(x.clone()) / x
        kept = factors[factors != 0]
        return factors.shape == x.shape and 0 < len(kept) < x.numel() and torch.allclose(kept, kept[0], rtol=1e-4)

    return any(_tried(functools.partial(trial, shape)) for shape in ((64, 8, 32, 32), (256, 32, 32), (512, 512)))


def only_masks(subject: Subject, module: nn.Module) -> bool:
    """Whether in training this `forward` zeroes some of its input, and scales all the rest alike."""
    if not is_worth_trying(subject):
        return False
    values = values_in(module, attributes_read_by(subject))
    settings, rate = settings_of((name, name == "training" or value) for name, value in values)
    return settings is not None and _only_masks(subject, settings, rate)
