"""The CPU back end: Numba kernels on explicit SIMD vectors."""

from maskless._cpu import elementwise
from maskless._problem import Launch, Problem

_FAMILIES = {"elementwise": elementwise.prepare}


def prepare(problem: Problem) -> Launch:
    return _FAMILIES[problem.op.family](problem)
