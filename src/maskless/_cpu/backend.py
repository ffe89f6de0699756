"""Says which kernel serves each signature."""

from maskless._cpu.kernels import attention, elementwise, norm, softmax, tile_mask
from maskless._ops.attention import AttentionBackward, AttentionForward
from maskless._ops.elementwise import ELEMENTWISE
from maskless._ops.norm import NormBackward, NormForward
from maskless._ops.problem import Binder, Problem
from maskless._ops.softmax import SoftmaxBackward, SoftmaxForward
from maskless._ops.tile_mask import WriteTileMask

_PREPARERS = {
    **dict.fromkeys(ELEMENTWISE, elementwise.prepare),
    **dict.fromkeys((NormForward, NormBackward), norm.prepare),
    **dict.fromkeys((SoftmaxForward, SoftmaxBackward), softmax.prepare),
    **dict.fromkeys((AttentionForward, AttentionBackward), attention.prepare),
    WriteTileMask: tile_mask.prepare,
}


def prepare(problem: Problem) -> Binder:
    return _PREPARERS[problem.form.signature](problem)
