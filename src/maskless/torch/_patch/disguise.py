"""Defines the metaclasses that let a patched class pass for the original."""

import abc
import copyreg
import operator
from collections.abc import Callable
from typing import Any

from maskless.torch._code.members import functions_in, names_in
from maskless.torch._sites.naming import PATCH_ATTRIBUTE, original_of

# Torch itself gives modules classes with these prefixes, and counts on finding the module's own as the last base.
WRAPPER_PREFIXES = ("FSDP", "Parametrized", "Replicate", "DDP")
KEEPS_PATCH = "_maskless_wrapper"  # A wrapper class that we have made again has this in its dictionary.


def _home_of(cls: type, name: str) -> type:
    """Class state belongs to the original. A new method may wrap a replaced one, so it must stay in front of that."""
    patch = vars(cls).get(PATCH_ATTRIBUTE)
    is_replaced = patch is not None and any(name == method.name for method in patch.methods)
    return cls if is_replaced or name.startswith(("__", "_abc_")) else original_of(cls)


def is_wrapper_name(name: str, bases: tuple[type, ...]) -> bool:
    return any(name == prefix + bases[-1].__name__ for prefix in WRAPPER_PREFIXES)


class _Disguised(type):
    def __new__(metaclass, name: str, bases: tuple[type, ...], members: dict[str, object], **options: object) -> Any:
        """Torch keeps its wrapper classes in tables, where a patched class and the original are one key.

        So a wrapper is always made for the original. A patched module that is given it puts its patch back beneath.
        """
        if is_wrapper_name(name, bases) and PATCH_ATTRIBUTE in vars(bases[-1]) and KEEPS_PATCH not in members:
            return type(name, (*bases[:-1], original_of(bases[-1])), members, **options)
        return super().__new__(metaclass, name, bases, members, **options)

    @property
    def __bases__(cls) -> tuple[type, ...]:  # type: ignore[override]
        return vars(type)["__bases__"].__get__(original_of(cls))

    @property  # type: ignore[misc]
    def __base__(cls) -> type:
        return vars(type)["__base__"].__get__(original_of(cls))

    def __call__(cls, *args: object, **kwargs: object) -> object:
        if PATCH_ATTRIBUTE not in vars(cls):
            return super().__call__(*args, **kwargs)
        module = original_of(cls)(*args, **kwargs)
        module.__class__ = cls
        return module

    def __instancecheck__(cls, instance: object) -> bool:
        if PATCH_ATTRIBUTE not in vars(cls):
            return super().__instancecheck__(instance)
        return isinstance(instance, original_of(cls))

    def __setattr__(cls, name: str, value: object) -> None:
        type.__setattr__(_home_of(cls, name), name, value)

    def __delattr__(cls, name: str) -> None:
        type.__delattr__(_home_of(cls, name), name)


class _Equal(_Disguised):
    """Keeps `type(module) == nn.Dropout` true, and tables that are keyed by class working."""

    def __eq__(cls, other: object) -> bool:
        return isinstance(other, type) and original_of(cls) is original_of(other)

    def __hash__(cls) -> int:
        return type.__hash__(original_of(cls))


class _AbstractDisguised(_Disguised, abc.ABCMeta):
    pass


class _AbstractEqual(_Equal, abc.ABCMeta):
    pass


def _pickle_as_original(cls: type) -> str | tuple[Callable[..., Any], tuple[object, ...]]:
    return (operator.getitem, ((original_of(cls),), 0)) if PATCH_ATTRIBUTE in vars(cls) else cls.__qualname__


for _metaclass in (_Disguised, _Equal, _AbstractDisguised, _AbstractEqual):
    copyreg.pickle(_metaclass, _pickle_as_original)


def metaclass_for(cls: type) -> type:
    # Dynamo finds a `super()` call's place in the method order by equality, and would start from the patched class.
    members = [value for name, value in vars(cls).items() if name not in ("__init__", "__setstate__")]
    if any("super" in names_in(function) for member in members for function in functions_in(member)):
        return _Disguised if type(cls) is type else _AbstractDisguised
    return _Equal if type(cls) is type else _AbstractEqual
