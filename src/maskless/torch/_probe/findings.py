"""Remembers what reading and running a model have shown, until the code that it was shown of changes."""

import functools
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

from torch import nn

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_CODE = (FunctionType, staticmethod, classmethod, property)
_MOST_OF_A_MODEL = 16
_OF_MODELS = weakref.WeakKeyDictionary[nn.Module, dict[object, Any]]()
_NAMES_READ: dict[tuple[int, str], tuple[dict[str, object], object]] = {}
_FORGETTERS: list[Callable[[], None]] = [_OF_MODELS.clear, _NAMES_READ.clear]


def remembered(function: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """Remembers a function's results. A metaclass can make two classes equal, so they are told apart by identity."""
    cached: Any = functools.lru_cache(maxsize=4096)(lambda identities, *args, **kwargs: function(*args, **kwargs))
    _FORGETTERS.append(cached.cache_clear)

    @functools.wraps(function)
    def recall(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
        return cached(tuple([id(arg) for arg in args if isinstance(arg, type)]), *args, **kwargs)

    return recall


def findings_about(model: nn.Module) -> dict[object, Any]:
    """Returns a place for findings, each under all that it depends on. None may refer to the model's modules."""
    known = _OF_MODELS.setdefault(model, {})
    if len(known) > _MOST_OF_A_MODEL:
        known.clear()
    return known


def code_in(cls: type) -> tuple[object, ...]:
    """Returns a value that changes when the class is given another method, or a method other code."""
    members = [member for member in vars(cls).values() if isinstance(member, _CODE)]
    return *members, *[id(member.__code__) for member in members if type(member) is FunctionType]


code_as_first_read = remembered(code_in)


def looked_up(namespace: dict[str, object], name: str) -> object:
    """Reads a global for a finding, which is forgotten once the name stands for another function."""
    if type(value := namespace.get(name)) is FunctionType:
        _NAMES_READ.setdefault((id(namespace), name), (namespace, value))
    return value


def forget_if_code_changed(modules: Iterable[nn.Module]) -> None:
    classes = {id(type(module)): type(module) for module in modules}
    owners = {id(owner): owner for cls in classes.values() for owner in cls.__mro__}
    is_renamed = any(names.get(name) is not value for (_, name), (names, value) in list(_NAMES_READ.items()))
    if is_renamed or any(code_in(owner) != code_as_first_read(owner) for owner in owners.values()):
        for forget in _FORGETTERS:
            forget()
