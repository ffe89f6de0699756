"""Checks one call of attention, and its gradients, against the reference."""

import numpy as np
import torch

import maskless.torch as ours
from maskless import _reference as reference
from support import USES_TRITON, array, assert_close, normal, tensor


def summed(gradient, like):
    gradient = torch.tensor(gradient)
    if like.dim() > 2 and like.shape[-3] not in (1, gradient.shape[-3]):
        gradient = gradient.unflatten(-3, (like.shape[-3], -1)).sum(-3)
    return gradient.sum_to_size(like.shape)


def check_attention(query, key, value, attn_mask=None, is_causal=False, enable_gqa=False):
    out = ours.scaled_dot_product_attention(query, key, value, attn_mask, 0.3, is_causal, enable_gqa=enable_gqa, rng=2)
    arrays = [array(query)] + [
        array(each).repeat(query.shape[-3] // each.shape[-3], -3) if enable_gqa else array(each)
        for each in (key, value)
    ]
    arrays[0] = np.broadcast_to(arrays[0], (*out.shape[:-1], query.shape[-1]))
    arguments = (*arrays, reference.keep_mask((*out.shape[:-1], key.shape[-2]), 0.3, 2), 0.3, query.shape[-1] ** -0.5)
    masking = {"attn_mask": None if attn_mask is None else array(attn_mask), "is_causal": is_causal}
    assert_close(out, reference.attention(*arguments, **masking))
    inputs = [each for each in (query, key, value, attn_mask) if each is not None and each.requires_grad]
    dy = tensor(normal(out.shape, array(out).dtype, 9))
    expected = reference.attention_backward(array(dy), *arguments, **masking)
    for each, gradient, right in zip(inputs, torch.autograd.grad(out, inputs, dy), expected, strict=False):
        rounds_weights = USES_TRITON and query.itemsize == 2
        assert_close(gradient, summed(right, each), f"{array(query).dtype} on the way" if rounds_weights else None)
    return out
