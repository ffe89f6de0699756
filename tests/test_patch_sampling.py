"""`sample_outputs` gives the draws of a plain keyed loop, whichever shortcuts it takes."""

import copy
import hashlib
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import families
import maskless.torch as ours
from families import PADDING, TOKENS
from maskless import Key
from maskless.torch._sampling import outputs, sampler
from support import assert_equal

IDS, DRAWS = [7, 2**40, 3, 11], 5
X = torch.linspace(-2, 2, 32).view(4, 8)


def key_of(draw, seed=1, stream=2):
    return Key(int.from_bytes(hashlib.sha256(f"draw {seed} {draw}".encode()).digest()[:8], "little"), stream)


def loop(model, call, draws=DRAWS, **options):
    with torch.no_grad(), ours.monte_carlo(model):
        return torch.stack([ours.keyed(model, key_of(each), IDS, **options)(call)().clone() for each in range(draws)])


def sample(model, args=(), kwargs=None, **options):
    return ours.sample_outputs(model, args, kwargs, **{"draws": DRAWS, "rng": Key(1, 2), "samples": IDS} | options)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)


def calls_of(module):
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


def test_known_answers():
    known = json.loads(Path(__file__).with_name("draws.json").read_text())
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
    assert (len(calls), found.requires_grad) == (1, False)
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


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return super().forward(x)


class Body(nn.Module):
    """Each subclass is a way in which a shortcut could go wrong."""

    body_calls = 1

    def __init__(self):
        super().__init__()
        self.body, self.drop, self.head = Counting(8, 64), nn.Dropout(0.5), nn.Linear(64, 8)

    def forward(self, x):
        return self.head(self.drop(self.body(x)))


class EditsBeforeDropout(Body):
    def forward(self, x):
        return self.head(self.drop(self.body(x).mul_(2).relu_()))


class EditsAfterDropout(Body):
    def forward(self, x):
        h = self.body(x)
        h += self.drop(h)
        return self.head(h)


class DropsInPlace(Body):
    def forward(self, x):
        return self.head(F.dropout(self.body(x), 0.5, self.training, inplace=True))


class EditsItsInput(Body):
    def forward(self, x):
        h = self.body(x.add_(1))
        return self.head(self.drop(h)) + x.mul_(2)


class CallsTwiceBefore(Body):
    body_calls = 2

    def forward(self, x):
        return self.head(self.drop(self.body(x) * self.body(-x)))


class CallsAgainAfter(Body):
    body_calls = None

    def forward(self, x):
        return self.head(self.drop(self.body(self.head(self.drop(self.body(x))))))


class Branches(Body):
    def forward(self, x):
        h = self.head(self.drop(self.body(x)))
        return h if h.sum() > 0 else -2 * h


class MixesSamples(Body):
    def forward(self, x):
        h = super().forward(x)
        return h - h.mean(0)


class Keeps(Body):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


class Stash(nn.Module):
    def forward(self, x):
        STASH.append(x * 3)
        return x * 2


STASH = []


class PassesAside(Body):
    body_calls = None

    def __init__(self):
        super().__init__()
        self.stash = Stash()

    def forward(self, x):
        STASH.clear()
        return super().forward(self.stash(x)) + sum(STASH)


class Halves(nn.Module):
    def forward(self, x):
        whole = x * 2
        return whole, whole[:, :4]


class EditsThroughAView(Body):
    body_calls = None

    def __init__(self):
        super().__init__()
        self.halves = Halves()

    def forward(self, x):
        whole, half = self.halves(x)
        half.mul_(self.drop(half))
        return super().forward(whole)


class Recurrent(Body):
    def __init__(self):
        super().__init__()
        self.layers = nn.LSTM(8, 8, 2, dropout=0.5)

    def forward(self, x):
        return self.layers(self.body(x).view(-1, 8, 8).transpose(0, 1))[0][-1]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("bound", [1, 5000, sampler.CPU_BOUND])
@pytest.mark.parametrize("cls", [Body, *Body.__subclasses__()])
def test_no_shortcut_changes_a_draw(cls, bound, mode, monkeypatch):
    monkeypatch.setattr(sampler, "CPU_BOUND", bound)
    model, x = cls(), X.clone()
    expected = loop(model, lambda: model(X.clone()), 40)
    for _ in range(2):
        Counting.calls = 0
        with mode():
            assert_same(sample(model, x, draws=40), expected)
    assert cls.body_calls in (None, Counting.calls)
    assert_equal(x, X)
    assert getattr(model, "last", x).numpy().shape == x.shape  # A tensor from inside `vmap` would raise.


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = families.bert().bert, nn.Sequential(nn.Dropout(0.5, inplace=True), Counting(16, 3))
        self.body.encoder.layer[1].output.dense = Counting(32, 16)

    def forward(self, tokens):
        return self.head(self.body(tokens).last_hidden_state)


def test_a_librarys_model_before_the_chosen_dropout_runs_once():
    model = Headed()
    with ours.monte_carlo(model, only=["head"]):
        expected = loop(model, lambda: model(TOKENS))
    for _ in range(2):
        Counting.calls = 0
        assert_same(sample(model, TOKENS, only=["head"]), expected)
    assert Counting.calls == 1 + (1 + DRAWS)  # The head also runs in the draw that the shortcut is checked against.


class Graph(Body):
    def forward(self, x, edges):
        if edges.max() >= len(x):
            pytest.fail("a GPU would have stopped")  # This is no `Exception`, so nothing hides it.
        return super().forward(x).index_add(0, edges[0], x[edges[1]])


def test_inputs_that_index_the_batch_and_a_fold_that_comes_later():
    model, edges = Graph(), torch.tensor([[0, 3, 2], [3, 1, 1]])
    assert_same(sample(model, (X, edges)), loop(model, lambda: model(X, edges)))
    model = nn.Sequential(nn.Flatten(0, 1), nn.Dropout(0.5))
    for x in (X.view(4, 1, 8), X.view(4, 2, 4)):
        expected = loop(model, lambda x=x: model(x).view(4, 8), folded=True)
        assert_same(sample(model, x, select=lambda out: out.view(4, 8)), expected)


def test_a_group_stays_within_the_bound(monkeypatch):
    model = Body()
    sample(model, X)
    calls, counts = calls_of(model), []
    for bound in (1, 10 * (4 * 64 + 4 * 8) * 4, 2**30):
        monkeypatch.setattr(sampler, "CPU_BOUND", bound)
        sample(model, X, draws=2)
        calls.clear()
        sample(model, X, draws=40)
        counts.append(len(calls))
    assert counts == [1 + 40, 1 + 4, 1]
    monkeypatch.setattr(sampler, "CPU_BOUND", 100_000)
    calls.clear()
    sample(model, X.repeat(10, 1), samples=None, draws=40)
    assert len(calls) == 1 + 5


class Noisy(Body):
    def forward(self, x):
        return super().forward(x) * 0 + self.noise()


def test_noise_that_cannot_be_seen_is_not_shared_between_draws():
    model, generator = Noisy(), np.random.default_rng(0)
    model.noise = generator.random
    for _ in range(2):
        assert len(sample(model, X)[:, 0, 0].unique()) == DRAWS


def test_hooks_get_real_tensors_in_each_draw():
    model, seen = nn.Sequential(nn.Sequential(nn.Linear(8, 8)), nn.Dropout(0.5)), []
    sample(model, X)
    model[1].register_forward_hook(lambda _, args, out: seen.append(out))
    assert_equal(sample(model, X), torch.stack(seen[-DRAWS:]))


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
    with pytest.raises(ValueError, match="with last_hidden_state, hidden_states, got None"):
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
    monkeypatch.setattr(outputs, "_SECONDS_BEFORE_A_BAR", 0)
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
