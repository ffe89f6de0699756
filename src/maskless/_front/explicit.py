"""Writes a mask to memory, for either front end."""

import math
from collections.abc import Callable

from maskless._core.layout import MASK_DTYPES, Buffer, dtype_name
from maskless._core.mask import Draw, Ints, Where, index_map, is_table
from maskless._ops import plan
from maskless._ops.elementwise import WriteBits, WriteMask
from maskless._ops.problem import Host
from maskless._ops.signature import bits

_LABELS = ("mask_out", "out"), ("bits_out", "out")


def check_mask_dtype(dtype: object, packed: bool) -> str:
    """Return the name of the dtype that `keep_mask` makes."""
    name = dtype_name(dtype)
    if name not in (MASK_DTYPES[:2] if packed else MASK_DTYPES):
        raise TypeError(f"dtype must be one of {MASK_DTYPES[:2] if packed else MASK_DTYPES}, got {dtype}")
    return "uint8" if packed else name


def stored_shape(shape: Ints, packed: bool) -> Ints:
    return bits({}, shape) if packed else shape


def write_mask(draw: Draw, shape: Ints, packed: bool, out: Buffer, host: Host, new: Callable[[Ints], Buffer]) -> None:
    if not packed:
        plan.run(WriteMask(mask_out=out), draw, host, _LABELS, shape)
        return
    (first, steps), own_steps = index_map(shape, draw.where), index_map(shape, Where())[1]
    is_consecutive = all(size == 1 or step == own for size, step, own in zip(shape, steps, own_steps, strict=True))
    if is_consecutive and first % 8 == 0 and not is_table(draw.key):
        flat = draw._replace(where=Where(), offset=first)
        plan.run(WriteBits(bits_out=out), flat, host, _LABELS, (math.prod(shape),))
    else:
        # A byte's eight decisions come from several Philox blocks, so they are laid out flat first.
        mask = new(shape)
        plan.run(WriteMask(mask_out=mask), draw, host)
        plan.run(WriteBits(mask=mask.reshape(-1), bits_out=out), Draw(None, 0.0, 1.0), host, _LABELS)
