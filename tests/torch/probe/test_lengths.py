"""A length that equals the batch's, or the tokens', by chance is not mistaken for it."""

from types import SimpleNamespace

import peft
import pytest
import torch
from torch import nn

import families
import maskless.torch as ours
from drawing import DRAWS, IDS, X, assert_same, loop, sample
from families import PADDING, TOKENS

LEFT = PADDING.flip(1)


class Shaped(nn.Module):
    """Drops its tokens' vectors in some shape, and then in the usual one."""

    def __init__(self, shape):
        super().__init__()
        self.table, self.drop, self.shape = nn.Embedding(50, 12 * 12), nn.Dropout(0.3), shape

    def forward(self, input_ids, attention_mask):
        h = self.table(input_ids) * attention_mask[..., None]
        if self.shape == "pooled":
            return h[..., :12] + self.drop(h[..., :12].sum(1, keepdim=True))
        heads, size = self.shape
        parts = self.drop(h[..., : heads * size].unflatten(2, self.shape).transpose(1, 2)).transpose(1, 2)
        return self.drop(parts).flatten(2)


@pytest.mark.parametrize("shape", [(12, 3), (3, 12), (12, 12), "pooled"])
def test_an_axis_as_long_as_the_tokens(shape):
    model = Shaped(shape)
    whole = sample(model, (TOKENS, LEFT))
    for row in (1, 2):
        real = LEFT[row].bool()
        alone = sample(model, (TOKENS[row, real][None], LEFT[row, real][None]), samples=IDS[row : row + 1])
        assert_same(whole[:, row, real], alone[:, 0])


def test_a_decoder_with_as_many_tokens_as_its_encoder():
    model, real = families.t5(), LEFT[2].bool()
    whole = sample(model, TOKENS, {"attention_mask": LEFT, "decoder_input_ids": TOKENS})
    assert_same(whole[:, 2:3], sample(model, TOKENS[2:3, real], {"decoder_input_ids": TOKENS[2:3]}, samples=IDS[2:3]))


@pytest.mark.filterwarnings("ignore:Position ids")
def test_virtual_tokens_are_refused_until_the_padding_is_on_the_right():
    model = peft.get_peft_model(families.llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(ValueError, match="Pad on the right"):
        sample(model, kwargs={"input_ids": TOKENS, "attention_mask": LEFT})
    whole = sample(model, kwargs={"input_ids": TOKENS, "attention_mask": PADDING})
    assert_same(whole[:, 2:3, :8], sample(model, kwargs={"input_ids": TOKENS[2:3, :5]}, samples=IDS[2:3]))


def test_tokens_first_with_as_many_tokens_as_samples():
    layer, x, swap = nn.TransformerEncoderLayer(8, 2, 16, 0.3), torch.randn(4, 4, 8), lambda out: out.transpose(0, 1)
    with pytest.raises(ValueError, match="got it second"):
        sample(layer, x)
    assert_same(sample(layer, x, select=swap)[:, 2:3], sample(layer, x[:, 2:3], select=swap, samples=IDS[2:3]))


class TurnsInside(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop = nn.TransformerEncoderLayer(8, 2, 16, 0.3), nn.Dropout(0.3)

    def forward(self, x, causal):
        return self.drop(self.drop(self.layer(x.transpose(0, 1), causal)).transpose(0, 1))


def test_a_shared_input_and_a_site_that_are_as_long_as_the_batch():
    model, x, causal = TurnsInside(), torch.randn(4, 4, 8), torch.ones(4, 4).triu(1).bool()
    assert_same(sample(model, (x, causal))[:, 2:3], sample(model, (x[2:3], causal), samples=IDS[2:3]))


class FoldsTokensFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.3)

    def forward(self, x):
        return self.drop(x.transpose(0, 1).flatten(0, 1)).view(-1, len(x), 8).transpose(0, 1)


class BorrowsAToken(FoldsTokensFirst):
    """Takes each sample's first token from the first rows of a folded batch, as TimeSformer does."""

    def forward(self, x):
        tokens = self.drop(torch.cat([torch.full_like(x[:, :1], 0.05), x], 1).flatten(0, 1).repeat_interleave(2, 0))
        return torch.cat([tokens.view(len(x), -1), tokens[: len(x)].eq(0) * 0.05], 1)


def test_a_small_part_that_comes_from_another_sample():
    with pytest.raises(ValueError, match="other draws alone"):
        sample(BorrowsAToken(), torch.randn(4, 3, 8))


def test_a_batch_that_is_folded_inside_another_axis():
    model, x = FoldsTokensFirst(), torch.randn(4, 3, 8)
    assert len(sample(model, x, samples=None).unique(dim=0)) == DRAWS
    with pytest.raises(ValueError, match=r"other draws alone.*leave out samples"):
        sample(model, x)


class OverGraphs(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes, self.edges = nn.Dropout(0.3), nn.Dropout(0.3)

    def forward(self, x, edges=None, graphs=None):
        x, edges, graphs = vars(x).values() if edges is None else (x, edges, graphs)
        h = self.nodes(x).index_add(0, edges[0], self.edges(x[edges[1]]))
        return h.new_zeros(2, 8).index_add(0, graphs, h)


GRAPHS = X, torch.tensor([[0, 3, 2], [1, 2, 3]]), torch.tensor([0, 0, 1, 1])


@pytest.mark.parametrize("args", [GRAPHS, SimpleNamespace(**dict(zip("xeg", GRAPHS, strict=True)))])
def test_graphs(args):
    model = OverGraphs()
    found = ours.sample_outputs(model, args, draws=DRAWS)
    assert (found.shape, len(found.unique(dim=0))) == ((DRAWS, 2, 8), DRAWS)
    assert_same(sample(model, args, samples=None, draws=2), sample(model, args, samples=None)[:2])
    with pytest.raises(ValueError, match="leave out samples") as error:
        sample(model, args, samples=[5, 6])
    assert "folded" not in str(error.value)


def test_an_object_with_one_row_for_each_sample():
    model = nn.Sequential(nn.Dropout(0.3))
    expected = loop(model, lambda: model(X))
    model.register_forward_pre_hook(lambda _, args: args[0].x)
    assert_same(sample(model, SimpleNamespace(x=X)), expected)
