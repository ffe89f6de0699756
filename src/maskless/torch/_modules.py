"""Subclasses torch's dropout modules. TorchScript cannot call the kernels, so a scripted module uses torch's."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskless._core.mask import check_p
from maskless.torch import _family
from maskless.torch._functional import dropout
from maskless.torch._runtime.ambient import run_in


def _run(module: nn.Module, function: Callable[..., Tensor], x: Tensor, *options: float) -> Tensor:
    # `torch.fx` keeps torch's modules whole, so that `eval()` still works on the result. Ours ask for the same.
    if isinstance(x, torch.fx.Proxy) and getattr(x.tracer, "root", module) is not module:
        return x.tracer.create_proxy("call_module", x.tracer.path_of_module(module), (x,), {})
    return run_in(module, function, x, *options)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.dropout(input, self.p, self.training, self.inplace)
        return _run(self, dropout, input, self.p, self.training, self.inplace)


class Dropout1d(nn.Dropout1d):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.dropout1d(input, self.p, self.training, self.inplace)
        return _run(self, _family.dropout1d, input, self.p, self.training, self.inplace)


class Dropout2d(nn.Dropout2d):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.dropout2d(input, self.p, self.training, self.inplace)
        return _run(self, _family.dropout2d, input, self.p, self.training, self.inplace)


class Dropout3d(nn.Dropout3d):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.dropout3d(input, self.p, self.training, self.inplace)
        return _run(self, _family.dropout3d, input, self.p, self.training, self.inplace)


class AlphaDropout(nn.AlphaDropout):
    """Like torch's, it ignores `inplace`."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.alpha_dropout(input, self.p, self.training)
        return _run(self, _family.alpha_dropout, input, self.p, self.training)


class FeatureAlphaDropout(nn.FeatureAlphaDropout):
    """Like torch's, it ignores `inplace`."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.feature_alpha_dropout(input, self.p, self.training)
        return _run(self, _family.feature_alpha_dropout, input, self.p, self.training)


class DropPath(nn.Module):
    def __init__(self, drop_prob: float = 0.0, scale_by_keep: bool = True) -> None:
        super().__init__()
        self.drop_prob, self.scale_by_keep = check_p(drop_prob, "drop_prob"), scale_by_keep

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return _family.torch_drop_path(x, self.drop_prob, self.scale_by_keep) if self.training else x
        return _run(self, _family.drop_path, x, self.drop_prob, self.training, self.scale_by_keep)

    def extra_repr(self) -> str:
        return f"drop_prob={self.drop_prob}"
