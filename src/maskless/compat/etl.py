"""Provides ETL's dropout mask generators."""

import math
from typing import Any, TypeVar

import numpy as np

from maskless._core.layout import FLOATS, NUMPY_DTYPES, Buffer, dtype_name
from maskless._core.mask import Draw, Key, check_p, host_key, scale_of
from maskless._front.frameworks import check_buffer, is_tensor, loaded_torch
from maskless._front.rng import Rng, check_rng, key_from
from maskless._ops.elementwise import DropoutForward, WriteMask
from maskless.compat._buffers import Named, launch

__all__ = [
    "MaskGenerator",
    "dropout_mask",
    "inverted_dropout_mask",
    "state_dropout_mask",
    "state_inverted_dropout_mask",
]

_AHEAD = 1024
_Filled = TypeVar("_Filled", bound=Buffer)


class MaskGenerator:
    """Gives one endless stream of mask values, however it is cut. The functions of this module make one."""

    def __init__(self, p: float, rng: Rng = None, dtype: Any = np.float64, inverted: bool = False) -> None:
        self._p, self._inverted = check_p(p), inverted
        self._dtype = dtype_name(dtype if type(dtype).__module__ == "torch" else np.dtype(dtype))
        if self._dtype not in FLOATS:
            raise TypeError(f"dtype must be one of {FLOATS}, got {dtype}")
        check_rng(rng)
        self._key = Key(*host_key(key_from(rng if p else 0)))
        self._position = 0
        self._ahead: tuple[int, np.ndarray | tuple[()]] = 0, ()  # It holds a position, and the values from there on.

    def __call__(self) -> np.floating:
        start, values = self._ahead
        if self._position - start >= len(values):
            start, values = self._ahead = self._position, self._write(np.empty(_AHEAD, NUMPY_DTYPES[self._dtype]))
        self._position += 1
        return values[self._position - 1 - start]

    def fill(self, y: _Filled) -> _Filled:
        self._write(y)
        self._position += math.prod(y.shape)
        return y

    def like(self, y: _Filled) -> _Filled:
        check_buffer("y", y)
        return self.fill((loaded_torch() if is_tensor(y) else np).empty_like(y))

    def __str__(self) -> str:
        return f"{'inverted_' if self._inverted else ''}dropout(p={self._p})"

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_ahead": (0, ())}

    def _write(self, y: _Filled) -> _Filled:
        key = (self._key.seed, self._key.stream) if self._p else None
        draw = Draw(key, self._p, scale_of(self._p), offset=self._position)
        named = Named("y", y)
        launch(DropoutForward(out=named) if self._inverted else WriteMask(mask_out=named), draw)
        return y


def state_dropout_mask(p: float, rng: Rng = None, dtype: Any = np.float64) -> MaskGenerator:
    """Return a generator of values that are 0 with probability `p`, and otherwise 1."""
    return MaskGenerator(p, rng, dtype)


def state_inverted_dropout_mask(p: float, rng: Rng = None, dtype: Any = np.float64) -> MaskGenerator:
    """Return a generator of values that are 0 with probability `p`, and otherwise `1 / (1 - p)`."""
    return MaskGenerator(p, rng, dtype, inverted=True)


dropout_mask = state_dropout_mask
inverted_dropout_mask = state_inverted_dropout_mask
