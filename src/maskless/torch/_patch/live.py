"""Follows a name that may be given another function after `patch`, so that a patched model never runs stale code."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import FunctionType

import torch
from torch import nn

from maskless.torch._code.bytecode import tests_identity
from maskless.torch._code.source import encloses, enclosing
from maskless.torch._internals import runs_while_tracing
from maskless.torch._runtime import ambient, devices

Function = Callable[..., object]
Replace = Callable[[Function], Function]  # It makes the stand-in for a function.


class Replacements:
    """Remembers what stands in for the functions that `candidates()` gives now."""

    def __init__(self, candidates: Callable[[], list[Function]], replace: Replace) -> None:
        self.pairs: tuple[tuple[Function, Function], ...] = ()

        @runs_while_tracing
        def refresh() -> None:
            known = {id(pair[0]): pair for pair in self.pairs}
            pairs = tuple(known.get(id(each)) or (each, replace(each)) for each in candidates())
            if list(map(id, pairs)) != list(map(id, self.pairs)):
                self.pairs = pairs

        self.refresh = refresh

    def of(self, function: Function) -> Function:
        """Returns the stand-in, or the function if it is no candidate. The comparisons become Dynamo's guards."""
        if not torch.compiler.is_dynamo_compiling():
            for known, replacement in self.pairs:
                if function is known:
                    return replacement
        self.refresh()
        for known, replacement in self.pairs:
            if function is known:
                return replacement
        # To Dynamo, no `partial` is itself.
        return self.pairs[0][1] if isinstance(function, functools.partial) and len(self.pairs) == 1 else function


def _looking_like(model: Function, function: Function) -> Function:
    """Gives a function the model's name and globals. Dynamo limits compilations by code, and tracers read globals."""
    if not isinstance(model, FunctionType):
        return functools.wraps(model)(function)
    code = function.__code__.replace(co_name=model.__code__.co_name)
    return functools.wraps(model)(FunctionType(code, model.__globals__, None, None, function.__closure__))


def live_function(resolve: Callable[[], Function], replace: Replace) -> Function:
    """Returns a function that calls the stand-in for whatever `resolve()` gives at the time."""
    replacements = Replacements(lambda: [resolve()], replace)

    def call(*args: object, **kwargs: object) -> object:
        return replacements.of(resolve())(*args, **kwargs)

    return _looking_like(resolve(), call)


def live_method(
    resolve: Callable[[], Function],
    replace: Replace,
    unfused: Replace | None,
    applies_to: Callable[[object], bool],
    at_rest: Function | None,
) -> Function:
    """Does for a method what `live_function` does. Whoever still holds it after `unpatch` gets the original.

    `unfused` takes the place of `replace` in evaluation and for a small input, where fusing gains nothing. `at_rest`
    runs in evaluation in place of both, as long as the method is the one of today.
    """

    def replace_method(replace: Replace, function: Function) -> Function:
        """Hugging Face's layers checkpoint only if `type(self).forward` is the function that is running."""
        looks_for_itself = encloses(function, function) and tests_identity(function.__code__)
        return enclosing(replace(function), function, method) if looks_for_itself else replace(function)

    replacements = Replacements(lambda: [resolve()], functools.partial(replace_method, replace))
    plain = unfused and Replacements(lambda: [resolve()], functools.partial(replace_method, unfused))
    resting = resolve() if at_rest else None
    # These are enclosed, as `call` gets other globals.
    is_keying, run_with, is_small = ambient.chooser.is_keying, ambient.run_with, devices.is_small

    def call(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        function = resolve()
        if function is resting and not self.training:
            return at_rest(self, *args, **kwargs)  # type: ignore[misc]
        if applies_to(self):
            if plain and (not self.training or is_small(args[0] if args else [*kwargs.values(), None][0])):
                function = plain.of(function)
            else:
                function = replacements.of(function)
        if is_keying():
            return run_with("module", self, function, self, *args, **kwargs)
        return function(self, *args, **kwargs)

    method = _looking_like(resolve(), call)
    vars(method)["__wrapped__"] = replacements.of(resolve())  # Accelerate's `unwrap_model` installs the innermost one.
    with contextlib.suppress(NameError):  # From Python 3.14, this evaluates the annotations.
        vars(method)["__signature__"] = inspect.signature(resolve())  # Lightning looks through only one wrapper.
    return method
