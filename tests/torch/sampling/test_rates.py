"""`rate` and `only` choose what drops inside `monte_carlo`, and leave the model as it was."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import families
import maskless.torch as ours
from support import assert_equal, assert_share


def drawn(model, run=families.output, **options):
    """Counts the masks by their rate and size."""
    with torch.no_grad(), ours.monte_carlo(model, **options), families.Draws() as draws:
        run(model)
    return draws.ours + draws.torchs


def state_of(model):
    modules = [*model.modules(), *filter(None, [getattr(model, "config", None)])]
    return [(type(each), {n: v for n, v in vars(each).items() if isinstance(v, int | float)}) for each in modules]


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("make", families.FAMILIES)
def test_a_rate_reaches_every_site_and_wakes_those_at_0(make, is_patched, monkeypatch):
    model = make()
    expected = Counter(size for _, size in drawn(model).elements())
    monkeypatch.setattr(families, "RATE", 0.0)
    # These libraries leave out the modules of sites at 0.
    for each in [model] if make in (families.lora, families.swin, families.vit) else [model, make()]:
        before = state_of(families.patched(each) if is_patched else each)
        found = drawn(each, rate=0.35)
        assert {rate for rate, _ in found} == {0.35}
        sizes = Counter(size for _, size in found.elements())
        assert sizes >= expected if make in (families.swin, families.convnext) else sizes == expected
        assert state_of(each) == before


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("rate", [None, 0.35])
@pytest.mark.parametrize(
    ("make", "only", "sizes"),
    [
        (families.bert, ["embeddings"], {768: 1}),
        (families.bert, ["layer.1"], {768: 2, 1152: 1}),
        (families.bert, ["attention.self"], {1152: 2}),
        (families.bert, ["layer.0.attention.self.dropout", "layer.*.output.dropout"], {1152: 1, 768: 4}),
        (families.bart, ["decoder.layers.0.encoder_attn"], {1152: 1}),
        (families.lora, ["lora_dropout"], {768: 6}),
        (families.transformer, ["encoder.layers.0.dropout"], {1536: 1}),
        (families.transformer, ["multihead_attn"], {1152: 1}),
    ],
)
def test_only_the_chosen_sites_drop(make, only, sizes, rate, is_patched):
    model = families.patched(make()) if is_patched else make()
    before = state_of(model)
    assert drawn(model, only=only, rate=rate) == {(rate or families.RATE, size): n for size, n in sizes.items()}
    assert state_of(model) == before


def test_one_layer_of_torchs_encoder_with_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0.2, batch_first=True), 2)
    run = lambda model: model(torch.randn(4, 12, 16), src_key_padding_mask=families.PADDING == 0)  # noqa: E731
    assert drawn(model, run, only=["layers.1"]) == {(0.2, 768): 2, (0.2, 1152): 1, (0.2, 1536): 1}


class Rates(nn.Module):
    """Has a rate in each kind of place. The sizes tell the sites apart."""

    def __init__(self, p):
        super().__init__()
        self.p, self.layer_drop_rate, self.config = p, 0.0, SimpleNamespace(attention_dropout=p, other=p)

    def forward(self, x):
        if self.training and torch.rand(()) < self.layer_drop_rate:
            return x
        if self.p > 0:
            F.dropout(x[:1], self.p, self.training)
        F.dropout(x[:2], 0.5, self.training), torch.dropout(x[:3], self.config.other, self.training)
        F.dropout(x[:4], 0.5), ours.dropout(x[:5], 0.5, self.training), F.dropout(x[:6], 0.5, False)
        tokens = x[:7, None].expand(1, 7, 2)
        F.scaled_dot_product_attention(tokens, tokens, tokens)
        rate = self.config.attention_dropout if self.training else 0.0
        return F.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=rate).flatten()


@pytest.mark.parametrize("p", [0.0, 0.1])
def test_rates_in_literals_guards_and_configurations(p):
    model, run = nn.Sequential(Rates(p), Rates(p)), lambda model: model(torch.ones(9))
    model[1].config = model[0].config
    assert drawn(model, run, rate=0.3, only=["1"]) == {(0.3, size): 1 for size in (1, 2, 3, 4, 5, 49)}
    with ours.monte_carlo(model, rate=0.3):
        assert model[0].layer_drop_rate == 0
    assert (model[0].p, model[0].config.attention_dropout) == (p, p)
    assert drawn(model, run)[0.5, 2] == 2


def test_a_recurrent_layer_is_woken():
    model, x = nn.GRU(4, 4, 2, batch_first=True), torch.randn(2, 3, 4)
    woken = ours.sample_outputs(model, x, draws=3, rng=0, select=0, rate=0.5)
    assert model.dropout == 0
    model.dropout = 0.5
    assert_equal(ours.sample_outputs(model, x, draws=3, rng=0, select=0), woken)
    assert not woken[0].equal(woken[1])


class BlockDropout(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        setattr(self, name, 0.1)

    def forward(self, x):
        return x * (torch.rand_like(x) >= getattr(self, self.name)) if self.training else x


def test_a_mask_that_is_drawn_by_hand():
    model = BlockDropout("drop_prob")
    with ours.monte_carlo(model, rate=0.6):
        assert 0.35 < model(torch.ones(4000)).mean() < 0.45
    with pytest.raises(ValueError, match="rate cannot be set"), ours.monte_carlo(BlockDropout("gamma"), rate=0.6):
        pass


def test_all_else_is_in_evaluation():
    model, x = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(4), nn.Dropout(0.0)), torch.randn(3, 4)
    found = ours.sample_outputs(model, x, draws=4, rate=0.5, only=["2"])
    assert (found.isclose(2 * model.eval()(x)) | (found == 0)).all()
    assert not model[1].num_batches_tracked


@pytest.mark.heavy
def test_compiled_code_follows_the_rate():
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Dropout(0.0), nn.Dropout(0.9)), torch.ones(4000)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for rate in (0.2, 0.6):
        with ours.monte_carlo(compiled, rate=rate, only=["0"]):
            assert abs((compiled(x) == 0).float().mean() - rate) < 0.05
    assert_equal(compiled.eval()(x), x)


class KeepingDropout(nn.Module):
    def __init__(self, p, kept):
        super().__init__()
        self.p, self.keep, self.scale, self.kept = p, 1 - p, 1 / (1 - p), kept

    def forward(self, x):
        keep = self.keep if self.kept == "keep" else 1 - self.p
        scale = self.scale if self.kept == "scale" else 1 / keep
        return x * (torch.rand_like(x) < keep) * scale if self.training else x


@pytest.mark.parametrize("p", [0.0, 0.1])
@pytest.mark.parametrize("kept", ["keep", "scale"])
def test_what_was_derived_from_a_rate(p, kept):
    with pytest.raises(ValueError, match="work everything out"), ours.monte_carlo(KeepingDropout(p, kept), rate=0.4):
        pass
    with ours.monte_carlo(model := KeepingDropout(p, "nothing"), rate=0.4):
        out = model(torch.ones(10_000))
    assert_share(out == 0, 0.4)
    assert out.max() == pytest.approx(1 / 0.6)


class Path(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop_prob, self.scale = 0.1, 1 / 0.9

    def forward(self, x):
        return x * (torch.rand(len(x), 1, 1) >= self.drop_prob) * self.scale if self.training else x


def test_a_drop_path_that_keeps_its_scale():
    with pytest.raises(ValueError, match="rate cannot be set"), ours.monte_carlo(Path(), rate=0.4):
        pass


@pytest.mark.vision
def test_timms_block_dropout_follows_the_rate():
    from timm.layers import DropBlock2d

    with ours.monte_carlo(model := DropBlock2d(0.05, 3), rate=0.4):
        assert (model(torch.ones(8, 4, 16, 16)) == 0).float().mean() > 0.25
