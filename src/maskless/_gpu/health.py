"""Finds out whether a GPU can run our kernels. Being installed is not enough: Triton must draw a known mask there."""

import functools
import hashlib
import importlib.util
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

from maskless._core.mask import KNOWN_DIGEST, KNOWN_DRAW, KNOWN_SHAPE
from maskless._core.warning import MasklessWarning
from maskless._ops import plan
from maskless._ops.elementwise import DropoutForward
from maskless._ops.problem import Host

_OLDEST_CAPABILITY = 8, 0  # Triton supports no older NVIDIA GPU.
_HOST = Host()
_TROUBLES: dict[torch.device, str] = {}
PLEASE_REPORT = "Please report this, with the output of `python -m maskless`"


class KernelError(RuntimeError):
    """A kernel could not be compiled or launched. The call's inputs are as they were."""


def trouble(device: torch.device) -> str:
    """Says why our kernels cannot run on this GPU, or returns "" if they can."""
    if device not in _TROUBLES:
        found = _trouble_in_setup(device) or _trouble_in_trial(device)
        if found is None:
            return ""
        _TROUBLES[device] = found
    return _TROUBLES[device]


def _trouble_in_setup(device: torch.device) -> str:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not torch.cuda.is_available():
        return ""
    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip is None and capability < _OLDEST_CAPABILITY:
        return f"Triton does not support compute capability {capability[0]}.{capability[1]}"
    try:
        import triton

        triton.runtime.driver.active  # noqa: B018  (Making the driver compiles a C extension.)
    except Exception as error:  # A missing compiler, header or library each raise something else.
        return f"Triton cannot start ({error})"
    return ""


def _trouble_in_trial(device: torch.device) -> str | None:
    """Returns None if the trial must be put off, because the host may not wait for the GPU now."""
    if not torch.cuda.is_available():  # The tensors are fake, and nothing will be launched.
        return ""
    if torch.cuda.is_current_stream_capturing():
        return None
    try:
        with ThreadPoolExecutor(1, "maskless-trial") as thread:  # The caller's modes and tracers do not reach there.
            digest = thread.submit(_known_digest, device).result()
    except KernelError as error:
        return f"{error}. {PLEASE_REPORT}"
    except RuntimeError as error:
        if "synchronizing" not in str(error):  # That is the error of `torch.cuda.set_sync_debug_mode`.
            raise
        return None
    return "" if digest == KNOWN_DIGEST else f"a kernel drew a wrong mask. {PLEASE_REPORT}"


def _known_digest(device: torch.device) -> str:
    x = torch.ones(KNOWN_SHAPE, dtype=torch.bfloat16, device=device)
    plan.run(DropoutForward(x=x, out=(out := torch.zeros_like(x))), KNOWN_DRAW, _HOST, backend="triton")
    return hashlib.sha256(out.cpu().eq(KNOWN_DRAW.scale).numpy().tobytes()).hexdigest()


@functools.cache
def warn_of_trouble(reason: str) -> None:
    warnings.warn(
        "maskless cannot use its kernels on this GPU. Calls without a key in patched models stay with torch, and "
        f"others take a slower route, with the same masks. The reason: {reason}",
        MasklessWarning,
        stacklevel=1,
    )
