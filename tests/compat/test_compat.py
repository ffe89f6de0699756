"""The five ported interfaces."""

import copy
import hashlib
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from maskless import Key
from maskless import _reference as reference
from maskless.compat import deepspeed, etl, lightseq, paddle, xetla
from support import VECTORS, array, assert_close, assert_equal, assert_independent, normal, tensor

pytestmark = pytest.mark.kernels
widths = pytest.mark.parametrize("width", [1, 37, 1001])
ACTIVATIONS = {"relu": F.relu, "gelu": lambda x: F.gelu(x, approximate="tanh"), "": lambda x: x}


def autograd(x, bias, dy, mask, activation=""):
    """The output, dx and dbias in float64, at a rate of 0.3."""
    x, bias = (torch.tensor(array(each), dtype=torch.float64, requires_grad=True) for each in (x, bias))
    out = ACTIVATIONS[activation](x + bias) * torch.tensor(array(mask)) / 0.7
    return array(out), *torch.autograd.grad(out, [x, bias], torch.tensor(array(dy), dtype=torch.float64))


def buffers(front, width):
    """x, residual, dy, out, bias and dbias."""
    return [front.normal(shape, seed=seed) for seed, shape in enumerate([(9, width)] * 4 + [width] * 2)]


@widths
def test_lightseq_dropout(front, width):
    x, _, dy, out, bias, _ = buffers(front, width)
    layer = lightseq.Dropout(lightseq.Config(0.3), 10000, rng=6)
    expected, dx, _ = autograd(x, bias * 0, dy, reference.keep_mask(x.shape, 0.3, 6))
    layer.dropout(out, x)
    assert_close(out, expected)
    layer.dropout(out, dy, bwd=True)
    layer.d_dropout(dy)
    assert_close(out, dx)
    assert_close(dy, dx)


@widths
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_lightseq_fusions(front, width, activation):
    x, residual, dy, out, bias, dbias = buffers(front, width)
    layer = lightseq.Dropout(lightseq.Config(0.3), 10000, rng=6)
    expected = autograd(x, bias, dy, reference.keep_mask(x.shape, 0.3, 6), activation)
    if activation:
        layer.bias_act_dropout(out, x, bias, activation)
        layer.d_bias_act_dropout(dy, dbias, x, bias, activation)
        results = out, dy, dbias
    else:
        layer.bias_dropout_residual(out, x, residual, bias)
        layer.d_bias_dropout_residual(x, dbias, dy)
        results, expected = (out, x, dbias), (expected[0] + array(residual), *expected[1:])
    for result, right in zip(results, expected, strict=True):
        assert_close(result, right)


@pytest.mark.parametrize(
    "make_rng", [lambda: 3, lambda: Key(3, 1), lambda: tensor([3]), lambda: np.random.default_rng(3)]
)
def test_layers_draw_a_repeatable_sequence(front, make_rng):
    def masks(rng):
        layer, outs = lightseq.Dropout(lightseq.Config(0.3), 9000, rng=rng), front.full((2, 9000), 0)
        for out in outs:
            layer.dropout(out, front.full(9000, 1))
        return outs

    outs = masks(make_rng())
    assert_independent(*outs, 0.3)
    assert_equal(masks(make_rng()), outs)
    assert_independent(outs[1], masks(Key(3, 2))[0], 0.3)


def test_layers_outside_training(front):
    x, residual, dy, out, bias, _ = buffers(front, 37)
    first, second = lightseq.Dropout(lightseq.Config(0.3), 999), deepspeed.Dropout(deepspeed.Config(0.3, 37))
    second.set_mask(mask := front.full(x.shape, 7, "uint8"))
    calls = {
        first: lambda: (first.bias_dropout_residual(out, x, residual, bias), first.d_dropout(dy)),
        second: lambda: (second.forward_with_bias_residual(9, out, x, residual, bias), second.backward(9, dy)),
    }
    for layer, call in calls.items():
        layer.set_training_mode(False)
        assert not layer.has_dropout()
        out *= 0
        call()
        assert_close(out, x + bias + residual)
        assert_equal(dy, normal(x.shape, seed=2))
        layer.set_training_mode(True)
        assert layer.has_dropout()
    assert (mask == 1).all()


def test_lightseq_misuse(front):
    x, _, _, out, bias, _ = buffers(front, 37)
    layer = lightseq.Dropout(lightseq.Config(0.3), 9 * 37)
    with pytest.raises(ValueError, match=r"d_inp_out .* no forward call"):
        layer.d_dropout(out)
    layer.dropout(x[:2], x[:2])
    for call, message in [
        (lambda: layer.d_dropout(out), "got 333 elements after a forward call on 74"),
        (lambda: layer.dropout(out, front.normal(334)), "input .* max_ele_num=333 elements, got 334"),
        (lambda: layer.bias_act_dropout(out, x, bias, "silu"), "activation_fn .* got 'silu'"),
        (lambda: layer.dropout(out[1:], out[:-1]), "output must not overlap input"),
        (lambda: layer.dropout(out[1:], x), r"output must have shape \(9, 37\)"),
        (lambda: layer.bias_dropout_residual(out, x, None, bias), "residual .* got NoneType"),
        (lambda: layer.dropout(out, front.normal((9, 37), "float64")), "output must have its input's dtype"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert_equal(out, normal((9, 37), seed=3))


def test_writes_are_visible_to_autograd():
    x, buffer = tensor(normal(8), grad=True), tensor(normal(8))
    layer, product = lightseq.Dropout(lightseq.Config(0.3), 8), x * buffer
    with pytest.raises(ValueError, match="output is written outside autograd"):
        layer.dropout(product, buffer)
    layer.dropout(buffer, buffer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@widths
@pytest.mark.parametrize("method", ["forward", "forward_with_bias", "forward_with_bias_residual"])
def test_deepspeed_writes_then_reads_its_mask(front, width, method):
    x, residual, dy, _, bias, _ = buffers(front, width)
    size, layer = 9 * width, deepspeed.Dropout(deepspeed.Config(0.3, 5), rng=6)
    layer.set_dimension(width)
    layer.get_config().dim = 3
    layer.set_mask(mask := front.full(size + 5, 7, "uint8"))
    vals = front.put(np.append(array(x), np.float32([7] * 5)))
    arguments = {"forward": [vals, vals], "forward_with_bias": [vals, bias]}.get(method, [vals, vals, residual, bias])
    getattr(layer, method)(9, *arguments)
    kept = reference.keep_mask(x.shape, 0.3, 6)
    expected = autograd(x, bias * (method != "forward"), dy, kept)[0] + array(residual) * ("residual" in method)
    assert_close(vals, np.append(expected, [7] * 5))
    assert_equal(mask, np.append(kept, [7] * 5))

    other = reference.keep_mask(x.shape, 0.3, 7)
    layer.set_mask(front.put(other.astype(np.uint8)))
    dx = autograd(x, bias, dy, other)[1]
    layer.forward(9, x, dy, bwd=True)
    layer.backward(9, dy, out=residual)
    layer.backward(9, dy)
    for result in (x, residual, dy):
        assert_close(result, dx)


def test_deepspeed_misuse(front):
    x, _, _, out, _, _ = buffers(front, 37)
    layer = deepspeed.Dropout(deepspeed.Config(0.3, 37))
    with pytest.raises(ValueError, match="set_mask before"):
        layer.forward(9, out, x)
    with pytest.raises(ValueError, match=r"mask .* got None"):
        layer.set_mask(None)
    with pytest.raises(TypeError, match=r"mask .* got .*float32"):
        layer.set_mask(x)
    layer.set_mask(front.full(332, 7, "uint8"))
    with pytest.raises(ValueError, match=r"mask must have at least 333 elements, got shape \(332,\)"):
        layer.forward(9, out, x)
    with pytest.raises(ValueError, match="vals must be contiguous"):
        layer.forward(2, out, x.T)
    assert_equal(out, normal((9, 37), seed=3))


def lightseq_step(x, target, w1, b1, w2, b2, layers):
    hidden, pre, out = x.new_empty(16, 37), x @ w1, torch.empty_like(x)
    layers[0].bias_act_dropout(hidden, pre, b1, "gelu")
    layers[1].bias_dropout_residual(out, hidden @ w2, x, b2)
    dy, db1, db2 = torch.empty_like(x), torch.empty_like(b1), torch.empty_like(b2)
    layers[1].d_bias_dropout_residual(dy, db2, 2 * (out - target) / out.numel())
    dhidden = dy @ w2.T
    layers[0].d_bias_act_dropout(dhidden, db1, pre, b1, "gelu")
    return x.T @ dhidden, db1, hidden.T @ dy, db2


def deepspeed_step(x, target, w1, b1, w2, b2, layers):
    pre = x @ w1 + b1
    hidden = ACTIVATIONS["gelu"](pre)
    layers[0].forward(16, hidden, hidden)
    out = hidden @ w2
    layers[1].forward_with_bias_residual(16, out, out, x, b2)
    dy = 2 * (out - target) / out.numel()
    layers[1].backward(16, dy)
    dhidden = dy @ w2.T
    layers[0].backward(16, dhidden)
    dpre = torch.ops.aten.gelu_backward(dhidden, pre, approximate="tanh")
    return x.T @ dpre, dpre.sum(0), hidden.T @ dy, dy.sum(0)


@pytest.mark.parametrize("step", [lightseq_step, deepspeed_step])
def test_a_feed_forward_block_follows_its_autograd_twin(step):
    shapes = [(16, 12), (16, 12), (12, 37), 37, (37, 12), 12]
    x, target, *parameters = (tensor(normal(shape, "float64", seed) / 2) for seed, shape in enumerate(shapes))
    w1, b1, w2, b2 = twins = [each.clone().requires_grad_() for each in parameters]
    layers = [lightseq.Dropout(lightseq.Config(0.1), 999, rng=np.random.default_rng(seed)) for seed in (0, 1)]
    if step is deepspeed_step:
        layers = [
            deepspeed.Dropout(deepspeed.Config(0.1, dim), rng=np.random.default_rng(seed))
            for seed, dim in enumerate((37, 12))
        ]
        for layer in layers:
            layer.set_mask(x.new_empty(999, dtype=torch.uint8))
    generators, losses = [np.random.default_rng(seed) for seed in (0, 1)], []
    for _ in range(12):
        keys = [Key(*each.integers(2**64, size=2, dtype=np.uint64)) for each in generators]
        first, second = (
            tensor(reference.keep_mask((16, dim), 0.1, key) / 0.9) for key, dim in zip(keys, (37, 12), strict=True)
        )
        losses.append(F.mse_loss((ACTIVATIONS["gelu"](x @ w1 + b1) * first @ w2 + b2) * second + x, target))
        gradients = zip(step(x, target, *parameters, layers), torch.autograd.grad(losses[-1], twins), strict=True)
        for parameter, twin, (ours, theirs) in zip(parameters, twins, gradients, strict=True):
            parameter -= 0.2 * ours
            twin.data -= 0.2 * theirs
            assert_close(parameter, twin)
    assert losses[-1] < losses[0] / 2


@widths
@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("upscale", [True, False])
@pytest.mark.parametrize("is_test", [True, False])
def test_paddle_table(front, width, p, upscale, is_test):
    x, mask, dy, out, _, _ = buffers(front, width)
    param, expected_mask = paddle.DropoutParam(p, upscale, is_test, fix_seed=True, seed_val=-3), array(mask).copy()
    factor = 1.0 if upscale else 1 - p
    if p and not is_test:
        expected_mask = reference.keep_mask(x.shape, p, 2**64 - 3)
        factor = expected_mask / (0.7 if upscale else 1.0)
    paddle.dropout(x, mask, out, param)
    assert_close(out, array(x) * np.float64(factor))
    assert_equal(mask, expected_mask)
    paddle.dropout_grad(dy, mask, out, param)
    assert_close(out, array(dy) * np.float64(factor))


def test_paddle_seeds(front):
    def mask_of(**seeds):
        x, mask, y = front.full((3, 9000), 1)
        paddle.dropout(x, mask, y, paddle.DropoutParam(0.3, **seeds))
        return mask

    assert_equal(
        mask_of(tensor_seed=front.put(np.int32([5, 9])), fix_seed=True, seed_val=2), reference.keep_mask([9000], 0.3, 5)
    )
    for fresh in (
        {"seed_val": 2},
        {"fix_seed": True},
        {"tensor_seed": front.put([0]), "fix_seed": True, "seed_val": 2},
    ):
        assert_independent(mask_of(**fresh), mask_of(**fresh), 0.3)
    x = front.normal(8)
    for mask, message in [
        (None, "got NoneType"),
        (front.full(8, 1, "uint8"), "dtype of x"),
        (front.normal(7), "shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"mask must .*{message}"):
            paddle.dropout(x, mask, x, paddle.DropoutParam())
    assert_equal(x, normal(8))


@pytest.mark.parametrize("vector", VECTORS["xetla"], ids=lambda vector: vector["sha256"][:6])
def test_xetla_known_masks(front, vector):
    rows, columns, itemsize = vector["rows"], vector["cols"], vector.get("itemsize", 1)
    seed, offset = vector.get("seed", 67280421310721), vector.get("offset", 0)
    masks = [reference.tile_mask((rows, columns), vector["p"], vector["wg"], vector["sg"], itemsize, seed, offset, 16)]
    for given in (offset, front.put([offset])):
        padded = front.full((rows, columns + 3), 7, "float32" if itemsize == 4 else "uint8")
        xetla.MaskGen(*vector["wg"][::-1], *vector["sg"][::-1])(padded[:, :columns], vector["p"], seed, given)
        assert (padded[:, columns:] == 7).all()
        masks.append(padded[:, :columns])
    for mask in masks:
        assert hashlib.sha256(array(mask).astype(np.uint8).tobytes()).hexdigest() == vector["sha256"]


@pytest.mark.parametrize(
    ("tile", "simd", "dtype"), [((11, 20), 16, "uint8"), ((3, 72), 5, "float16"), ((20, 128), 32, "int32")]
)
@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
def test_xetla_geometries(front, tile, simd, dtype, p):
    group, mask = (2 * tile[0], 3 * tile[1]), front.full((45, 150), 7, dtype)
    xetla.MaskGen(*group[::-1], *tile[::-1], simd)(mask, p, 2**64 - 1, 2**32 - 1)
    assert_equal(mask, reference.tile_mask((45, 150), p, group, tile, mask.itemsize, 2**64 - 1, 2**32 - 1, simd))


def test_xetla_offset_step_and_misuse(front):
    generate, masks = xetla.MaskGen(64, 18, 32, 9), front.full((2, 90, 128), 7, "uint8")
    assert generate.offset_step == 5
    for call, message in [
        (lambda: xetla.MaskGen(48, 8, 32, 8), "wg_tile_n .* got 48"),
        (lambda: xetla.MaskGen(8, 8, 4, 8), "sg_tile_n .* got 4"),
        (lambda: xetla.MaskGen(68, 8, 68, 8)(masks[0], 0.3), "sg_tile_n .* got 68"),
        (lambda: generate(masks, 0.3), "mask must have two axes"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert (masks == 7).all()
    generate(masks[0], 0.3)
    generate(masks[1], 0.3, rand_offset=generate.offset_step)
    assert_independent(*masks, 0.3)


@pytest.mark.parametrize("make", [etl.dropout_mask, etl.state_inverted_dropout_mask])
def test_etl_is_one_stream(front, make):
    inverted, generator = make is not etl.state_dropout_mask, make(0.3, 4)
    assert str(generator) == "inverted_" * inverted + "dropout(p=0.3)"
    y = front.full((7, 300), 9, "float64").T
    values = [generator(), generator(), *array(generator.fill(y)).flat, generator(), *array(generator.like(y[:3])).flat]
    twins = [copy.copy(generator), pickle.loads(pickle.dumps(generator)), generator]
    expected = reference.keep_mask([len(values) + 1100], 0.3, 4) / (0.7 if inverted else 1)
    for twin in twins:
        assert_equal(values + [twin() for _ in range(1100)], expected)


def test_etl_generators_and_limits():
    source = np.random.default_rng(0)
    assert_independent(*(etl.dropout_mask(0.3, source).fill(np.empty(9000)) for _ in range(2)), 0.3)
    assert [etl.inverted_dropout_mask(p, dtype=np.float32)() for p in (0, 1)] == [1, 0]
    assert etl.dropout_mask(0.3, dtype=torch.float32)().dtype == np.float32
    with pytest.raises(TypeError, match=r"y must .* got int64"):
        etl.inverted_dropout_mask(0.3).fill(np.zeros(3, np.int64))
