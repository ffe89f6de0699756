"""Hugging Face models look their attention function up in a registry, on each call."""

from collections.abc import Callable
from typing import Any

from torch import nn

from maskless.torch._patch.live import Replacements


def chooses_known_attention(module: nn.Module) -> bool:
    """Flash and flex attention, and kernels from the hub, drop in code of their own."""
    return getattr(getattr(module, "config", None), "_attn_implementation", None) in (None, "eager", "sdpa")


class RegistryStandIn:
    """Answers as the real registry does, with each function rebound."""

    def __init__(self, resolve: Callable[[], Any], rebind: Callable[[Any], Any]) -> None:
        self._resolve = resolve
        self._replacements = Replacements(lambda: list(resolve().values()), rebind)

    def get_interface(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacements.of(self._resolve().get_interface(*args, **kwargs))

    def __getitem__(self, name: str) -> Any:
        return self._replacements.of(self._resolve()[name])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._resolve(), name)
