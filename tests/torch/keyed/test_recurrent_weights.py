"""The buffer that a recurrent layer hands to cuDNN. tests/gpu/test_models.py asks cuDNN itself."""

import pytest
import torch
from torch import nn

from maskless.torch._patch.recurrent import _compacted
from support import assert_equal


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "proj_size": 3}])
def test_a_layer_has_a_buffer_of_its_own_in_cudnns_order(options, bias):
    layer = nn.LSTM(8, 6, bias=bias, **options)
    weights, ways = dict(layer.named_parameters()), ["", "_reverse"][: 1 + layer.bidirectional]
    copies = dict(zip(weights, _compacted(list(weights.values())), strict=True))
    kinds = ["ih", "hh", "hr"] if layer.proj_size else ["ih", "hh"]
    names = [f"weight_{kind}_l0{way}" for way in ways for kind in kinds]
    names += [f"bias_{kind}_l0{way}" for way in ways for kind in kinds[:2]]
    buffer, start = torch.empty(0).set_(copies[names[0]].untyped_storage()), 0
    for name in names:
        expected = weights.get(name, torch.zeros(4 * 6))
        assert_equal(buffer[start : start + expected.numel()], expected.flatten())
        assert name not in weights or copies[name].data_ptr() == buffer[start:].data_ptr()
        start += expected.numel()
    sum(each.square().sum() for each in copies.values()).backward()
    for name, weight in weights.items():
        assert_equal(copies[name], weight), assert_equal(weight.grad, 2 * weight)
