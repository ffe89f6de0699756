"""Writing a mask out, for either front end."""

import math
from collections.abc import Callable
from typing import Any

from maskless import _ops
from maskless._layout import MASK_DTYPES, dtype_name
from maskless._mask import Draw, Ints, Where, index_map
from maskless._problem import Op

READ_PACKED = Op(packed="mask")
_WRITE_PACKED = Op(packed="mask_out")
_LABELS = (("mask_out", "out"),)


def check_mask_dtype(dtype: Any, packed: bool) -> str:
    """Return the name of the dtype that `keep_mask` makes."""
    name = dtype_name(dtype)
    if name not in (MASK_DTYPES[:2] if packed else MASK_DTYPES):
        raise TypeError(f"dtype must be one of {MASK_DTYPES[:2] if packed else MASK_DTYPES}, got {dtype}")
    return "uint8" if packed else name


def stored_shape(shape: Ints, packed: bool) -> Ints:
    return ((math.prod(shape) + 7) // 8,) if packed else shape


def write_mask(draw: Draw, shape: Ints, packed: bool, out: Any, new_bytes: Callable[[Ints], Any]) -> None:
    if not packed:
        _ops.run(_ops.ELEMENTWISE, draw, {"mask_out": out}, labels=_LABELS, shape=shape)
        return
    first, steps = index_map(shape, draw.where)
    flat = (math.prod(shape),)
    own_steps = index_map(shape, Where())[1]
    if first % 8 == 0 and all(
        size == 1 or step == own for size, step, own in zip(shape, steps, own_steps, strict=True)
    ):
        _ops.run(
            _WRITE_PACKED, draw._replace(where=Where(), offset=first), {"mask_out": out}, labels=_LABELS, shape=flat
        )
    else:
        # A byte's eight decisions come from several Philox blocks, so they are laid out flat first.
        mask = new_bytes(shape)
        _ops.run(_ops.ELEMENTWISE, draw, {"mask_out": mask})
        _ops.run(_WRITE_PACKED, Draw(None, 0.0, 1.0), {"mask": mask.reshape(-1), "mask_out": out}, labels=_LABELS)
