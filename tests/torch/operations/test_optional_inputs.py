"""Each choice of an operation's optional inputs, and of those that need gradients, is right and saves no more."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import maskless.torch as ours
from measuring import saved_bytes
from support import assert_close, leaves

SHAPE = (2, 3, 5)
NORM_SHAPES = {"x_bias": (5,), "residual": SHAPE, "weight": (5,), "row_scale": SHAPE[:-1], "column_scale": (5,)}


def layer_norm(x, residual=None, weight=None, bias=None, **others):
    return torch.mul(*ours.dropout_add_layer_norm(x, residual, weight, bias, 0.3, prenorm=True, rng=1, **others))


def rms_norm(x, residual=None, weight=None, **others):
    return ours.dropout_add_rms_norm(x, residual, weight, 0.3, rng=1, **others)


OPERATIONS = {
    "layer norm": (layer_norm, NORM_SHAPES | {"bias": (5,)}),
    "RMS norm": (rms_norm, NORM_SHAPES),
    "add": (
        lambda x, bias=None, residual=None: ours.bias_dropout_add(x, bias, residual, 0.3, rng=1),
        {"bias": (5,), "residual": SHAPE},
    ),
    "activation": (lambda x, bias=None: ours.bias_act_dropout(x, bias, "silu", 0.3, rng=1), {"bias": (5,)}),
    "softmax": (lambda x, **mask: ours.softmax_dropout(x, 0.3, rng=1, **mask), {"attn_mask": (3, 5)}),
    "linear": (lambda x, bias=None: ours.dropout_linear(x, x[0].sin(), bias, 0.3, rng=1), {"bias": (3,)}),
    "attention": (
        lambda x, **mask: ours.scaled_dot_product_attention(x, x, x, dropout_p=0.3, rng=1, **mask),
        {"attn_mask": (3, 3)},
    ),
}
CHOICES = [
    (operation, given)
    for operation, (_, shapes) in OPERATIONS.items()
    for given in dict.fromkeys([(), *((name,) for name in shapes), tuple(shapes)])
]


@pytest.mark.parametrize(("operation", "given"), CHOICES, ids=str)
def test_second_derivatives(operation, given):
    function, shapes = OPERATIONS[operation]
    inputs = leaves(SHAPE, *(shapes[name] for name in given), dtype="float64")

    def call(x, *others):
        return function(x, **dict(zip(given, others, strict=True))).sin()

    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


@pytest.mark.parametrize(("outer", "inner"), list(itertools.permutations(range(3), 2)))
def test_nested_transforms_that_each_take_one_input(outer, inner):
    """Each level saves for its own gradients only."""
    inputs = [each.detach() for each in leaves(SHAPE, SHAPE[:-1], 5, dtype="float64")]
    mask = ours.keep_mask(SHAPE, 0.3, rng=1, device=inputs[0].device)

    def mixed(function):
        first = torch.func.grad(lambda *inputs: function(*inputs).sin().sum(), inner)
        return torch.func.grad(lambda *inputs: first(*inputs).square().sum(), outer)(*inputs)

    expected = mixed(lambda x, rows, columns: F.rms_norm(x * mask / 0.7 * rows[..., None] * columns, (5,), eps=0.1))
    assert_close(mixed(lambda x, rows, columns: rms_norm(x, row_scale=rows, column_scale=columns, eps=0.1)), expected)


def test_the_input_is_saved_only_for_a_scales_gradient():
    x, rows, columns = leaves((64, 64), 64, 64)
    plain = saved_bytes(lambda: rms_norm(x))
    assert plain == x.nbytes
    assert (
        saved_bytes(lambda: rms_norm(x, row_scale=rows.detach(), column_scale=columns.detach()))
        == plain + 2 * rows.nbytes
    )
    assert saved_bytes(lambda: rms_norm(x, column_scale=columns)) == 2 * plain + columns.nbytes


@pytest.mark.kernels
def test_a_row_scale_broadcasts():
    x, by_sample = leaves(SHAPE, (2, 1))
    out, expected = layer_norm(x, row_scale=by_sample), layer_norm(x * by_sample[..., None])
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(each.sin().sum(), by_sample)[0] for each in (out, expected)))
    with pytest.raises(ValueError, match=r"row_scale must broadcast to shape \(2, 3\), got \(2,\)"):
        layer_norm(x, row_scale=by_sample[:, 0])


def test_rows_without_columns_give_their_scale_no_gradient_in_a_repeated_call():
    x, rows = leaves((64, 0), 64)
    for _ in range(4):
        out = rms_norm(x, row_scale=rows)
        (gradient,) = torch.autograd.grad(out, rows, torch.ones_like(out))
        assert not gradient.any()
        gradient.fill_(1)  # The next gradient is likely to get this memory.
