"""Blocks with a drop path, written in the ways that people write them. Some can be skipped, and some must not be."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskless.torch as ours

WIDTH, RATE = 6, 0.5
LOSSES = []


def drop_path(x, rate, training):
    if not rate or not training:
        return x
    return x * x.new_empty(len(x), *[1] * (x.dim() - 1)).bernoulli_(1 - rate) / (1 - rate)


class OwnDropPath(nn.Module):
    def __init__(self, rate=RATE):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        return drop_path(x, self.rate, self.training)


class Block(nn.Module):
    """The branch is inside the call. `other` has a batch axis."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.act, self.dropout, self.path = nn.LayerNorm(WIDTH), nn.GELU(), nn.Dropout(0.2), OwnDropPath()

    def inner(self, x):
        return x

    def forward(self, x, other):
        return x + self.path(self.dropout(self.second(self.inner(self.first(x)))))


class AfterAShortcut(Block):
    def forward(self, x, other, **options):
        shortcut = x
        x, _ = self.first(x, **options), None
        batch, length, width = x.shape
        if self.norm is not None:
            x = self.norm(x.view(batch * length, width)).view(batch, length, width)
        for layer in (self.act, self.second):
            x = layer(x)
        x = self.path(x) + shortcut
        return x


class AddedInPlace(Block):
    def forward(self, x, other):
        result = self.first(x)
        result = self.path(result)
        result += x
        return result


class AddedToInPlace(Block):
    def forward(self, x, other):
        x = x * 2
        x += self.path(self.first(other))
        return x


class Fused(Block):
    def forward(self, x, other):
        h = self.dropout(self.act(self.first(x)))
        h = F.dropout(self.second(h), 0.1, self.training)
        return self.norm(x + self.path(h))


class WithoutASum(Block):
    def forward(self, x, other):
        return self.norm(x) + self.second(self.path(self.first(x)))


class TwoInOneSum(Block):
    def forward(self, x, other):
        return self.path(self.first(x)) + self.path(self.second(other)) + x


class InALoop(Block):
    def forward(self, x, other):
        for layer in (self.first, self.second):
            h = self.dropout(layer(x))
            x = x + self.path(h)
        return x


class WithOtherTensors(Block):
    def forward(self, x, other):
        pair, table = (other, {"gate": other[:, :1] > 0}), torch.arange(WIDTH)
        x = x + 1
        return x + self.path(self.first(x) * pair[0] * pair[1]["gate"] + table)


class ReadLater(Block):
    def forward(self, x, other):
        early = self.first(x)
        h = self.second(early)
        x = x + self.path(h)
        return x * early


class SetOnlySometimes(Block):
    def forward(self, x, other):
        if self.act is None:
            extra = x
        y = x * 1
        h = self.first(x)
        h = h + extra if self.act is None else h
        return y + self.path(self.second(h))


class ReadsItsSizeFirst(Block):
    def forward(self, x, other):
        batch, length, width = x.shape
        x = x + self.path(self.first(x.view(batch * length, width)).view(batch, length, width))
        return x.view(batch, -1)


class ByAFunction(Block):
    def forward(self, x, other):
        return x + drop_path(self.dropout(self.first(x)), RATE, self.training)


class ByOurFunction(Block):
    def forward(self, x, other):
        return x + ours.drop_path(self.first(x), RATE, training=self.training)


class ByOurModule(Block):
    def __init__(self):
        super().__init__()
        self.path = ours.DropPath(RATE, scale_by_keep=False)


class WithAttention(Block):
    def inner(self, x):
        return F.scaled_dot_product_attention(*[x[:, None]] * 3, dropout_p=0.2 * self.training)[:, 0]


class WithACheckpoint(Block):
    def inner(self, x):
        return checkpoint(self.dropout, x.sin(), use_reentrant=False)


class WithAnInstanceNorm(Block):
    def inner(self, x):
        return F.instance_norm(x)


class Nesting(Block):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def inner(self, x):
        return self.block(x, x)


class DividedByItsSize(Block):
    def forward(self, x, other):
        batch = len(x)
        x = x + self.path(self.first(x) / batch)
        return x.view(batch, -1, WIDTH)


class WithATableAsLongAsTheBatch(Block):
    def forward(self, x, other):
        table, tokens = self.second.bias.repeat(8, 1) * torch.arange(8)[:, None], 8
        x = x + 1
        return x + self.path((self.first(x).repeat(1, 2, 1) * table / tokens + other.repeat(1, 2, 1))[:, 2:6])


class WithDecisionsByElement(Block):
    def inner(self, x):
        return F.max_pool1d(torch.where(x > 0, x, x * (x < -1)), 3, 1, 1) - x.max(-1, keepdim=True).values


class WithAWeightMadeBefore(Block):
    def forward(self, x, other):
        self.made = self.first.weight.exp()
        return x + self.path(F.linear(x, self.made))


class WithTheLongestLength(Block):
    def forward(self, x, other):
        lengths = torch.arange(len(x))
        x = x + 1
        return x + self.path(self.first(x) / lengths.max())


SKIPPED = [
    *(Block, AfterAShortcut, AddedInPlace, AddedToInPlace, Fused, WithoutASum, TwoInOneSum, InALoop),
    *(WithOtherTensors, ReadLater, SetOnlySometimes, ReadsItsSizeFirst, ByAFunction, ByOurFunction, ByOurModule),
    *(WithAttention, WithACheckpoint, WithAnInstanceNorm, Nesting, DividedByItsSize),
    *(WithATableAsLongAsTheBatch, WithDecisionsByElement, WithAWeightMadeBefore, WithTheLongestLength),
]


class Centred(Block):
    def inner(self, x):
        return x - x.mean(0)


class MixedThroughZeros(Block):
    def inner(self, x):
        return x + 0 * x.flip(0).detach()


class ByPlace(Block):
    def inner(self, x):
        return x + torch.arange(len(x)).view(-1, 1, 1)


class CentredGradient(Block):
    def inner(self, x):
        return x.detach() + (x - x.detach()).mean(0).nan_to_num()


class _CentresBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, dy: dy - dy.mean(0))


class MixedInBackward(Block):
    def inner(self, x):
        return _CentresBackward.apply(x)


class ClampedIfAnyIsLarge(Block):
    def inner(self, x):
        return x.clamp(-1, 1) if x.max() > 1e4 else x


class WithAFixedBatch(Block):
    def inner(self, x):
        return x.view(8, 4, WIDTH)


class WithAHeldBatch(Block):
    def forward(self, x, other):
        self.held = other
        return x + self.path(self.first(x) + self.held[: len(x)])


class WithABatchInAnObject(Block):
    def forward(self, x, other):
        box = slice(None), Box(other)
        x = x + 1
        return x + self.path(self.first(x) + box[1].value)


class Box:
    def __init__(self, value):
        self.value = value


class EditsItsInput(Block):
    def forward(self, x, other):
        x = x + 1
        return x + self.path(self.first(x.relu_()))


class Counts(Block):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def inner(self, x):
        self.calls += 1
        return x * self.calls


class CountsInAnObject(Block):
    def __init__(self):
        super().__init__()
        self.box = Box([])

    def inner(self, x):
        self.box.value.append(None)
        return x * len(self.box.value)


class Averages(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(WIDTH))

    def inner(self, x):
        self.average.lerp_(x.detach().mean((0, 1)), 0.1)
        return x


class AveragesThroughData(Averages):
    def inner(self, x):
        self.average.data = self.average + x.detach().mean((0, 1))
        return x


class CollectsALoss(Block):
    def inner(self, x):
        LOSSES.append(x.square().mean())
        return x

    def forward(self, x, other):
        LOSSES.clear()
        x = x + self.path(self.inner(self.first(x)))
        return x + sum(LOSSES)


class AppendsToItsArgument(Block):
    def note(self, x, maps):
        maps.append(x)
        return x

    def forward(self, x, other):
        maps = []
        x = x + self.path(self.note(self.first(x), maps))
        return x + maps[0]


class CallsItsDropPath(Block):
    def inner(self, x):
        return self.path(x)


class DropsBesideItsFunction(Block):
    def forward(self, x, other):
        return x + drop_path(F.dropout(self.first(x), 0.3), RATE, self.training)


class WithAKeyOfItsOwn(Block):
    def inner(self, x):
        return ours.dropout(x, 0.01, rng=3)


class TossesACoin(Block):
    def inner(self, x):
        return x * (random.random() + np.random.rand())


class WithNoise(Block):
    def inner(self, x):
        return x + torch.randn(())


class WithALearnedStep(Block):
    def __init__(self):
        super().__init__()
        self.step = nn.Parameter(torch.tensor(0.1))

    def inner(self, x):
        scaled = self.step / x.numel() ** 0.5
        step = (self.step - scaled).detach() + scaled
        return (((x / step).round() - x / step).detach() + x / step) * step


class RoutesToExperts(Block):
    """Its capacity is not reached, so no batch shows that samples compete."""

    def inner(self, x):
        chosen = F.one_hot(x.flatten(0, 1).argmax(-1), WIDTH)
        return x * (chosen.cumsum(0) <= 100).view(x.shape)


class CountsInFloats(Block):
    def inner(self, x):
        return x * ((x > 0).double().cumsum(0) <= 100)


class WithAGeneratorOfItsOwn(Block):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def inner(self, x):
        return x * (self.generator.random() < 0.9)


WHOLE = {
    **dict.fromkeys([RoutesToExperts, CountsInFloats], "an index or a count"),
    WithALearnedStep: "parameter's gradient",
    WithAGeneratorOfItsOwn: "random numbers",
    **dict.fromkeys([Centred, MixedThroughZeros, ByPlace, CentredGradient, MixedInBackward], "rest of the batch"),
    **dict.fromkeys([Counts, CountsInAnObject, AveragesThroughData, CollectsALoss], "outside itself"),
    **dict.fromkeys([EditsItsInput, Averages], "in place"),
    **dict.fromkeys([TossesACoin, WithNoise], "random numbers"),
    ClampedIfAnyIsLarge: "values",
    WithAFixedBatch: "fails on a part",
    WithAHeldBatch: "rest of the batch",
    WithABatchInAnObject: "given a Box",
    AppendsToItsArgument: "list or dict",
    CallsItsDropPath: "its own drop path",
    DropsBesideItsFunction: "swapped",
    WithAKeyOfItsOwn: "of its own",
}


class WithABatchNorm(Block):
    def __init__(self):
        super().__init__()
        self.statistics = nn.BatchNorm1d(4)

    def inner(self, x):
        return self.statistics(x)


class NeededWhole(Block):
    def forward(self, x, other):
        h = self.first(x)
        return (x + self.path(h)) * h


class FillsACache(Block):
    table = None

    def inner(self, x):
        if self.table is None:
            self.table = torch.arange(WIDTH)
        return x * self.table


class MixesOnRequest(Block):
    def __init__(self):
        super().__init__()
        self.mixing = 0.0

    def inner(self, x):
        return x + self.mixing * x.mean(0) if self.mixing else x


class WithLengths(Block):
    lengths = (4,) * 8

    def forward(self, x, other):
        lengths = list(self.lengths)
        x = x + 1
        return x + self.path(torch.stack([row / n for row, n in zip(self.first(x), lengths, strict=False)]))


class MixesLater(Block):
    def inner(self, x):
        return x - x.mean(0) if self.steps >= 100 else x
