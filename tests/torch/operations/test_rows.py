"""What is particular to softmax, the norms and the linear layer."""

import numpy as np
import pytest
import torch

import cases
import maskless.torch as ours
from maskless import _reference as reference
from maskless.torch._operations import linear
from measuring import saved_bytes
from support import DEVICE, SAVED_KEY_BYTES, array, assert_close, assert_equal, leaves, normal, tensor

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("features", [3, 70])
def test_linear_in_pieces_and_whole(dtype, features, monkeypatch):
    monkeypatch.setattr(linear, "_PIECE", 500)
    cases.LINEAR.check((3, 11, 37), leaves((3, 11, 37), (features, 37), (features,), dtype=dtype))


@pytest.mark.parametrize("width", [1100, 4096])
def test_linear_with_few_long_rows(width):
    """A GPU splits these between programs."""
    cases.LINEAR.check((2, 5, width), leaves((2, 5, width), (3, width), (3,), dtype="float16"))


def test_autocast():
    inputs, (x, weight) = leaves(*[(2, 30, 8)] * 3), leaves((30, 40), (4, 40))
    with torch.autocast(DEVICE, torch.bfloat16):
        attended, projected = (
            ours.scaled_dot_product_attention(*inputs, None, 0.3, rng=1),
            ours.dropout_linear(x, weight, p=0.3, rng=1),
        )
        saved = saved_bytes(lambda: ours.dropout_linear(x, weight), excluding=[x])
        assert saved == 2 * weight.numel() + SAVED_KEY_BYTES
    assert attended.dtype == projected.dtype == torch.bfloat16
    assert_equal(attended, ours.scaled_dot_product_attention(*(each.bfloat16() for each in inputs), None, 0.3, rng=1))
    expected = ours.dropout_linear(x, weight, p=0.3, rng=1)
    assert_close(projected, expected)
    for found, right in zip(
        *(torch.autograd.grad(out.sum(), [x, weight]) for out in (projected, expected)), strict=True
    ):
        assert_close(found, right, "bfloat16")


@pytest.mark.parametrize("is_causal", [False, True])
def test_softmax_masks_and_their_gradient(is_causal):
    (x, attn_mask), dy = leaves((3, 4, 33), (4, 33)), normal((3, 4, 33), seed=5)
    out = ours.softmax_dropout(x, 0.3, scale=-2, attn_mask=attn_mask, is_causal=is_causal, rng=1)
    arguments = array(x), reference.keep_mask(x.shape, 0.3, 1), 0.3, -2, array(attn_mask), is_causal
    assert_close(out, reference.softmax_dropout(*arguments))
    (dx, dmask), expected = (
        torch.autograd.grad(out, [x, attn_mask], tensor(dy)),
        reference.softmax_dropout_backward(dy, *arguments),
    )
    assert_close(dx, expected[0])
    assert_close(dmask, expected[1].sum(0))
    assert_close(dx.sum(-1), np.zeros((3, 4)))


def test_softmax_of_large_and_undefined_scores():
    x = tensor(np.float32([[1e4, 1e4 - 1, -1e4], [0, np.nan, 1]]))
    assert_close(ours.softmax_dropout(x, 1e-9, rng=0), x.softmax(-1))


@pytest.mark.parametrize("centres", [True, False])
def test_prenorm_with_a_wide_stream_and_no_weights(centres):
    (x,), (residual, dy, dh) = leaves((6, 70), dtype="bfloat16"), leaves(*[(6, 70)] * 3)
    function = ours.dropout_add_layer_norm if centres else ours.dropout_add_rms_norm
    out, h = function(x, residual, *[None] * (1 + centres), 0.3, prenorm=True, eps=1e-5, rng=1)
    assert_equal(h, ours.bias_dropout_add(x, None, residual, 0.3, rng=1))
    assert_close(out, reference.norm(array(h), None, None, 1e-5, centres), "float32")
    through_norm = reference.norm_backward(array(dy), array(h), None, 1e-5, centres)[0]
    for outputs, upstream, expected in [([out, h], [dy, dh], through_norm + array(dh)), ([h], [dh], array(dh))]:
        dx, dresidual = torch.autograd.grad(outputs, [x, residual], upstream, retain_graph=True)
        assert_close(dresidual, expected)
        assert_close(dx, reference.dropout(expected, reference.keep_mask(x.shape, 0.3, 1), 0.3))


@pytest.mark.parametrize("case", [cases.LAYER_NORM, cases.RMS_NORM], ids=lambda case: case.name)
@pytest.mark.parametrize(("dtype", "out_dtype"), [("float32", "bfloat16"), ("float16", "float32")])
def test_out_dtype(case, dtype, out_dtype):
    inputs = case.inputs((5, 40), dtype)
    expected, h = case.call(*inputs, 0.3, rng=1, prenorm=True)
    out, same_h = case.call(*inputs, 0.3, rng=1, prenorm=True, out_dtype=getattr(torch, out_dtype))
    assert (array(out).dtype, array(same_h).dtype) == (out_dtype, dtype)
    assert_equal(same_h, h)
    assert_close(out, expected, "bfloat16")
    dy = tensor(normal((5, 40), "bfloat16", 9))
    for pair in zip(*(torch.autograd.grad(each, inputs, dy.to(each.dtype)) for each in (out, expected)), strict=True):
        assert_close(*pair)
    with pytest.raises(TypeError, match=r"out_dtype .* torch\.int32"):
        case.call(*inputs, 0.3, out_dtype=torch.int32)


@pytest.mark.parametrize("case", [cases.LAYER_NORM, cases.SOFTMAX], ids=lambda case: case.name)
@pytest.mark.parametrize("width", [249, 250, 255, 256, 8192, 8193])
def test_widths_around_what_a_gpu_holds_in_registers(case, width):
    case.check((9, width), case.inputs((9, width)))


def test_layer_norm_of_rows_far_from_zero():
    x, x_bias, residual, weight, bias = cases.LAYER_NORM.inputs((4, 3000))
    out, h = ours.dropout_add_layer_norm(x, residual + 1e6, weight, bias, 0.3, x_bias=x_bias, prenorm=True)
    assert_close(out, reference.norm(array(h), array(weight), array(bias), 1e-5, True))
    dy = normal((4, 3000), seed=7)
    assert_close(
        torch.autograd.grad(out, residual, tensor(dy))[0],
        reference.norm_backward(dy, array(h), array(weight), 1e-5, True)[0],
    )


def test_the_default_eps():
    x = tensor(normal((3, 40)) * np.float32(1e-3))  # a variance near eps
    layer, rms = ours.dropout_add_layer_norm(x, None, None, None, 0.0), ours.dropout_add_rms_norm(x, None, None, 0.0)
    assert_close(layer, torch.nn.functional.layer_norm(x, (40,), eps=1e-5))
    assert_close(rms, torch.nn.functional.rms_norm(x, (40,), eps=1e-6))
