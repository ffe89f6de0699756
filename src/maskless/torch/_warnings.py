"""Gives each warning about a model once."""

import warnings
import weakref

from torch import nn

from maskless._core.warning import MasklessWarning

_SAID: weakref.WeakKeyDictionary[nn.Module | type, set[str]] = weakref.WeakKeyDictionary()


def warn_once(model: nn.Module | type, topic: str, message: str) -> None:
    """Warn, unless this model or class has had a warning on this topic."""
    said = _SAID.setdefault(model, set())
    if topic not in said:
        warnings.warn(message, MasklessWarning, stacklevel=2)
        said.add(topic)


def label(name: str, module: nn.Module) -> str:
    return f"{name or 'the model itself'} ({type(module).__name__})"
