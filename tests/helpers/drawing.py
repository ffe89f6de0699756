"""The plain loop of keyed draws, and a small model, for the tests of `sample_outputs`."""

import hashlib

import torch
from torch import nn

import maskless.torch as ours
from maskless import Key

IDS, DRAWS = [7, 2**40, 3, 11], 5
X = torch.linspace(-2, 2, 32).view(4, 8)


def key_of(draw, seed=1, stream=2):
    return Key(int.from_bytes(hashlib.sha256(f"draw {seed} {draw}".encode()).digest()[:8], "little"), stream)


def loop(model, call, draws=DRAWS, **options):
    with torch.no_grad(), ours.monte_carlo(model):
        return torch.stack([ours.keyed(model, key_of(each), IDS, **options)(call)().clone() for each in range(draws)])


def sample(model, args=(), kwargs=None, **options):
    return ours.sample_outputs(model, args, kwargs, **{"draws": DRAWS, "rng": Key(1, 2), "samples": IDS} | options)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)


def calls_of(module):
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return super().forward(x)


class Body(nn.Module):
    """It counts how often the part before its dropout runs."""

    body_calls = 1

    def __init__(self):
        super().__init__()
        self.body, self.drop, self.head = Counting(8, 64), nn.Dropout(0.5), nn.Linear(64, 8)

    def forward(self, x):
        return self.head(self.drop(self.body(x)))
