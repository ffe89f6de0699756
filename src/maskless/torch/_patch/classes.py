"""Makes a patched module's class: a subclass of its own, under the same name, that holds the replaced methods.

No method is stored on the module, so copies, collection and compilation work as they do for any other.
"""

import abc
import sys
from types import FunctionType
from typing import Any, NamedTuple

from torch import fx, jit, nn

from maskless.torch._code import bytecode
from maskless.torch._code.members import functions_in
from maskless.torch._fusion.steps import OPENED
from maskless.torch._patch.disguise import KEEPS_PATCH, WRAPPER_PREFIXES, is_wrapper_name, metaclass_for
from maskless.torch._patch.live import live_function, live_method
from maskless.torch._patch.methods import Method, Variant, replaced_methods
from maskless.torch._patch.rebinding import rebind
from maskless.torch._probe.findings import remembered
from maskless.torch._sites.naming import PATCH_ATTRIBUTE, original_of
from maskless.torch._skipping.history import HISTORIES_ATTRIBUTE, histories_of

# From Python 3.14 on, a class holds a function that makes its annotations.
_NOT_INHERITED = ("__doc__", "__annotations__", "__annotate_func__", "__firstlineno__")


class Patch(NamedTuple):
    original: type
    variant: Variant
    methods: list[Method]


class Patched:
    """Serves as the first base of every patched class."""

    def __init_subclass__(cls, **options: object) -> None:
        if PATCH_ATTRIBUTE not in vars(cls):  # The original's hook may register each subclass somewhere.
            super().__init_subclass__(**options)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__" and _is_wrapper(value) and KEEPS_PATCH not in vars(value):
            own = _beneath_wrappers(type(self))
            value = _with_base(value, own) if _beneath_wrappers(value) is original_of(own) else value
        super().__setattr__(name, value)


@remembered
def refusal(cls: type) -> str:
    """Returns why this class cannot safely be subclassed, or "" if it can."""
    if issubclass(cls, jit.ScriptModule):
        return "TorchScript runs no Python"
    if issubclass(cls, fx.GraphModule):
        return "a traced graph rewrites its own class"
    if getattr(cls, "cls_to_become", None) is not None:
        return "a lazy module changes its class in its first call"
    if type(cls) not in (type, abc.ABCMeta):
        return f"its metaclass {type(cls).__name__} may act on a subclass"
    members = [value for name, value in vars(cls).items() if name != "__init__"]
    codes = [function.__code__ for member in members for function in functions_in(member)]
    if any(map(bytecode.calls_super_of_own_type, codes)):
        return "it calls super(type(self), self), which fails in a subclass"
    return ""


def _replacement(method: Method) -> object:
    owner, name = method.owner, method.name
    if isinstance(vars(owner)[name], staticmethod):
        return staticmethod(live_function(lambda: getattr(owner, name), method.replace))
    if isinstance(member := vars(owner)[name], property) and member.fget:
        return member.getter(method.replace(member.fget))
    unfused, applies = rebind if method.fuses else None, method.applies or _is_patched
    return live_method(lambda: getattr(owner, name), method.replace, unfused, applies, method.at_rest)


def _is_patched(module: object) -> bool:
    return isinstance(module, Patched)


@remembered  # A class that was made again would make compiled code compile again.
def _patched_class(cls: type, variant: Variant) -> type:
    if not (methods := replaced_methods(cls, variant)) or refusal(cls):
        return cls
    # Each class's replacements come just before it in the method order, so that `super()` finds them too.
    bases: list[type] = [Patched]
    for owner in cls.__mro__:
        owned = [each for each in methods if each.owner is owner]
        replacements = {each.name: _replacement(each) for each in owned}
        for each in owned:
            if each.opened is not None:
                twin = _replacement(each._replace(replace=each.opened))
                replacements[OPENED + each.name] = replacements[each.name], twin
        if replacements:
            bases.append(type(f"Patched{owner.__name__}", (), {"__slots__": (), **replacements}))
        bases.append(owner)
    kept = {name: vars(cls)[name] for name in _NOT_INHERITED if name in vars(cls)}
    patch = Patch(cls, variant, methods)
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, PATCH_ATTRIBUTE: patch}
    return metaclass_for(cls)(cls.__name__, tuple(bases), kept | names)


def _is_wrapper(cls: type) -> bool:
    if not cls.__name__.startswith(WRAPPER_PREFIXES):
        return False
    is_written = "." in cls.__qualname__ or getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
    return is_wrapper_name(cls.__name__, cls.__bases__) and not is_written


def _beneath_wrappers(cls: type) -> type:
    return _beneath_wrappers(cls.__bases__[-1]) if _is_wrapper(cls) else cls


@remembered
def _with_base(cls: type, base: type) -> type:
    """Makes the wrappers of `cls` again, around `base`."""
    if not _is_wrapper(cls):
        return base
    old, new = cls.__bases__[-1], _with_base(cls.__bases__[-1], base)
    # A base's `__init_subclass__` may have given the wrapper methods around the old base's. It will make new ones.
    members = {name: each for name, each in vars(cls).items() if not _wraps(each, getattr(old, name, None))}
    return type(cls.__name__, (*cls.__bases__[:-1], new), members | {KEEPS_PATCH: True})


def _wraps(member: object, inner: object) -> bool:
    return isinstance(member, FunctionType) and inner is not None and getattr(member, "__wrapped__", None) is inner


def own_class(module: nn.Module) -> type:
    """Returns the class that the module was made with."""
    return original_of(_beneath_wrappers(type(module)))


def patch_of(module: nn.Module) -> Patch | None:
    return vars(_beneath_wrappers(type(module))).get(PATCH_ATTRIBUTE)


def set_patch(module: nn.Module, variant: Variant | None) -> None:
    """Gives the module the class for this variant, or with None its own. One with nothing to replace keeps its own."""
    cls = own_class(module) if variant is None else _patched_class(own_class(module), variant)
    if cls is not _beneath_wrappers(type(module)):
        module.__class__ = _with_base(type(module), cls)
    if variant is None or variant.gates is None:
        vars(module).pop(HISTORIES_ATTRIBUTE, None)
    elif sites := [
        branch.site for method in replaced_methods(own_class(module), variant) for branch in method.branches
    ]:
        histories_of(module, sites)  # Layers share a compiled graph only if all have theirs before the first is traced.
