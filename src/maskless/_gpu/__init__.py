"""The GPU back end: Triton kernels. It is imported on first use."""

from maskless._gpu import elementwise, norm, softmax, tile_mask
from maskless._problem import Launch, Problem

_FAMILIES = {
    "elementwise": elementwise.prepare,
    "softmax": softmax.prepare,
    "norm": norm.prepare,
    "tile_mask": tile_mask.prepare,
}


def prepare(problem: Problem) -> Launch:
    return _FAMILIES[problem.op.family](problem)
