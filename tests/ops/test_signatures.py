"""A slip between a function and its kernel is an error, and a remembered launch is the one that was asked for."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import cases
import maskless.torch as ours
from maskless._core.mask import Draw
from maskless._front.frameworks import NUMPY_HOST
from maskless._ops import plan
from maskless._ops.elementwise import DropoutForward
from maskless._ops.norm import NormForward
from support import assert_close, assert_equal, normal, tensor

SLIPS = {
    "DropoutForward(x=x, out=x, weight=x)": (TypeError, "weight"),
    "DropoutForward(x=x, out=x, activation='tanh')": (ValueError, "activation must be one of .* got 'tanh'"),
    "DropoutForward(x=x)": (TypeError, "out"),
    "NormForward(x=x, out=x, h=x, centred=True)": (TypeError, "eps"),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_raises(slip):
    scope = {"x": np.ones(4), "DropoutForward": DropoutForward, "NormForward": NormForward}
    with pytest.raises(SLIPS[slip][0], match=SLIPS[slip][1]):
        plan.run(eval(slip, scope), Draw(None, 0.0, 2.0), NUMPY_HOST)
    assert_equal(scope["x"], np.ones(4))


def test_mypy_finds_each_slip(tmp_path):
    from mypy import api  # `make gpu` imports this file on machines that have no mypy.

    imports = "from maskless._ops.elementwise import DropoutForward; from maskless._ops.norm import NormForward"
    report = api.run(
        [
            "--config-file=",
            f"--cache-dir={tmp_path}",
            "-c",
            "\n".join([imports, "x = [1.0]; DropoutForward(x=x, out=x, activation='relu')", *SLIPS]),
        ]
    )[0]
    assert [line.split(":")[1] for line in report.splitlines() if ": error:" in line] == ["3", "4", "5", "6"]


def test_a_required_operand_is_not_none():
    with pytest.raises(TypeError, match="out must be given, got None"):
        plan.run(DropoutForward(x=np.ones(4), out=None), Draw(None, 0.0, 2.0), NUMPY_HOST)


@pytest.mark.kernels
@cases.each(cases.ALL)
def test_a_layout_that_was_seen_with_other_arguments(case):
    shape = (3, 6, 6)
    inputs = case.inputs(shape)
    first_of_shape = {each.shape: each for each in reversed(inputs)}
    case.call(*(first_of_shape[each.shape] for each in inputs), 0.3).sum().backward()  # one tensor in several places
    for options in ({}, {"p": 0.6, "rng": 9}, {"training": False}, {}):
        case.check(shape, case.inputs(shape), **options)


def test_checks_are_not_skipped_for_a_similar_layout():
    x = tensor(normal((4, 8)))
    ours.bias_dropout_add(x, x[0], x, 0.3)
    state = torch.get_rng_state()
    for _ in range(2):
        with pytest.raises(TypeError, match=r"bias must .*int32"):
            ours.bias_dropout_add(x, x[0].int(), x, 0.3)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_dtypes_under_autocast_are_the_unfused_expressions(device, dtype, monkeypatch):
    """The tensors are fake, so no GPU is needed, but torch's own autocast rules run."""
    before = torch.is_autocast_enabled(device)
    with FakeTensorMode():
        x, row = torch.empty(2, 4, 8, dtype=dtype, device=device), torch.empty(8, dtype=dtype, device=device)
        torch.set_autocast_enabled(device, True)
        try:
            found = [
                *ours.dropout_add_layer_norm(x, x, row, row, 0.3, prenorm=True),
                ours.dropout_add_rms_norm(x, x, row, 0.3),
                ours.softmax_dropout(x, 0.3),
                ours.softmax_dropout(x, 0.0),
            ]
            expected = [F.layer_norm(x, (8,), row, row), x + x, F.rms_norm(x, (8,), row), x.softmax(-1), x.softmax(-1)]
        finally:
            torch.set_autocast_enabled(device, before)
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    assert (found[0].dtype is torch.float32) == (dtype is torch.float32 or (device, dtype) == ("cuda", torch.bfloat16))


@pytest.mark.kernels
@pytest.mark.parametrize("case", [cases.LAYER_NORM, cases.SOFTMAX], ids=lambda case: case.name)
def test_widened_results_have_float32s_precision(case, monkeypatch):
    for module in (ours._norms, ours._transformer):
        monkeypatch.setattr(module, "autocast_widens", lambda name, x: True)
    inputs = case.inputs((5, 40), "bfloat16")
    out = case.call(*inputs, 0.3, rng=1)
    assert out.dtype is torch.float32
    assert (out != out.bfloat16()).any()
    wide = [each.detach().float().requires_grad_() for each in inputs]
    expected, dy = case.call(*wide, 0.3, rng=1), tensor(normal((5, 40), seed=9))
    assert_close(out, expected, "bfloat16")
    for actual, wanted in zip(
        torch.autograd.grad(out, inputs, dy), torch.autograd.grad(expected, wide, dy), strict=True
    ):
        assert_close(actual, wanted)


def test_autocast_casts_an_additive_mask():
    x, mask = torch.randn(2, 4, 8), torch.tensor([1000.0, 1001.0, 1000.0, 1002.0])  # all 1000 in bfloat16
    patched = type(
        "Attends", (torch.nn.Module,), {"forward": lambda _, x: F.scaled_dot_product_attention(x, x, x, mask, 1e-12)}
    )()
    with torch.autocast("cpu", torch.bfloat16):
        expected = patched(x)
        ours.patch(patched)
        for out in (ours.scaled_dot_product_attention(x, x, x, mask, 1e-12), patched(x), patched(x.requires_grad_())):
            assert_close(out, expected)
