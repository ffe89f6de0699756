"""Holds each kernel's block shapes. All fit in the 99 KiB of shared memory of sm_86, and so in sm_80's and sm_90's.

They were chosen by instruction counts and register use. `make gpu-sweep` times the alternatives on a GPU.
"""

from typing import NamedTuple


class Block(NamedTuple):
    """In attention, rows are queries and columns are keys. `stages` of a loop's loads are in flight at once."""

    rows: int
    columns: int
    warps: int = 4
    stages: int = 1


# A table's keys are the largest sizes that its entries serve. The last entry also serves all that are larger.
TABLES: dict[str, dict[int, Block]] = {
    # These go by the row's width.
    "flat": {0: Block(1, 4096)},
    "elementwise": {8: Block(256, 8), 64: Block(64, 64), 256: Block(16, 256)},
    "elementwise down": {4: Block(512, 4), 16: Block(128, 16), 64: Block(64, 64)},
    "norm": {
        32: Block(64, 32),
        256: Block(4, 256, 1),
        512: Block(2, 512, 1),
        1024: Block(1, 1024, 1),
        2048: Block(1, 2048, 2),
        4096: Block(1, 4096, 4),
        8192: Block(1, 8192, 8),
    },
    "norm backward": {
        32: Block(64, 32),
        256: Block(8, 256),
        512: Block(4, 512),
        1024: Block(2, 1024),
        2048: Block(1, 2048),
        4096: Block(1, 4096, 8),
        8192: Block(1, 8192, 16),
    },
    "softmax": {
        32: Block(16, 32, 1),
        128: Block(8, 128, 1),
        256: Block(4, 256, 1),
        512: Block(2, 512, 1),
        1024: Block(1, 1024, 1),
        2048: Block(1, 2048, 2),
        4096: Block(1, 4096, 4),
        8192: Block(1, 8192, 8),
    },
    "long rows": {0: Block(1, 4096, 8)},
    "sums": {2048: Block(128, 16), 8192: Block(64, 32), 8193: Block(16, 128)},
    "linear sums": {0: Block(8, 32, 1)},
    # These go by the bytes of one column of the weight.
    "linear forward": {32: Block(32, 128, 4, 3), 128: Block(32, 128, 4, 2), 256: Block(32, 64, 4, 2)},
    "linear backward": {32: Block(32, 128, 4, 2), 128: Block(32, 64, 4, 2), 256: Block(16, 64, 4, 2)},
    # These go by the bytes of one head's key or value, for 16-bit data.
    "attention forward": {128: Block(64, 64, 4, 3), 256: Block(128, 32, 8, 3), 512: Block(64, 32, 4, 1)},
    "attention queries": {128: Block(128, 64, 8, 3), 256: Block(128, 32, 8, 2), 512: Block(32, 32, 8, 1)},
    "attention keys": {128: Block(128, 64, 8, 2), 256: Block(64, 32, 4, 2), 512: Block(32, 32, 8, 1)},
    "attention mask": {256: Block(64, 64, 4, 1), 512: Block(32, 32, 4, 1)},
    # In float32, all four kernels share one table.
    "attention float32": {256: Block(64, 32, 4, 1), 512: Block(16, 32, 4, 1), 1024: Block(16, 16, 4, 1)},
}


def block_for(table: str, size: int = 0, backend: str = "cuda") -> Block:
    entries = TABLES[table]
    block = entries[min((limit for limit in entries if size <= limit), default=max(entries))]
    return block._replace(stages=1) if backend == "hip" else block  # AMD's GPUs have 64 KiB of shared memory
