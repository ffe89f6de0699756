"""Says which kernel serves each signature."""

from maskless._gpu.kernels import attention, elementwise, linear, norm, softmax, tile_mask
from maskless._gpu.runtime.launch import make_binder
from maskless._ops.attention import AttentionBackward, AttentionForward
from maskless._ops.elementwise import ELEMENTWISE
from maskless._ops.linear import LinearBackward, LinearForward
from maskless._ops.norm import NormBackward, NormForward
from maskless._ops.problem import Binder, Problem
from maskless._ops.softmax import SoftmaxBackward, SoftmaxForward
from maskless._ops.tile_mask import WriteTileMask

_LAYOUTS = {
    **dict.fromkeys(ELEMENTWISE, elementwise.lay_out),
    **dict.fromkeys((NormForward, NormBackward), norm.lay_out),
    **dict.fromkeys((SoftmaxForward, SoftmaxBackward), softmax.lay_out),
    **dict.fromkeys((AttentionForward, AttentionBackward), attention.lay_out),
    **dict.fromkeys((LinearForward, LinearBackward), linear.lay_out),
    WriteTileMask: tile_mask.lay_out,
}


def prepare(problem: Problem) -> Binder:
    return make_binder(problem, _LAYOUTS[problem.form.signature])
