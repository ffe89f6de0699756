"""A class that a stored pickle names. Do not change it."""

import torch
import torch.nn.functional as F
from torch import nn

import families


class Mixed(nn.Module):
    """Format 1 left dropout in evaluation and in `training_step` to torch, and took that of an unpatched child."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(64))
        self.dropout, self.undone, self.always = nn.Dropout(0.3), nn.Dropout(0.3), AlwaysOn()

    def forward(self, x):
        return self.inner(self.always.eval()(self.undone(self.dropout(x * self.weight))))

    def inner(self, x):
        return F.dropout(x, 0.1)

    def training_step(self, x):
        return F.dropout(self(x), 0.1)


class AlwaysOn(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.1)


def results(model):
    if not isinstance(model, Mixed):
        return families.step(model)
    torch.manual_seed(1)
    out = model.training_step(torch.ones(64))
    return out.detach(), torch.autograd.grad(out.sum(), model.weight)[0]
