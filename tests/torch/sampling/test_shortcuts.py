"""The shortcuts of `sample_outputs` change no draw. Each model here is a way in which one could."""

import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import families
import maskless.torch as ours
from drawing import DRAWS, Body, Counting, X, assert_same, calls_of, loop, sample
from families import TOKENS
from maskless.torch._sampling import shortcuts
from support import assert_equal


class EditsBeforeDropout(Body):
    def forward(self, x):
        return self.head(self.drop(self.body(x).mul_(2).relu_()))


class EditsAfterDropout(Body):
    def forward(self, x):
        h = self.body(x)
        h += self.drop(h)
        return self.head(h)


class DropsInPlace(Body):
    def forward(self, x):
        return self.head(F.dropout(self.body(x), 0.5, self.training, inplace=True))


class EditsItsInput(Body):
    def forward(self, x):
        h = self.body(x.add_(1))
        return self.head(self.drop(h)) + x.mul_(2)


class CallsTwiceBefore(Body):
    body_calls = 2

    def forward(self, x):
        return self.head(self.drop(self.body(x) * self.body(-x)))


class CallsAgainAfter(Body):
    body_calls = None

    def forward(self, x):
        return self.head(self.drop(self.body(self.head(self.drop(self.body(x))))))


class Branches(Body):
    def forward(self, x):
        h = self.head(self.drop(self.body(x)))
        return h if h.sum() > 0 else -2 * h


class MixesSamples(Body):
    def forward(self, x):
        h = super().forward(x)
        return h - h.mean(0)


class Keeps(Body):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


class Stash(nn.Module):
    def forward(self, x):
        STASH.append(x * 3)
        return x * 2


STASH = []


class PassesAside(Body):
    body_calls = None

    def __init__(self):
        super().__init__()
        self.stash = Stash()

    def forward(self, x):
        STASH.clear()
        return super().forward(self.stash(x)) + sum(STASH)


class Halves(nn.Module):
    def forward(self, x):
        whole = x * 2
        return whole, whole[:, :4]


class EditsThroughAView(Body):
    body_calls = None

    def __init__(self):
        super().__init__()
        self.halves = Halves()

    def forward(self, x):
        whole, half = self.halves(x)
        half.mul_(self.drop(half))
        return super().forward(whole)


class Recurrent(Body):
    def __init__(self):
        super().__init__()
        self.layers = nn.LSTM(8, 8, 2, dropout=0.5)

    def forward(self, x):
        return self.layers(self.body(x).view(-1, 8, 8).transpose(0, 1))[0][-1]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("bound", [1, 5000, shortcuts.CPU_BOUND])
@pytest.mark.parametrize("cls", [Body, *Body.__subclasses__()])
def test_no_shortcut_changes_a_draw(cls, bound, mode, monkeypatch):
    monkeypatch.setattr(shortcuts, "CPU_BOUND", bound)
    model, x = cls(), X.clone()
    expected = loop(model, lambda: model(X.clone()), 40)
    for _ in range(2):
        Counting.calls = 0
        with mode():
            assert_same(sample(model, x, draws=40), expected)
    # It runs in the plain draw, once for all the others, and perhaps in a group that fails.
    assert cls.body_calls is None or Counting.calls in (2 * cls.body_calls, 3 * cls.body_calls)
    assert_equal(x, X)
    assert getattr(model, "last", x).numpy().shape == x.shape  # A tensor from inside `vmap` would raise.


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = families.bert().bert, nn.Sequential(nn.Dropout(0.5, inplace=True), Counting(16, 3))
        self.body.encoder.layer[1].output.dense = Counting(32, 16)

    def forward(self, tokens):
        return self.head(self.body(tokens).last_hidden_state)


def test_a_librarys_model_before_the_chosen_dropout_runs_once_beside_the_plain_draw():
    model = Headed()
    with ours.monte_carlo(model, only=["head"]):
        expected = loop(model, lambda: model(TOKENS))
    for _ in range(2):
        Counting.calls = 0
        assert_same(sample(model, TOKENS, only=["head"]), expected)
    assert Counting.calls == 2 + (2 + DRAWS)  # The head also runs in a group that fails, and in the check.


class Graph(Body):
    def forward(self, x, edges):
        if edges.max() >= len(x):
            pytest.fail("a GPU would have stopped")  # This is no `Exception`, so nothing hides it.
        return super().forward(x).index_add(0, edges[0], x[edges[1]])


def test_inputs_that_index_the_batch_and_a_fold_that_comes_later():
    model, edges = Graph(), torch.tensor([[0, 3, 2], [3, 1, 1]])
    assert_same(sample(model, (X, edges)), loop(model, lambda: model(X, edges)))
    model = nn.Sequential(nn.Flatten(0, 1), nn.Dropout(0.5))
    for x in (X.view(4, 1, 8), X.view(4, 2, 4)):
        expected = loop(model, lambda x=x: model(x).view(4, 8), folded=True)
        assert_same(sample(model, x, select=lambda out: out.view(4, 8)), expected)


def test_a_group_stays_within_the_bound(monkeypatch):
    model = Body()
    sample(model, X)
    calls, counts = calls_of(model), []
    for bound in (1, 10 * (4 * 64 + 4 * 8) * 4, 2**30):
        monkeypatch.setattr(shortcuts, "CPU_BOUND", bound)
        sample(model, X, draws=2)
        calls.clear()
        sample(model, X, draws=40)
        counts.append(len(calls))
    assert counts == [1 + 40, 1 + 4, 1 + 1]
    monkeypatch.setattr(shortcuts, "CPU_BOUND", 100_000)
    calls.clear()
    sample(model, X.repeat(10, 1), samples=range(40), draws=40)
    assert len(calls) == 1 + 5


class Noisy(Body):
    def forward(self, x):
        return super().forward(x) * 0 + self.noise()


def test_noise_that_cannot_be_seen_is_not_shared_between_draws():
    model, generator = Noisy(), np.random.default_rng(0)
    model.noise = generator.random
    for _ in range(2):
        assert len(sample(model, X)[:, 0, 0].unique()) == DRAWS


def test_hooks_get_real_tensors_in_each_draw():
    model, seen = nn.Sequential(nn.Sequential(nn.Linear(8, 8)), nn.Dropout(0.5)), []
    sample(model, X)
    model[1].register_forward_hook(lambda _, args, out: seen.append(out))
    assert_equal(sample(model, X), torch.stack(seen[-DRAWS:]))


class NoisyBefore(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.noise, self.scale = noise, 0

    def forward(self, x):
        return x + self.scale * self.noise() if self.scale else x


NOISES = {
    "torch's": lambda: partial(torch.randn, ()),
    "a generator of torch's": lambda: partial(torch.randn, (), generator=torch.Generator().manual_seed(0)),
    "a generator of NumPy's": lambda: np.random.default_rng(0).normal,
    "one in a closure": lambda: lambda generator=np.random.default_rng(0): generator.normal(),  # noqa: B008
    "too faint to compare": lambda: random.Random(0).random,
}


@pytest.mark.parametrize("bound", [1, shortcuts.CPU_BOUND])
@pytest.mark.parametrize("noise", NOISES)
def test_noise_before_the_first_dropout_that_is_turned_on_later(noise, bound, monkeypatch):
    monkeypatch.setattr(shortcuts, "CPU_BOUND", bound)
    model = nn.Sequential(NoisyBefore(NOISES[noise]()), nn.Dropout(1e-9))
    sample(model, X.double())
    model[0].scale = 1e-6 if "faint" in noise else 1
    with warnings.catch_warnings(action="ignore", category=ours.MasklessWarning):  # `keyed` tells of torch's noise.
        found = torch.cat([sample(model, X.double()) for _ in range(2)])
    assert len(found[:, 0, 0].unique()) == 2 * DRAWS


COIN = np.random.default_rng(0)


class TossesACoin(nn.Module):
    def forward(self, x):
        return x * (COIN.random() < 0.9)


def test_noise_that_two_draws_may_share_by_chance():
    model = nn.Sequential(TossesACoin(), nn.Dropout(1e-9))
    for _ in range(3):
        assert len(sample(model, X, draws=100)[:, 0, 0].unique()) == 2


class Pools(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.embed, self.drop, self.pool = nn.Embedding(50, 8), nn.Dropout(0.5), pool

    def forward(self, input_ids, attention_mask):
        return self.pool(self.drop(self.embed(input_ids)).sin().cos().exp().tanh().sin(), attention_mask[..., None])


@pytest.mark.parametrize(
    ("pool", "is_split"),
    [
        (lambda h, mask: (h * mask).sum(1), True),
        (lambda h, mask: (h * mask).sum(1) * (2 if h[0, 0, 0] > -9 else 1), True),
        (lambda h, mask: h.sum(1), False),
        (lambda h, mask: F.pad(h.sum(1), (0, 1), value=-1e9), False),
        (lambda h, mask: h.sum(1).add(torch.arange(8) * 9).argmax(1), False),
        (lambda h, mask: h * mask, False),
        (lambda h, mask: (h * mask).sum(1).cumsum(0), False),
        (lambda h, mask: (h * mask).sum(1) + (h * (1 - mask))[:, 6:].sum(1) * mask[:, 6:].any(1), False),
    ],
    ids=[
        "masked",
        "not under vmap",
        "reads padding",
        "beside a constant",
        "argmax",
        "by token",
        "mixes",
        "reads the padding of longer rows",
    ],
)
@pytest.mark.parametrize("is_one_by_one", [False, True])
def test_rows_run_without_their_padding_only_if_that_changes_nothing(pool, is_split, is_one_by_one, monkeypatch):
    monkeypatch.setattr(shortcuts, "LEAST_SAVED_BY_A_PART", 0)
    monkeypatch.setattr(shortcuts, "CPU_BOUND", 1 if is_one_by_one else shortcuts.CPU_BOUND)
    model, widths = Pools(pool), []
    batch = {"input_ids": TOKENS, "attention_mask": (torch.arange(12) < torch.tensor([[2], [12], [7], [2]])).long()}
    expected = loop(model, lambda: model(**batch))
    model.embed.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    assert_same(sample(model, (), batch), expected)
    assert (widths[-1] == 2) == is_split
