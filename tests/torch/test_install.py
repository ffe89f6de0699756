"""`install`: every eager dropout in the process."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskless.torch as ours
from families import FAMILIES, bart, gradients, step, who_draws
from support import assert_close, assert_equal, assert_independent, run_python

X = torch.linspace(1, 2, 480).view(4, 6, 4, 5)


@pytest.fixture(autouse=True)
def _installed():
    ours.install()
    yield
    ours.uninstall()


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


@pytest.mark.parametrize(
    "name", ["dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"]
)
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_torchs_functions_give_our_masks(name, inplace, mode):
    def run(module):
        leaf = (X[0] if name == "dropout1d" else X).clone().requires_grad_(torch.is_grad_enabled())
        x = leaf * 1
        out = seeded(getattr(module, name), x, 0.3, True, inplace)
        return torch.stack([out, x, *(torch.autograd.grad(out, leaf, out) if out.requires_grad else ())])

    with mode():
        assert_equal(run(F), run(ours))


def test_uninstall_gives_torchs_masks_back():
    ours.install()
    installed = seeded(F.dropout, X, 0.3)
    for _ in range(2):
        ours.uninstall()
        assert who_draws(F.dropout, X, 0.3) == (0, 1)
    assert_independent(installed, seeded(F.dropout, X, 0.3), 0.3)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(layer):
    model, x = layer(5, 5, 3, dropout=0.3).double(), X[0].double().requires_grad_()
    assert who_draws(model, x) == (2, 0)
    assert torch.autograd.gradcheck(lambda x: seeded(model, x)[0], x, fast_mode=True)
    assert who_draws(model.float(), X[0]) == (2, 0)


@pytest.mark.parametrize("make", [each for each in FAMILIES if getattr(each, "__name__", "swin") != "swin"])
def test_a_model_gets_the_masks_that_patch_gives(make):
    model = make().train()
    installed = step(model)
    ours.patch(model)
    both = step(model)
    ours.uninstall()
    for results in (installed, both):
        for actual, expected in zip(results, step(model), strict=True):
            assert_close(actual, expected)


def test_other_threads():
    found = []
    thread = threading.Thread(target=lambda: found.append(who_draws(F.dropout, X, 0.3)))
    thread.start()
    thread.join()
    assert found == [(1, 0)]


@pytest.mark.filterwarnings("ignore:maskless leaves")
def test_unusual_calls_stay_torchs():
    assert F.dropout(X, 0.3, False) is X
    assert who_draws(F.dropout, X.to(torch.complex64), 0.0) == (0, 0)
    assert F.dropout(X.to("meta"), 0.3).shape == X.shape
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        torch.dropout(X, 1.5, True)
    with pytest.raises(RuntimeError, match="at least 2 dimensions"):
        torch.feature_dropout(X.flatten(), 0.3, True)
    assert_close(F.scaled_dot_product_attention(X, X, X), (X @ X.mT / 5**0.5).softmax(-1) @ X)


def test_compiled_code_has_its_gradients_before_during_and_after():
    code = """
        import torch, torch.nn.functional as F, maskless.torch as ours
        for change in (ours.install, ours.uninstall) * 2:
            change()
            torch.compiler.reset()
            x, heads = torch.ones(64, requires_grad=True), torch.ones(1, 2, 3, 4, requires_grad=True)
            both = lambda x, h: (F.dropout(x, 0.3), F.scaled_dot_product_attention(h, h, h, dropout_p=0.3))
            out, attended = torch.compile(both, backend="aot_eager")(x, heads)
            print(out.grad_fn and attended.grad_fn and torch.equal(torch.autograd.grad(out.sum(), x)[0], out))
    """
    assert run_python(code).split() == ["True"] * 4


def test_compiled_code_gives_a_warning():
    code = """
        import warnings, torch, maskless.torch
        maskless.torch.install()
        for rate in (0.0, 0.3):
            with warnings.catch_warnings(record=True) as caught:
                torch.compile(torch.nn.Dropout(rate), backend="aot_eager")(torch.ones(3))
            print(any("leaves dropout in compiled" in str(each.message) for each in caught))
    """
    assert run_python(code).split() == ["False", "True"]


@pytest.mark.filterwarnings("ignore:maskless.torch.install")
def test_transforms_and_tracers_differentiate_their_own_mask():
    def drop(x):
        return F.dropout(x, 0.3)

    torch.compiler.reset()
    x = torch.ones(4, 100, requires_grad=True)
    exported = torch.export.export(nn.Dropout(0.3), (x,)).run_decompositions()
    assert "ops.maskless" not in exported.graph_module.code
    for function in (torch.compile(drop, backend="aot_eager"), torch.vmap(drop, randomness="different")):
        out = function(x)
        assert_close(torch.autograd.grad(out.sum(), x)[0], out)
        assert_independent(out, function(x), 0.3)
    assert_close(*torch.func.jvp(drop, (x.detach(),), (x.detach(),)))
    with torch.autograd.forward_ad.dual_level():
        assert_close(*torch.autograd.forward_ad.unpack_dual(drop(torch.autograd.forward_ad.make_dual(x, x))))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints(reentrant):
    model = bart().train()
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(model), expected)


def test_a_change_before_the_recomputation_does_not_reach_a_patched_model():
    def output_and_gradient(function, reentrant):
        x = torch.ones(1000, requires_grad=True)
        ours.install()
        out = checkpoint(lambda x: function(x).sqrt().square(), x, use_reentrant=reentrant)
        ours.uninstall()
        out.backward(torch.ones_like(out))
        return out, x.grad.nan_to_num()

    patched = nn.Dropout(0.3)
    ours.patch(patched)
    for reentrant in (True, False):
        assert_close(*output_and_gradient(patched, reentrant))


@pytest.mark.parametrize("change", [ours.install, ours.uninstall])
def test_no_change_during_backward(change):
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda gradient: change())
    with pytest.raises(RuntimeError, match="during backward"):
        x.sum().backward()


def squared_dropout(x):
    return torch.dropout(x, 0.5, True).square()


def offloaded(x):
    with torch.autograd.graph.save_on_cpu():
        dropped = torch.dropout(x, 0.5, True)
    return dropped.square()


def nested(x):
    return checkpoint(torch.square, checkpoint(torch.dropout, x, 0.5, True, use_reentrant=False), use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("function", [squared_dropout, offloaded, nested])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("change", [ours.install, ours.uninstall])
def test_a_checkpoint_refuses_a_change_between_its_two_runs(change, reentrant, function):
    def dropped():
        x = torch.ones(5000, requires_grad=True)
        return x, checkpoint(function, x, use_reentrant=reentrant)

    (ours.install if change is ours.uninstall else ours.uninstall)()
    _, y = dropped()
    change()
    with pytest.raises(RuntimeError, match="Call install before the forward pass and uninstall after backward"):
        y.sum().backward()
    x, y = dropped()
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)
