"""Serves a GPU with Triton's kernels where they work, and with the portable back end where they do not."""

import importlib
import warnings
from collections.abc import Sequence

import torch

from maskless._core import loading
from maskless._core.layout import Buffer
from maskless._core.mask import Draw
from maskless._core.warning import MasklessWarning
from maskless._gpu import health
from maskless._ops.problem import Binder, Launch, Problem
from maskless._portable import backend as portable

_has_warned = False


def prepare(problem: Problem) -> Binder:
    device = torch.device(problem.layouts[problem.leader].device)
    bind_portable, has_failed = portable.prepare(problem), False
    if reason := health.trouble(device):
        health.warn_of_trouble(reason)
        return bind_portable
    bind_kernel = loading.uninterrupted(lambda: importlib.import_module("maskless._gpu.backend")).prepare(problem)

    def bind(draw: Draw, first_index: int, numbers: Sequence[float]) -> Launch:
        run_kernel, draw = bind_kernel(draw, first_index, numbers), draw._replace(key=None)

        def launch(tensors: Sequence[Buffer], addresses: list[int], key: object) -> None:
            nonlocal has_failed
            if reason := health.trouble(device):  # The trial may have been put off until now.
                health.warn_of_trouble(reason)
            elif not has_failed:
                try:
                    return run_kernel(tensors, addresses, key)
                except health.KernelError as error:
                    has_failed = True
                    _warn_of_failure(error)
            bind_portable(draw, first_index, numbers)(tensors, addresses, key)

        return launch

    return bind


def _warn_of_failure(error: health.KernelError) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        message = f"maskless takes a slower route, with the same masks, wherever a kernel fails: {error}"
        warnings.warn(f"{message}. {health.PLEASE_REPORT}", MasklessWarning, stacklevel=1)
