"""Follows a name that may be given another function after `patch`, so that a patched model never runs stale code."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from maskless.torch._code.bytecode import tests_identity
from maskless.torch._code.source import encloses, enclosing
from maskless.torch._internals import runs_while_tracing
from maskless.torch._runtime import ambient


class Replacements:
    """Remembers what stands in for the functions that `candidates()` gives now."""

    def __init__(self, candidates: Callable[[], list[Any]], replace: Callable[[Any], Any]) -> None:
        self.pairs: tuple[tuple[Any, Any], ...] = ()

        @runs_while_tracing
        def refresh() -> None:
            known = {id(pair[0]): pair for pair in self.pairs}
            pairs = tuple(known.get(id(each)) or (each, replace(each)) for each in candidates())
            if list(map(id, pairs)) != list(map(id, self.pairs)):
                self.pairs = pairs

        self.refresh = refresh

    def of(self, function: Any) -> Any:
        """What stands in for `function`: itself, if it is no candidate. The comparisons become Dynamo's guards."""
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


def _looking_like(model: Any, function: Any) -> Any:
    """Dynamo limits the compilations of each code object, and tracers read a function's globals."""
    if not isinstance(model, FunctionType):
        return functools.wraps(model)(function)
    code = function.__code__.replace(co_name=model.__code__.co_name)
    return functools.wraps(model)(FunctionType(code, model.__globals__, None, None, function.__closure__))


def live_function(resolve: Callable[[], Any], replace: Callable[[Any], Any]) -> Callable[..., Any]:
    """Calls the stand-in for whatever `resolve()` gives at the time."""
    replacements = Replacements(lambda: [resolve()], replace)

    def call(*args: Any, **kwargs: Any) -> Any:
        return replacements.of(resolve())(*args, **kwargs)

    return _looking_like(resolve(), call)


def live_method(
    resolve: Callable[[], Any], replace: Callable[[Any], Any], applies_to: Callable[[Any], bool]
) -> Callable[..., Any]:
    """The same for a method. Whoever still holds it after `unpatch` gets the original."""

    def replace_method(function: Any) -> Any:
        """Hugging Face's layers checkpoint only if `type(self).forward` is the function that is running."""
        looks_for_itself = encloses(function, function) and tests_identity(function.__code__)
        return enclosing(replace(function), function, method) if looks_for_itself else replace(function)

    replacements = Replacements(lambda: [resolve()], replace_method)

    is_keying, run_in = ambient.chooser.is_keying, ambient.run_in  # `call` gets other globals

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = replacements.of(resolve()) if applies_to(self) else resolve()
        return run_in(self, function, self, *args, **kwargs) if is_keying() else function(self, *args, **kwargs)

    method = _looking_like(resolve(), call)
    method.__wrapped__ = replacements.of(resolve())  # accelerate's `unwrap_model` installs the innermost function
    return method
