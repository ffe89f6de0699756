"""Gives a model's modules names and classes that neither wrappers nor a patch change."""

from torch import nn

from maskless.torch._internals import WRAPPED_CHILDREN, child_slots

PATCH_ATTRIBUTE = "_maskless_patch"  # Each patched class has this in its dictionary.
_PARALLEL = nn.parallel.DistributedDataParallel, nn.DataParallel
Modules = dict[int, tuple[str, nn.Module]]  # This maps each module's id to its name and the module.


def _collect(module: nn.Module, name: str, found: Modules) -> None:
    found[id(module)] = name, module
    for own, child in child_slots(module).items():
        if child is not None and id(child) not in found:
            is_same = own in WRAPPED_CHILDREN or isinstance(module, _PARALLEL)
            _collect(child, name if is_same else f"{name}.{own}" if name else own, found)


def named_modules(model: nn.Module) -> Modules:
    """Gives the modules the names that they have in the model without its wrappers. A shared one has its first."""
    found: Modules = {}
    _collect(model, "", found)
    return found


def original_of(cls: type) -> type:
    return vars(cls)[PATCH_ATTRIBUTE].original if PATCH_ATTRIBUTE in vars(cls) else cls
