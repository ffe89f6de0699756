"""`monte_carlo`: dropout, and nothing else, in a model that is in evaluation."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import jit, nn

from maskless.torch._patch import switches
from maskless.torch._patch.classes import own_class, patch_of, refusal
from maskless.torch._patch.methods import DROP_PATH, Variant, has_drop_path, methods_of, replaced_methods
from maskless.torch._patch.model import patch_module
from maskless.torch._patch.report import scripted_dropout_in
from maskless.torch._runtime.checks import check_model

# In the code of these, `training` only chooses between dropout and a fast path that has none.
_TORCHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.RNNBase)
_DROPOUT_NAME = re.compile(r"(?<!Patch)(?<!Token)Dropout|DropPath|DropConnect|StochasticDepth")

_find = functools.lru_cache(maxsize=1024)(replaced_methods)
_is_drop_path = functools.lru_cache(maxsize=1024)(has_drop_path)


# A class that was collected and made again would make compiled code compile again.
_keep_alive: Callable[[Any], Any] = functools.lru_cache(maxsize=1024)(id)


def _is_dropout_alone(module: nn.Module) -> bool:
    names = (
        [module.original_name]
        if isinstance(module, jit.ScriptModule)
        else [each.__name__ for each in type(module).__mro__]
    )
    is_leaf = next(module.children(), None) is None
    return isinstance(module, _TORCHS) or (is_leaf and any(map(_DROPOUT_NAME.search, names)))


def _variant_for(name: str, module: nn.Module) -> tuple[Variant | None, bool]:
    """What to patch the module with, if anything, and whether to set its `training` too."""
    cls, patch = own_class(module), patch_of(module)
    if _is_dropout_alone(module) or _is_drop_path(cls):
        return None if patch else Variant(DROP_PATH if _is_drop_path(cls) else ""), True
    try:
        if scripted_dropout_in(module):
            raise switches.Unreadable("it is in TorchScript")
        variant = Variant(sampling=True)
        if not _find(cls, variant):
            return None, False
        if refusal(cls):
            raise switches.Unreadable(refusal(cls))
        return variant, False
    except switches.Unreadable as reason:
        if isinstance(module, jit.ScriptModule) or any(switches.has_other_use(each) for *_, each in methods_of(cls)):
            where = f"{name or 'the model itself'} ({cls.__name__})"
            raise ValueError(f"monte_carlo cannot turn on only the dropout in {where}: {reason}") from None
        return None if patch else Variant(), True


@contextlib.contextmanager
def monte_carlo(model: nn.Module) -> Iterator[None]:
    """Inside, every dropout site of a model in evaluation drops, and all else stays as it is. See docs/samples.md.

    The model is patched meanwhile, so `keyed` works inside.
    """
    check_model(model)
    changes = [(module, *_variant_for(name, module)) for name, module in model.named_modules()]
    with contextlib.ExitStack() as stack:
        for module, variant, is_training in changes:
            if variant is not None:
                patch = patch_of(module)
                stack.callback(patch_module, module, patch and patch.variant, _find)
                _keep_alive(type(module))
                patch_module(module, variant, _find)
                _keep_alive(type(module))
            if is_training:
                stack.callback(setattr, module, "training", module.training)
                module.training = True
        yield
