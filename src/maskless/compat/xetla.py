"""Provides Intel XeTLA's `mask_gen_t`, with the original's bits."""

import math
import numbers

import numpy as np

from maskless._core.layout import Buffer, dtype_name
from maskless._core.mask import Draw, check_int, check_p, signed
from maskless._front.frameworks import check_buffer, loaded_torch
from maskless._ops.tile_mask import TileGeometry, WriteTileMask
from maskless.compat._buffers import Named, launch, on_gpu

__all__ = ["MaskGen"]

_MOST_TILE_ELEMENTS = 2**20


class MaskGen:
    """Fills 2-D masks in which 1 means **dropped**. `n` counts columns and `m` rows."""

    def __init__(self, wg_tile_n: int, wg_tile_m: int, sg_tile_n: int, sg_tile_m: int, random_simd: int = 16) -> None:
        self.wg_tile_n = check_int("wg_tile_n", wg_tile_n, 1, 2**31)
        self.wg_tile_m = check_int("wg_tile_m", wg_tile_m, 1, 2**31)
        self.sg_tile_n = check_int("sg_tile_n", sg_tile_n, 8, 2**31)
        self.sg_tile_m = check_int("sg_tile_m", sg_tile_m, 1, 2**31)
        self.random_simd = check_int("random_simd", random_simd, 1, 1025)
        for axis, whole, part in (("n", wg_tile_n, sg_tile_n), ("m", wg_tile_m, sg_tile_m)):
            if whole % part:
                raise ValueError(f"wg_tile_{axis} must be a multiple of sg_tile_{axis}={part}, got {whole}")
        if sg_tile_n * sg_tile_m > _MOST_TILE_ELEMENTS:
            raise ValueError(f"sg_tile_m x sg_tile_n must be at most 2**20, got {sg_tile_m} x {sg_tile_n}")

    @property
    def offset_step(self) -> int:
        """Return what to add to `rand_offset` for a fresh mask."""
        return -(-self.sg_tile_m * self.sg_tile_n // (4 * self.random_simd))

    def __call__(
        self,
        mask: Buffer,
        dropout_prob: float,
        rand_seed: int = 67280421310721,
        rand_offset: int | np.integer | Buffer = 0,
    ) -> None:
        check_buffer("mask", mask)
        if mask.ndim != 2:
            raise ValueError(f"mask must have two axes, got shape {tuple(mask.shape)}")
        threshold = math.floor(float(np.float32(check_p(dropout_prob, "dropout_prob"))) * 2**32)
        draw = Draw(_key(check_int("rand_seed", rand_seed), rand_offset, mask), threshold / 2**32, 1.0)
        launch(WriteTileMask(mask_out=Named("mask", mask), tile=self._geometry(mask.itemsize)), draw)

    def _geometry(self, itemsize: int) -> TileGeometry:
        rows, columns, line = self.sg_tile_m, self.sg_tile_n, 64 // itemsize
        block_columns = columns if columns < line else math.gcd(columns, line)
        if block_columns < 8:
            raise ValueError(
                f"sg_tile_n must be under {line} or a multiple of 8 for {itemsize}-byte masks, got {columns}"
            )
        return TileGeometry(rows, columns, min(rows, 8), block_columns, self.random_simd, self.wg_tile_n // columns)


def _key(seed: int, offset: object, mask: Buffer) -> object:
    """Returns the key, in which the offset takes the place of the stream."""
    if isinstance(offset, numbers.Integral):
        return seed, check_int("rand_offset", offset)
    offset = check_buffer("rand_offset", offset)
    if "int" not in dtype_name(offset.dtype) or math.prod(offset.shape) != 1:
        raise TypeError(f"rand_offset must hold one integer, got {offset.dtype} of shape {tuple(offset.shape)}")
    if not on_gpu(offset):
        return seed, int(offset.item()) % 2**64
    if offset.device != mask.device:
        raise ValueError(f"rand_offset must be on {mask.device} like mask, got {offset.device}")
    word = offset.reshape(1).long()
    return loaded_torch().cat([loaded_torch().full_like(word, signed(seed)), word])
