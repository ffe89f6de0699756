"""`keyed` and skipping with two GPUs, each of which has its own generator and its own thread for backward."""

import contextlib
import threading
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskless.torch as ours
from maskless.torch._runtime import devices
from support import DEVICE, assert_close, assert_equal

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(DEVICE == "cpu" or torch.cuda.device_count() < 2, reason="needs two GPUs"),
]
IDS = [40, 7, 9, 3]


def patched(model):
    ours.patch(model)
    return model


class MasksByHand(nn.Module):
    name = ""

    def forward(self, x):
        return x * (getattr(torch, self.name)(x) > 0.3) if self.name else x


def test_a_mask_on_a_device_that_is_not_the_current_one():
    model, x = patched(nn.Sequential(nn.Dropout(0.3), MasksByHand())), torch.ones(4, 64, device="cuda:1")
    run = ours.keyed(model, 1, IDS)(model)
    run(x)
    model[1].name = "rand_like"
    with pytest.warns(ours.MasklessWarning, match="next block is watched"):
        run(x)
    with pytest.raises(RuntimeError, match=r"dropout in 1 \(MasksByHand\)"):
        run(x)


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.meet = nn.Dropout(0.3), lambda: None

    def forward(self, x):
        for _ in range(2):
            self.meet()
            x = self.drop(x.cos()).sin()
        return x


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("blocks", [1, 2])
def test_two_checkpointed_towers(blocks, is_shared, reentrant):
    def gradients(run, meet):
        towers = patched(nn.ModuleList([Tower()] * 2 if is_shared else [Tower(), Tower()]))
        inputs, total = [torch.ones(4, 64, device=f"cuda:{each}", requires_grad=True) for each in range(2)], []
        with ours.keyed(towers, 1, IDS) if blocks == 1 else contextlib.nullcontext():
            for number, (tower, x) in enumerate(zip(towers, inputs, strict=True)):
                with ours.keyed(towers, number, IDS) if blocks == 2 else contextlib.nullcontext():
                    total.append(run(tower, run(tower, x)).sum())
        for tower in towers:
            tower.meet = meet
        torch.autograd.backward(total)
        for tower in towers:
            tower.meet = lambda: None
        assert not towers[0](inputs[0]).equal(towers[0](inputs[0]))
        return torch.cat([each.grad.cpu() for each in inputs])

    # Both recomputations have restored the CPU's generator before either draws.
    meet = partial(threading.Barrier(2).wait, 60)
    assert_close(gradients(partial(checkpoint, use_reentrant=reentrant), meet), gradients(lambda f, x: f(x), None))
    assert torch.initial_seed() == 0


def skipping_towers(branch, reentrant):
    """Returns the outputs and their gradients. Both recomputations restore the CPU's generator before either draws."""
    barrier, is_recomputing = threading.Barrier(2), False

    def tower(x):
        if is_recomputing:
            barrier.wait(60)
        out = branch(x)
        if not is_recomputing:
            torch.rand(())  # Otherwise the two threads could get the right masks by luck.
        return out

    inputs = [torch.ones(32, 4, device=f"cuda:{each}", requires_grad=True) for each in range(2)]
    outs = [checkpoint(tower, x, use_reentrant=reentrant) for x in inputs]
    is_recomputing = True
    torch.autograd.backward([out.sum() for out in outs])
    return torch.cat([out.cpu() for out in outs]), torch.cat([x.grad.cpu() for x in inputs])


def squared_branch(x, rng=None):
    return ours.drop_branch(torch.square, x, p=0.5, rng=rng)


@pytest.mark.parametrize("reentrant", [False, True])
def test_two_checkpointed_towers_that_skip(reentrant):
    outs, gradients = skipping_towers(squared_branch, reentrant)
    assert set(outs.flatten().tolist()) == {1, 3}
    assert_equal(gradients, 2 * outs - 1)


def test_two_compiled_towers_that_skip_need_a_key():
    compiled = torch.compile(squared_branch, backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="give drop_branch a key"):
        skipping_towers(compiled, True)
    outs, gradients = skipping_towers(partial(compiled, rng=1), True)
    assert_equal(gradients, 2 * outs - 1)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("outer", ["none", "around backward", "around both"])
def test_a_block_inside_a_checkpoint(outer, reentrant):
    first, second = patched(nn.Dropout(0.5)), patched(nn.Dropout(0.5))
    x = torch.ones(4, 64, device="cuda:1", requires_grad=True)

    def function(x):
        with ours.keyed(first, 1, IDS):
            return first(x) * x

    with ours.keyed(second, 2) if outer == "around both" else contextlib.nullcontext():
        out = checkpoint(function, x, use_reentrant=reentrant)
        with ours.keyed(second, 2) if outer == "around backward" else contextlib.nullcontext():
            out.sum().backward()
    assert_equal(x.grad, 2 * out)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_inside_a_checkpoint_after_a_step_with_the_same_seed(reentrant):
    drop, x = patched(nn.Dropout(0.5)), torch.ones(4, 64, device="cuda:1", requires_grad=True)
    with ours.keyed(drop, 1, IDS):
        checkpoint(lambda x: drop(x) * x, x, use_reentrant=reentrant).sum().backward()

    def function(x):
        with ours.keyed(drop, 2, IDS):
            return drop(x) * x

    torch.manual_seed(0)
    x.grad = None
    out = checkpoint(function, x, use_reentrant=reentrant)
    out.sum().backward()
    assert_equal(x.grad, 2 * out)


def test_plain_nested_checkpoints_after_keyed_steps():
    """A device's thread numbers the inner checkpoint's nodes, from 0."""
    tower, x = patched(Tower()), torch.ones(4, 64, device="cuda:1", requires_grad=True)
    inner = partial(checkpoint, tower, use_reentrant=False)

    def gradient(run):
        torch.manual_seed(1)
        x.grad = None
        run(x).sum().backward()
        return x.grad

    for _ in range(5):
        gradient(ours.keyed(tower, 1, IDS)(inner))
    assert_close(gradient(partial(checkpoint, inner, use_reentrant=True)), gradient(tower))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_does_not_restore_the_generators_raises(reentrant):
    tower, x = patched(Tower()), torch.ones(4, 64, device="cuda:1", requires_grad=True)
    with ours.keyed(tower, 1, IDS):
        out = checkpoint(tower, x, use_reentrant=reentrant, preserve_rng_state=False)
    with pytest.raises(RuntimeError, match="is being recomputed"):
        out.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_seeding_makes_no_pass_take_anothers_masks(reentrant):
    tower, x = patched(Tower()), torch.ones(4, 64, device="cuda:1", requires_grad=True)

    def gradients(run):
        found = []
        for keys in ([1, 2], [None], [3]):
            x.grad, total = None, 0
            for key in keys:
                torch.manual_seed(1)
                with ours.keyed(tower, key, IDS) if key else contextlib.nullcontext():
                    total = total + run(x).sum()
            total.backward()
            found.append(x.grad)
        return torch.cat(found)

    inner = partial(checkpoint, tower, use_reentrant=False)
    for function in (tower, inner):
        assert_close(gradients(partial(checkpoint, function, use_reentrant=reentrant)), gradients(tower))


def test_a_gpu_that_comes_into_use_inside_a_block_is_refused_until_it_has_a_tensor():
    tower, used = patched(Tower()), {0}

    def step():
        with ours.keyed(tower, 1, IDS):
            inputs = [torch.ones(4, 64, device=f"cuda:{each}", requires_grad=True) for each in range(2)]
            outs = [checkpoint(tower, x, use_reentrant=False) for x in inputs]
        torch.autograd.backward([out.sum() for out in outs])
        return outs[1], inputs[1].grad

    with mock.patch.object(devices, "has_context", used.__contains__):  # No test can take a context away.
        with pytest.raises(RuntimeError, match="need cuda:1 in use already"):
            step()
        used.add(1)
        out, gradient = step()
    assert gradient.any()
    assert not gradient[out == 0].any()
