"""What FLOP counters, the profiler and graph tracers see of our operations."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from maskless.torch._internals import flop_registries, is_profiling

OVERLOAD = "typed"  # the default overloads have the schemas of format 1


def _score_flops(query: Tensor, key: Tensor) -> int:
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2]


def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any, out_val: Any) -> int:
    return _score_flops(query, key) * (query.shape[-1] + value.shape[-1])


def _attention_backward(query: Tensor, key: Tensor, value: Tensor, *rest: Any, out_val: Any) -> int:
    """The products that torch's own attention with dropout makes. Recomputing the scores is not counted."""
    dquery, dkey, dvalue, dmask = map(bool, rest[-1])
    dweights = dquery or dkey or dmask
    return _score_flops(query, key) * ((dquery + dkey) * query.shape[-1] + (dvalue + dweights) * value.shape[-1])


def _linear(x: Tensor, weight: Tensor, *rest: Any, out_val: Any) -> int:
    return 2 * x.numel() * weight.shape[0]


def _linear_backward(x: Tensor, weight: Tensor, *rest: Any, out_val: Any) -> int:
    dx, dweight, _ = map(bool, rest[-1])
    return (dx + dweight) * _linear(x, weight, out_val=out_val)


_FLOPS: dict[str, Callable[..., int]] = {
    "attention": _attention,
    "attention_backward": _attention_backward,
    "flash_attention": _attention,
    "flash_attention_backward": _attention_backward,
    "dropout_linear": _linear,
    "dropout_linear_backward": _linear_backward,
}


def operator_named(name: str) -> Any:
    """One of our registered operators. An active FLOP counter is first told what it costs."""
    operator = getattr(torch.ops.maskless, name)
    if not torch.compiler.is_dynamo_compiling() and name in _FLOPS:
        for registry in flop_registries():
            registry.setdefault(operator, _FLOPS[name])
    return getattr(operator, OVERLOAD)


def profiled(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """A plain call passes no dispatcher, so it names itself as its operator would."""
    if not is_profiling():
        return function(*arguments)
    with torch.profiler.record_function(f"maskless::{name}"):
        return function(*arguments)


def is_traced_child(module: nn.Module, x: Any) -> bool:
    return isinstance(x, torch.fx.Proxy) and getattr(x.tracer, "root", module) is not module


def as_leaf(module: nn.Module, x: Any) -> Any:
    """`torch.fx` keeps torch's modules whole, so that `eval()` still works on the result. This asks the same."""
    return x.tracer.create_proxy("call_module", x.tracer.path_of_module(module), (x,), {})
