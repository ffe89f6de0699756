"""Describes what a module is made of, as far as that decides which of its reads of `training` are dropout's."""

import re
from typing import NamedTuple

from torch import jit, nn

from maskless.torch._code.members import methods_of, names_in
from maskless.torch._internals import children_of
from maskless.torch._patch.classes import own_class
from maskless.torch._patch.methods import is_drop_path
from maskless.torch._probe.findings import remembered
from maskless.torch._sites.catalogue import MULTI_HEAD
from maskless.torch._sites.leftovers import class_drops, has_recurrent_dropout
from maskless.torch._sites.trials import Subject, only_masks

# Names decide only where neither the code nor a trial can: for a module with state, and for a callee that is not known.
_CLASS_NAME = re.compile(r"(?<!Patch)(?<!Token)Dropout|DropPath|DropConnect|StochasticDepth")
DROPOUT_NAME = re.compile(
    rf"(?<!layer)(?<!layer_)(?<!patch_)(?<!token_)drop(out|_path|_connect|\d?$)|stochastic_depth|{MULTI_HEAD}"
)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Outline(NamedTuple):
    """Describes a module and its children. Equal layers have equal outlines, so their code is read once."""

    cls: type
    is_dropout: bool  # The module itself is dropout, and so must be in training.
    only_drops: bool  # Calling it, or any of its entries, drops or does nothing.
    may_drop: bool
    children: tuple[tuple[str, "Outline"], ...]


@remembered
def is_called_dropout(cls: type) -> bool:
    return any(_CLASS_NAME.search(each.__name__) for each in cls.__mro__)


def _is_dropout(module: nn.Module, cls: type) -> bool:
    if is_drop_path(module, cls):
        return True
    if next(module.children(), None) is not None:
        return False
    if isinstance(module, jit.ScriptModule):
        return bool(_CLASS_NAME.search(module.original_name))
    if is_called_dropout(cls):
        return not hasattr(module, "running_mean")  # A batch norm that also drops must not be in training.
    forward = _forward_of(cls)
    return forward is not None and only_masks(forward, module)


@remembered
def _forward_of(cls: type) -> Subject | None:
    return next((Subject(function, cls) for _, name, function in methods_of(cls) if name == "forward"), None)


@remembered
def _mentions_dropout(cls: type) -> bool:
    return class_drops(cls) or any(DROPOUT_NAME.search(name) for *_, each in methods_of(cls) for name in names_in(each))


def outlines_in(model: nn.Module) -> dict[int, Outline]:
    """Returns the outline of each module, by its id."""
    found: dict[int, Outline] = {}
    begun: set[int] = set()

    def visit(module: nn.Module) -> Outline | None:
        if id(module) not in begun:
            begun.add(id(module))
            parts = ((name, visit(child)) for name, child in children_of(module))
            children, cls = tuple((name, each) for name, each in parts if each is not None), own_class(module)
            is_dropout = _is_dropout(module, cls)
            is_group = cls in _CONTAINERS and all(each.only_drops for _, each in children)
            may_drop = is_dropout or has_recurrent_dropout(module) or any(each.may_drop for _, each in children)
            only_drops = is_dropout or is_group or cls is nn.Identity
            found[id(module)] = Outline(cls, is_dropout, only_drops, may_drop or _mentions_dropout(cls), children)
        return found.get(id(module))

    visit(model)
    return found
