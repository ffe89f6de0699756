"""Opens patched models that were pickled in format 1, where each module held a wrapper as its `forward`."""

import functools
from collections.abc import Callable
from types import MethodType

from torch import nn

from maskless.torch._patch.classes import patch_of
from maskless.torch._patch.methods import Find, Variant, replaced_methods
from maskless.torch._patch.model import adapter_roles, patch_module
from maskless.torch._sites.catalogue import DROP_PATH


class _PatchedForward:
    module: nn.Module
    role: str
    enabled: bool
    replaced: Callable[..., object] | None

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if vars(self.module):
            _migrate(self)
        else:
            _migrate_once_filled(self)

    def __call__(self, *args: object, **kwargs: object) -> object:
        """Runs the module's `forward`, for another library's wrapper that still holds this one."""
        return _forward_of(self)(*args, **kwargs)


_PatchedForward.__module__ = "maskless.torch"


def _forward_of(wrapper: _PatchedForward) -> Callable[..., object]:
    module = wrapper.module
    return MethodType(type(module).forward, module) if wrapper.replaced is None else wrapper.replaced


def _migrate_once_filled(wrapper: _PatchedForward) -> None:
    """The wrapper is part of its module's state, so pickle builds it first, and then calls `__setstate__` on that."""

    def set_state(state: dict[str, object]) -> None:
        del vars(wrapper.module)["__setstate__"]
        wrapper.module.__setstate__(state)
        _migrate(wrapper)

    vars(wrapper.module)["__setstate__"] = set_state


def _migrate(wrapper: _PatchedForward) -> None:
    module, attributes = wrapper.module, vars(wrapper.module)
    attributes.pop("_maskless_forward", None)
    for name in [name for name, value in attributes.items() if value is wrapper]:
        if name == "forward" and wrapper.replaced is None:
            del attributes[name]
        else:
            attributes[name] = _forward_of(wrapper)
    if wrapper.enabled:
        patch_module(module, Variant(DROP_PATH if wrapper.role == "drop path" else "", format_1=True))
        for child, role in adapter_roles(module):
            patch_module(child, Variant(role, format_1=True))
        _patch_descendants(module, {id(module)}, functools.cache(replaced_methods))


def _patch_descendants(module: nn.Module, seen: set[int], find: Find) -> None:
    """A wrapper also took over modules beneath it that had none. One that pickle has yet to fill has no mode."""
    for child in module.children():
        if id(child) not in seen and hasattr(child, "training"):
            seen.add(id(child))
            if patch_of(child) is None:
                patch_module(child, Variant(format_1=True), find)
            _patch_descendants(child, seen, find)
