"""Runs matrix products that do not save a dropped factor, but make it again in backward from what dropout read.

The graph is torch's, with the dropped tensor in it, so hooks see what they always do. Only what is saved differs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from maskless._core.mask import Draw
from maskless.torch._internals import base_of, in_forward_mode, is_plain, is_real, pack_hook, version_of
from maskless.torch._operations.linear import as_rows, product_dtype
from maskless.torch._runtime import ambient
from maskless.torch._runtime.autocast import autocast
from maskless.torch._runtime.dispatch import dispatch
from maskless.torch._runtime.keys import Chosen, draw_key
from maskless.torch._runtime.operation import Operation, Tensors
from maskless.torch._snapshots import snapshot

# A tensor of this shape is saved first. If a checkpoint's other run saves as torch does, it reports the mismatch.
_MARK = (0,) * 7


class _Undropped(NamedTuple):
    x: Tensor
    drop: Callable[[Tensor], Tensor]  # It makes the dropped tensor from `x`, always with the same mask.
    is_held: bool  # This is true if autograd saves `x` anyway.
    versions: tuple[int | None, int | None]  # These are the edit counts of `x` and of the dropped tensor.
    scope: object  # This is its pack hook. A checkpoint that starts later would not find this source again.


_SOURCES = WeakIdKeyDictionary()


def can_remember(tensors: Tensors) -> bool:
    return is_real(tensors) and torch.is_grad_enabled() and not in_forward_mode()


def drop_and_remember(operation: Operation, x: Tensor, draw: Draw, is_held: bool = True) -> Tensor:
    draw, rng = ambient.chooser.placed(x.shape, x.device, draw, None) if ambient.chooser.is_keying() else (draw, None)
    key = Chosen(draw_key(rng, x, is_plain((x,))))

    def drop(source: Tensor) -> Tensor:
        return dispatch(operation, (source, None)[: len(operation.inputs)], draw, key)[0]

    out = drop(x)
    _SOURCES[out] = _Undropped(x, drop, is_held, (version_of(x), version_of(out)), pack_hook())
    return out


def _take_source(dropped: Tensor, weight: Tensor, bias: Tensor | None = None) -> _Undropped | None:
    """Pops what `dropped`, or a reshaping of it, was made from. Returns None if torch would not save it at all."""
    if torch.compiler.is_dynamo_compiling() or not _SOURCES or not can_remember((dropped, weight, bias)):
        return None
    whole = base_of(dropped)
    source = _SOURCES.pop(whole, None)
    if source is None or source.versions != (version_of(source.x), version_of(whole)) or not weight.requires_grad:
        return None
    is_whole = whole is dropped or (
        whole.is_contiguous() and dropped.is_contiguous() and whole.numel() == dropped.numel()
    )
    return source if is_whole and source.scope is pack_hook() else None


def linear(dropped: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Computes `F.linear` without saving `dropped`, or returns None to leave the call to torch."""
    source = _take_source(dropped, weight, bias)
    if source is None:
        return None
    sample, weight, bias = autocast(dropped, dropped.new_empty(0), weight, bias)
    if sample.dtype is not weight.dtype or dropped.shape[-1:] != weight.shape[1:] or not weight.numel():
        return None
    if not source.is_held:
        source = source._replace(x=snapshot(source.x, weight.dtype))
    return _LinearOfDropped.apply(dropped, weight, bias, source)


def matmul(dropped: Tensor, other: Tensor) -> Tensor | None:
    """Multiplies batches of matrices without saving `dropped`, or returns None to leave the call to torch."""
    source = _take_source(dropped, other)
    if source is None or not source.is_held or other.dim() < 3:
        return None
    sample, other = autocast(dropped, dropped.new_empty(0), other)
    if sample.dtype is not other.dtype or (*dropped.shape[:-2], dropped.shape[-1]) != other.shape[:-1]:
        return None
    return _MatmulOfDropped.apply(dropped, other.contiguous(), source)  # Torch saves such a copy too.


def _save(ctx: Any, dropped: Tensor, other: Tensor, source: _Undropped) -> None:
    ctx.save_for_backward(other.new_empty(_MARK), source.x, other)
    ctx.drop, ctx.shape = source.drop, dropped.shape


class _LinearOfDropped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dropped: Tensor, weight: Tensor, bias: Tensor | None, source: _Undropped) -> Tensor:
        _save(ctx, dropped, weight, source)
        dtype = product_dtype(weight)
        with torch.autocast(dropped.device.type, enabled=False):
            out = F.linear(dropped.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
        return out.to(weight.dtype).detach()  # Autograd refuses edits to a view that a Function returns.

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        _, x, weight = ctx.saved_tensors
        dtype = product_dtype(weight)
        dy = dy.to(dtype)
        with torch.autocast(x.device.type, enabled=False):
            rows = dy.reshape(-1, weight.shape[0])  # `is_grads_batched` has no rule for `flatten`.
            dweight = rows.T @ as_rows(ctx.drop(x).to(dtype).reshape(ctx.shape))
            ddropped = dy @ weight.to(dtype) if ctx.needs_input_grad[0] else None
        return ddropped, dweight, rows.sum(0) if ctx.needs_input_grad[2] else None, None


class _MatmulOfDropped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dropped: Tensor, other: Tensor, source: _Undropped) -> Tensor:
        _save(ctx, dropped, other, source)
        return (dropped @ other).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        _, x, other = ctx.saved_tensors
        with torch.autocast(x.device.type, enabled=False):
            dother = ctx.drop(x).to(dy.dtype).reshape(ctx.shape).mT @ dy
            return dy @ other.mT if ctx.needs_input_grad[0] else None, dother, None
