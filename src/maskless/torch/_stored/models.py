"""Pickles patched models in format 2, and opens both formats. In format 1 a module held a wrapper as its `forward`."""

from collections.abc import Callable
from types import MethodType
from typing import Any, SupportsIndex

from torch import nn

from maskless.torch._code.members import reached_from_forward
from maskless.torch._fusion.parts import Parts
from maskless.torch._patch.classes import Patched, patch_of, set_patch
from maskless.torch._patch.methods import Method, Variant
from maskless.torch._patch.model import adapter_roles, patch_module
from maskless.torch._patch.rebinding import rebind
from maskless.torch._patch.report import PatchReport
from maskless.torch._sites.catalogue import DROP_PATH
from maskless.torch._sites.naming import PATCH_ATTRIBUTE
from maskless.torch._skipping.history import HISTORIES_ATTRIBUTE


def _reduce_patched(module: Patched, protocol: SupportsIndex) -> str | tuple[object, ...]:
    """Pickle finds a class by its name, which is the original's."""
    cls, reduced = type(module), super(Patched, module).__reduce_ex__(protocol)
    if PATCH_ATTRIBUTE not in vars(cls) or isinstance(reduced, str):
        return reduced
    original, variant, _ = vars(cls)[PATCH_ATTRIBUTE]
    recipe = tuple(original if part is cls else part for part in (reduced[0], *reduced[1]))
    state = [_without_histories(each) for each in reduced[2:]]
    return _restore_patched, (recipe, variant.role, bool(variant.narrowing), variant.parts, variant.gates), *state


def _without_histories(state: object) -> object:
    if not (isinstance(state, dict) and HISTORIES_ATTRIBUTE in state):
        return state
    return {name: value for name, value in state.items() if name != HISTORIES_ATTRIBUTE}


def _restore_patched(
    recipe: tuple[Any, ...], role: str, is_format_1: bool, parts: Parts | None = None, gates: Any = None
) -> nn.Module:
    module = recipe[0](*recipe[1:])
    set_patch(module, Variant(role, parts, gates, _as_in_format_1 if is_format_1 else None))
    return module


def _is_patched_and_training(module: nn.Module) -> bool:
    return isinstance(module, Patched) and module.training


def _as_in_format_1(cls: type, methods: list[Method]) -> list[Method]:
    """Format 1 replaced only what a pass in training reaches, and no drop path function. Seeds keep their masks."""
    reached = (method for method in methods if method.name in reached_from_forward(cls))
    kept = (method for method in reached if method.replace is not rebind or method.kinds != {DROP_PATH})
    return [method._replace(applies=_is_patched_and_training) for method in kept]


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
        patch_module(module, Variant(DROP_PATH if wrapper.role == "drop path" else "", narrowing=_as_in_format_1))
        for child, role in adapter_roles(module):
            patch_module(child, Variant(role, narrowing=_as_in_format_1))
        _patch_descendants(module, {id(module)})


def _patch_descendants(module: nn.Module, seen: set[int]) -> None:
    """A wrapper also took over modules beneath it that had none. One that pickle has yet to fill has no mode."""
    for child in module.children():
        if id(child) not in seen and hasattr(child, "training"):
            seen.add(id(child))
            if patch_of(child) is None:
                patch_module(child, Variant(narrowing=_as_in_format_1))
            _patch_descendants(child, seen)


Patched.__reduce_ex__ = _reduce_patched  # type: ignore[assignment]
# A report from an earlier release lacks some fields.
PatchReport.__setstate__ = lambda report, fields: report.__init__(**fields)  # type: ignore[attr-defined]
