"""`monte_carlo` turns on the dropout of training, and nothing else."""

import contextlib
import copy
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import families
import maskless.torch as ours
import switches
from families import Draws, output, who_draws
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
        without_source("F.dropout(x) if self.training else -x"),
    ):
        model = nn.Sequential(nn.Dropout(), module).eval()
        with pytest.raises(ValueError, match=r"only the dropout in 1 \("), ours.monte_carlo(model):
            pass
        assert not model[0].training
    for model in (PassesTheFlag(), BranchesToAHelper(), without_source("F.dropout(x, 0.5, self.training)")):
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


X = torch.linspace(1, 2, 64).view(2, 4, 8)


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("make", switches.TURNED_ON)
def test_switches_that_are_turned_on(make, is_patched):
    model = nn.Sequential(make()).eval()
    if is_patched:
        ours.patch(model)
    with ours.monte_carlo(model):
        model.eval()
        with ours.keyed(model, 1):
            found = model(X)
    assert who_draws(model, X) == (0, 0)
    ours.patch(model.train())
    with ours.keyed(model, 1), Draws() as draws:
        assert_close(found, model(X))
    assert [rate for rate, _ in draws.ours] == [0.3]


@pytest.mark.parametrize("make", switches.TOLD_OF)
def test_switches_that_are_told_of_once(make):
    model = nn.Sequential(nn.Dropout(0.1), make()).eval()
    sample = ours.monte_carlo(model)(model)
    with pytest.warns(ours.MasklessWarning, match=r"leave dropout off in 1 \(") as said:
        sample(X), sample(X)
    assert len(said) == 1


@pytest.mark.parametrize("make", switches.OTHER_USES)
def test_other_uses_of_the_flag_stay_off_without_a_word(make):
    model = make().eval()
    with ours.monte_carlo(model):
        out = model(X)
    assert_close(out, X * (out != 0) / 0.7)
    assert not out.all()


@pytest.mark.parametrize("make", [switches.RateInAProperty, switches.FlagToAChild, switches.DropsAndDoesMore])
def test_edited_switches_compile(make):
    torch.compiler.reset()
    model, is_told = nn.Sequential(nn.Dropout(0.1), make()).eval(), make in switches.TOLD_OF
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with pytest.warns(ours.MasklessWarning) if is_told else contextlib.nullcontext(), ours.monte_carlo(model):
        torch.manual_seed(0)
        found = compiled(X)
        torch.manual_seed(0)
        assert_close(found, model(X))


class KeepsItsNormFrozen(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self.is_noisy = mode
        self[0].eval()
        return self

    def forward(self, x):
        return super().forward(x * torch.nan if self.is_noisy else x)


def modes(model):
    return [(module.training, vars(module).get("is_noisy")) for module in model.modules()]


CALLS = {
    "none": lambda model: None,
    "eval": lambda model: model.eval(),
    "train": lambda model: model.train(),
    "eval, then train": lambda model: model.eval().train(mode=True),
    "a part": lambda model: (model.train(), model[1].eval(), model.eval(), model[2].train()),
    "from outside": lambda model: nn.Sequential(model).train(),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("start", ["eval", "train", "a part"])
def test_it_holds_whatever_mode_is_asked_for(start, call):
    model, stock = (
        nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.1), KeepsItsNormFrozen(nn.BatchNorm1d(4), nn.Dropout(0.2)))
        for _ in range(2)
    )
    for each in (model, stock):
        CALLS[start](each)
    attributes = [set(vars(each)) for each in model.modules()]
    with ours.monte_carlo(model):
        for each in (model, stock):
            CALLS[call](each)
        with ours.monte_carlo(model[2]):
            assert who_draws(model, X) == (2, 0)
        assert who_draws(model, X) == (2, 0)
        assert model(X).isfinite().all()
    assert not [each for each in model.modules() if getattr(each, "num_batches_tracked", 0)]
    assert modes(model) == modes(stock)
    assert [set(vars(each)) for each in model.modules()] == attributes


def test_a_copy_from_inside_the_block_has_modes_of_its_own():
    model = nn.Sequential(nn.Dropout(0.3)).eval()
    with ours.monte_carlo(model):
        twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        assert [who_draws(twin.eval(), X) for twin in twins] == [(0, 0)] * 2
        assert who_draws(model, X) == (1, 0)
    assert [who_draws(twin.train(), X) for twin in twins] == [(1, 0)] * 2
    assert not model.training


@pytest.mark.parametrize("way", ["whole", "a part", "compiled"])
def test_a_pass_that_drops_nothing_is_told_of(way, monkeypatch):
    monkeypatch.setattr(families, "RATE", 0.0)
    torch.compiler.reset()
    model = families.whisper().eval() if way != "compiled" else nn.Sequential(nn.Dropout(0.0))
    runs = {
        "whole": lambda: output(model),
        "a part": lambda: model.model.decoder(families.TOKENS),
        "compiled": lambda: torch.compile(model, fullgraph=True, backend="eager")(X),
    }
    with ours.monte_carlo(model):
        pass
    with pytest.warns(ours.MasklessWarning, match="dropped nothing") as said, ours.monte_carlo(model):
        runs[way](), runs[way]()
    assert len(said) == 1


@pytest.mark.vision
def test_timms_block_dropout_is_turned_on_and_its_patch_dropout_told_of():
    from timm.layers import DropBlock2d, PatchDropout

    model, x = nn.Sequential(DropBlock2d(0.3, 3)).eval(), torch.ones(4, 2, 16, 16)
    with ours.monte_carlo(model):
        assert not model(x).all()
    model = nn.Sequential(nn.Dropout(0.1), PatchDropout(0.5)).eval()
    with pytest.warns(ours.MasklessWarning, match=r"1 \(PatchDropout\)"), ours.monte_carlo(model):
        assert model(X).shape == X.shape


def saves_the_roots_mode(model):
    was = model.training
    model.eval()
    model.train(was)


def saves_each_mode(model):
    saved = {each: each.training for each in model.modules()}
    model.eval()
    for each, mode in saved.items():
        each.train(mode)


def assigns_each_mode_back(model):
    saved = {each: each.training for each in model.modules()}
    model.eval()
    for each, mode in saved.items():
        each.training = mode


@pytest.mark.parametrize("mode", [False, True])
@pytest.mark.parametrize("visit", [saves_the_roots_mode, saves_each_mode, assigns_each_mode_back])
@pytest.mark.parametrize("make", [switches.GuardsAChild, lambda: nn.TransformerEncoderLayer(8, 2, 16)])
def test_code_that_saves_and_restores_modes_changes_none(make, visit, mode):
    model = make().train(mode)
    with ours.monte_carlo(model):
        visit(model)
        assert not model(X).equal(model(X))
    assert all(each.training is mode for each in model.modules())


def test_patching_or_assigning_a_mode_inside_turns_nothing_off():
    model = nn.Sequential(switches.FlagToAMethod(), nn.Dropout(0.1)).eval()
    with ours.monte_carlo(model):
        ours.patch(model)
        model[1].training = False
        assert who_draws(model, X) == (2, 0)
    assert who_draws(model.train(), X) == (2, 0)


class HasItsOwnLoop(switches.GuardsAChild):
    def train(self, batches, epochs):
        return len(batches) * epochs


class Anneals(switches.RateSetByTrain):
    def train(self, mode=True):
        self.p *= 0.9
        return nn.Module.train(self, mode)


def test_a_train_that_is_not_a_plain_switch():
    model = HasItsOwnLoop()
    with ours.monte_carlo(model):
        assert (model.train([1, 2], 3), who_draws(model, X)) == (6, (1, 0))
    model = Anneals()
    for _ in range(2):
        with ours.monte_carlo(model):
            model(X)
    assert (model.p, model.training) == (0.3, True)


def test_pefts_dora_is_told_of():
    config = peft.LoraConfig(target_modules=["0"], lora_dropout=0.3, use_dora=True)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1)), config).eval()
    with pytest.warns(ours.MasklessWarning, match="lora_variant"), ours.monte_carlo(model):
        model(X)
