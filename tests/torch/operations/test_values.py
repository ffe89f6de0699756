"""Outputs and gradients of every torch operation against the reference."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cases
import maskless.torch as ours
from maskless import Key, Shard
from maskless import _reference as reference
from measuring import saved_bytes
from support import (
    DEVICE,
    DTYPES,
    INTERPRETED,
    PORTABLE,
    SAVED_KEY_BYTES,
    USES_TRITON,
    array,
    assert_close,
    assert_equal,
    normal,
    tensor,
)

pytestmark = pytest.mark.kernels


@cases.each(cases.ALL)
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(case, dtype):
    assert array(case.check((3, 9, 72), case.inputs((3, 9, 72), dtype))).dtype == dtype


@cases.each(cases.ALL)
def test_a_repeated_call_takes_its_own_key_rate_and_tensors(case):
    """A later call of one layout repeats the first one's launch."""
    for number, (p, rng) in enumerate([(0.3, 1), (0.3, 2), (0.6, 2), (0.3, Key(2**64 - 1, 2**63)), (0.3, 1)]):
        inputs = [(each + number / 4).detach().requires_grad_() for each in case.inputs((3, 5, 24))]
        case.check((3, 5, 24), inputs, p, rng, upstream=every_second_column if number == 4 else lambda dy: dy)


@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_activations_over_their_range(name, dtype):
    case, bias = cases.activation_case(name), tensor(np.zeros(500, dtype), grad=True)
    case.check((4, 500), [tensor(np.linspace(-12, 12, 2000, dtype=dtype).reshape(4, 500), grad=True), bias])
    x = tensor(np.array([1e30, -1e30, np.nan] * 8, dtype), grad=True)
    out = ours.bias_act_dropout(x, bias[:24], name, 1e-15, rng=0)
    assert_close(out[:3], [1e30, 0, np.nan])
    assert_close(torch.autograd.grad(out, [x, bias], torch.ones_like(out))[0][:2], [1, 0])


@cases.each(cases.ALL)
@pytest.mark.parametrize("width", [1, 7, 1001, 70001])
def test_odd_widths_and_misaligned_starts(case, width):
    shape = (3, width)
    inputs = []
    for number, each in enumerate(case.inputs(shape)):
        start = 1 + number % 3
        inputs.append(torch.cat([each.new_zeros(start), each.flatten()])[start:].view(each.shape))
    case.check(shape, inputs)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


def every_second_column(x):
    return x.repeat_interleave(2, -1)[..., ::2]


@cases.each(cases.ALL)
@pytest.mark.parametrize("layout", [channels_last, every_second_column])
def test_layouts_keep_the_mask(case, layout):
    shape = (2, 3 if INTERPRETED and case is cases.ATTENTION else 35, 9, 13)
    out = case.check(shape, [layout(each) for each in case.inputs(shape)], upstream=layout)
    if layout is channels_last and case in cases.ELEMENTWISE:
        assert out.is_contiguous(memory_format=torch.channels_last)


@cases.each(cases.ALL)
@pytest.mark.parametrize("shape", [(5, 40), (5, 1), (1, 5)])
def test_expanded_gradient(case, shape):
    case.check(shape, case.inputs(shape), upstream=lambda dy: dy[:1, :1].expand(dy.shape))


@cases.each(cases.ALL)
@pytest.mark.parametrize("shape", [(0, 8), (4, 0), (2, 0, 8), (0, 3, 8)])
def test_empty_input(case, shape):
    case.check(shape, case.inputs(shape))


@pytest.mark.parametrize("shape", [(), (0,), (1,)])
def test_fewest_axes(shape):
    cases.DROPOUT.check(shape, cases.DROPOUT.inputs(shape), rng=1)
    x, mask = tensor(normal(shape)), reference.keep_mask(shape, 0.3, 1)
    assert_close(
        ours.bias_dropout_add(x, None, x, 0.3, rng=1), reference.bias_dropout_add(array(x), None, array(x), mask, 0.3)
    )


@cases.each(cases.ALL)
def test_everything_dropped(case):
    assert case.check((5, 40), case.inputs((5, 40)), p=1.0).requires_grad


@cases.each(cases.ALL)
def test_evaluation_and_zero_rate_draw_nothing(case):
    inputs = case.inputs((5, 40))
    for training in (True, False, True):
        case.check((5, 40), inputs, training=training)
    generator = torch.get_device_module(DEVICE) if DEVICE != "cpu" else torch
    before = generator.get_rng_state()
    assert_equal(case.call(*inputs, 0.0, True), case.call(*inputs, 0.3, False))
    assert_equal(generator.get_rng_state(), before)


@cases.each(cases.WITH_SHARED_AXES)
@pytest.mark.parametrize("axes", [(0,), (1,), (-1,), (2, 1)])
def test_shared_axes(case, axes):
    case.check((6, 7, 40), case.inputs((6, 7, 40)), shared_axes=axes)


@cases.each(cases.ALL)
@pytest.mark.parametrize("boundary", [2**32, 2**35, 2**63])
def test_shards_that_cross_a_power_of_two(case, boundary):
    whole = (4, 2**53, 300)
    first_row = boundary // 300 - 2
    shard = Shard(whole, (first_row // 2**53, first_row % 2**53, 13))
    case.check((1, 5, 280), case.inputs((1, 5, 280)), shard=shard)


@cases.each(cases.ALL)
def test_more_rows_than_one_work_item(case):
    shape = (3, 150, 136) if INTERPRETED else (3, 700, 264)
    case.check(shape, case.inputs(shape))


@cases.each([cases.BIAS_ADD, cases.LAYER_NORM])
def test_sums_do_not_depend_on_the_thread_count(case):
    inputs, threads, results = case.inputs((600, 264)), torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            out = case.call(*inputs, 0.3, rng=1)
            results.append(torch.autograd.grad(out, inputs, out.detach()))
    finally:
        torch.set_num_threads(threads)
    for first, *others in zip(*results, strict=True):
        assert all(torch.equal(first, other) for other in others)


def test_bias_gradient_is_summed_in_float32():
    x, bias, residual = cases.BIAS_ADD.inputs((2048, 8), "bfloat16")
    out = ours.bias_dropout_add(x, bias, residual, 0.2, rng=1)
    out.backward(torch.ones_like(out))
    assert_close(bias.grad, reference.keep_mask((2048, 8), 0.2, 1).sum(0) * 1.25)


def test_backward_uses_the_forward_mask():
    x, key = torch.ones(64, 256, device=DEVICE, requires_grad=True), tensor([3, 4])
    for rng in (None, key):
        out = ours.dropout(x, 0.3, rng=rng)
        key += 1
        assert_equal(torch.autograd.grad(out.sum(), x)[0], out)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("p", [0.3, 0.6])
def test_every_half_precision_pattern(front, dtype, p):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    for rng in range(3):
        out = array(front.ops.dropout(front.put(x), p, rng=rng))
        expected = reference.dropout(x, reference.keep_mask(x.shape, p, rng), p)
        with np.errstate(invalid="ignore"):
            assert_equal(np.isnan(out), np.isnan(expected))
            numbers = ~np.isnan(expected)
            if INTERPRETED and dtype == "bfloat16":  # it truncates, and does not handle subnormals
                numbers &= np.abs(x.astype(np.float32)) > 1e-37
        distance = np.abs(out.view(np.int16).astype(int) - expected.view(np.int16))[numbers]
        assert distance.max() <= (INTERPRETED and dtype == "bfloat16")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
def test_kept_values_are_exact_and_dropped_ones_zero(front, dtype, mode):
    x = np.concatenate([normal(1000, dtype), np.array([np.inf, -np.inf, np.nan] * 20, dtype)])
    expected = reference.dropout(x, reference.keep_mask(x.shape, 0.3, 2), 0.3, mode)
    assert_equal(front.ops.dropout(front.put(x), 0.3, rng=2, mode=mode), expected)
    factor = x.dtype.type(0.7 if mode == "downscale_in_infer" else 1)
    assert_equal(front.ops.dropout(front.put(x), 0.3, False, mode=mode), x * factor)


def test_a_wide_residual_stays_wide(front):
    residual = front.full((4, 40), 1 + 2**-12)
    out = front.ops.bias_dropout_add(front.full((4, 40), 0, "bfloat16"), None, residual, 0.3)
    assert out.dtype == residual.dtype
    assert_equal(out, residual)


@cases.each([cases.BIAS_ADD, cases.GELU, cases.LAYER_NORM])
def test_mixed_dtypes(case):
    inputs = case.inputs((4, 40), "bfloat16")[:1] + case.inputs((4, 40))[1:]
    assert case.check((4, 40), inputs).dtype == torch.float32


@cases.each(cases.ALL)
def test_each_gradient_alone(case):
    inputs = case.inputs((5, 40))
    together = torch.autograd.grad(case.call(*inputs, 0.3, rng=1).square().sum(), inputs)
    for place in {0, len(inputs) - 1, len(inputs) // 2}:
        alone = [each if number == place else each.detach() for number, each in enumerate(inputs)]
        assert_close(
            torch.autograd.grad(case.call(*alone, 0.3, rng=1).square().sum(), inputs[place])[0], together[place]
        )


@cases.each(cases.ALL)
def test_no_mask_is_saved(case):
    inputs = case.inputs((50, 40))
    norm_input = 50 * 40 * 4 if "norm" in case.name else 0
    statistics = 50 * 2 * 4 if case is cases.ATTENTION and (USES_TRITON or PORTABLE) else 0
    assert saved_bytes(lambda: case.call(*inputs, 0.3), excluding=inputs) == norm_input + statistics + SAVED_KEY_BYTES


def test_in_place():
    x = tensor(normal((6, 40)), grad=True)
    hidden, mask = x * 1, reference.keep_mask((6, 20), 0.3, 1)
    part = hidden[:, 10:30]
    assert ours.dropout(part, 0.3, True, True, rng=1) is part
    factors = np.ones((6, 40), np.float32)
    factors[:, 10:30] = reference.dropout(factors[:, 10:30], mask, 0.3)
    assert_equal(hidden, array(x) * factors)
    assert_equal(torch.autograd.grad(hidden.sum(), x)[0], factors)


def test_in_place_without_autograd():
    expected = reference.dropout(normal(40), reference.keep_mask([40], 0.3, 1), 0.3)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_equal(ours.dropout(tensor(normal(40), grad=True), 0.3, inplace=True, rng=1), expected)


def test_in_place_is_noticed_by_autograd():
    x = tensor(normal(40), grad=True)
    with pytest.raises(RuntimeError, match=r"leaf Variable that requires grad"):
        ours.dropout(x, 0.3, inplace=True)
    assert_equal(x, normal(40))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ours.dropout(x.sigmoid(), 0.3, inplace=True).sum().backward()
    constant = tensor(normal(40))
    product = x * constant
    ours.dropout(constant, 0.3, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@cases.each(cases.ALL)
def test_outputs_can_be_changed_in_place(case):
    inputs = case.inputs((2, 5, 40))
    expected = torch.autograd.grad(case.call(*inputs, 0.3, rng=1).sum() * 2, inputs[0])[0]
    assert_close(torch.autograd.grad(case.call(*inputs, 0.3, rng=1).mul_(2).sum(), inputs[0])[0], expected)


@pytest.mark.parametrize("layout", ["rows", "columns", "planes"])
@pytest.mark.skipif(DEVICE == "other", reason="a call that drops nothing is left to torch there")
def test_a_long_bias_gradient_keeps_its_digits(layout):
    rows = 20_000 if INTERPRETED else 8_000_000
    shapes = {"rows": (rows, 2), "columns": (2, rows), "planes": (rows // 2, 3, 2)}
    dy = torch.full(shapes[layout], 0.1, device=DEVICE)
    dy = {"rows": dy, "columns": dy.mT, "planes": dy[:, :2]}[layout]
    bias = torch.zeros(2, device=DEVICE, requires_grad=True)
    expected = rows * float(np.float32(0.1))
    tolerance = 1e-4 if INTERPRETED else 1e-6  # the interpreter adds a tile's rows one by one, and a GPU as a tree
    for out in (
        ours.bias_dropout_add(dy, bias, None, 0.0),
        ours.dropout_add_rms_norm(dy, None, None, 0.0, x_bias=bias, prenorm=True)[1],
    ):
        np.testing.assert_allclose(array(torch.autograd.grad(out, bias, dy)[0]), expected, rtol=tolerance)


@pytest.mark.parametrize("name", ["layer", "rms", "softmax"])
@pytest.mark.skipif(DEVICE == "other", reason="a call that drops nothing is left to torch there")
def test_a_long_row_keeps_its_digits(name):
    width = 100_000 if INTERPRETED else 10_000_000
    x = (torch.arange(width, device=DEVICE) % 3 * 0.1 + 0.1).requires_grad_()
    call, plain = {
        "layer": (lambda x: ours.dropout_add_layer_norm(x, None, None, None, 0.0), lambda x: F.layer_norm(x, (width,))),
        "rms": (lambda x: ours.dropout_add_rms_norm(x, None, None, 0.0), lambda x: F.rms_norm(x, (width,), eps=1e-6)),
        "softmax": (lambda x: ours.softmax_dropout(x, 0.0), lambda x: x.softmax(0)),
    }[name]
    dy = (torch.arange(width, device=DEVICE) % 5 * 0.1).float()
    found, expected = ((out, torch.autograd.grad(out, x, dy.to(out.dtype))[0]) for out in (call(x), plain(x.double())))
    for actual, wanted in zip(found, expected, strict=True):
        assert (actual - wanted).abs().max() <= 1e-6 * wanted.abs().max()
