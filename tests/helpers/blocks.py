"""Blocks that `patch` can fuse, and ones that only look so."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        usual = {"drop": nn.Dropout(0.3), "act": nn.ReLU(), "norm": nn.LayerNorm(8)}
        for name, part in (usual | {"up": nn.Linear(8, 8), "down": nn.Linear(8, 8)} | parts).items():
            setattr(self, name, part)


class PostNorm(Block):
    def forward(self, x):
        h = self.drop(x.sin())
        h = self.norm(h + x)
        return h


class Feeds(Block):
    def forward(self, x):
        return self.down(self.drop(self.act(self.up(x))))


class ReadsTheDroppedAgain(Block):
    def forward(self, x):
        h = self.drop(x.sin())
        out = self.norm(h + x)
        return out + h.cos()


class ReadsItInTheNextTurn(Block):
    def forward(self, x):
        h = x
        for _ in range(2):
            out = h.cos()
            h = self.drop(x.sin())
            x = self.norm(h + out)
        return x


class ReadsItInAClosure(Block):
    def forward(self, x):
        def late():
            return h.cos()

        h = self.drop(x.sin())
        out = self.norm(h + x)
        return out + late()


class EditsInBetween(Block):
    def forward(self, x):
        y = x * 2
        h = self.drop(y)
        y += 1
        return self.norm(h + y)


class EditsTheInputOfRelu(Block):
    def forward(self, x):
        h = x * 2
        h += self.drop(self.act(h))
        return h


class AddsInPlace(Block):
    def forward(self, x):
        h = F.dropout(x.sin(), 0.3, self.training)
        h += x
        return self.norm(h)


class Broadcasts(Block):
    def forward(self, x):
        row = x[0, 0]
        return self.norm(self.drop(x) + row)


class ViewsTheSum(Block):
    def forward(self, x):
        h = x + self.drop(x.transpose(0, 1).contiguous().transpose(0, 1))
        return h.view(-1)


class Attends(Block):
    def __init__(self, bias=None, dim=-1):
        super().__init__(bias=bias, dim=dim)

    def forward(self, x, output_attentions=False):
        bias = self.bias
        scores = x @ x.sin().mT
        scores = scores / math.sqrt(8)
        if bias is not None:
            scores += bias
        weights = scores.softmax(dim=self.dim)
        weights = self.drop(weights)
        out = weights @ x
        return (out, weights) if output_attentions else out


class Scaled(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) * 2


def binarise(x):
    x.data.sign_()


class EditsThroughData(Block):
    def forward(self, x):
        h = self.drop(self.act(self.up(x)))
        binarise(h)
        return self.down(h)


class EditsAView(Block):
    def forward(self, x):
        h = self.drop(self.act(self.up(x)))
        binarise(h.view(-1))
        return self.down(h)


class EditsInAClosure(Block):
    def forward(self, x):
        def edit():
            binarise(h)

        h = self.drop(self.act(self.up(x)))
        edit()
        return self.down(h)


class EditsForTheNextTurn(Block):
    def forward(self, x):
        h = self.drop(self.act(self.up(x)))
        for turn in range(2):
            if turn:
                x = self.down(h)
            else:
                binarise(h)
        return x


class EditsAsAnArgument(Block):
    def forward(self, x):
        h = self.drop(x.softmax(-1))
        return torch.matmul(h, binarise(h) or x.mT)


class AddsAProperty(Block):
    @property
    def noise(self):
        return torch.rand(2, 6, 8)

    def forward(self, x):
        return self.drop(x) + self.noise


class NormsChannelsLast(Block):
    def forward(self, x):
        h = x.view(2, 3, 2, 8).contiguous(memory_format=torch.channels_last)
        h = self.norm(h + self.drop(h.sin()))
        return h.permute(0, 2, 3, 1).view(-1, 3)
