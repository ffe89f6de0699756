"""A drop path is known by what it does, whoever wrote it and whatever its names are."""

import pickle

import pytest
import torch
from torch import nn

import maskless.torch as ours
from families import patched, vision, who_draws
from support import assert_close, assert_equal

X = torch.linspace(1, 2, 64 * 12).view(64, 3, 4)


class Thins(nn.Module):
    def __init__(self, chance=0.3, scales=True):
        super().__init__()
        self.chance, self.scales = chance, scales

    def decisions(self, x):
        return torch.rand(len(x), *[1] * (x.dim() - 1)) >= self.chance

    def forward(self, x):
        if not self.training or not self.chance:
            return x
        return x * self.decisions(x) / (1 - self.chance if self.scales else 1)


class Survives(nn.Module):
    survival = 0.7

    def forward(self, x):
        return (
            x * torch.distributions.Bernoulli(self.survival).sample((len(x), 1, 1)) / self.survival
            if self.training
            else x
        )


class HoldsBothRates(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.keep = 0.3, 0.7

    def forward(self, x):
        if self.drop and self.training:
            return x.div(self.keep) * (self.keep + torch.rand(x.shape[0], 1, 1, dtype=x.dtype)).floor_()
        return x


def thin(inputs, p, is_on):
    return inputs / (1 - p) * torch.floor(1 - p + torch.rand([inputs.shape[0], 1, 1])) if is_on else inputs


class CallsAFunction(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        return thin(x, 0.3, is_on=self.training) + 0 * self.bias


def monai():
    from monai.networks.layers import DropPath

    return DropPath(0.3)


def dinov2():
    from transformers.models.dinov2.modeling_dinov2 import Dinov2DropPath

    return Dinov2DropPath(0.3)


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


@pytest.mark.parametrize("make", [Thins, Survives, HoldsBothRates, CallsAFunction, dinov2, vision(monai)])
def test_it_is_taken_over(make, monkeypatch):
    monkeypatch.setattr("maskless.torch._runtime.devices.LEAST_IN_A_COMPILED_PATH", 0)
    torch.compiler.reset()
    module, state = make(), torch.get_rng_state()
    report = ours.patch(module)
    assert_equal(torch.get_rng_state(), state)
    assert (report.taken, report.left) == ({"": "drop path"}, {})
    expected = seeded(ours.drop_path, X, 0.3, True)
    for each in (module, pickle.loads(pickle.dumps(module)), torch.compile(module, fullgraph=True, backend="eager")):
        assert_close(seeded(each, X), expected)
    assert module(X.bfloat16()).dtype == make()(X.bfloat16()).dtype
    assert_equal(module.eval()(X), X)
    ours.unpatch(module)
    with ours.monte_carlo(module):
        assert_close(seeded(module, X), expected)


def test_its_attributes_are_read_on_each_call():
    module = patched(Thins(0))
    assert module(X) is X
    module.chance, module.scales = 0.6, False
    assert_equal(seeded(module, X), seeded(ours.drop_path, X, 0.6, True, False))


@pytest.mark.vision
def test_torchvisions_decision_for_a_whole_batch():
    from torchvision.ops import StochasticDepth

    module = patched(StochasticDepth(0.3, "batch"))
    assert who_draws(module, X) == (1, 0)
    assert {round(module(X).div(X).mean().item(), 4) for _ in range(40)} == {0, 1.4286}


class KeepsAFixedShare(Thins):
    def decisions(self, x):
        return (torch.randperm(len(x)) >= self.chance * len(x)).view(-1, 1, 1)


class DecidesForPairs(Thins):
    def decisions(self, x):
        return (torch.rand(len(x) // 2, 1, 1) >= self.chance).repeat_interleave(2, 0)


class DecidesForTokens(Thins):
    def decisions(self, x):
        return torch.rand(*x.shape[:2], 1) >= self.chance


class HalvesItsRate(Thins):
    def decisions(self, x):
        return torch.rand(len(x), 1, 1) >= self.chance / 2


class CapsItsRate(Thins):
    def decisions(self, x):
        return torch.rand(len(x), 1, 1) >= min(self.chance, 0.29)


class CountsItsCalls(Thins):
    calls = 0

    def decisions(self, x):
        type(self).calls += 1
        return super().decisions(x)


class ScalesNoGradient(nn.Module):
    p = 0.3

    def forward(self, x):
        return x + (x * (torch.rand(len(x), 1, 1) >= self.p) / (1 - self.p) - x).detach()


class WorksInPlace(ScalesNoGradient):
    def forward(self, x):
        return x.div_(1 - self.p).mul_(torch.rand(len(x), 1, 1) >= self.p)


class SkipsABatchOfOne(Thins):
    def forward(self, x):
        return x if len(x) == 1 else x * self.decisions(x) / (1 - self.chance)


class KeepsAtLeastOne(Thins):
    def decisions(self, x):
        while not (kept := torch.rand(len(x), 1, 1) >= self.chance).any():
            pass
        return kept


class DecidesForSpans(Thins):
    def decisions(self, x):
        return (torch.rand(len(x), -(-x.shape[1] // 4), 1) >= self.chance).repeat_interleave(4, 1)[:, : x.shape[1]]


class NeedsGradients(Thins):
    def forward(self, x):
        return x * self.decisions(x) / (1 - self.chance) if torch.is_grad_enabled() else x


class Clamps(Thins):
    def forward(self, x):
        return (x * self.decisions(x) / (1 - self.chance)).clamp(-1e4, 1e4)


class ChangesTheLayout(Thins):
    def forward(self, x):
        return (x * self.decisions(x) / (1 - self.chance)).contiguous()


class HasABranch(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Tanh())
        self.p = 0.3

    def forward(self, x):
        return super().forward(x) * (torch.rand(len(x), 1, 1) >= self.p)


LOOKALIKES = KeepsAFixedShare, DecidesForPairs, DecidesForTokens, HalvesItsRate, CapsItsRate, ScalesNoGradient
LOOKALIKES += SkipsABatchOfOne, KeepsAtLeastOne, DecidesForSpans, NeedsGradients, Clamps, ChangesTheLayout, HasABranch


@pytest.mark.parametrize("make", [*LOOKALIKES, WorksInPlace, CountsItsCalls])
def test_what_only_looks_like_one_is_left_and_listed(make, monkeypatch):
    monkeypatch.setattr(CountsItsCalls, "calls", 0)
    module = make()
    report = ours.patch(module)
    assert (report.taken, list(report.left), CountsItsCalls.calls) == ({}, [""], 0)
    assert_equal(seeded(module, X.clone()), seeded(make(), X.clone()))
