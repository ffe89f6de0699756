"""`patch` fuses what it recognises, and the model stays the unfused one in all but rounding, time and memory."""

import copy
import importlib
import pickle
from collections import Counter
from contextlib import nullcontext
from functools import partial, wraps
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import families
import maskless.torch as ours
from blocks import (
    AddsAProperty,
    AddsInPlace,
    Attends,
    Broadcasts,
    EditsAsAnArgument,
    EditsAView,
    EditsForTheNextTurn,
    EditsInAClosure,
    EditsInBetween,
    EditsTheInputOfRelu,
    EditsThroughData,
    Feeds,
    NormsChannelsLast,
    PostNorm,
    ReadsItInAClosure,
    ReadsItInTheNextTurn,
    ReadsTheDroppedAgain,
    Scaled,
    ViewsTheSum,
)
from families import PADDING, TOKENS, gradients, output, patched, step
from maskless.torch._fusion import products, steps
from measuring import saved_bytes
from support import DEVICE, assert_close, assert_equal

NORM, ADD, ACTIVATION, ATTENTION = "dropout_add_norm", "bias_dropout_add", "bias_act_dropout", "attention"


@pytest.fixture(autouse=True)
def _remember_small_tensors(monkeypatch):
    monkeypatch.setattr(steps, "_LEAST_REMEMBERED", 0)


def kernels(function, *arguments):
    """How often each of our operations runs forward."""
    with torch.profiler.profile() as profile:
        function(*arguments)
    names = [event.name.removeprefix("maskless::") for event in profile.events() if "maskless::" in event.name]
    return Counter(name.removeprefix("flash_") for name in names)


def both(model):
    unfused = copy.deepcopy(model)
    assert not ours.patch(unfused, fuse=False).fused
    return patched(model), unfused


def pre_norm():
    return nn.Transformer(16, 2, 1, 1, 32, families.RATE, "gelu", batch_first=True, norm_first=True)


def eager_t5():
    model = families.t5()
    for each in (model, model.encoder, model.decoder):
        each.config._attn_implementation = "eager"
    return model


def eager_llama():
    model = families.llama()
    model.set_attn_implementation("eager")
    return model


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (families.bert, {NORM: 4}),
        (families.lora, {NORM: 4, "dropout_linear": 6}),
        (families.bart, {NORM: 5, ACTIVATION: 2}),
        (families.whisper, {ADD: 3, ACTIVATION: 2}),  # the encoder adds tensors of two layouts
        (eager_t5, {ADD: 5, ACTIVATION: 2}),
        (families.mpnet, {NORM: 4, ATTENTION: 2}),
        (families.deberta, {NORM: 4}),
        (families.transformer, {NORM: 5, ACTIVATION: 2}),
        (pre_norm, {ADD: 5, ACTIVATION: 2}),
    ],
)
def test_fused_models_follow_unfused_ones(make, expected):
    fused, unfused = both(make().train())
    for parameter, other in zip(fused.parameters(), unfused.parameters(), strict=True):
        other.data = parameter.data = parameter + 0.3 * torch.randn_like(parameter)
    ran, ran_unfused = kernels(output, fused), kernels(output, unfused)
    assert ran - ran_unfused == expected
    assert ran.total() == ran_unfused.total()
    assert ours.patch(fused).fused

    def dtypes(model):
        found = []
        for layer in model.modules():
            if len(list(layer.children())) > 1:
                layer.register_forward_hook(lambda module, inputs, out: found.append(getattr(out, "dtype", None)))
        with torch.autocast("cpu", torch.bfloat16):
            return gradients(model), found

    (low, found), (other_low, other_found) = dtypes(fused), dtypes(unfused)
    assert found == other_found
    assert F.cosine_similarity(low, other_low, 0) > 0.95
    for actual, wanted in zip(step(fused.double()), step(unfused.double()), strict=True):
        assert_close(actual, wanted, "float32")  # some models compute their norms in float32
    assert kernels(output, pickle.loads(pickle.dumps(patched(make().train())))) == ran


@pytest.mark.parametrize(
    "make", [families.mpnet, families.deberta, families.transformer, families.t5, eager_t5, eager_llama, families.lora]
)
@pytest.mark.parametrize("autocast", [False, True])
def test_no_more_is_saved_than_without_dropout(make, autocast, monkeypatch):
    def saved(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return saved_bytes(lambda: output(model.train()), model.parameters())

    fused = saved(patched(make()))
    monkeypatch.setattr(families, "RATE", 0.0)
    assert fused <= 1.05 * saved(make())


def results(model):
    torch.manual_seed(1)
    model.zero_grad()
    x = torch.linspace(-9, 9, 96, device=next(model.parameters()).device).sin().view(2, 6, 8).requires_grad_()
    out = model(x)
    out.sin().sum().backward()
    found = out, x.grad, *(each.grad for each in model.parameters() if each.grad is not None)
    return torch.cat([each.flatten() for each in found])


def sequence():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.2))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (PostNorm, NORM),
        (Feeds, ACTIVATION),
        (ViewsTheSum, ADD),
        (lambda: Attends(bias=nn.Parameter(torch.randn(6, 6))), ATTENTION),
    ],
)
@pytest.mark.skipif(DEVICE == "other", reason="nothing is fused where there are no kernels")
def test_on_each_back_end(make, kernel):
    fused, unfused = both(make().to(DEVICE))
    assert (kernel in kernels(results, fused)) == (kernel != ATTENTION or DEVICE == "cpu")
    assert_close(results(fused), results(unfused))
    assert kernel in kernels(ours.keyed(fused, 1)(results), fused)
    assert_close(*(ours.keyed(each, 1)(results)(each) for each in (fused, unfused)))


@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (lambda: PostNorm(norm=nn.RMSNorm(8, 0.1)), NORM),
        (lambda: PostNorm(norm=nn.LayerNorm(8, 0.1, elementwise_affine=False)), NORM),
        (lambda: PostNorm(drop=ours.Dropout(0.3)), NORM),
        (AddsInPlace, NORM),
        (lambda: PostNorm(norm=Scaled(8)), ADD),
        (lambda: PostNorm(norm=nn.LayerNorm((6, 8))), ADD),
        (lambda: Feeds(act=nn.GELU("tanh")), ACTIVATION),
        (lambda: Feeds(act=F.silu), ACTIVATION),
        (lambda: Feeds(act=nn.ReLU(inplace=True)), ACTIVATION),
        (sequence, ACTIVATION),
        *((make, ACTIVATION) for make in (EditsThroughData, EditsAView, EditsInAClosure, EditsForTheNextTurn)),
        (lambda: NormsChannelsLast(norm=nn.RMSNorm(8, 0.1)), ADD),
        (Attends, ATTENTION),
        (lambda: PostNorm(drop=nn.Dropout(0.3, inplace=True)), None),
        (lambda: PostNorm(drop=nn.Dropout1d(0.3)), None),
        (lambda: Feeds(act=nn.LeakyReLU()), None),
        (lambda: Attends(dim=1), None),
        (lambda: Attends(bias=torch.eye(6, dtype=torch.bool)), None),
        *((make, None) for make in (ReadsTheDroppedAgain, ReadsItInTheNextTurn, ReadsItInAClosure)),
        *((make, None) for make in (EditsInBetween, EditsTheInputOfRelu, EditsAsAnArgument, Broadcasts, AddsAProperty)),
    ],
)
def test_only_the_same_computation_is_fused(make, kernel):
    fused, unfused = both(make())
    assert set(kernels(results, fused)) - {"dropout"} - {f"{kernel}_backward", "dropout_backward"} == {kernel} - {None}
    assert_close(results(fused), results(unfused))
    assert_equal(results(fused.eval()), results(unfused.eval()))


@pytest.mark.parametrize("name", ["drop", "norm", "act", "up", "down"])
@pytest.mark.parametrize("way", ["hook", "pre-hook", "backward hook", "global hook", "forward", "another module"])
def test_whatever_changes_a_part_later_is_followed(name, way):
    found = []
    for model in both(PostNorm() if name in ("drop", "norm") else Feeds()):
        results(model)
        part, handle = getattr(model, name), mock.Mock()
        if way == "hook":
            part.register_forward_hook(lambda module, inputs, out: out * 2)
        elif way == "pre-hook":
            part.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
        elif way == "backward hook":
            part.register_full_backward_hook(lambda module, dx, dy: (dx[0] * 2,))
        elif way == "global hook":
            handle = nn.modules.module.register_module_forward_hook(lambda module, inputs, out: out * 2)
        elif way == "forward":
            part.forward = torch.cos
        else:
            setattr(model, name, nn.Tanh())
        try:
            found.append(results(model))
        finally:
            handle.remove()
    assert_close(*found)


def test_a_block_method_that_is_replaced_later_is_followed():
    found = []
    for layer in both(nn.TransformerEncoderLayer(8, 2, 16, 0.3)):
        with mock.patch.object(nn.TransformerEncoderLayer, "_ff_block", lambda self, x: self.dropout2(x).cos()):
            found.append(results(layer))
        layer._sa_block = lambda x, *args, **kwargs: x.sin()
        found.append(results(layer))
    assert_close(torch.cat(found[:2]), torch.cat(found[2:]))


@pytest.mark.parametrize("hooked_run", ["first", "second"])
@pytest.mark.parametrize("make", [PostNorm, Feeds])
def test_a_hook_during_one_run_of_a_checkpoint(make, hooked_run):
    model, x = patched(make()), torch.randn(8, 8, requires_grad=True)
    torch.manual_seed(1)
    expected = torch.autograd.grad(model(x).sin().sum(), (x, *model.parameters()), allow_unused=True)
    torch.manual_seed(1)
    hooks = [part.register_forward_hook(lambda *args: None) for part in model.children() if hooked_run == "first"]
    loss = checkpoint(model, x, use_reentrant=False).sin().sum()
    for hook in hooks:
        hook.remove()
    if hooked_run == "second":
        model.drop.register_forward_hook(lambda *args: None)
    torch.testing.assert_close(torch.autograd.grad(loss, (x, *model.parameters()), allow_unused=True), expected)


def test_a_checkpoint_that_starts_after_a_dropout():
    found = []
    for model in both(nn.Sequential(*(sequence()[:3] for _ in range(3)))):
        model.forward = partial(checkpoint_sequential, model, 3, use_reentrant=False)
        found.append(results(model))
    assert_close(*found)


def test_a_dropout_with_no_product_after_it_keeps_nothing_alive():
    out = checkpoint(patched(sequence()[:3]), torch.randn(4, 8), use_reentrant=False)
    assert out not in products._SOURCES


def test_a_hook_that_is_added_between_steps_of_nested_checkpoints():
    found = []
    for model in both(PostNorm()):
        inner = partial(checkpoint, model.forward, use_reentrant=False)
        inner(torch.randn(4, 8))
        model.drop.register_forward_hook(lambda module, inputs, out: out * 2)
        model.forward = partial(checkpoint, inner, use_reentrant=True)
        found.append(results(model))
    assert_close(*found)


@pytest.mark.parametrize("hooked_pass", [0, 1])
@pytest.mark.parametrize("make", [Attends, Feeds, PostNorm])
def test_checkpoints_with_and_without_a_hook_in_one_backward_pass(make, hooked_pass):
    found = []
    for model in both(make()):
        torch.manual_seed(1)
        x, total = torch.randn(3, 8, 8, requires_grad=True), 0
        for number in range(2):
            with model.drop.register_forward_hook(lambda *args: None) if number == hooked_pass else nullcontext():
                total = total + checkpoint(model, x, use_reentrant=False).sin().sum()
        found += torch.autograd.grad(total, x)
    assert_close(*found)


@pytest.mark.parametrize("name", ["_ff_block", "_sa_block"])
def test_a_wrapper_that_is_put_around_a_block_method_later_gets_a_tensor(name):
    found, own = [], getattr(nn.TransformerEncoderLayer, name)
    for layer in both(nn.TransformerEncoderLayer(8, 2, 16, 0.3)):
        for wrap in (wraps(own), lambda function: function):
            with mock.patch.object(nn.TransformerEncoderLayer, name, wrap(lambda *a, **k: own(*a, **k).cos())):
                found.append(results(layer))
    assert_close(torch.cat(found[:2]), torch.cat(found[2:]))


def test_attention_weights_that_are_asked_for_are_in_the_graph():
    found = []
    for model in both(families.mpnet().train()):
        torch.manual_seed(1)
        out = model(TOKENS, PADDING, output_attentions=True)
        found.append(torch.stack([*out.attentions, *torch.autograd.grad(out.logits.sin().sum(), out.attentions)]))
    assert_close(*found)


@pytest.mark.parametrize("make", [Feeds, lambda: Attends(dim=2)])
def test_second_derivatives_through_a_product(make):
    model = patched(make().double())

    def function(x):
        torch.manual_seed(1)
        return model(x)

    assert torch.autograd.gradgradcheck(function, torch.randn(1, 3, 8, dtype=torch.float64, requires_grad=True))


@pytest.mark.parametrize("make", [PostNorm, AddsInPlace, Feeds, Attends, sequence])
def test_compiled_code_is_fused_too(make):
    torch.compiler.reset()
    model = patched(make())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(results(compiled), results(model))
    assert kernels(results, compiled).keys() & {NORM, ACTIVATION, ATTENTION}


def test_source_that_has_changed_since_is_not_used(tmp_path, monkeypatch):
    text = "from blocks import Block\nclass Own(Block):\n  def forward(self, x):\n    return x + self.drop({})"
    (tmp_path / "edited_later.py").write_text(text.format("x * 2"))
    monkeypatch.syspath_prepend(tmp_path)
    model = importlib.import_module("edited_later").Own()
    (tmp_path / "edited_later.py").write_text(text.format("x * 3"))
    fused, unfused = both(model)
    assert not ours.patch(fused).fused
    assert_equal(results(fused), results(unfused))


def test_patching_again_changes_the_choice():
    model = patched(PostNorm())
    assert "Fused:\n  1 x dropout, add and norm" in str(ours.patch(model))
    ours.patch(model, fuse=False)
    assert type(model) is PostNorm
    with pytest.raises(TypeError, match="fuse must be True or False, got 'no'"):
        ours.patch(model, fuse="no")


def test_training_follows_the_unfused_model():
    losses = []
    for model in both(families.bert().train()):
        torch.manual_seed(1)
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(50):
            losses.append(model(TOKENS, PADDING, labels=TOKENS).loss)
            optimiser.zero_grad()
            losses[-1].backward()
            optimiser.step()
    fused, unfused = torch.stack(losses).view(2, -1)
    torch.testing.assert_close(fused, unfused, rtol=1e-3, atol=0)
    assert fused[-1] < 0.7 * fused[0]
