"""Small tensors and evaluation take shorter ways to the same masks. On a GPU, small calls with no key are torch's."""

import builtins
import contextlib
import copy
import pickle
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import families
import maskless.torch as ours
from families import patched
from maskless.torch._keyed import sites
from maskless.torch._runtime import ambient, devices, keys
from support import assert_close, assert_equal

IDS = [40, 7, 9, 3]


def operations(function, *arguments):
    with torch.profiler.profile() as profile:
        function(*arguments)
    return {event.name.removeprefix("maskless::") for event in profile.events() if "maskless::" in event.name}


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.3))


def test_only_a_large_tensor_is_fused():
    model = patched(mlp())
    assert operations(model, torch.ones(63, 64)) == {"dropout"}
    assert operations(model, torch.ones(64, 64)) == {"bias_act_dropout"}


@pytest.mark.parametrize("is_keyed", [False, True])
@pytest.mark.parametrize("family", [families.bert, families.lora, families.t5, families.mpnet, families.transformer])
def test_a_small_step_is_the_fused_one(family, is_keyed, monkeypatch):
    def step():
        with ours.keyed(model, 1, IDS) if is_keyed else contextlib.nullcontext():
            return families.step(model)

    model = patched(family().train())
    small, unfused = step(), operations(step)
    monkeypatch.setattr(devices, "LEAST_FUSED", 0)
    assert operations(step) != unfused
    for found, expected in zip(small, step(), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("p", [0.3, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_saved_factors_give_the_kernels_bits(dtype, p):
    def bits(drop):
        torch.manual_seed(1)
        out = drop(x)
        return [y.detach().view(torch.uint8) for y in (out, *torch.autograd.grad(out, x, x.detach().flip(0)))], out

    x = torch.randn(8, 50, dtype=dtype)
    x[:4] = torch.tensor([[torch.inf], [-torch.inf], [-0.0], [torch.finfo(dtype).tiny / 4]], dtype=dtype)
    x.requires_grad_()
    (found, out), (expected, _) = bits(patched(nn.Dropout(p))), bits(lambda x: ours.dropout(x, p))
    assert (out.grad_fn.name() == "MulBackward0") == (dtype is not torch.bfloat16)
    assert all(map(torch.equal, found, expected))


def test_a_repeated_backward_starts_a_biass_gradient_from_zero():
    x, bias = torch.randn(2, 2, 5, 8), torch.randn(2, 5, 5, requires_grad=True)
    outputs = [ours.scaled_dot_product_attention(x, x, x, bias, 0.3, rng=1) for _ in range(4)]
    first, *later = [torch.autograd.grad(out, bias, x)[0].clone() for out in outputs]
    assert first.any()
    for gradient in later:
        assert_equal(gradient, first)


def our_files_in(function, *arguments):
    files = set()
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return {file.name for file in files if Path(ours.__file__).parent in file.parents}


def test_in_evaluation_a_module_runs_its_own_code():
    model = patched(mlp()).eval()
    assert our_files_in(model, torch.ones(64, 64)) == {"live.py", "classes.py", "rebinding.py"}
    assert any(
        node.target is torch.ops.aten.dropout.default
        for node in torch.export.export(model, (torch.ones(64),)).graph.nodes
    )
    model[2].train()
    assert operations(model, torch.ones(64, 64)) == {"dropout"}


class AlwaysOn(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.3) + x


def test_a_call_that_is_on_in_any_mode_stays_ours():
    model, x = patched(AlwaysOn()), torch.ones(4, 1024)
    run = ours.keyed(model, 1, IDS)(model)
    expected = run(x)
    model.eval()
    assert_equal(run(x), expected)


def test_a_known_class_is_not_read_again():
    def use(model):
        families.output(pickle.loads(pickle.dumps(copy.deepcopy(patched(model)))))
        with ours.monte_carlo(model):
            families.output(model)

    use(families.bert())
    fresh = families.bert()
    with mock.patch.object(builtins, "compile", side_effect=compile) as compiling:
        use(fresh)
    assert not compiling.called


@pytest.fixture
def on_a_fake_gpu(monkeypatch):
    monkeypatch.setattr(devices, "_gpu_trouble", lambda index: "")
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    return mode, lambda *shape: torch.empty(shape, device="cuda")


@pytest.mark.parametrize("make", [nn.Dropout, AlwaysOn])
def test_a_small_call_on_a_gpu_stays_torchs(make, on_a_fake_gpu):
    (mode, empty), model = on_a_fake_gpu, patched(make())
    with mode, mock.patch("torch.nn.functional._VF") as torchs:
        torchs.dropout.side_effect = lambda x, *_: x
        model(empty(2**20))
        ambient.run_with("is_trial", True, model, empty(8))
        assert not torchs.dropout.called
        model(empty(2**20 - 1))
        assert torchs.dropout.called


def test_compiled_code_gets_a_sites_key_on_the_cpu(on_a_fake_gpu):
    """A compiled checkpoint restores only the generator of that tensor's device, and the cursor is in the CPU's."""
    with on_a_fake_gpu[0]:
        key = torch.ops.maskless.site_key(torch.tensor(0), torch.device("cuda"), 0, [0], [4, 8], [], 0, False, 0)
    assert key.is_cpu


def test_what_a_captured_graph_could_not_replay_is_refused(on_a_fake_gpu, monkeypatch):
    (mode, empty), model = on_a_fake_gpu, patched(nn.Dropout())
    for module in (keys, sites):
        monkeypatch.setattr(module, "is_capturing", lambda: True)
    with mode, pytest.raises(RuntimeError, match="samples must be a tensor on cuda:0 while a CUDA graph"):
        ours.dropout(empty(4, 8), rng=1, samples=IDS)
    with pytest.raises(RuntimeError, match="CUDA graph must not be captured"), ours.keyed(model, 1):
        model(torch.empty(4, 8, device="meta"))


def test_only_the_gpus_in_use_are_read(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(devices, "has_context", lambda index: index == 5)
    with mock.patch.multiple(torch.cuda, is_initialized=lambda: True, device_count=lambda: 8):
        assert devices.accelerators() == [torch.device("cuda", 5)]
