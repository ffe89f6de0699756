"""Subclasses of torch's dropout modules. TorchScript cannot call the kernels, so a scripted one uses torch's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskless.torch._functional import dropout


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return dropout(input, self.p, self.training, self.inplace)
        return F.dropout(input, self.p, self.training, self.inplace)


# Pickles name the public path, so that private modules can move.
Dropout.__module__ = "maskless.torch"
