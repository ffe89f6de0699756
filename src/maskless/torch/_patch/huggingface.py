"""Follows the registry in which Hugging Face models look up their attention function on each call."""

from collections.abc import Callable
from typing import Any

from torch import nn

from maskless.torch._patch.live import Function, Replace, Replacements


def chooses_known_attention(module: nn.Module) -> bool:
    """Tells whether we can replace the attention. Flash, flex and the hub's kernels drop in code of their own."""
    return getattr(getattr(module, "config", None), "_attn_implementation", None) in (None, "eager", "sdpa")


class RegistryStandIn:
    """Answers as the real registry does, with each function rebound."""

    def __init__(self, resolve: Callable[[], Any], rebind: Replace) -> None:
        self._resolve = resolve
        self._replacements = Replacements(lambda: list(resolve().values()), rebind)

    def get_interface(self, *args: object, **kwargs: object) -> Function:
        return self._replacements.of(self._resolve().get_interface(*args, **kwargs))

    def __getitem__(self, name: str) -> Function:
        return self._replacements.of(self._resolve()[name])

    def __getattr__(self, name: str) -> object:
        return getattr(self._resolve(), name)
