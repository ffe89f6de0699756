"""Modules in which torch draws, by every route that we know of."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn

OUTSIDER = nn.Dropout(0.3)


def module_with(forward, **attributes):
    module = type("Own", (nn.Module,), {"forward": forward})()
    vars(module).update(attributes)
    return module


def helper(x):
    return x * x.new_empty(x.shape).bernoulli_(0.7)


class OwnFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.dropout(x, 0.3)


def with_a_hook():
    module = nn.Identity()
    module.register_forward_hook(lambda module, inputs, out: F.dropout(out, 0.3))
    return module


def masks_in_steps(self, x):
    noise = torch.empty_like(x[:, :1]).uniform_()
    return x.masked_fill(~(noise.add_(0.7).floor_().bool()).expand_as(x), 0)


def _forward(function, /, **attributes):
    return lambda: module_with(function, **attributes)


# Reading finds each of these, and the report lists it.
MASKS = {
    "a module made in forward": _forward(lambda self, x: nn.Dropout(0.3)(x)),
    "a plain list": lambda: module_with(lambda self, x: self.drops[0](x), drops=[nn.Dropout(0.3)]),
    "a global module": _forward(lambda self, x: OUTSIDER(x)),
    "a held function": _forward(lambda self, x: self.function(x), function=F.dropout),
    "a helper": _forward(lambda self, x: helper(x)),
    "a Function": _forward(lambda self, x: OwnFunction.apply(x)),
    "a hook": with_a_hook,
    "an operator": _forward(lambda self, x: torch.ops.aten.native_dropout(x, 0.3, True)[0]),
    "a distribution": _forward(lambda self, x: x * torch.distributions.Bernoulli(0.7).sample(x.shape)),
    "a comparison": _forward(lambda self, x: x * (torch.rand_like(x) > 0.3)),
    "a choice": _forward(lambda self, x: torch.where(torch.randn(x.shape) < 1, x, 0)),
    "a rounding": _forward(masks_in_steps),
    "coin flips": _forward(lambda self, x: x * torch.randint(2, x.shape)),
    "one decision": _forward(lambda self, x: x * torch.bernoulli(torch.tensor(0.5))),
    "a recurrent layer outside the model": _forward(
        lambda self, x: self.held[0](x)[0], held=[nn.GRU(8, 8, 2, dropout=0.5)]
    ),
}
# Only running finds these.
HIDDEN_MASKS = {
    "a computed name": _forward(lambda self, x: getattr(F, "drop" + self.rest)(x), rest="out"),
    "complex numbers": _forward(lambda self, x: F.dropout(x + 1j)),
}


def _on_a_thread(self, x):
    with ThreadPoolExecutor(1) as pool:
        return x + pool.submit(lambda: torch.randn_like(x)).result()


NOISE = {
    "noise for each sample": _forward(lambda self, x: x + torch.randn(len(x), 1, 1)),
    "jitter": _forward(lambda self, x: (x * torch.empty_like(x).uniform_(0.9, 1.1)).floor() * x),
    "a subset": _forward(lambda self, x: x.index_add(0, subset := torch.randperm(len(x))[:2], x[subset])),
    "an own generator": lambda: module_with(
        lambda self, x: x * torch.empty_like(x).bernoulli_(0.7, generator=self.own), own=torch.Generator()
    ),
    "rounded noise": _forward(lambda self, x: x * (torch.rand_like(x) * 1000).long()),
    "a mask at a rate of 0": _forward(lambda self, x: x * (torch.rand_like(x) >= 0)),
    "another thread": _forward(_on_a_thread),
}
