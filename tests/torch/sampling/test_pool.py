"""`sample_batches` gives each sample the draws that its place in the pool decides."""

import collections
import copy
import gc
import itertools
import weakref
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import families
import maskless.torch as ours
from drawing import DRAWS, Body, Counting, assert_same, calls_of, sample
from families import TOKENS
from maskless import Key
from maskless.torch._sampling import request, shortcuts

POOL = torch.linspace(-2, 2, 88).view(11, 8).sin()
TEXTS = [TOKENS[number % 4, :length] for number, length in enumerate([12, 3, 7, 2, 11, 4, 3])]


def batches_of(model, batches, **options):
    return ours.sample_batches(model, batches, **{"draws": DRAWS, "rng": Key(1, 2)} | options)


def pooled(model, batches, **options):
    return torch.cat([draws for _, draws in batches_of(model, batches, **options)], 1)


def whole(model, *call, **options):
    return sample(model, *call, samples=None, **options)


def padded(texts, side="right"):
    ids = nn.utils.rnn.pad_sequence(list(texts), batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": ids.sign(), "labels": torch.zeros(len(ids), dtype=torch.long)}


@settings(max_examples=8)
@given(st.sets(st.integers(1, len(POOL) - 1)))
def test_the_draws_do_not_depend_on_where_the_pool_is_cut(cuts):
    model = Body()
    assert_same(pooled(model, POOL.tensor_split(sorted(cuts))), whole(model, POOL))


@pytest.mark.parametrize("size", [3, 7])
@pytest.mark.parametrize("least_saved", [0, shortcuts.LEAST_SAVED_BY_A_PART])
def test_padded_texts_get_the_draws_that_they_get_alone(size, least_saved, monkeypatch):
    model = transformers.BertForSequenceClassification(families.bert(initializer_range=0.3).config)
    alone = torch.cat([sample(model, text[None], samples=[place]) for place, text in enumerate(TEXTS)], 1)
    monkeypatch.setattr(shortcuts, "LEAST_SAVED_BY_A_PART", least_saved)
    shapes = []
    model.register_forward_pre_hook(lambda _, args, kwargs: shapes.append(kwargs["input_ids"].shape), with_kwargs=True)
    assert_same(pooled(model, DataLoader(TEXTS, size, collate_fn=padded)), alone)
    assert ((1, 7) in shapes) == (least_saved == 0)


def test_texts_padded_on_the_left():
    model, last = families.llama(), lambda out: out[0][:, -1]
    batches = [padded(part, "left") for part in (TEXTS[:3], TEXTS[3:])]
    alone = [sample(model, text[None], samples=[place], select=last) for place, text in enumerate(TEXTS)]
    assert_same(pooled(model, batches, select=last), torch.cat(alone, 1))


def test_kinds_of_batch():
    model, labels = Body(), torch.arange(len(POOL))
    expected, loader = whole(model, POOL), DataLoader(TensorDataset(POOL, labels), 4)
    assert_same(pooled(model, loader), expected)
    assert_same(pooled(model, ({"x": x, "label": y} for x, y in loader)), expected)
    assert_same(pooled(model, ((y, x) for x, y in loader), inputs=lambda batch: (batch[1], None)), expected)
    assert [batch[1].tolist() for batch, _ in batches_of(model, loader)] == [each.tolist() for each in labels.split(4)]
    assert not list(batches_of(model, []))


def test_a_model_that_needs_more_of_the_batch_is_told_of_inputs():
    class Scaled(Body):
        def forward(self, x, scale):
            return super().forward(x) * scale

    model, batches = Scaled(), [(x, 2.0) for x in POOL.split(4)]
    with pytest.raises(TypeError, match=r"(?s)scale.*give inputs="):
        pooled(model, batches)
    assert_same(pooled(model, batches, inputs=lambda batch: (batch, None)), whole(model, (POOL, 2.0)))


def test_a_decoder_gets_its_tokens_from_the_labels():
    model, batch = families.bart(), {"input_ids": TOKENS, "labels": TOKENS[:, :5].contiguous()}
    assert pooled(model, [batch]).shape[:3] == (DRAWS, 4, 5)


def test_the_default_key_follows_the_seed_and_is_one_for_the_pool():
    model, found = Body(), []
    for seed, size in ((0, 2), (0, 5), (1, 5)):
        torch.manual_seed(seed)
        found.append(pooled(model, POOL.split(size), rng=None))
    assert_same(found[0], found[1])
    assert not found[1].allclose(found[2])


def test_the_model_is_the_users_own_between_batches_and_after_a_break():
    model = Body().eval()
    before = copy.deepcopy(model)
    for (x, draws), _ in zip(batches_of(model, itertools.repeat(POOL)), range(3), strict=False):
        assert [(type(each), each.training) for each in model.modules()] == [(type(m), False) for m in before.modules()]
        assert torch.is_grad_enabled()
        assert torch.equal(model(x), before(x))
        assert draws.std(0).min() > 0


def test_weights_that_change_between_batches_are_used(monkeypatch):
    monkeypatch.setattr(shortcuts, "CPU_BOUND", 0)
    model = Body()
    for number, (x, draws) in enumerate(batches_of(model, [POOL[:4]] * 3)):
        assert_same(draws, sample(model, x, samples=range(4 * number, 4 * number + 4)))
        nn.init.normal_(model.body.weight)


@pytest.fixture
def without_the_collector():
    gc.disable()
    yield
    gc.enable()


def test_nothing_is_kept_of_earlier_batches(without_the_collector):
    pooled(Body(), [POOL])  # The imports of a process's first call may leave its frames in a cycle.
    fresh = (POOL.clone() for _ in range(5))
    kept = [weakref.ref(each) for pair in batches_of(Body(), fresh) for each in pair]
    assert len(kept) == 10
    assert not any(each() is not None for each in kept)


def test_later_batches_are_not_probed_and_compute_their_prefix_once():
    model, counts = Body(), []
    calls = calls_of(model)
    for _ in batches_of(model, POOL.split([3, 4, 4])):
        counts.append((len(calls), Counting.calls))
    (first, _), *later = counts[0], *[(new[0] - old[0], new[1] - old[1]) for old, new in itertools.pairwise(counts)]
    assert later == [(3, 1)] * 2
    assert first > 3


class DropsEarlierForSomeInputs(nn.Module):
    class Start(nn.Module):
        def forward(self, x, is_dropping):
            return nn.functional.dropout(x, 0.5, self.training) if is_dropping else x.sin().cos().exp()

    def __init__(self):
        super().__init__()
        self.start, self.rest = self.Start(), Body()

    def forward(self, x):
        return self.rest(self.start(x, bool(x.min() > 5)))


def test_a_module_that_drops_only_in_a_later_batch_is_not_kept_as_a_prefix():
    model = DropsEarlierForSomeInputs()
    found = pooled(model, [POOL[:4], POOL[:4] + 10])
    assert_same(found[:, 4:], sample(model, POOL[:4] + 10, samples=range(4, 8)))


class EditsAViewForSomeInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.flat, self.drop = nn.Linear(8, 8), nn.Flatten(), nn.Dropout()

    def forward(self, x):
        flat = self.flat(h := self.body(x))
        if x.min() > 5:
            h.clamp_(-0.01, 0.01)
        return self.drop(flat)


def test_a_kept_prefix_is_checked_against_a_plain_draw():
    model = EditsAViewForSomeInputs()
    assert pooled(model, [POOL[:4], POOL[:4] + 10])[:, 4:].abs().max() < 0.021


def test_an_output_that_is_squeezed():
    model = Body()
    assert_same(pooled(model, POOL.split(4), select=lambda out: out[:, :1].squeeze()), whole(model, POOL)[..., 0])


class Mixes(nn.Dropout):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class ScalesByTheLargest(nn.Dropout):
    def forward(self, x):
        return super().forward(x / x.abs().max())


class TakesAnObject(nn.Dropout):
    def forward(self, graph):
        return super().forward(graph.x)


class MasksByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout()

    def forward(self, x):
        return self.drop(x) * torch.rand_like(x).lt(0.5)


@pytest.mark.parametrize(
    ("make", "batch", "error", "text"),
    [
        (Mixes, POOL, ValueError, "other draws alone.* Leave out rng"),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16), POOL.expand(3, 11, 8).cumsum(0), ValueError, "Leave out rng"),
        (ScalesByTheLargest, POOL.abs().cumsum(0), ValueError, "other draws alone"),
        (TakesAnObject, SimpleNamespace(x=POOL), ValueError, "samples of a SimpleNamespace. Leave out rng"),
        (MasksByHand, POOL, RuntimeError, "Without rng, sample_batches"),
    ],
    ids=["mixes", "batch second", "scales", "object", "own mask"],
)
def test_draws_that_would_depend_on_the_batches_need_the_key_left_out(make, batch, error, text):
    model = make()
    with pytest.raises(error, match=text):
        pooled(model, [batch])
    assert pooled(model, [batch], rng=None).std(0).mean() > 0


Ends = collections.namedtuple("Ends", "start end")


@pytest.mark.parametrize("bound", [0, shortcuts.CPU_BOUND])
@pytest.mark.parametrize("pack", [lambda *parts: parts, Ends, lambda a, b: {"a": a, "more": [b]}])
def test_several_tensors(pack, bound, monkeypatch):
    monkeypatch.setattr(shortcuts, "CPU_BOUND", bound)
    model = Body()
    draws = whole(model, POOL)
    expected, select = pack(draws[..., 0], draws > 0), lambda out: pack(out[:, 0], out > 0)
    ((_, found),) = batches_of(model, [POOL], select=select)
    for each in (found, whole(model, POOL, select=select)):
        assert type(each) is type(expected)
        assert_same(each, expected)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"batches": POOL}, TypeError, "batches must be an iterable of batches, got a Tensor"),
        ({"batches": TensorDataset(POOL)}, TypeError, "got a TensorDataset"),
        ({"batches": {"x": POOL}}, TypeError, "got a dict"),
        ({"batches": [["a text", "another"]]}, TypeError, r"start with the model's input, got \['a text'\]"),
        ({"batches": [{"input_ids": [[1, 2]]}]}, TypeError, "only lists in .* return_tensors"),
        ({"batches": [POOL[:0]]}, ValueError, "one or more samples"),
        ({"inputs": "x"}, TypeError, "inputs must be a function, got 'x'"),
        ({"inputs": lambda x: (x, x)}, TypeError, r"inputs must return \(args, kwargs\)"),
        ({"select": lambda out: (out, None)}, TypeError, "which gives a NoneType"),
        ({"select": lambda out: {}}, TypeError, "which gives a dict"),
        ({"select": lambda out: (out, out.t())}, ValueError, "Leave out rng"),
        ({"draws": 0}, ValueError, "draws must be in"),
    ],
)
def test_bad_input(options, error, text):
    with pytest.raises(error, match=text):
        pooled(Body(), **{"batches": [POOL]} | options)


def test_there_is_one_bar_and_it_counts_batches(capsys, monkeypatch):
    monkeypatch.setattr(request, "_SECONDS_BEFORE_A_BAR", 0)
    pooled(Body(), POOL.split(4), progress=False)
    assert capsys.readouterr().err == ""
    pooled(Body(), POOL.split(4))
    shown = capsys.readouterr().err
    assert "0/3 " in shown
    assert "draw" not in shown
