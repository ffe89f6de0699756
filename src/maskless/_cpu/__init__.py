"""The CPU back end: Numba kernels on explicit SIMD vectors."""

from maskless._cpu import elementwise, tile_mask
from maskless._problem import Launch, Problem

_FAMILIES = {"elementwise": elementwise.prepare, "tile_mask": tile_mask.prepare}


def prepare(problem: Problem) -> Launch:
    return _FAMILIES[problem.op.family](problem)
