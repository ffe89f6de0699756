"""Runs hand-written random code on made-up input, so that it can be known by what it does.

Only code that draws random numbers and can do nothing but compute is tried. It runs on a bare twin of its module, on a
thread of its own and with random numbers that we supply, so that neither the model nor the process notices.
"""

import functools
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskless._core import loading
from maskless.torch._code import bytecode
from maskless.torch._code.members import methods_of, properties_of, reached_from_forward
from maskless.torch._code.references import is_library, resolve, with_helpers
from maskless.torch._internals import Args, Kwargs
from maskless.torch._probe.findings import remembered
from maskless.torch._sites.catalogue import ONE_NUMBER, draws_in, is_random, kind_by_name, torch_name

_Result = TypeVar("_Result")
Values = tuple[tuple[str | int, object], ...]  # These are a module's attributes, or the arguments after the tensor.
MOST_STEPS = 200  # A trial call may run this many operators, so that a loop which waits for a lucky draw ends.
_PURE_MODULES = ("torch", "math", "builtins", "typing", "types", "collections")
_WITH_EFFECTS = {"print", "open", "input", "exec", "eval", "setattr", "save", "seed", "manual_seed", "set_rng_state"}


class Subject(NamedTuple):
    """Holds a function of a tensor to try. With a class, it is that class's `forward`, and reads its attributes."""

    function: Any  # It is a `FunctionType`, which a type checker would take for a method here.
    cls: type | None = None


def _code_of(subject: Subject) -> list[FunctionType]:
    if subject.cls is None:
        return list(with_helpers(subject.function))
    reached, members = reached_from_forward(subject.cls), (*methods_of(subject.cls), *properties_of(subject.cls))
    return list(with_helpers(subject.function, *(each for _, name, each in members if name in reached - {"forward"})))


def _is_pure(value: object) -> bool:
    """Tells whether tried code may name this. A program's variable could change what the code does after the trial."""
    if isinstance(value, FunctionType) and not is_library(value):
        return True  # Its own code is looked at too.
    if kind_by_name(torch_name(value)):
        return False
    kinds = FunctionType | BuiltinFunctionType | type
    home = value.__name__ if isinstance(value, ModuleType) else value.__module__ if isinstance(value, kinds) else None
    return isinstance(value, torch.dtype) or str(home).partition(".")[0] in _PURE_MODULES


@remembered
def is_worth_trying(subject: Subject) -> bool:
    """Tells whether the code draws random numbers, and running it can change nothing outside."""
    functions = _code_of(subject) if isinstance(subject.function, FunctionType) else []
    return bool({name for each in functions for name in draws_in(each)} - {ONE_NUMBER}) and not any(
        bytecode.stores(each.__code__)
        or bytecode.imports(each.__code__)
        or bytecode.names(each.__code__) & _WITH_EFFECTS
        or not all(_is_pure(resolve(each, load.reference)) for load in bytecode.loads(each.__code__))
        for each in functions
    )


@remembered
def attributes_read_by(subject: Subject) -> tuple[str, ...]:
    """Returns the names that may be attributes of its module, and not methods."""
    codes = [each.__code__ for each in _code_of(subject)]
    names = {name for code in codes for name in bytecode.names(code) | bytecode.keywords(code) if name.isidentifier()}
    return tuple(sorted(name for name in names if not hasattr(inspect.getattr_static(subject.cls, name, 0), "__get__")))


def values_in(module: nn.Module, names: Iterable[str]) -> list[tuple[str | int, object]]:
    return [(name, getattr(module, name)) for name in names if name in module.__dict__ or hasattr(type(module), name)]


def plain_values(values: Iterable[tuple[str | int, object]]) -> Values | None:
    """Returns the values in a hashable form, or None if one could hold state, as a tensor or a generator does."""
    found: list[tuple[str | int, object]] = []
    for name, value in values:
        if value is None or isinstance(value, int | str):
            found.append((name, value))
        elif isinstance(value, numbers.Real):
            found.append((name, float(value)))
        else:
            return None
    return tuple(found)


def values_in_training(subject: Subject, module: nn.Module) -> Values | None:
    """Returns the attributes as they are in training, or None if a bare twin with them cannot stand for the module."""
    parts = itertools.chain(module.children(), module.parameters(), module.buffers())
    if not is_worth_trying(subject) or next(parts, None) is not None:
        return None
    values = values_in(module, attributes_read_by(subject))
    return plain_values((name, name == "training" or value) for name, value in values)


def callable_with(subject: Subject, values: Values) -> Callable[[Tensor], Tensor]:
    named = {name: value for name, value in values if isinstance(name, str)}
    if subject.cls is None:
        return lambda x: subject.function(x, *(value for name, value in values if name not in named), **named)
    twin: nn.Module = object.__new__(subject.cls)
    nn.Module.__init__(twin)
    vars(twin).update(named)
    return functools.partial(subject.function, twin)


def tried(trial: Callable[[], _Result]) -> _Result | None:
    """Returns the trial's result, or None if it raises, as code that does not take our input may do in any way."""

    def attempt() -> _Result | None:
        try:
            return trial()
        except Exception:
            return None

    return loading.uninterrupted(attempt)


def made_up(*shape: int) -> Tensor:
    """Makes a transposed tensor in which no value is 0 and no neighbours are alike, so that any other change shows."""
    values = torch.arange(math.prod(shape), device="cpu", dtype=torch.float32) % 13 - 6.3
    return values.view(shape[::-1]).permute(*reversed(range(len(shape))))


class _OwnGenerator(TorchFunctionMode):
    def __init__(self) -> None:
        self.generator, self.steps = torch.Generator().manual_seed(0), iter(range(MOST_STEPS))

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs = None,
    ) -> object:
        next(self.steps)
        own = {"generator": self.generator} if is_random(getattr(func, "__name__", "").partition(".")[0]) else {}
        return func(*args, **(kwargs or {}) | own)


@remembered
def _only_masks(subject: Subject, values: Values) -> bool:
    def trial(shape: tuple[int, ...]) -> bool:
        call, x = callable_with(subject, values), made_up(*shape)
        with _OwnGenerator():
            factors = call(x.clone()) / x
        kept = factors[factors != 0]
        return factors.shape == x.shape and 0 < len(kept) < x.numel() and torch.allclose(kept, kept[0], rtol=1e-4)

    return any(tried(functools.partial(trial, shape)) for shape in ((64, 2, 14, 14), (64, 16, 16), (64, 64)))


def only_masks(subject: Subject, module: nn.Module) -> bool:
    """Tells whether in training this `forward` zeroes some of its input, and scales all the rest alike."""
    values = values_in_training(subject, module)
    return values is not None and _only_masks(subject, values)
