"""What `_ops` hands to a back end once the buffers have been checked."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from maskless._layout import Axis, Layout
from maskless._mask import Draw, Ints

# Operands that are one row long. Inputs apply to every row; outputs are sums over all rows.
ROW_INPUTS = ("bias", "weight", "shift")
ROW_SUMS = ("dbias", "dweight", "dshift")
OUTPUTS = ("out", "mask_out", "second_out", "dquery", "dkey", "dvalue", "dmask", *ROW_SUMS)
MASKS = ("mask", "mask_out", "attn_mask")


class TileGeometry(NamedTuple):
    """How XeTLA's generator cuts a mask: tiles, each read in blocks, from Philox calls made `simd` at a time."""

    rows: int
    columns: int
    block_rows: int
    block_columns: int
    simd: int
    group_tiles: int  # tiles across one workgroup; the grid is padded to whole workgroups

    @property
    def steps(self) -> int:
        return -(-self.rows * self.columns // (4 * self.simd))

    def tiles_across(self, width: int) -> int:
        return -(-width // (self.group_tiles * self.columns)) * self.group_tiles


class Op(NamedTuple):
    """A family of kernels and its options. The operands that a call passes choose the rest: `dy` means backward."""

    family: str = "elementwise"
    variant: str = (
        ""  # elementwise: an activation, or "affine". softmax and attention: "causal". norm: "layer" or "rms"
    )
    packed: str = ""  # the operand, if any, that holds one bit per element
    tile: TileGeometry | None = None


class Problem(NamedTuple):
    op: Op
    shape: Ints
    layouts: dict[str, Layout]  # in the order of the launch's arguments
    index_steps: Ints
    drawn: bool

    @property
    def is_double(self) -> bool:
        return any(layout.dtype == "float64" for name, layout in self.layouts.items() if name not in MASKS)

    @property
    def is_indexed(self) -> bool:
        return self.drawn or self.op.packed == "mask"

    @property
    def mask_steps(self) -> Ints:
        """Zeros if the kernel needs no mask index, so that the index keeps no loops apart."""
        return self.index_steps if self.is_indexed else (0,) * len(self.shape)

    @property
    def position_steps(self) -> Ints:
        """These count the queries of a causal softmax."""
        return tuple(int(axis == -2 and self.op.variant == "causal") for axis in range(-len(self.shape), 0))

    @property
    def leader(self) -> str:
        """The output whose order in memory the kernel follows."""
        return next(name for name in OUTPUTS if name in self.layouts)

    def in_memory_order(self, axes: Sequence[Axis]) -> list[Axis]:
        """Sort one entry per axis from the leader's largest stride to its smallest."""
        strides = self.strides(self.leader)
        return [axes[axis] for axis in sorted(range(len(axes)), key=lambda axis: -abs(strides[axis]))]

    def strides(self, name: str) -> Ints:
        """An operand's byte strides, broadcast to the problem's shape. A packed mask is addressed by index instead."""
        layout = self.layouts[name]
        if name == self.op.packed:
            return (0,) * len(self.shape)
        own = tuple(stride if size > 1 else 0 for size, stride in zip(layout.shape, layout.strides, strict=True))
        return (0,) * (len(self.shape) - len(own)) + own


# Called with the operands, their addresses, the draw, the first mask index, and the family's three numbers.
Launch = Callable[[Sequence[Any], list[int], Draw, int, Sequence[float]], None]
