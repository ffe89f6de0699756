"""Provides the functions for a transformer's attention and adapters."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from maskless._core.mask import Mode, Shard, check_p
from maskless._front.docstrings import explained
from maskless._front.rng import check_rng
from maskless._ops.checks import check_shape
from maskless._ops.plan import remember
from maskless.torch._internals import materialise_causal_bias, plain_layouts
from maskless.torch._operations.attention import Attention, FlashAttention
from maskless.torch._operations.linear import DROPOUT_LINEAR, DropoutLinear
from maskless.torch._operations.softmax import SoftmaxDropout
from maskless.torch._runtime.autocast import autocast, autocast_widens
from maskless.torch._runtime.checks import (
    check_axes,
    check_number,
    check_operand,
    check_tensor,
    goes_to_torch,
)
from maskless.torch._runtime.dispatch import dispatch
from maskless.torch._runtime.draws import checked_draw
from maskless.torch._runtime.keys import Rng, Samples
from maskless.torch._runtime.launch import uses_cpu_kernels
from maskless.torch._runtime.operation import Tensors

_WEIGHTS_SHAPES: dict[object, tuple[Sequence[int], bool]] = {}  # The checks look at layouts, and at no values.


@explained(scale="What `x` is multiplied by first.")
def softmax_dropout(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    scale: float = 1.0,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    rng: Rng = None,
    shared_axes: Sequence[int] = (),
    mode: Mode = "upscale_in_train",
    shard: Shard | None = None,
    samples: Samples | None = None,
) -> Tensor:
    """Compute `dropout(softmax(x * scale + attn_mask))` over the last axis. A row with no key left gives zeros."""
    check_tensor("x", x)
    check_axes("x", x, 2 if is_causal else 1)
    draw, source = checked_draw(x.shape, p, training, rng, shared_axes, mode, shard, samples, SoftmaxDropout.inner_axes)
    operation = SoftmaxDropout(check_number("scale", scale), bool(is_causal), autocast_widens("softmax.int", x))
    return dispatch(operation, (x, attn_mask), draw, source)[0]


@explained(weight="Of shape (out_features, in_features).", bias="Of shape (out_features,), or None.")
def dropout_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    p: float = 0.5,
    training: bool = True,
    *,
    rng: Rng = None,
    shared_axes: Sequence[int] = (),
    mode: Mode = "upscale_in_train",
    shard: Shard | None = None,
    samples: Samples | None = None,
) -> Tensor:
    """Compute `linear(dropout(x), weight, bias)`. It saves `x` itself, so adapters on one input share that tensor."""
    check_tensor("x", x)
    check_axes("x", x, 1)
    check_tensor("weight", weight)
    check_axes("weight", weight, 2)
    DROPOUT_LINEAR.check((x, weight, bias))
    sample, weight, bias = autocast(x, torch.empty(0, dtype=x.dtype, device=x.device), weight, bias)
    _check_same_dtype(sample, weight=weight, bias=bias)
    draw, source = checked_draw(x.shape, p, training, rng, shared_axes, mode, shard, samples, DropoutLinear.inner_axes)
    if not draw.p and draw.scale == 1:
        return F.linear(x, weight, bias)
    return dispatch(DROPOUT_LINEAR, (x, weight, bias), draw, source)[0]


def _check_same_dtype(first: Tensor, **others: Tensor | None) -> None:
    for name, other in others.items():
        if other is not None and other.dtype is not first.dtype:
            raise TypeError(f"{name} must have the input's dtype {first.dtype}, got {other.dtype}")


def _leading_shape(query: Tensor, enable_gqa: bool, **shared: Tensor) -> Sequence[int]:
    leading = list(query.shape[:-2])
    for name, tensor in shared.items():
        own = list(tensor.shape[:-2])
        if enable_gqa and own and leading and own[-1] and leading[-1] % own[-1] == 0:
            own[-1] = 1
        leading, own = [1] * (len(own) - len(leading)) + leading, [1] * (len(leading) - len(own)) + own
        if any(mine != theirs and mine != 1 and theirs != 1 for mine, theirs in zip(own, leading, strict=True)):
            raise ValueError(
                f"{name} must have leading axes that suit query's {tuple(query.shape)}, got {tuple(tensor.shape)}"
            )
        leading = [theirs if mine == 1 else mine for mine, theirs in zip(own, leading, strict=True)]
    return leading


def _weights_shape(inputs: Tensors, enable_gqa: bool) -> tuple[Sequence[int], bool]:
    """Checks the inputs. Returns the weights' shape, and whether the query lacks some of its leading axes."""
    layouts = plain_layouts(inputs)
    if layouts is not None and (known := _WEIGHTS_SHAPES.get((layouts, enable_gqa))):
        return known
    query, key, value, attn_mask = inputs
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor, query)
        check_axes(name, tensor, 2)
    check_shape("key", key.shape, (*key.shape[:-1], query.shape[-1]))
    check_shape("value", value.shape, (*value.shape[:-2], key.shape[-2], value.shape[-1]))
    _check_same_dtype(query, key=key, value=value)
    leading = _leading_shape(query, enable_gqa, key=key, value=value)
    shape = (*leading, query.shape[-2], key.shape[-2])
    if attn_mask is not None:
        check_operand("attn_mask", attn_mask, query)
        check_shape("attn_mask", attn_mask.shape, shape, broadcasts=True)
    found = shape, list(query.shape[:-2]) != leading
    return found if layouts is None else remember(_WEIGHTS_SHAPES, (layouts, enable_gqa), found)


@explained(
    query="Of shape (..., heads, queries, size).",
    key="Of shape (..., heads, keys, size).",
    value="Of shape (..., heads, keys, value size).",
    dropout_p="The chance that a weight is dropped, from 0 to 1.",
    scale="What the scores are multiplied by. By default 1 / sqrt(size).",
    enable_gqa="Let `key` and `value` have fewer heads, each shared by a group of the query's.",
    shard="A `Shard` that places the weights in a larger tensor, whose mask and diagonal they then get.",
)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    training: bool = True,
    rng: Rng = None,
    shard: Shard | None = None,
    samples: Samples | None = None,
) -> Tensor:
    """Compute torch's attention in memory linear in the length. The mask covers (..., heads, queries, keys) weights."""
    rate = check_p(dropout_p, "dropout_p") * bool(training)
    # Torch's function can take neither a shard's diagonal, nor a mask together with is_causal.
    is_torchs = not rate and (not is_causal or (shard is None and attn_mask is None))
    is_left = goes_to_torch(query, rate > 0, (rng, shard, samples), "query")
    if is_left or (is_torchs and shard is None and samples is None):
        check_rng(rng)  # Torch's function would not look at these.
        if scale is not None and isinstance(query, Tensor):
            check_number("scale", scale)
    else:
        operation, inputs = check_attention((query, key, value, attn_mask), is_causal, scale, enable_gqa)
        shape, inner_axes = operation.dropped_shape(inputs), operation.inner_axes
        draw, source = checked_draw(shape, rate, True, rng, (), "upscale_in_train", shard, samples, inner_axes)
    if is_left or is_torchs:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, rate, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    (attn_mask,) = autocast(query, inputs[3])
    if attn_mask is not None and not torch.compiler.is_compiling() and attn_mask.is_inference():
        attn_mask = attn_mask.clone()  # Autograd refuses to save an inference tensor.
    return dispatch(operation, (*inputs[:3], attn_mask), draw, source)[0]


def check_attention(inputs: Tensors, is_causal: bool, scale: object, enable_gqa: bool) -> tuple[Attention, Tensors]:
    """Give the operation and its inputs. The mask is not cast yet."""
    query, key, value, attn_mask = inputs
    if isinstance(attn_mask, Tensor) and type(attn_mask).__name__ == "CausalBias":  # It has no values, only a rule.
        attn_mask = materialise_causal_bias(attn_mask, query.device)
    if isinstance(query, Tensor) and (not query.is_cpu or torch.is_autocast_enabled("cpu")):
        query, key, value = autocast(query, query, key, value)
    shape, is_expanded = _weights_shape((query, key, value, attn_mask), bool(enable_gqa))
    if is_expanded:
        query = query.expand(*shape[:-1], query.shape[-1])
    kind = Attention if uses_cpu_kernels(query) else FlashAttention
    operation = kind(None if scale is None else check_number("scale", scale), bool(is_causal))
    return operation, (query, key, value, attn_mask)
