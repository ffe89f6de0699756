import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskless.torch as ours
from families import FAMILIES, gradients, who_draws
from support import assert_close

X = torch.linspace(1, 2, 96).view(3, 4, 8).requires_grad_()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.channels, self.alpha = nn.Dropout(0.1), nn.Dropout1d(0.2), nn.AlphaDropout(0.3)
        self.attention, self.recurrent = nn.MultiheadAttention(8, 2, 0.4), nn.LSTM(8, 8, 2, dropout=0.6)
        self.idle = nn.Dropout(0.0)

    def forward(self, x):
        x = self.alpha(self.channels(self.plain(self.plain(self.idle(x)))))
        x = self.attention(x, x, x)[0] + self.attention(x, x, x, need_weights=False)[0]
        return self.recurrent(x)[0] * torch.rand_like(x) * torch.empty_like(x).bernoulli_(0.25)

    def training_step(self, x):
        F.scaled_dot_product_attention(x, x, x)
        F.dropout(checkpoint(self, x, use_reentrant=False), 0.7).sum().backward()


@pytest.mark.parametrize("way", ["stock", "patched", "installed"])
def test_sites(way):
    model = Mixed()
    if way == "patched":
        ours.patch(model)
    if way == "installed":
        ours.install()
    try:
        found = ours.audit(model, lambda: model.training_step(X))
    finally:
        ours.uninstall()
    reached = "torch" if way == "stock" else "maskless"
    assert found.sites == [
        ("plain", "dropout", 0.1, reached, 2),
        ("channels", "channel dropout", 0.2, reached, 1),
        ("alpha", "alpha dropout", 0.3, reached, 1),
        ("attention", "attention", 0.4, reached, 2),
        ("recurrent", "recurrent dropout", 0.6, "maskless" if way == "installed" else "torch", 1),
        ("", "rand_like", None, "torch", 1),
        ("", "bernoulli", 0.75, "torch", 1),
        ("", "dropout", 0.7, reached, 1),
    ]
    assert f"the model itself: 1 x dropout at 0.7, drawn by {reached}" in str(found)


@pytest.mark.parametrize("make", FAMILIES)
def test_the_report_and_the_audit_agree(make):
    model, audited = make().train(), []
    report = ours.patch(model)
    found = ours.audit(model, lambda: audited.append(gradients(model)))
    masks = [site for site in found.sites if site.rate is not None]
    assert {site.drawn_by for site in masks} == {"maskless"}
    assert {site.module for site in masks} <= report.taken.keys()
    assert sum(site.calls for site in masks) == who_draws(gradients, model)[0]
    assert_close(audited[0], gradients(model))  # the audit's hooks keep it from fusing


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    model = nn.Sequential(nn.Dropout(0.1), nn.Dropout(0.2).eval(), ours.DropPath(0.3))
    with mode():
        sites = ours.audit(model, lambda: model(X.detach().clone())).sites
    assert sites == [("0", "dropout", 0.1, "torch", 1), ("2", "drop path", 0.3, "maskless", 1)]


def test_a_compiled_model():
    model = nn.Sequential(nn.Dropout(0.1))
    ours.patch(model)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert ours.audit(model, lambda: compiled(X)).sites == [("0", "dropout", 0.1, "maskless", 1)]


def test_a_failing_step_leaves_nothing_behind():
    model = nn.Sequential(nn.Linear(3, 3))
    with pytest.raises(RuntimeError, match="shapes"):
        ours.audit(model, lambda: model(X))
    assert not nn.modules.module._global_forward_hooks
    assert not nn.modules.module._global_forward_pre_hooks
    assert not torch.overrides.has_torch_function((X,))
    assert str(ours.audit(model, lambda: None)) == "Nothing was drawn."
    with pytest.raises(TypeError, match="step must be a function of no arguments, got Tensor"):
        ours.audit(model, X)


def test_installed_kernels_in_inference_mode():
    model = Mixed()
    ours.install()
    try:
        with torch.inference_mode():
            sites = ours.audit(model, lambda: model(X.detach())).sites
    finally:
        ours.uninstall()
    assert [site.drawn_by for site in sites] == ["maskless"] * 5 + ["torch"] * 2


def test_what_draws_no_mask_of_torchs_is_not_listed():
    def step():
        nn.RReLU().eval()(X)
        torch.cond(X.sum() > 0, torch.sin, torch.cos, (X.detach(),))
        torch.vmap(lambda x: ours.dropout(x, 0.3), randomness="different")(X)

    assert ours.audit(nn.Identity(), step).sites == [("", "dropout", 0.3, "maskless", 1)]
