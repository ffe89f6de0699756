"""Finds the modules in which torch may draw a dropout mask, which no key can choose."""

import functools
import re
from types import FunctionType

from torch import nn

from maskless.torch._internals import is_compiled_wrapper
from maskless.torch._patch import huggingface
from maskless.torch._patch.classes import own_class, patch_of, refusal
from maskless.torch._patch.methods import (
    Variant,
    has_drop_path,
    methods_of,
    names_in,
    reached_from_forward,
    replaced_methods,
)
from maskless.torch._patch.reach import functions_reached
from maskless.torch._patch.report import OWN_DRAWS, left_in_class, left_in_module, runs_replacement

_MASK_DRAWS = {"bernoulli", "bernoulli_", "native_dropout", "feature_dropout"}
_RATE = re.compile(r"keep_?prob|survival|(?<!layer)(?<!layer_)drop\w*_(prob|rate|ratio|p$)")


@functools.lru_cache(maxsize=1024)
def _has_dropout(cls: type) -> bool:
    """That `patch` replaces."""
    is_ours = cls.__module__.startswith("maskless.")
    return not is_ours and (has_drop_path(cls) or any(method.kinds for method in replaced_methods(cls, Variant())))


def is_unpatched(module: nn.Module) -> bool:
    """Whether it has dropout that `patch` would have replaced."""
    cls = own_class(module)
    if not _has_dropout(cls) or patch_of(module) or is_compiled_wrapper(module):
        return False
    return getattr(module, "p", None) != 0 and not refusal(cls)


def _draws_a_mask(function: FunctionType) -> bool:
    """Uniform numbers also serve as noise and for masking the input, so they count only beside a dropout's names."""
    names = names_in(function)
    is_dropout = "drop" in function.__qualname__.lower() or any(map(_RATE.search, names))
    return bool(names & _MASK_DRAWS or (names & OWN_DRAWS and is_dropout))


@functools.lru_cache(maxsize=1024)
def _class_may_draw(cls: type, is_patched: bool) -> bool:
    if cls.__module__.startswith("maskless.") or has_drop_path(cls):
        return not is_patched and has_drop_path(cls)
    if (not is_patched if _has_dropout(cls) else "Drop" in cls.__name__) or left_in_class(cls, True):
        return True
    reached = reached_from_forward(cls)
    methods = [method for _, name, method in methods_of(cls) if name in reached]
    return any(_draws_a_mask(each) for method in methods for each in functions_reached(method))


def may_draw_by_itself(module: nn.Module) -> bool:
    patch = patch_of(module)
    if is_compiled_wrapper(module):
        return False
    if _class_may_draw(own_class(module), patch is not None) or any(left_in_module(module)):
        return True
    if patch is None or not patch.methods:
        return False
    is_replaced = all(runs_replacement(module, method.name) for method in patch.methods if method.kinds)
    return not (is_replaced and huggingface.chooses_known_attention(module))
