"""Tells torch's objects from NumPy's without importing torch, for the front ends that take either."""

import functools
import sys
from types import ModuleType
from typing import TypeGuard

import numpy as np

from maskless._core.layout import Buffer, TensorLike
from maskless._ops.problem import Host

NUMPY_HOST = Host()


def loaded_torch() -> ModuleType:
    """Returns torch without importing it. Whoever holds a tensor has imported it already."""
    return sys.modules["torch"]


def is_tensor(value: object) -> TypeGuard[TensorLike]:
    return "torch" in sys.modules and isinstance(value, loaded_torch().Tensor)


def is_array(value: object) -> TypeGuard[np.ndarray]:
    """Tells whether this is a NumPy array. A masked one is not, since its memory holds values not meant to be read."""
    return isinstance(value, np.ndarray) and (type(value) is np.ndarray or not isinstance(value, np.ma.MaskedArray))


@functools.cache
def torch_host() -> Host:
    """Returns a host with torch's threads. They spin after each operation, and would compete with any others."""
    torch = loaded_torch()
    return Host(torch.get_num_threads, sys.modules[torch.Generator.__module__].__file__)


def check_buffer(name: str, array: object) -> Buffer:
    """Returns the array or tensor, and raises if the kernels cannot take it."""
    if is_array(array):
        return array
    if not is_tensor(array) or array.is_nested or array.layout is not loaded_torch().strided:
        raise TypeError(f"{name} must be a NumPy array or a dense torch tensor, got {type(array).__name__}")
    if array.is_neg() or (array.numel() and not array.data_ptr()):
        raise TypeError(f"{name} must hold its values in memory, got a lazy, meta or wrapper {type(array).__name__}")
    return array
