"""Makes a random sequence of edits to a model for each seed, and the results that must not depend on earlier ones."""

import random
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import maskless.torch as ours

IDS, WIDTH, LENGTH = [7, 2**40, 3, 11, 5, 9], 6, 12
X = torch.linspace(-20, 20, 6 * 4 * WIDTH, dtype=torch.float64).sin().view(6, 4, WIDTH)


def plain(self, x):
    y = self.linear(x) + self.gate * torch.arange(len(x)).view(-1, 1, 1) if self.has_places else self.linear(x)
    return y - y.mean(0) if self.is_centred else y


def with_more_dropout(self, x):
    return F.dropout(plain(self, x), 0.5, self.training)


def with_tokens_first(self, x):
    return self.drop(plain(self, x).transpose(0, 1)).transpose(0, 1)


def mixing(self, x):
    return plain(self, x).cumsum(0)


def by_a_buffer(self, x):
    return with_tokens_first(self, x) if self.switch else self.drop(mixing(self, x))


def new_model():
    """Its classes are new too, so nothing is known of them."""

    class Inner(nn.Module):
        forward = plain

        def __init__(self):
            super().__init__()
            self.linear, self.drop, self.gate = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2), nn.Parameter(torch.zeros(()))
            self.is_centred = self.has_places = False
            self.register_buffer("switch", torch.tensor(True))

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.last, self.path = Inner(), nn.Dropout(0.1), ours.DropPath(0.5)

        def forward(self, x):
            return x + self.path(self.last(self.inner(x)))

    torch.manual_seed(0)
    return Block().double()


def edit(model, chooser):
    inner, flag = model.inner, chooser.random() < 0.5
    forward = chooser.choice([plain, with_more_dropout, with_tokens_first, mixing, by_a_buffer])
    child = chooser.choice([nn.Identity(), nn.Dropout(0.3), nn.Dropout1d(0.3), nn.Sequential(nn.Tanh(), nn.Dropout())])
    rate = chooser.choice([0.0, 0.3, 0.6])
    chooser.choice(
        [
            lambda: inner.linear.weight.data.mul_(-1.1),
            lambda: inner.gate.data.fill_(flag),
            lambda: setattr(inner, "is_centred", not inner.is_centred),
            lambda: setattr(inner, "has_places", not inner.has_places),
            lambda: inner.switch.data.logical_not_(),
            lambda: setattr(inner.drop, "p", rate),
            lambda: setattr(model.path, "drop_prob", rate + 0.1),
            lambda: setattr(model, "last", child),
            *[lambda: setattr(vars(type(inner)).get("_maskless_patch", [type(inner)])[0], "forward", forward)] * 4,
        ]
    )()


def results(model):
    """Sampling comes first, so that it also meets what the latest `patch` has not seen."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is not skipped")
        draws = ours.sample_outputs(model, X, draws=4, rng=1, samples=IDS)
        ours.patch(model, skip=True)
        model.zero_grad()
        with ours.keyed(model, 2, IDS, batch_axis={"inner.drop": int(_puts_tokens_first(model.inner))}):
            out = model(X)
        out.sin().sum().backward()
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    return torch.cat([each.detach().flatten() for each in (draws, out, *gradients)])


def _puts_tokens_first(inner):
    name = type(inner).forward.__name__
    return name == "with_tokens_first" or (name == "by_a_buffer" and bool(inner.switch))


def after_each_edit(seed):
    model, chooser = new_model(), random.Random(seed)
    results(model)
    return torch.stack([(edit(model, chooser), results(model))[1] for _ in range(LENGTH)])


def of_fresh_copies(seed):
    found = []
    for count in range(1, LENGTH + 1):
        model, chooser = new_model(), random.Random(seed)
        for _ in range(count):
            edit(model, chooser)
        found.append(results(model))
    return torch.stack(found)
