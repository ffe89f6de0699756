"""Implements `install` and `uninstall`, which put our kernels behind torch's own operators for the whole process."""

import functools
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from maskless._core.warning import MasklessWarning
from maskless.torch._checkpoints import before_recomputation, recomputes_without
from maskless.torch._internals import check_installable, forget_kernel_choices, is_real
from maskless.torch._runtime.keys import in_backward
from maskless.torch._stand_ins import OPERATORS, SDPA, native

# Autograd's key comes first, and inference mode skips it.
_CPU_KEYS, _GPU_KEYS = ("AutogradCPU", "CPU"), ("AutogradCUDA", "CUDA")
_NAMES = (SDPA, *(name + suffix for name in OPERATORS for suffix in ("", "_")))
_NOT_REACHED = (
    "maskless.torch.install() leaves dropout in compiled or transformed code, and on tensor subclasses, to torch. "
    "A checkpoint that runs such code eagerly in only one of its two runs gets wrong gradients: use patch(model)"
)
_OTHER_MASKS = (
    "a checkpoint would recompute with other masks, since install() reached only one of its two runs. Call install "
    "before the forward pass and uninstall after backward, and use patch(model) for compiled code"
)
_lock = threading.Lock()
_libraries: list[torch.library.Library] = []  # Torch undoes a library's registrations when it is collected.


def _drops(name: str, args: Sequence[Any]) -> bool:
    if name == SDPA:
        return len(args) > 4 and args[4] > 0  # The dispatcher leaves out trailing arguments that have their defaults.
    _, p, training = args
    return p > 0 and training


def _check_still_installed() -> None:
    if not is_installed():
        raise RuntimeError(_OTHER_MASKS)


def _guard_checkpoints() -> None:
    if recomputes_without(_check_still_installed):
        raise RuntimeError(_OTHER_MASKS)
    before_recomputation(_check_still_installed)


def _register(library: torch.library.Library, name: str, key: str) -> None:
    previous = torch.library.get_kernel(f"aten::{name}", key)

    def kernel(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> Tensor:
        own = functools.partial(previous.call_boxed, keys)
        if is_real([each for each in args if isinstance(each, Tensor)]):
            if _drops(name, args):
                _guard_checkpoints()
            return native(own, name)(*args, **kwargs)
        # A compiled graph is cached under a key that says nothing of `install`, so it must not depend on it.
        if _drops(name, args):
            warnings.warn(_NOT_REACHED, MasklessWarning, stacklevel=1)
        return own(*args, **kwargs)

    library.impl(name, kernel, key, with_keyset=True)


def is_installed() -> bool:
    return bool(_libraries)


def _check_not_in_backward(name: str) -> None:
    if in_backward():
        raise RuntimeError(f"{name} must not be called during backward: checkpoints would recompute with other masks")


def install() -> None:
    """Send every eager call of torch's dropout and CPU attention dropout, on any thread, to our kernels.

    See docs/patch.md.
    """
    _check_not_in_backward("install")
    check_installable()
    with _lock:
        if _libraries:
            return
        library = torch.library.Library("aten", "IMPL")
        for name in _NAMES:
            for key in _CPU_KEYS if name == SDPA else _CPU_KEYS + _GPU_KEYS:
                _register(library, name, key)
            forget_kernel_choices(name)
        _libraries.append(library)


def uninstall() -> None:
    """Undo `install`. Patched models stay patched."""
    _check_not_in_backward("uninstall")
    with _lock:
        if _libraries:
            _libraries.clear()
            for name in _NAMES:
                forget_kernel_choices(name)
