"""FLOP counters, the profiler and `torch.fx` treat our operations as they do torch's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import cases
import maskless.torch as ours
from families import bert, gradients, lora, transformer, who_draws


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("make", [bert, lora, transformer])
def test_a_patched_models_flops(make):
    model = make().train()
    expected = flops(lambda: gradients(model))
    ours.patch(model)
    assert flops(lambda: gradients(model)) == expected > 0


@pytest.mark.parametrize("wanted", [(0, 1, 2), (0,), (1,), (2,)])
def test_flops_of_attention_and_linear(wanted):
    shapes = (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3)
    qkv = [torch.ones(shape, requires_grad=place in wanted) for place, shape in enumerate(shapes)]
    x, weight = torch.ones(2, 5, 8, requires_grad=0 in wanted), torch.ones(3, 8, requires_grad=wanted != (0,))

    def count(attend, linear):
        return flops(lambda: (attend(*qkv, dropout_p=0.3, enable_gqa=True).sum() + linear(x, weight).sum()).backward())

    assert count(ours.scaled_dot_product_attention, ours.dropout_linear) == count(
        F.scaled_dot_product_attention, F.linear
    )


@cases.each(cases.ALL)
def test_the_profiler_shows_the_operators_names(case):
    def names():
        inputs = case.inputs((2, 8, 16))
        with torch.profiler.profile() as profile:
            case.call(*inputs, 0.3).sum().backward()
        return {event.name for event in profile.events() if event.name.startswith("maskless::")}

    plain = names()
    with FlopCounterMode(display=False):  # under a dispatch mode, calls take the registered operators
        assert names() == plain
    assert sorted(name.endswith("_backward") for name in plain) == [False, True]


@pytest.mark.parametrize("name", [name for name in ours.__all__ if "Drop" in name])
def test_a_traced_module_still_has_a_mode(name):
    traced, x = torch.fx.symbolic_trace(nn.Sequential(getattr(ours, name)(0.3))), torch.ones(2, 3, 4, 5)
    x = x[0] if name == "Dropout1d" else x
    assert [node.op for node in traced.graph.nodes] == ["placeholder", "call_module", "output"]
    assert who_draws(traced, x) == (1, 0)
    assert who_draws(traced.eval(), x) == (0, 0)
