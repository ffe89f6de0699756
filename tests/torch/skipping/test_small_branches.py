"""With the usual settings, a branch is skipped only where its size and its rate make that pay."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import maskless.torch as ours
from branching import WIDTH, AfterAShortcut, Block
from maskless.torch._skipping import trial
from support import assert_close, assert_share

# Each has a batch, the tokens of a sample, a rate, and whether that is skipped.
CASES = [
    (8, 2000, 0.5, True),
    (8, 1000, 0.5, False),
    (8, 2000, 0.2, False),
    (8, 50_000, 0.04, False),
    (1, 50_000, 0.5, False),
]


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("batch", "tokens", "rate", "is_skipped"), CASES)
def test_patch(batch, tokens, rate, is_skipped, is_compiled, monkeypatch):
    torch.compiler.reset()
    model, x, tried, ruling_on = Block(), torch.randn(batch, tokens, WIDTH), [], trial.ruling_on
    model.path.rate, report = rate, ours.patch(model, skip=True)
    monkeypatch.setattr(trial, "ruling_on", lambda *args: tried.append(None) or ruling_on(*args))
    (torch.compile(model, backend="eager", fullgraph=True) if is_compiled else model)(x, x)
    assert bool(report.skipped) == bool(tried) == is_skipped
    assert ("drops too little" in str(report)) != is_skipped


@pytest.mark.parametrize(("batch", "tokens", "rate", "is_skipped"), CASES)
def test_drop_branch(batch, tokens, rate, is_skipped):
    x, sizes = torch.randn(batch, tokens, WIDTH), set()
    for key in range(20):
        ours.drop_branch(lambda x: sizes.add(len(x)) or x, x, p=rate, rng=key)
    assert (sizes != {batch}) == is_skipped


def test_the_choice_follows_a_schedule_of_rates():
    model, x, found = Block(), torch.randn(8, 2000, WIDTH), []
    report = ours.patch(model, skip=True)
    for model.path.rate in (0.0, 0.2, 0.5, 0.1):
        model(x, x)
        found.append(bool(report.skipped))
    assert found == [False, False, True, False]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_small_branch_has_the_models_own_drop_path_unless_it_is_keyed(is_compiled):
    torch.compiler.reset()
    stock, x = AfterAShortcut(), torch.randn(64, 4, WIDTH, requires_grad=True)
    plain, model = copy.deepcopy(stock), copy.deepcopy(stock)
    ours.patch(plain), ours.patch(model, skip=True)
    run = torch.compile(model, backend="eager", fullgraph=True) if is_compiled else model

    def step(call):
        torch.manual_seed(1)
        return torch.autograd.grad(checkpoint(call, x, x, use_reentrant=False).sin().sum(), x)[0]

    assert_close(step(run), step(stock))
    with ours.keyed(model, 1, range(64)), ours.keyed(plain, 1, range(64)):
        assert_close(run(x, x), plain(x, x))


def test_monte_carlo_sets_the_rate_of_a_small_branch():
    model, x = AfterAShortcut().eval(), torch.randn(2000, 1, WIDTH)
    ours.patch(model, skip=True)
    with ours.monte_carlo(model, rate=0.2):
        assert_share((model(x, x) == x)[:, 0, 0], 0.2)
