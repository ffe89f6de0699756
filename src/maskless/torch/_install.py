"""Implements `install` and `uninstall`, which put our kernels behind torch's own operators for the whole process."""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from maskless._core.warning import MasklessWarning
from maskless.torch import _stand_ins
from maskless.torch._family import feature_axes
from maskless.torch._functional import dropout
from maskless.torch._internals import check_installable, forget_kernel_choices, is_real
from maskless.torch._runtime.keys import in_backward

# Autograd's key comes first, and inference mode skips it.
_CPU_KEYS, _GPU_KEYS = ("AutogradCPU", "CPU"), ("AutogradCUDA", "CUDA")
_ATTENTION = "scaled_dot_product_attention"
_NOT_REACHED = (
    "maskless.torch.install() leaves dropout in compiled or transformed code, and on tensor subclasses, to torch. "
    "A checkpoint that runs such code eagerly in only one of its two runs gets wrong gradients: use patch(model)"
)
_MakeStandIn = Callable[[_stand_ins.Function], _stand_ins.Function]
_lock = threading.Lock()
_libraries: list[torch.library.Library] = []  # Torch undoes a library's registrations when it is collected.


def _feature_dropout(x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    return dropout(x, p, training, inplace, shared_axes=feature_axes(x, 2, drops=True))


def _operators() -> dict[str, tuple[tuple[str, ...], _MakeStandIn]]:
    """Maps each operator to the dispatch keys that we take over, and to what makes a stand-in from torch's kernel."""
    operators: dict[str, tuple[tuple[str, ...], _MakeStandIn]] = {_ATTENTION: (_CPU_KEYS, _stand_ins.attention)}
    for name, ours in (_stand_ins.NATIVE | {"feature_dropout": _feature_dropout}).items():
        for suffix in ("", "_"):
            make_stand_in = functools.partial(_stand_ins.native, ours=ours, inplace=bool(suffix))
            operators[name + suffix] = _CPU_KEYS + _GPU_KEYS, make_stand_in
    return operators


def _drops(name: str, args: Sequence[Any]) -> bool:
    if name == _ATTENTION:
        return len(args) > 4 and args[4] > 0  # The dispatcher leaves out trailing arguments that have their defaults.
    _, p, training = args
    return p > 0 and training


def _register(library: torch.library.Library, name: str, key: str, make_stand_in: _MakeStandIn) -> None:
    previous = torch.library.get_kernel(f"aten::{name}", key)

    def kernel(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> Tensor:
        own = functools.partial(previous.call_boxed, keys)
        if is_real([each for each in args if isinstance(each, Tensor)]):
            return make_stand_in(own)(*args, **kwargs)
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

    Do not call it between a checkpointed forward pass and its backward pass. See docs/patch.md.
    """
    _check_not_in_backward("install")
    check_installable()
    with _lock:
        if _libraries:
            return
        library = torch.library.Library("aten", "IMPL")
        for name, (keys, make_stand_in) in _operators().items():
            for key in keys:
                _register(library, name, key, make_stand_in)
            forget_kernel_choices(name)
        _libraries.append(library)


def uninstall() -> None:
    """Undo `install`. Patched models stay patched."""
    _check_not_in_backward("uninstall")
    with _lock:
        if _libraries:
            _libraries.clear()
            for name in _operators():
                forget_kernel_choices(name)
