"""Bad input gets an error that names the argument and its value."""

import numpy as np
import pytest
import torch

import cases
import maskless.numpy
import maskless.torch as ours
from maskless import Shard
from maskless.compat import etl
from support import assert_equal, normal, tensor

BAD_RATES = [(float("nan"), ValueError), (-0.1, ValueError), (1.1, ValueError), ("0.5", TypeError), (None, TypeError)]


@cases.each(cases.ALL)
@pytest.mark.parametrize(("p", "error"), BAD_RATES)
@pytest.mark.parametrize("training", [True, False])
def test_bad_rate(case, p, error, training):
    with pytest.raises(error, match=f"p must .* got {p!r}"):
        case.call(*case.inputs((4, 8)), p, training)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        *[({"p": p}, error, f"p must .* got {p!r}") for p, error in BAD_RATES],
        ({"rng": -1}, ValueError, "rng .* got -1"),
        ({"rng": 1.5}, TypeError, "rng .* got 1.5"),
        ({"rng": True}, TypeError, "rng .* got True"),
        ({"rng": torch.zeros(3, dtype=torch.int64)}, TypeError, r"rng .* \(3,\)"),
        ({"rng": torch.zeros(2)}, TypeError, "rng .* torch.float32"),
        ({"mode": "up"}, ValueError, "mode .* got 'up'"),
        ({"shared_axes": (2,)}, ValueError, r"shared_axes .* got \(2,\)"),
        ({"shared_axes": (1, -1)}, ValueError, r"shared_axes .* got \(1, -1\)"),
        ({"shard": (8, 8)}, TypeError, r"shard .* got \(8, 8\)"),
        ({"shard": Shard((8, 8), (5, 0))}, ValueError, r"shard .* start=\(5, 0\)"),
        ({"shard": Shard((64,), (0,))}, ValueError, r"shard .*shape=\(64,\)"),
    ],
)
def test_bad_arguments_write_nothing(front, keywords, error, message):
    x = front.normal((4, 8))
    with pytest.raises(error, match=message):
        front.ops.dropout(x, inplace=True, **keywords)
    assert_equal(x, normal((4, 8)))


def test_bad_operands(front):
    x = front.normal((4, 8))
    with pytest.raises(TypeError, match=r"x must .*int32"):
        front.ops.dropout(front.full(4, 1, "int32"))
    for wrong in ([1.0], None):
        with pytest.raises(TypeError, match=f"x must .* got {type(wrong).__name__}"):
            front.ops.dropout(wrong)
    with pytest.raises(ValueError, match=r"bias must have shape \(8,\), got \(7,\)"):
        front.ops.bias_dropout_add(x, front.normal(7), None)
    with pytest.raises(ValueError, match=r"residual must have shape \(4, 8\), got \(8,\)"):
        front.ops.bias_dropout_add(x, None, front.normal(8))
    with pytest.raises(ValueError, match=r"activation .* got 'tanh'"):
        front.ops.bias_act_dropout(x, None, "tanh")
    with pytest.raises(TypeError, match="bias must be a"):
        front.ops.bias_act_dropout(x, np.ones(8) if front.is_torch else torch.ones(8), "relu")


@cases.each([case for case in cases.ALL if len(case.shapes((4, 8))) > 1])
def test_each_further_input_is_checked(case):
    good = case.inputs((4, 8))
    for place in range(1, len(good)):
        for wrong, error, message in [
            (good[place].to("meta"), ValueError, "got meta"),
            (good[place].int(), TypeError, "int32"),
            (
                good[place].new_zeros([size + 1 for size in good[place].shape]),
                ValueError,
                "must (have|broadcast to) .* got",
            ),
        ]:
            with pytest.raises(error, match=message):
                case.call(*good[:place], wrong, *good[place + 1 :], 0.3)


def test_in_place_on_an_expanded_tensor():
    with pytest.raises(ValueError, match=r"x must not overlap itself .* \(0, 1\)"):
        ours.dropout(tensor(normal(8)).expand(4, 8), 0.3, inplace=True)


def test_a_named_back_end_works_or_raises(monkeypatch):
    monkeypatch.setenv("MASKLESS_BACKEND", "fortran")
    with pytest.raises(ValueError, match=r"MASKLESS_BACKEND .* got 'fortran'"):
        ours.dropout(torch.ones(4), 0.3)
    monkeypatch.setenv("MASKLESS_BACKEND", "triton")
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1, got device cpu"):
        ours.dropout(torch.ones(4), 0.3)


@cases.each(cases.ALL)
@pytest.mark.parametrize("bytes_left", [0, 16])
def test_freed_storage_is_not_read(case, bytes_left):
    for place in range(len(case.inputs((4, 8)))):
        inputs = case.inputs((4, 8))
        inputs[place] = inputs[place].detach().new_ones(2, *inputs[place].shape)[1]  # a view with an offset
        inputs[place].untyped_storage().resize_(bytes_left)
        with pytest.raises((ValueError, RuntimeError), match="storage"):
            case.call(*inputs, 0.3)


def test_a_weight_that_is_freed_before_backward():
    x, weight = tensor(normal((4, 8)), grad=True), torch.ones(8, requires_grad=True)
    out = ours.dropout_add_layer_norm(x, None, weight, None, 0.3)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="weight must have memory for its 32 bytes, got a storage of 0"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"rng": "seed"}, TypeError, "rng .* got 'seed'"),
        ({"rng": -1}, ValueError, "rng .* got -1"),
        ({"shard": (8, 8)}, TypeError, r"shard .* got \(8, 8\)"),
        ({"shard": Shard((2, 4, 4), (0, 1, 0))}, ValueError, r"shard .* start=\(0, 1, 0\)"),
        ({"scale": float("nan")}, ValueError, "scale .* got nan"),
    ],
)
@pytest.mark.parametrize("off", [{"dropout_p": 0.0}, {"dropout_p": 0.3, "training": False}])
def test_attention_checks_its_arguments_with_nothing_to_drop(keywords, error, message, off):
    x = torch.ones(2, 4, 8)
    with pytest.raises(error, match=message):
        ours.scaled_dot_product_attention(x, x, x, **off, **keywords)


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_masked_and_sparse_masks_are_refused():
    x, masked = np.ones((4, 4), np.float32), np.ma.masked_array(np.ones((4, 4), np.uint8), True)
    for call in (
        lambda: maskless.numpy.apply_mask(x, masked, 0.3),
        lambda: maskless.numpy.keep_mask((4, 4), 0.3, out=masked),
        lambda: etl.dropout_mask(0.3).fill(masked),
    ):
        with pytest.raises(TypeError, match="got MaskedArray"):
            call()
    x, dense = torch.ones(4, 4), torch.ones(4, 4, dtype=torch.bool)
    for mask in (dense.to_sparse(), torch.masked.masked_tensor(dense, dense)):
        for call in (
            lambda mask: ours.apply_mask(x, mask, 0.3),
            lambda mask: ours.keep_mask((4, 4), 0.3, out=mask),
            lambda mask: ours.softmax_dropout(x, 0.3, attn_mask=mask),
            lambda mask: ours.scaled_dot_product_attention(x, x, x, mask, 0.3),
        ):
            with pytest.raises(TypeError, match="must be a dense tensor, got a"):
                call(mask)
