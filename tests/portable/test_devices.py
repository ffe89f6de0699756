"""Patched models on a device that is not the CPU, whether our kernels serve it or the portable back end does."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import maskless.torch as ours
from maskless import _reference as reference
from maskless.torch._runtime import devices, keys
from measuring import saved_bytes
from support import DEVICE, PORTABLE, assert_close, assert_equal, leaves, normal, tensor

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(DEVICE == "cpu", reason="needs another device")]
on_the_other_device = pytest.mark.skipif(DEVICE != "other", reason="needs the device of other_device.py")
on_a_gpu = pytest.mark.skipif(PORTABLE, reason="needs a GPU")
IDS = [40, 7, 2**62]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.drop, self.norm = nn.Linear(16, 16), nn.Dropout(0.3), nn.LayerNorm(16)
        self.channels, self.path = nn.Dropout1d(0.2), ours.DropPath(0.4)

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (2, 8)).transpose(1, 2)
        attended = nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2 * self.training)
        x = self.norm(self.drop(attended.transpose(1, 2).flatten(2)) + x)
        return x + self.path(self.channels(x.sin()))


def patched_layers():
    ours.patch(model := nn.Sequential(Layer(), Layer()))
    return model


def step(model, key, ids, run=lambda model, x: model(x)):
    x = torch.from_numpy(normal((3, 5, 16))).to(next(model.parameters()).device).requires_grad_()
    with ours.keyed(model, key, ids):
        out = run(model, x)
    out.sin().sum().backward()
    return torch.cat([out.detach().cpu(), x.grad.cpu()])


RUNS = {
    "plain": lambda model, x: model(x),
    "checkpointed": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "compiled": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x),
}


@pytest.mark.parametrize("ids", [None, IDS], ids=["no ids", "ids"])
@pytest.mark.parametrize("run", RUNS)
def test_a_keyed_model_gives_the_cpus_result(run, ids):
    torch.compiler.reset()
    on_the_cpu = patched_layers()
    model = copy.deepcopy(on_the_cpu).to(DEVICE)
    for key in (1, 2, 3):  # The first block is watched, and takes another way down.
        assert_close(step(model, key, ids, RUNS[run]), step(on_the_cpu, key, ids))


def test_monte_carlo_with_a_key_gives_the_cpus_result():
    on_the_cpu = patched_layers().eval()
    model = copy.deepcopy(on_the_cpu).to(DEVICE)
    with ours.monte_carlo(model), ours.monte_carlo(on_the_cpu):
        assert_close(step(model, 1, IDS), step(on_the_cpu, 1, IDS))
        assert not step(model, 1, IDS).equal(step(model, 2, IDS))


def test_a_keyed_model_saves_no_mask():
    ours.patch(model := nn.Sequential(nn.Dropout(0.3), nn.Dropout(0.3)))
    with ours.keyed(model, 1, IDS):
        assert saved_bytes(partial(model, *leaves((3, 1000)))) <= 2 * len(IDS) * 24


@on_the_other_device
def test_a_patched_call_without_a_key_stays_with_torch():
    ours.patch(model := nn.Dropout(0.3))
    devices._warn_once.cache_clear()
    x = tensor(normal(100))
    with pytest.warns(ours.MasklessWarning, match="leaves dropout on a tensor on other to torch") as caught:
        found = [(torch.manual_seed(1), run(x))[1] for run in (model, model, nn.Dropout(0.3))]
    assert len(caught) == 1
    assert_equal(found[0], found[2])


@on_the_other_device
@pytest.mark.parametrize(("shared_axes", "size"), [((), 1000), ((1,), 10)])
def test_only_packed_bits_are_sent(shared_axes, size):
    from other_device import sent_bytes

    x = torch.ones(80, 100, device=DEVICE)
    sent_bytes.clear()
    out = ours.dropout(x, 0.3, rng=1, shared_axes=shared_axes)
    assert sent_bytes == [16, size]
    assert_equal(out != 0, reference.keep_mask(x.shape, 0.3, 1, shared_axes=shared_axes))


@on_a_gpu
@pytest.mark.parametrize("ids", [None, IDS], ids=["no ids", "ids"])
def test_a_keyed_pass_copies_its_ids_once_and_never_waits(ids):
    model, (x,) = patched_layers().to(DEVICE), leaves((3, 5, 16))
    step(model, 0, ids)
    for mode in (torch.enable_grad(), FlopCounterMode(display=False)):
        torch.cuda.set_sync_debug_mode("error")
        try:
            with mock.patch.object(keys, "key_table", wraps=keys.key_table) as tables, mode, ours.keyed(model, 1, ids):
                model(x).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert tables.call_count == (ids is not None)


@on_a_gpu
def test_keyed_attention_saves_its_inputs_as_they_are():
    class Attends(nn.Module):
        def forward(self, *inputs):
            return nn.functional.scaled_dot_product_attention(*inputs, dropout_p=0.2)

    ours.patch(model := Attends())
    inputs = [each.transpose(1, 2) for each in leaves(*[(3, 20, 2, 16)] * 3)]
    for _ in range(2):
        with ours.keyed(model, 1):
            saved = saved_bytes(partial(model, *inputs), excluding=inputs)
    assert saved == 3 * 2 * 20 * 8


@on_a_gpu
def test_second_derivatives_of_a_keyed_pass():
    def curvature(device):
        ours.patch(model := nn.Dropout(0.3))
        x = torch.ones(3, 40, device=device, requires_grad=True)
        for _ in range(2):
            with ours.keyed(model, 1, IDS):
                (slope,) = torch.autograd.grad(model(x).pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)[0]

    assert_close(curvature(DEVICE), curvature("cpu"))
