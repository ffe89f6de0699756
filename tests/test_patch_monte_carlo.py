"""`monte_carlo` turns on the dropout of training, and nothing else."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import families
import maskless.torch as ours
from families import Draws, output
from support import assert_close, assert_equal


def distilbert():
    config = transformers.DistilBertConfig(vocab_size=50, dim=16, n_layers=2, n_heads=2, hidden_dim=32)
    return transformers.DistilBertForMaskedLM(config)


@pytest.mark.parametrize("make", [*families.FAMILIES, distilbert])
def test_the_masks_are_those_of_training(make):
    model = make().eval()
    plain, classes = output(model), [id(type(each)) for each in model.modules()]
    with torch.no_grad(), ours.monte_carlo(model), ours.keyed(model, 1):
        found = output(model)
    assert classes == [id(type(each)) for each in model.modules()]
    assert not any(each.training for each in model.modules())
    assert_equal(output(model), plain)
    ours.patch(model)
    with ours.keyed(model, 1), ours.monte_carlo(model):
        assert_close(output(model), found)
    assert_equal(output(model), plain)
    with ours.keyed(model.train(), 1):
        assert_close(found, output(model))


def test_layer_drop_and_input_masking_stay_off():
    model = families.whisper().eval()
    with ours.monte_carlo(model), ours.keyed(model, 1):
        expected = output(model)
    model.config.apply_spec_augment, model.config.mask_time_prob = True, 0.9
    model.model.encoder.layerdrop = model.model.decoder.layerdrop = 1.0
    with ours.monte_carlo(model), ours.keyed(model, 1):
        assert_equal(output(model), expected)


class Switches(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.rate = nn.BatchNorm1d(4), nn.Dropout(0.1), 0.4

    def forward(self, x):
        x = self.norm(x)
        if self.training:
            x = x * torch.nan
        if self.training and self.rate > 0:
            x = self.drop(x)
        is_on = self.training
        x = torch.dropout(x, 0.2, is_on)
        p = 0.0
        if self.training:
            p = 0.3
        x = F.scaled_dot_product_attention(x, x, x, None, p)
        return self.last(x)

    def last(self, x):
        if not self.training:
            return x
        return F.dropout(x, self.rate)


def test_ways_to_switch_dropout():
    model = Switches().eval()
    with ours.monte_carlo(model), Draws() as draws:
        assert model(torch.randn(2, 4, 6)).isfinite().all()
    assert [rate for rate, _ in draws.ours] == [0.1, 0.2, 0.3, 0.4]
    assert model.norm.num_batches_tracked == 0


class Entangled(nn.Module):
    def forward(self, x):
        if self.training:
            x = F.dropout(x + torch.randn_like(x))
        return x


class SharesTheFlag(nn.Module):
    def forward(self, x):
        flag = self.training
        return F.dropout(F.batch_norm(x, torch.zeros(3), torch.ones(3), training=flag), 0.5, flag)


def helper(x, flag):
    return F.dropout(x, 0.5, flag)


class PassesTheFlag(nn.Module):
    def forward(self, x):
        return helper(x, self.training)


class BranchesToAHelper(nn.Module):
    def forward(self, x):
        return helper(x, True) if self.training else x


def without_source(expression):
    scope = {"F": F, "nn": nn}
    exec(f"class Typed(nn.Module):\n def forward(self, x): return {expression}", scope)
    return scope["Typed"]()


def test_code_that_cannot_be_taken_apart_is_named():
    for module in (
        Entangled(),
        SharesTheFlag(),
        BranchesToAHelper(),
        without_source("F.dropout(x) if self.training else -x"),
    ):
        model = nn.Sequential(nn.Dropout(), module).eval()
        with pytest.raises(ValueError, match=r"only the dropout in 1 \("), ours.monte_carlo(model):
            pass
        assert not model[0].training
    for model in (PassesTheFlag(), without_source("F.dropout(x, 0.5, self.training)")):
        with ours.monte_carlo(model.eval()):
            assert not model(torch.ones(100)).all()


def test_compiled_code_follows():
    torch.compiler.reset()
    model, x = Switches().eval(), torch.randn(2, 4, 6)
    compiled, plain = torch.compile(model, fullgraph=True, backend="eager"), model(x)
    assert_close(compiled(x), plain)
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance), ours.monte_carlo(compiled):
            assert not compiled(x).equal(compiled(x))
    assert_close(compiled(x), plain)
