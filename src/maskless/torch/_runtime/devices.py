"""Says which tensors we take, and on which devices our own kernels serve them."""

import functools
import warnings

import torch
from torch import Tensor

from maskless._core.layout import FLOATS
from maskless._core.warning import MasklessWarning
from maskless._gpu import health
from maskless.torch._internals import has_context, runs_while_tracing
from maskless.torch._runtime import ambient

FLOAT_DTYPES = frozenset(getattr(torch, name) for name in FLOATS)
# Below this many elements, looking at a chain of calls takes longer than the kernels that it spares.
LEAST_FUSED = 1 << 12
# Below this many, a GPU has finished before the host can launch anything else, and a mask takes at most 1 MiB.
LEAST_ON_A_GPU = 1 << 20
LEAST_IN_A_COMPILED_PATH = 1 << 20  # Below this many, compiled code runs a model's own drop path.


def accelerators() -> list[torch.device]:
    """Returns the devices that this process has used. Under DDP that is one, however many it can see."""
    kind = torch.accelerator.current_accelerator()
    if kind is None or not hasattr(module := torch.get_device_module(kind), "get_rng_state"):
        return []
    is_in_use = getattr(module, "is_initialized", module.is_available)()
    indices = range(module.device_count() if is_in_use else 0)
    return [torch.device(kind.type, index) for index in indices if kind.type != "cuda" or has_context(index)]


def has_several_gpus() -> bool:
    """Each then recomputes its checkpoints on a thread of its own, and all of those restore the CPU's generator."""
    return len(accelerators()) > 1


@runs_while_tracing
def _gpu_trouble(device_index: int) -> str:
    return health.trouble(torch.device("cuda", device_index))


def obstacle(x: Tensor) -> str:
    """Says why no back end takes this tensor, whatever its shape, or returns "" if one does."""
    if x.is_nested or x.layout is not torch.strided:
        return "a nested tensor" if x.is_nested else f"a tensor of layout {x.layout}"
    return "" if x.dtype in FLOAT_DTYPES else f"a tensor of dtype {x.dtype}"


def is_small(x: object) -> bool:
    """Tells whether this is an eager call's float tensor, so small that only the host's time counts."""
    if type(x) is not Tensor or torch.compiler.is_dynamo_compiling():
        return False
    return (
        type(size := x.numel()) is int
        and size < (LEAST_FUSED if x.is_cpu else LEAST_ON_A_GPU)
        and x.is_floating_point()
    )


def suits_kernels(x: Tensor) -> bool:
    return not obstacle(x) and (x.is_cpu or not device_obstacle(x.device))


def is_too_small_to_gain(x: Tensor) -> bool:
    """Tells whether torch keeps a patched call on a GPU. A key may be meant, or a trial may watch for our draws."""
    if not x.is_cuda or x.numel() >= LEAST_ON_A_GPU:
        return False
    return not (ambient.chooser.is_keying() or ambient.running.now.is_trial)


def device_obstacle(device: torch.device) -> str:
    """Says why this device has only the portable back end, or returns "" if it has kernels."""
    if device.type != "cuda":
        return "" if device.type in ("cpu", "meta") else f"a tensor on {device.type}"
    trouble = _gpu_trouble(device.index or 0)
    return f"a tensor on cuda, where {trouble}" if trouble else ""


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, MasklessWarning, stacklevel=4)


def warn_left_to_torch(reason: str) -> None:
    ambient.chooser.refuse(f"it drops {reason}", "Drop a plain float tensor there, or set the rate to 0")
    if not torch.compiler.is_compiling():
        _warn_once(f"maskless leaves dropout on {reason} to torch")


def is_left_to_torch(device: torch.device) -> bool:
    """Tells whether a patched call on this device stays with torch, which is faster than the portable back end."""
    reason = device_obstacle(device)
    if not reason or ambient.chooser.is_keyed_here(device):
        return False
    if device.type != "cuda":
        warn_left_to_torch(reason)
    elif not torch.compiler.is_compiling():
        health.warn_of_trouble(_gpu_trouble(device.index or 0))
    return True
