"""Says which tensors the kernels take. On a GPU, Triton must be able to launch: being installed is not enough."""

import functools
import importlib.util
import warnings

import torch
from torch import Tensor

from maskless._core.layout import FLOATS
from maskless.torch._internals import runs_while_tracing
from maskless.torch._runtime import ambient
from maskless.torch._warnings import MasklessWarning

FLOAT_DTYPES = frozenset(getattr(torch, name) for name in FLOATS)
_OLDEST_CAPABILITY = 8, 0  # Triton supports no older NVIDIA GPU.


@runs_while_tracing
def triton_trouble(device_index: int) -> str:
    """Says why Triton cannot launch on this GPU, or returns "" if it can."""
    return _find_trouble(device_index)


@functools.cache
def _find_trouble(device_index: int) -> str:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not torch.cuda.is_available():  # The tensors are fake, and nothing will be launched.
        return ""
    capability = torch.cuda.get_device_capability(device_index)
    if torch.version.hip is None and capability < _OLDEST_CAPABILITY:
        return f"Triton does not support compute capability {capability[0]}.{capability[1]}"
    try:
        import triton

        triton.runtime.driver.active  # noqa: B018  (making the driver compiles a C extension)
    except Exception as error:  # A missing compiler, header or library each raise something else.
        return f"Triton cannot start ({error})"
    return ""


def obstacle(x: Tensor) -> str:
    """Says why the kernels cannot take this tensor, whatever its shape, or returns "" if they can."""
    if x.is_nested or x.layout is not torch.strided:
        return "a nested tensor" if x.is_nested else f"a tensor of layout {x.layout}"
    if x.dtype not in FLOAT_DTYPES:
        return f"a tensor of dtype {x.dtype}"
    return "" if x.is_cpu else device_obstacle(x.device)


def device_obstacle(device: torch.device) -> str:
    if device.type != "cuda":
        return "" if device.type in ("cpu", "meta") else f"a tensor on {device.type}"
    trouble = triton_trouble(device.index or 0)
    return f"a tensor on cuda, where {trouble}" if trouble else ""


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, MasklessWarning, stacklevel=4)


def warn_left_to_torch(reason: str) -> None:
    ambient.chooser.refuse(f"it drops {reason}", "Drop a plain float tensor there, or set the rate to 0")
    if not torch.compiler.is_compiling():
        _warn_once(f"maskless leaves dropout on {reason} to torch")
