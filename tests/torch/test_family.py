"""The rest of torch's dropout family, and the modules."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskless.torch as ours
from maskless import Key
from maskless import _reference as reference
from maskless.torch._runtime import devices
from support import DEVICE, array, assert_close, assert_equal, assert_share, normal, tensor

NAMES = ["dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"]


def outcome(function, x):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return function(x, 0.4, True), [warning.category for warning in caught]
        except RuntimeError:
            return None, []


def shared_axes(out):
    return [axis for axis in range(out.dim()) if (out == out.narrow(axis, 0, 1)).all()]


@pytest.mark.kernels
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "shape", [(60,), (30, 9), (30, 9, 8), (30, 9, 8, 7), (30, 9, 4, 3, 2), (30, 9, 2, 2, 2, 2)], ids=len
)
def test_same_axes_values_errors_and_warnings_as_torch(name, shape):
    x = torch.full(shape, 1.5, device=DEVICE)
    (found, warned), (expected, should_warn) = outcome(getattr(ours, name), x), outcome(getattr(F, name), x)
    assert (found is None, warned) == (expected is None, should_warn)
    if expected is not None:
        assert shared_axes(found) == shared_axes(expected)
        assert_close(found.unique(), expected.unique())
        assert_equal(found == found.max(), reference.keep_mask(shape, 0.4, key_of_first_draw(), shared_axes(expected)))


def key_of_first_draw():
    torch.manual_seed(0)
    return Key(*torch.randint(2**63 - 1, (2,), device=DEVICE).tolist())


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["alpha_dropout", "feature_alpha_dropout"])
def test_alpha_dropout_keeps_the_moments(name):
    function, x = getattr(ours, name), tensor(normal((300, 100, 2), "float64"), grad=True)
    assert function(x, 0.3) is x
    out = function(x, 0.3, True, rng=1)
    assert abs(out.mean()) < 0.02
    assert abs(out.var() - 1) < 0.03
    assert_equal(function(x.detach().clone(), 0.3, True, True, rng=1), out)
    assert not function(x, 1.0, True).any()
    assert torch.autograd.gradcheck(lambda x: function(x, 0.3, True, rng=1), x[:2, :3], check_forward_ad=True)


@pytest.mark.kernels
@pytest.mark.parametrize("scale_by_keep", [True, False])
def test_drop_path(scale_by_keep):
    x = tensor(normal((50, 4, 9)))
    factors = reference.keep_mask((50, 1, 1), 0.3, 1) / (0.7 if scale_by_keep else 1)
    assert_close(ours.drop_path(x, 0.3, True, scale_by_keep, rng=1), array(x) * factors)
    assert ours.drop_path(x, 0.3, False, scale_by_keep) is x


MODULES = {
    "Dropout": 2,
    "Dropout1d": 3,
    "Dropout2d": 4,
    "Dropout3d": 5,
    "AlphaDropout": 2,
    "FeatureAlphaDropout": 3,
    "DropPath": 2,
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("scripted", [False, True] if hasattr(torch.jit, "script") else [False])
def test_modules_follow_their_mode(name, scripted):
    module, x = getattr(ours, name)(0.3), torch.ones(2000, *[2] * (MODULES[name] - 1), device=DEVICE)
    assert isinstance(module, getattr(nn, name, nn.Module))
    assert not module.state_dict()
    module = torch.jit.script(module) if scripted else module
    for training in (True, False, True):
        out = module.train(training)(x).flatten(1)[:, 0]
        if training:
            assert_share(out == out.min(), 0.3)
        else:
            assert_equal(out, np.ones(2000))
    assert getattr(module, "drop_prob" if name == "DropPath" else "p") == 0.3


def test_other_tensors_go_to_torch_with_one_warning():
    devices._warn_once.cache_clear()
    nested = torch.nested.nested_tensor([torch.ones(300, 8), torch.ones(200, 8)], layout=torch.jagged)
    with pytest.warns(UserWarning, match="nested tensor to torch") as caught:
        outs = [ours.Dropout(0.3)(nested) for _ in range(2)]
    assert len(caught) == 1
    assert_share(outs[0].values() == 0, 0.3)
    for x in (nested, torch.ones(4).to_sparse(), torch.ones(4, dtype=torch.complex64)):
        assert ours.dropout(x, 0.3, training=False).layout == x.layout
        with pytest.raises(TypeError, match=r"x must be a dense .* got a"):
            ours.dropout(x, 0.3, rng=1)
    with pytest.warns(UserWarning, match="complex64 to torch"):
        assert ours.drop_path(torch.ones(4, 2, dtype=torch.complex64), 0.3, True).is_complex()
