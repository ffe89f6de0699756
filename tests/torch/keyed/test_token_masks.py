"""Inside `keyed`, a token gets the mask that it has when its sample runs alone and unpadded, in every kernel."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskless.torch as ours
from maskless import Key
from maskless import _reference as reference
from support import DEVICE, assert_close, assert_equal, leaves, normal, site_key, tensor

pytestmark = pytest.mark.kernels

KEY, P, TOKENS, WIDTH = Key(2**63 + 3, 9), 0.3, 45, 24
# Each entry is a sample's id, its row, and its tokens there.
LAYOUTS = {
    "left": [(40, 0, slice(0, 45)), (7, 1, slice(13, 45)), (2**62, 2, slice(44, 45))],
    "both sides": [(40, 0, slice(8, 30)), (7, 1, slice(3, 44))],
    "packed": [(40, 0, slice(0, 11)), (7, 0, slice(11, 45)), (9, 1, slice(0, 37)), (3, 1, slice(37, 42))],
}


def options_for(layout):
    rows = layout[-1][1] + 1
    ids, positions = np.zeros((rows, TOKENS), int), np.full((rows, TOKENS), -1)
    for sample, row, tokens in layout:
        ids[row, tokens], positions[row, tokens] = sample, np.arange(tokens.stop - tokens.start)
    return {"samples": ids if len(layout) > rows else ids.max(1), "positions": positions}


class Site(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        ours.patch(self)

    def forward(self, *inputs, **options):
        return ours.dropout(*inputs, P, **options) if self.function is None else self.function(*inputs, **options)


def call(function, *inputs, options=None, **keyed_options):
    """The first block is watched, and so calls operators. The second takes the launch that plain calls record."""
    site, results = Site(function), []
    for _ in range(2):
        with ours.keyed(site, KEY, **keyed_options):
            results.append(site(*inputs, **(options or {})))
    assert_equal(*results)
    return results[1]


def mask_alone(shape, sample, shared_axes=()):
    return reference.keep_mask((1, *shape), P, site_key(KEY, ""), shared_axes, samples=[sample])[0]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("memory", ["contiguous", "reversed", "last two swapped"])
@pytest.mark.parametrize(
    ("axes", "shared_axes"),
    [("bth", ()), ("tbh", ()), ("bht", ()), ("bhtc", ()), ("bhtt", ()), ("bth", (2,)), ("bth", (1, 2)), ("bht", (1,))],
)
def test_masks(axes, shared_axes, memory, layout):
    options, batch_axis = options_for(layout), axes.index("b")
    shape = [
        {"b": len(options["samples"]), "t": TOKENS, "h": 3 if len(axes) > 3 else WIDTH, "c": 5}[each] for each in axes
    ]
    order = {"contiguous": range(len(axes)), "reversed": range(len(axes))[::-1]}.get(memory)
    x = torch.empty_permuted(
        shape, tuple(order or ()) or (*range(len(axes) - 2), len(axes) - 1, len(axes) - 2), device=DEVICE
    )
    found = call(None, x.fill_(1), options={"shared_axes": shared_axes}, batch_axis=batch_axis, **options) != 0
    for sample, row, tokens in layout:
        own = found[tuple({"b": row, "t": tokens}.get(each, slice(None)) for each in axes)]
        assert_equal(own, mask_alone(own.shape, sample, shared_axes))


WEIGHT = normal((8, WIDTH), seed=9)
FUSED = {
    "bias_dropout_add": lambda x, y: ours.bias_dropout_add(x, None, y, P),
    "bias_act_dropout": lambda x, y: ours.bias_act_dropout(x * y, None, "gelu", P),
    "norm": lambda x, y: ours.dropout_add_layer_norm(x, y, None, None, P),
    "softmax": lambda x, y: ours.softmax_dropout(x * y, p=P),
    "linear": lambda x, y: ours.dropout_linear(x * y, tensor(WEIGHT), None, P),
    "in place": lambda x, y: ours.dropout(x * y, P, inplace=True),
    "keep_mask": lambda x, y: x * y * ours.keep_mask(x.shape, P, device=x.device),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("function", FUSED.values(), ids=FUSED)
def test_fused_operations(function, layout):
    options = options_for(layout)
    inputs = leaves(*[(len(options["samples"]), TOKENS, WIDTH)] * 2)
    out = call(function, *inputs, **options)
    gradients = torch.autograd.grad(out.sin().sum(), inputs)
    for sample, row, tokens in layout:
        own = [each[row : row + 1, tokens].detach().requires_grad_() for each in inputs]
        alone = call(function, *own, samples=[sample])
        for found, expected in zip(
            (out, *gradients), (alone, *torch.autograd.grad(alone.sin().sum(), own)), strict=True
        ):
            assert_close(found[row : row + 1, tokens], expected)


def fused_attention(query, key, value, mask):
    return ours.scaled_dot_product_attention(query, key, value, mask, P)


def softmax_attention(query, key, value, mask):
    return ours.softmax_dropout(query @ key.mT / 4 + mask, p=P) @ value


def folded_attention(query, key, value, mask):
    weights = (query @ key.mT / 4 + mask).softmax(-1)
    return ours.dropout(weights.flatten(0, 1), P).view(weights.shape) @ value


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("function", [fused_attention, softmax_attention, folded_attention])
def test_attention(function, layout):
    options = options_for(layout)
    rows = len(options["samples"])
    mask = np.where(np.eye(TOKENS), 0, -1e9).astype("float32")[None, None].repeat(rows, 0)
    for _, row, tokens in layout:
        mask[row, :, tokens, tokens] = 0
    inputs = *leaves(*[(rows, 2, TOKENS, 16)] * 3), tensor(mask, grad=True)
    out = call(function, *inputs, folded=function is folded_attention, **options)
    gradients = torch.autograd.grad(out.sin().sum(), inputs)
    for sample, row, tokens in layout:
        part = slice(row, row + 1), slice(None), tokens
        own = [each[part].detach().requires_grad_() for each in inputs[:3]]
        own.append(inputs[3][(*part, tokens)].detach().requires_grad_())
        alone = call(fused_attention, *own, samples=[sample])
        found = *(each[part] for each in (out, *gradients[:3])), gradients[3][(*part, tokens)]
        for actual, expected in zip(found, (alone, *torch.autograd.grad(alone.sin().sum(), own)), strict=True):
            torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("side", ["queries", "keys"])
def test_cross_attention(side):
    layout, other = LAYOUTS["both sides"], 6
    lengths = (TOKENS, other) if side == "queries" else (other, TOKENS)
    query, key = (tensor(np.zeros((2, 2, length, 16), "float32")) for length in lengths)
    value = torch.eye(lengths[1]).expand(2, 2, -1, -1).to(DEVICE)
    found = call(fused_attention, query, key, value, None, **options_for(layout)) != 0
    for sample, row, tokens in layout:
        own = found[row, :, tokens] if side == "queries" else found[row, :, :, tokens]
        assert_equal(own, mask_alone(own.shape, sample))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_tokens_that_are_folded_into_the_batch(layout):
    options = options_for(layout)
    x = torch.ones(len(options["samples"]) * TOKENS, WIDTH, device=DEVICE)
    found = (call(None, x, folded=True, **options) != 0).view(-1, TOKENS, WIDTH)
    for sample, row, tokens in layout:
        assert_equal(found[row, tokens], mask_alone(found[row, tokens].shape, sample))


@pytest.mark.parametrize(("rest", "shared_axes"), [((), ()), ((9,), ()), ((2, 4, 4), ()), ((5, 6), (1, 2))])
def test_a_folded_axis_has_the_mask_of_the_unfolded_tensor(rest, shared_axes):
    ids, x = [40, 7, 2**62], torch.ones(3 * 50, *rest, device=DEVICE)
    found = call(None, x, options={"shared_axes": shared_axes}, samples=ids, folded=True) != 0
    shared = [axis + 1 for axis in shared_axes]
    assert_equal(found.view(3, 50, *rest), np.stack([mask_alone((50, *rest), each, shared) for each in ids]))
    assert_equal(call(None, x[:3], samples=ids, folded=True), call(None, x[:3], samples=ids))


def test_a_large_linear_layer_which_the_cpu_takes_in_pieces():
    x, weight, positions = tensor(normal((3, 700, 512))), tensor(normal((4, 512))), np.arange(700) - np.c_[[0, 5, 90]]
    options = {"samples": [4, 5, 6], "positions": positions}
    found = call(lambda x: ours.dropout_linear(x, weight, None, P), x, **options)
    assert_close(found, F.linear(call(None, x, **options).cpu(), weight.cpu()))


def test_tensors_of_one_layout_with_different_tables():
    x, positions = torch.ones(2, TOKENS, WIDTH, device=DEVICE), np.arange(TOKENS) - np.c_[[0, 5]]
    plain, shifted = (call(None, x, samples=[4, 5], positions=each) for each in (None, positions))
    assert_equal(shifted[1, 5:], plain[1, :-5])
