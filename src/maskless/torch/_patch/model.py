"""Implements `patch` and `unpatch`."""

import contextlib
import itertools
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import jit, nn

from maskless.torch._checkpoints import before_any_recomputation
from maskless.torch._fusion.parts import parts_of
from maskless.torch._patch import lora
from maskless.torch._patch.classes import own_class, patch_of, set_patch
from maskless.torch._patch.methods import LORA_DROPOUT, LORA_LINEAR, Variant, is_drop_path
from maskless.torch._patch.report import PatchReport, describe
from maskless.torch._patch.skip_report import add_branches, gates_of
from maskless.torch._probe.findings import forget_if_code_changed
from maskless.torch._probe.restoring import Changes
from maskless.torch._runtime.checks import check_model
from maskless.torch._sites.catalogue import DROP_PATH, RECURRENT
from maskless.torch._sites.leftovers import has_recurrent_dropout

_BENEATH_OVERLAYS: dict[int, Variant | None] = {}  # This holds, by id, what each overlaid module goes back to.


def adapter_roles(layer: nn.Module) -> list[tuple[nn.Module, str]]:
    roles = []
    for dropout, linear in lora.adapters_in(layer):
        if own_class(dropout) is nn.Dropout and own_class(linear) is nn.Linear:
            roles += [(dropout, LORA_DROPOUT), (linear, LORA_LINEAR)]
    return roles


def own_role(module: nn.Module, cls: type) -> str:
    """Returns the role that the module has wherever it is, or ""."""
    return DROP_PATH if is_drop_path(module, cls) else RECURRENT if has_recurrent_dropout(module) else ""


def _replacements(module: nn.Module) -> list[tuple[Any, Any]]:
    """Returns each original method beside the one in the module's class."""
    patch, order = patch_of(module), type(module).__mro__
    if patch is None:
        return []
    before = {id(owner): layer for layer, owner in itertools.pairwise(order)}
    pairs = [(getattr(each.owner, each.name), getattr(before[id(each.owner)], each.name)) for each in patch.methods]
    return [pair for pair in pairs if callable(pair[0])]


def patch_module(module: nn.Module, variant: Variant | None) -> None:
    if id(module) in _BENEATH_OVERLAYS:
        _BENEATH_OVERLAYS[id(module)] = variant
    else:
        _change_class(module, variant)


def _change_class(module: nn.Module, variant: Variant | None) -> None:
    """Also changes the bound methods that libraries such as accelerate keep as the module's attributes."""
    bound = {name: own for name, own in vars(module).items() if type(own) is MethodType and own.__self__ is module}
    earlier = _replacements(module) if bound else []
    originals = {each: original for original, ours in earlier for each in (ours, ours.__wrapped__)}
    set_patch(module, variant)
    replacements = dict(_replacements(module) if bound else [])
    for name, method in bound.items():
        original = originals.get(method.__func__, method.__func__)
        if (function := replacements.get(original, original)) is not method.__func__:
            vars(module)[name] = MethodType(function, module)


def _refuse_recomputation() -> None:
    raise RuntimeError(
        "a checkpoint could recompute with other masks, since patch or unpatch was called between its two runs. Call "
        "either before the forward pass, or after backward"
    )


@contextlib.contextmanager
def _guarding_checkpoints(modules: list[nn.Module]) -> Iterator[None]:
    """Nothing shows which modules a checkpoint will run, so a change to any of them stops all that are waiting."""
    classes = list(map(type, modules))
    yield
    if any(type(module) is not cls for module, cls in zip(modules, classes, strict=True)):
        before_any_recomputation(_refuse_recomputation)


def patch(model: nn.Module, *, fuse: bool = True, skip: bool = False) -> PatchReport:
    """Send the dropout of `model` to our kernels, in place, and report what was replaced. See docs/patch.md.

    With `fuse`, dropout also shares a kernel with the operations around it. The masks are the same either way.
    With `skip`, a branch is not computed for the samples that its drop path drops. See docs/skipping.md.
    """
    check_model(model)
    for name, flag in (("fuse", fuse), ("skip", skip)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    forget_if_code_changed(modules := list(model.modules()))
    roles = {id(module): role for layer in modules for module, role in adapter_roles(layer)}
    with _guarding_checkpoints(modules):
        for module in modules:
            cls = own_class(module)
            role = own_role(module, cls) or roles.get(id(module), "")
            adapters = [each for each, its_role in adapter_roles(module) if its_role == LORA_LINEAR]
            is_fused = fuse and not role and not isinstance(module, jit.ScriptModule)
            parts = parts_of(module, cls, adapters) if is_fused else None
            patch_module(module, Variant(role, parts=parts, gates=gates_of(module) if skip else None))
    report = describe(model)
    if skip:
        add_branches(report, model)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`."""
    check_model(model)
    with _guarding_checkpoints(modules := list(model.modules())):
        for module in modules:
            patch_module(module, None)


def overlay(changes: Changes, module: nn.Module, variant: Variant) -> None:
    """Gives the module this variant until the changes are undone. A `patch` or `unpatch` meanwhile waits for that."""

    def lift() -> None:
        if id(module) in _BENEATH_OVERLAYS:
            _change_class(module, _BENEATH_OVERLAYS[id(module)])
            del _BENEATH_OVERLAYS[id(module)]

    changes.append(lift)
    _BENEATH_OVERLAYS[id(module)] = (patch := patch_of(module)) and patch.variant
    _change_class(module, variant)
