"""`sample_outputs` gives the draws of a plain keyed loop, and checks its arguments."""

import copy
import json
import math

import pytest
import torch
from torch import nn

import families
import maskless.torch as ours
from drawing import DRAWS, IDS, Body, X, assert_same, calls_of, key_of, loop, sample
from families import PADDING, TOKENS
from maskless import Key
from maskless.torch._sampling import request
from support import STORED


def test_known_answers():
    known = json.loads((STORED / "draws.json").read_text())
    found = ours.sample_outputs(
        nn.Sequential(nn.Dropout(0.5)), torch.ones(2, 16), draws=3, rng=Key(*known["key"]), samples=known["samples"]
    )
    assert [["".join(str(int(each)) for each in row != 0) for row in draw] for draw in found] == known["kept"]
    assert [key_of(draw, *known["key"]).seed for draw in range(3)] == known["seeds"]


def case_of(make):
    """Gives a model, its arguments, and what `keyed` must be told."""
    model, tokens = make(), {"input_ids": TOKENS, "attention_mask": PADDING}
    if make in (families.swin, families.vit, families.convnext):
        return model, torch.randn(4, 3, 16, 16), {}, {"folded": True}
    if make is families.transformer:  # The causal mask has no batch axis.
        return model, (torch.randn(4, 12, 16),) * 2, {"tgt_mask": torch.ones(12, 12).triu(1).bool()}, {}
    tokens |= {"decoder_input_ids": TOKENS[:, :5]} if make in (families.bart, families.t5) else {}
    return model, (), tokens, {"unbatched": ["pos_dropout"]} if make is families.deberta else {"folded": True}


NAMES = "bert eager_bert gpt2 lora bart t5 llama opt mpnet deberta swin transformer"
MODELS = [
    *(getattr(families, name) for name in NAMES.split()),
    *map(families.vision, (families.vit, families.convnext)),
]


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("make", MODELS)
def test_the_families_run_side_by_side_and_give_the_loops_draws(make, is_patched):
    model, args, kwargs, options = case_of(make)
    if is_patched:
        ours.patch(model, skip=True)
    positional = (args,) if torch.is_tensor(args) else args
    expected = loop(model, lambda: getattr(out := model(*positional, **kwargs), "logits", out), **options)
    calls, classes = calls_of(model), list(map(type, model.modules()))
    assert_same(sample(model, args, kwargs), expected)
    assert not expected[0].equal(expected[1])
    calls.clear()
    assert_same(found := sample(model, args, kwargs), expected)
    assert (len(calls), found.requires_grad) == (2, False)  # One plain draw, and one group.
    assert list(map(type, model.modules())) == classes
    assert all(each.training and "forward" not in vars(each) for each in model.modules())


@pytest.mark.parametrize("make", [families.llama, families.opt, families.deberta])
def test_a_draw_ignores_the_batch_its_padding_and_the_number_of_draws(make):
    model, mask = make(), PADDING.flip(1)
    positions = {} if make is families.deberta else {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    if make is families.deberta:
        mask = PADDING
    whole = sample(model, TOKENS, {"attention_mask": mask} | positions)
    for row in (1, 2):
        real = mask[row].bool()
        assert_same(sample(model, TOKENS[row, real][None], samples=[IDS[row]], draws=3)[:, 0], whole[:3, row, real])


def test_a_packed_row():
    model, positions = families.llama(), torch.tensor([[*range(7), *range(5)]])
    packed = sample(model, TOKENS[:1], {"position_ids": positions, "use_cache": False}, samples=[5, 6])
    assert_same(sample(model, TOKENS[:1, 7:], samples=[6]), packed[:, :, 7:])


def test_inputs_that_have_no_batch_or_have_it_second():
    model = Body()
    model.forward = lambda weights, x, scale: Body.forward(model, x * weights) * scale
    for weights in (torch.randn(8), torch.randn(4, 1)):
        args = weights, X, torch.tensor(2.0)
        assert_same(sample(model, args), loop(model, lambda args=args: model(*args)))
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, 0.3), torch.randn(6, 4, 8)
    expected = loop(layer, lambda: layer(x).transpose(0, 1), batch_axis=1)
    assert_same(sample(layer, x, select=lambda out: out.transpose(0, 1)), expected)


@pytest.mark.heavy
@pytest.mark.parametrize("is_whole", [True, False])
def test_compiled_code(is_whole):
    model = Body()
    expected = loop(model, lambda: model(X))
    if is_whole:
        model = torch.compile(model, backend="aot_eager")
    else:
        model.forward = torch.compile(lambda x: Body.forward(model, x), backend="aot_eager")
    for _ in range(2):
        assert_same(sample(model, X), expected)


class ByHandDropout(nn.Module):
    def forward(self, x):
        return x * (torch.rand_like(x) > 0.5) * self.training


def test_masks_that_cannot_be_keyed_need_no_key():
    model = nn.Sequential(nn.Linear(8, 8), ByHandDropout())
    assert len(ours.sample_outputs(model, X, draws=DRAWS).unique(dim=0)) == DRAWS
    with pytest.raises(RuntimeError, match="left to torch"):
        sample(model, X)


def test_the_default_key_follows_the_seed():
    model = Body()
    first, second, other = ((torch.manual_seed(s), ours.sample_outputs(model, X, draws=3))[1] for s in (5, 5, 6))
    assert_same(first, second)
    assert not first.allclose(other)
    assert not other.allclose(ours.sample_outputs(model, X, draws=3))
    assert torch.initial_seed() == 6


def test_inside_other_blocks_and_under_autocast():
    model = Body()
    with ours.monte_carlo(model, rate=0.2):
        assert_same(sample(model, X), loop(model, lambda: model(X)))
        with pytest.raises(ValueError, match="outermost"):
            sample(model, X, rate=0.3)
    with torch.autocast("cpu"):
        torch.testing.assert_close(sample(model, X), loop(model, lambda: model(X)), rtol=0, atol=0.03)


def test_select():
    model = families.bert()
    expected = sample(model, TOKENS)
    for select in ("logits", 0, lambda out: out.logits):
        assert_same(sample(model, TOKENS, select=select), expected)
    assert_same(sample(model, TOKENS, select=("logits", 0)), (expected, expected))
    with pytest.raises(ValueError, match="with last_hidden_state, hidden_states, got select=None"):
        sample(model.bert, TOKENS, {"output_hidden_states": True})


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"draws": 0}, ValueError, "draws must be in"),
        ({"draws": 2.0}, TypeError, "draws must be an integer, got 2.0"),
        ({"only": ["nothing"]}, ValueError, "only must name a module of the model, got 'nothing'"),
        ({"only": ["head"]}, ValueError, "only must name a module that has dropout, got 'head'"),
        ({"only": "drop"}, TypeError, "only must be a sequence"),
        ({"rate": 0}, ValueError, "rate must be above 0"),
        ({"rate": 1.5}, ValueError, "rate must be between"),
        ({"select": torch.sum}, ValueError, r"batch of 4 as its first axis, got shape \(\)"),
        ({"select": torch.t}, ValueError, r"batch of 4 as its first axis, got shape \(8, 4\)"),
        ({"select": lambda out: out[:, out[0] > 0]}, ValueError, "one shape in all draws"),
        ({"select": "logits"}, TypeError, "select must pick a tensor, got 'logits'"),
        ({"select": 0.5}, TypeError, "select must be"),
        ({"samples": [1, 2, 3]}, ValueError, "an id for each of the 4 samples, got 3"),
        ({"rng": -1}, ValueError, "rng"),
        ({"progress": "no"}, TypeError, "progress must be"),
        ({"args": X[:0], "samples": None}, ValueError, "one or more samples"),
        ({"args": ()}, ValueError, "must hold a tensor"),
    ],
)
def test_errors_leave_the_model_as_it_was(options, error, text):
    model = Body()
    before = copy.deepcopy(model)
    with pytest.raises(error, match=text):
        sample(model, **{"args": X} | options)
    for module, twin in zip(model.modules(), before.modules(), strict=True):
        assert (type(module), vars(module).keys(), repr(module)) == (type(twin), vars(twin).keys(), repr(twin))


def test_the_progress_bar(capsys, monkeypatch):
    model = Body()
    sample(model, X)
    monkeypatch.setattr(request, "_SECONDS_BEFORE_A_BAR", 0)
    sample(model, X, progress=False)
    assert capsys.readouterr().err == ""
    sample(model, X)
    assert f"/{DRAWS} " in capsys.readouterr().err


def test_the_summaries():
    agreeing, torn = [[0.5, 0.5]] * 2, [[1.0, 0.0], [0.0, 1.0]]
    draws = torch.tensor([agreeing, torn]).transpose(0, 1)
    assert ours.predictive_mean(draws).tolist() == [[0.5, 0.5]] * 2
    assert_same(ours.predictive_spread(draws), torch.tensor([[0, 0], [0.5**0.5] * 2]))
    for given, options in ((draws, {}), (draws.log(), {"logits": True}), (draws[..., None].half(), {"axis": 2})):
        assert_same(ours.predictive_entropy(given, **options).flatten(), torch.tensor([math.log(2)] * 2))
        assert_same(ours.mutual_information(given, **options).flatten(), torch.tensor([0, math.log(2)]))
    for function, given, options, text in (
        (ours.predictive_entropy, draws * 3, {}, "pass logits=True"),
        (ours.predictive_entropy, draws, {"axis": 0}, "axis must be"),
        (ours.predictive_mean, draws[..., :1], {"logits": True}, "two or more classes"),
        (ours.predictive_spread, draws[:1], {}, "2 or more draws"),
        (ours.mutual_information, draws[:1], {}, "2 or more draws"),
    ):
        with pytest.raises(ValueError, match=text):
            function(given, **options)


EACH_SUMMARY = pytest.mark.parametrize(
    "summary", [ours.predictive_mean, ours.predictive_spread, ours.predictive_entropy, ours.mutual_information]
)


@EACH_SUMMARY
@pytest.mark.parametrize("shape", [(5, 4), (5, 4, 1), (5, 4, 3, 6, 7)])
def test_a_binary_value_is_summed_up_as_two_classes(summary, shape):
    z = torch.randn(shape) * 3
    expected = summary(torch.stack([torch.zeros_like(z), z], -1), logits=True, axis=-1)
    expected = expected[..., 1] if expected.dim() == z.dim() else expected
    for found in (summary(z, logits=True, binary=True), summary(z.sigmoid(), binary=True)):
        torch.testing.assert_close(found, expected)
    with pytest.raises(ValueError, match=r"axis must be left out.*got -1"):
        summary(z, logits=True, binary=True, axis=-1)
    with pytest.raises(TypeError, match="binary must be True or False, got 1"):
        summary(z, binary=1)


def test_a_binary_entropy_takes_only_probabilities():
    with pytest.raises(ValueError, match="pass logits=True"):
        ours.predictive_entropy(torch.tensor([[0.5, 1.5]]), binary=True)


@EACH_SUMMARY
def test_a_summary_never_guesses_its_axis(summary):
    images, z = torch.randn(5, 4, 3, 6, 7), torch.randn(5, 4)
    for given, axis, advice in (
        *((images, axis, "pass axis=2") for axis in (None, 0, 1, -4)),
        (z, None, "binary=True"),
        (z, 1, r"outputs\[:, None\]"),
    ):
        with pytest.raises(ValueError, match=advice):
            summary(given, logits=True, axis=axis)
    found, last = summary(images, logits=True, axis=2), summary(images.movedim(2, -1), logits=True, axis=-1)
    assert_same(found, last.movedim(-1, 1) if last.dim() == 4 else last)
    assert len(summary(z, logits=True, binary=True)) == 4
    assert len(summary(z[:, None], logits=True)) == 1
    with pytest.raises(TypeError, match=r"a torch tensor, got ndarray\. .* torch\.as_tensor"):
        summary(z.numpy())
