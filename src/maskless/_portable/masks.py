"""Draws a mask with the CPU's kernels, and sends it to a device as packed bits."""

import numpy as np
import torch
from torch import Tensor

from maskless._core.mask import Draw, Ints, host_key, is_table, signed, split_table
from maskless._ops.elementwise import WriteMask
from maskless._ops.plan import run
from maskless._ops.problem import Host


def key_on_host(key: object) -> tuple[int, int] | np.ndarray | None:
    """Reads a key back, which waits for its device."""
    if not is_table(key):
        return None if key is None else host_key(key)
    table, stream = split_table(key)
    entries = table.cpu().numpy().copy()
    entries[..., 1] ^= signed(stream)
    return entries


def unpacked(bits: Tensor) -> Tensor:
    return (bits[:, None] & _bit_values(bits)).flatten() != 0


def packed(keep: Tensor) -> Tensor:
    flags = torch.nn.functional.pad(keep.to(torch.uint8), (0, -len(keep) % 8)).view(-1, 8)
    return (flags * _bit_values(flags)).sum(-1)


def _bit_values(like: Tensor) -> Tensor:
    return (2 ** torch.arange(8, device=like.device)).to(torch.uint8)


def sent(mask: np.ndarray, device: torch.device) -> Tensor:
    bits = torch.from_numpy(np.packbits(mask, bitorder="little")).to(device)
    return unpacked(bits)[: mask.size].view(mask.shape)


def drawn(draw: Draw, shape: Ints, device: torch.device, host: Host) -> Tensor:
    """Returns decisions that broadcast to the shape. The key must be on the host."""
    if draw.key is None:
        return torch.ones((), dtype=torch.bool, device=device)
    keyed_axes = [axis for axis, size in enumerate(np.shape(draw.key)[:-1]) if size != 1]
    still_axes = {*draw.where.shared_axes} - {*keyed_axes}
    mask = np.empty([min(size, 1) if axis in still_axes else size for axis, size in enumerate(shape)], bool)
    run(WriteMask(mask_out=mask), draw, host, backend="cpu")
    return sent(mask, device)
