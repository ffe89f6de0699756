"""However a pass is computed again, it finds the masks of the first run."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import maskless.torch as ours
from families import lora, patched, who_draws
from support import assert_close


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x, ctx.state = function, x.detach().requires_grad_(), torch.get_rng_state()
        return function(x)

    @staticmethod
    def backward(ctx, dy):
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.set_rng_state(ctx.state)
            ctx.function(ctx.x).backward(dy)
        return None, ctx.x.grad


def hooks_checkpoint(function, x):
    """Saves places in a list, and fills the list by running `function` again."""
    state, count, recomputed = torch.get_rng_state(), [], []

    def unpack(place):
        if not recomputed:
            keep = torch.autograd.graph.saved_tensors_hooks(lambda saved: recomputed.append(saved.detach()), id)
            with torch.random.fork_rng([]), torch.enable_grad(), keep:
                torch.set_rng_state(state)
                function(x)
        return recomputed[place]

    with torch.autograd.graph.saved_tensors_hooks(lambda saved: count.append(None) or len(count) - 1, unpack):
        return function(x)


def selective_checkpoint(function, x):
    def policy(context, op, *args, **kwargs):
        keeps = op in (torch.ops.aten._to_copy.default, torch.ops.aten.mm.default)
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    return checkpoint(function, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(policy))


def plainly(function, x):
    return function(x)


CHECKPOINTS = {
    "plain": plainly,
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
    "torch's hooks": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "own function": OwnCheckpoint.apply,
    "own hooks": hooks_checkpoint,
}


def helper(x):
    return F.dropout(x, 0.3).sin()


compiled_helper = torch.compile(helper, backend="aot_eager")


class Nested(nn.Module):
    """Its dropout calls are in methods and lambdas, so a recomputation passes through no module."""

    def __init__(self, outer, inner):
        super().__init__()
        self.weight, self.outer, self.inner = nn.Parameter(torch.linspace(1, 2, 16)), outer, inner

    def forward(self, x):
        return self.outer(lambda x: F.dropout(self.inner(self.block, x), 0.3).sin(), x)

    def block(self, x):
        h = helper(torch.dropout(x * self.weight, 0.3, True))
        return F.scaled_dot_product_attention(h, h, h, dropout_p=0.3).sin()


class CallsCompiled(Nested):
    def block(self, x):
        return compiled_helper(F.dropout(x * self.weight, 0.3))


def results(model, run=plainly, around_forward=contextlib.nullcontext):
    torch.manual_seed(1)
    model.zero_grad()
    x = torch.linspace(-9, 9, 384).sin().view(2, 12, 16).requires_grad_()
    with around_forward():
        out = run(model, x)
    out.sin().sum().backward()
    found = out, x.grad, *(each.grad for each in model.parameters() if each.grad is not None), torch.rand(1)
    return torch.cat([each.flatten() for each in found])


@pytest.mark.parametrize("outer", CHECKPOINTS)
@pytest.mark.parametrize("inner", CHECKPOINTS)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpointed_methods(outer, inner):
    model = patched(Nested(CHECKPOINTS[outer], CHECKPOINTS[inner]))
    assert_close(results(model), results(patched(Nested(plainly, plainly))))
    assert who_draws(results, model) == (4, 0)


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_method_that_calls_a_compiled_helper(kind):
    expected = results(patched(CallsCompiled(plainly, plainly)))
    assert_close(results(patched(CallsCompiled(plainly, CHECKPOINTS[kind]))), expected)


@contextlib.contextmanager
def default_device():
    torch.set_default_device("cpu")
    try:
        yield
    finally:
        torch.set_default_device(None)


@contextlib.contextmanager
def wrapped_functions():
    """As profilers do, for the forward pass only."""

    def wrap(function):
        return lambda *args, **kwargs: function(*args, **kwargs)

    with mock.patch.multiple(
        F, **{name: wrap(getattr(F, name)) for name in ("dropout", "scaled_dot_product_attention")}
    ):
        yield


AROUND = {
    "default device": default_device,
    "flop counter": lambda: FlopCounterMode(display=False),
    "profiler": torch.profiler.profile,
    "wrappers": wrapped_functions,
}


@pytest.mark.parametrize("kind", [*CHECKPOINTS.values(), selective_checkpoint], ids=[*CHECKPOINTS, "selective"])
@pytest.mark.parametrize("around", AROUND)
def test_what_is_on_in_only_one_of_the_runs_changes_no_mask(kind, around):
    layer = patched(nn.TransformerEncoderLayer(16, 2, 32, 0.3, batch_first=True))
    assert_close(results(layer, kind, AROUND[around]), results(layer))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_default_device_that_stays_on(kind):
    layer = patched(nn.TransformerEncoderLayer(16, 2, 32, 0.3, batch_first=True))
    expected = results(layer)
    with default_device():
        assert_close(results(layer, CHECKPOINTS[kind]), expected)


@pytest.mark.parametrize("kind", [*CHECKPOINTS.values(), selective_checkpoint], ids=[*CHECKPOINTS, "selective"])
@pytest.mark.parametrize("around", ["default device", "flop counter", "profiler"])
def test_checkpointed_adapters(kind, around):
    layer = patched(lora().train()).base_model.model.bert.encoder.layer[0]
    assert_close(results(layer, kind, AROUND[around]), results(layer))


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("kind", ["reentrant", "torch's hooks"])
def test_adapters_of_which_only_one_run_is_wrapped(kind, fuse):
    model = lora().train()
    ours.patch(model, fuse=fuse)
    layer = model.base_model.model.bert.encoder.layer[0]
    assert_close(results(layer, CHECKPOINTS[kind], wrapped_functions), results(layer))


def test_adapters_with_and_without_a_hook_in_one_backward_pass():
    layer = patched(lora().train()).base_model.model.bert.encoder.layer[0].attention.self.query

    def twice(run):
        def function(layer, x):
            with layer.lora_A.default.register_forward_hook(lambda *args: None):
                hooked = run(layer, x)
            return hooked + run(layer, x)

        return results(layer, function)

    assert_close(twice(CHECKPOINTS["torch's hooks"]), twice(plainly))
    with pytest.raises(RuntimeError, match=r"checkpoint that is not torch's.*fuse=False"):
        twice(hooks_checkpoint)


def test_compiling_across_a_graph_break():
    torch.compiler.reset()
    model = patched(
        Nested(lambda function, x: torch._dynamo.graph_break() or function(x), CHECKPOINTS["torch's hooks"])
    )
    expected = results(copy.deepcopy(model))
    assert_close(results(torch.compile(model, backend="aot_eager")), expected)
