"""Calls that between them reach every Triton kernel, forward and backward."""

import torch

import cases
import maskless.torch as ours
from maskless import Shard
from maskless.compat import deepspeed, etl, xetla

FUSED = [*cases.ELEMENTWISE, cases.LAYER_NORM, cases.SOFTMAX, cases.LINEAR]


def leaf(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def with_gradients(function, *arguments, **options):
    out = function(*arguments, **options)
    inputs = [each for each in arguments if isinstance(each, torch.Tensor) and each.requires_grad]
    torch.autograd.grad(out, inputs, torch.empty_like(out))


def both_ways(case, shape, dtype="bfloat16", **where):
    with_gradients(case.call, *(leaf(*each, dtype=getattr(torch, dtype)) for each in case.shapes(shape)), 0.1, **where)


def attend(length, size=64, attn_mask=None, dtype=torch.bfloat16, batch=2, key_heads=4, **options):
    """With heads inside tokens, as in a model."""
    inputs = [leaf(batch, length, heads, size, dtype=dtype).transpose(1, 2) for heads in (4, key_heads, key_heads)]
    with_gradients(ours.scaled_dot_product_attention, *inputs, attn_mask, 0.1, enable_gqa=True, **options)


def other_paths():
    x = torch.ones(5, 7, 33)
    ours.dropout(torch.ones(1), 0.1, rng=1)  # a seed, a size and a stride of 1
    ours.dropout(x.transpose(0, 2), 0.1, rng=torch.tensor([1]))
    ours.dropout(x.transpose(1, 2)[..., :1].expand(5, 33, 1), 0.1, shard=Shard((5, 33, 9), (0, 0, 0)))
    ours.feature_alpha_dropout(x.half(), 0.1, True)
    ours.apply_mask(x, ours.keep_mask(x.shape, 0.1, packed=True, shared_axes=(0,)), 0.1, packed=True)
    ours.apply_mask(x, x > 0, 0.1)
    etl.inverted_dropout_mask(0.1).fill(x)
    layer = deepspeed.Dropout(deepspeed.Config(0.1, 33))
    layer.set_mask(x.byte())
    layer.forward_with_bias_residual(35, x, x, x + 1, torch.ones(33))
    xetla.MaskGen(64, 16, 32, 8)(x[0].byte(), 0.1, 1, 1)
    xetla.MaskGen(64, 16, 32, 8)(x[0].bfloat16(), 0.1)


def other_options():
    for name, dtype in [("relu", "float16"), ("silu", "float64"), ("gelu_tanh", "float32")]:
        both_ways(cases.activation_case(name), (3, 64), dtype, shared_axes=(1,))
    both_ways(cases.RMS_NORM, (3, 1021), "float32")
    both_ways(cases.LAYER_NORM, (2, 9000))
    both_ways(cases.SOFTMAX, (2, 9000))
    ours.softmax_dropout(torch.ones(3, 50), 0.1, attn_mask=torch.ones(50) > 0, is_causal=True)
    with_gradients(ours.dropout_linear, leaf(9, 70, dtype=torch.float32), leaf(64, 70, dtype=torch.float32), None, 0.1)
    with_gradients(ours.dropout_linear, leaf(100, 64).T, leaf(16, 100), None, 0.1)  # Its mask rows are misaligned.


def by_sample():
    """With one key for a plane, for each row, and for each element."""
    both_ways(cases.LAYER_NORM, (3, 16, 64), samples=range(3))
    ours.dropout(torch.ones(3, 64), 0.1, samples=range(3))
    ours.dropout(torch.ones(3), 0.1, samples=range(3))
    torch.vmap(lambda x: ours.dropout(x, 0.1), randomness="different")(torch.ones(3, 5, 8))


def other_attention():
    attend(40, 24, leaf(4, 40, 40, dtype=torch.float32), torch.float16, key_heads=2, is_causal=True, samples=[4, 9])
