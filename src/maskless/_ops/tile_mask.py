"""Declares XeTLA's mask generator."""

from typing import NamedTuple

from maskless._ops.signature import A, MaskOutput, N, Signature


class TileGeometry(NamedTuple):
    """Says how XeTLA cuts a mask: into tiles, each read in blocks, from Philox calls made `simd` at a time."""

    rows: int
    columns: int
    block_rows: int
    block_columns: int
    simd: int
    group_tiles: int  # This many tiles lie across one workgroup. The grid is padded to whole workgroups.

    @property
    def steps(self) -> int:
        return -(-self.rows * self.columns // (4 * self.simd))

    def tiles_across(self, width: int) -> int:
        return -(-width // (self.group_tiles * self.columns)) * self.group_tiles


class WriteTileMask(Signature[A, N]):
    mask_out: MaskOutput[A]  # It is 1 where an element is dropped.
    tile: TileGeometry
