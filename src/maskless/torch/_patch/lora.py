"""PEFT's LoRA adapters: those on one input save one copy of it, and not a dropped tensor each.

The graph is torch's, with the dropped tensor in it, so hooks see what they always do. Only what is saved differs.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from maskless._core.mask import Key
from maskless.torch._functional import dropout
from maskless.torch._internals import in_forward_mode, is_plain, is_real, version_of
from maskless.torch._operations.linear import as_rows, product_dtype
from maskless.torch._patch.reach import torch_name
from maskless.torch._patch.rebinding import is_stock_forward, rebind
from maskless.torch._runtime.keys import draw_key
from maskless.torch._snapshots import snapshot
from maskless.torch._stand_ins import drops
from maskless.torch._transformer import autocast


class _Source(NamedTuple):
    """How to make a dropped tensor again."""

    x: Tensor
    p: float
    rng: Any
    versions: tuple[int | None, int | None]  # of `x` and of the dropped tensor


_SOURCES = WeakIdKeyDictionary()


def adapters_in(layer: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each adapter's dropout, and the linear layer after it."""
    children = dict(layer.named_children())
    dropouts, linears = children.get("lora_dropout"), children.get("lora_A")
    if isinstance(dropouts, nn.ModuleDict) and isinstance(linears, nn.ModuleDict):
        yield from ((module, linears[name]) for name, module in dropouts.items() if name in linears)


def replace_dropout(forward: Any) -> Any:
    rebound = rebind(forward)

    @functools.wraps(forward)
    def stand_in(self: Any, input: Any) -> Tensor:
        if not (is_real((input,)) and torch.is_grad_enabled() and torch_name(F.dropout)) or in_forward_mode():
            return rebound(self, input)
        if self.inplace or not drops(input, self.p, self.training):
            return rebound(self, input)
        key = draw_key(None, input, is_plain((input,)))
        p, rng = float(self.p), Key(*key) if type(key) is tuple else key
        out = dropout(input, p, rng=rng)
        _SOURCES[out] = _Source(input, p, rng, (version_of(input), version_of(out)))
        return out

    return stand_in if is_stock_forward(forward, "Dropout") else rebound


def replace_linear(forward: Any) -> Any:
    @functools.wraps(forward)
    def stand_in(self: Any, input: Any) -> Tensor:
        source = _SOURCES.pop(input, None) if is_real((input,)) else None
        if source is None or source.versions != (version_of(source.x), version_of(input)):
            return forward(self, input)
        stored = self.weight, self.bias
        if not (is_real(stored) and torch.is_grad_enabled() and stored[0].requires_grad and torch_name(F.linear)):
            return forward(self, input)
        sample, weight, bias = autocast(input, input.new_empty(0), *stored)
        if sample.dtype is not weight.dtype or input.shape[-1:] != weight.shape[1:]:
            return forward(self, input)  # which raises
        return _LinearOfDropped.apply(input, weight, bias, source._replace(x=snapshot(source.x, source.x.dtype)))

    return stand_in if is_stock_forward(forward, "Linear") else rebind(forward)


class _LinearOfDropped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dropped: Tensor, weight: Tensor, bias: Tensor | None, source: _Source) -> Tensor:
        ctx.save_for_backward(source.x, weight)
        ctx.p, ctx.rng = source.p, source.rng
        dtype = product_dtype(weight)
        with torch.autocast(dropped.device.type, enabled=False):
            out = F.linear(dropped.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
        return out.to(weight.dtype, copy=True)  # autograd refuses edits to a view that a Function returns

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dtype = product_dtype(weight)
        dy = dy.to(dtype)
        with torch.autocast(x.device.type, enabled=False):
            ddropped = dy @ weight.to(dtype) if ctx.needs_input_grad[0] else None
            rows = dy.reshape(-1, weight.shape[0])  # `is_grads_batched` has no rule for `flatten`
            dweight = rows.T @ as_rows(dropout(x, ctx.p, rng=ctx.rng).to(dtype))
        return ddropped, dweight, rows.sum(0) if ctx.needs_input_grad[2] else None, None
