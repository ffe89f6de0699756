"""Every kernel through Triton's own binder, compiler and C launcher, down to a stub of the CUDA driver."""

import json
import sys

import pytest
import torch

import maskless.torch as ours
from gpu_calls import FUSED, by_sample, other_attention, other_options, other_paths
from support import ROOT, run_python

pytestmark = pytest.mark.heavy


def launch_everything(folder):
    from maskless._gpu.runtime import launch
    from stub_driver import StubDriver

    driver, launched = StubDriver(folder), {}
    launch.backend_for = lambda device: "cuda"  # CPU tensors stand in for device memory

    def both_ways(name, call, inputs):
        out = call(*inputs)
        launched[f"{name} forward"] = driver.take_launches()
        torch.autograd.grad(out, inputs, torch.empty_like(out))
        launched[f"{name} backward"] = driver.take_launches()

    for case in FUSED:
        inputs = case.inputs((64, 4096), "bfloat16")
        both_ways(case.name, lambda *inputs, case=case: case.call(*inputs, 0.1, rng=torch.tensor([1, 2])), inputs)
    x = torch.ones(2, 3, 16, 16)
    for number, view in enumerate([x[0], x[0], x.flatten()[1:769].view(3, 16, 16), x[1]]):  # the third is misaligned
        ours.dropout(view.detach(), 0.1)
        launched[f"repeat {number}"] = driver.take_launches()
    for call in (other_paths, other_options, by_sample, other_attention):
        call()
        launched[call.__name__] = driver.take_launches()
    json.dump(launched, sys.stdout)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    code = """
        import sys
        sys.path[:0] = [f"{sys.argv[1]}/{each}" for each in ("tests/gpu", "tests/helpers", "benchmarks")]
        from test_launch import launch_everything
        launch_everything(sys.argv[2])
    """
    folder = tmp_path_factory.mktemp("driver")
    return json.loads(run_python(code, ROOT, folder, MASKLESS_BACKEND="triton", TRITON_INTERPRET=0))


def test_every_call_reaches_the_driver(launched):
    assert not [call for call, kernels in launched.items() if not kernels]
    kernels = {kernel for kernels in launched.values() for kernel in kernels}
    directions = {f"{name}_{way}" for name in ("norm", "linear") for way in ("forward", "backward")}
    attention = {f"attention_{part}" for part in ("forward", "queries", "keys", "mask")}
    assert kernels == {"elementwise", "softmax", "tile_mask", "add_up_partials", *directions, *attention}
    assert launched["layer_norm backward"] == ["norm_backward", "add_up_partials"]
    assert launched["linear forward"] == ["linear_forward", "add_up_partials"]


def test_the_gpu_back_end_does_not_load_numba():
    code = """
        import sys, torch, maskless.compat, maskless.torch as ours
        x = torch.ones(2, 4, 4, requires_grad=True)
        ours.scaled_dot_product_attention(x, x, ours.dropout(x), dropout_p=0.3).sum().backward()
        print(sorted({"numba", "llvmlite", "triton"} & set(sys.modules)))
    """
    assert run_python(code, MASKLESS_BACKEND="triton", TRITON_INTERPRET=1) == "['triton']"


@pytest.mark.parametrize(
    ("major", "compiler", "complaint"),
    [(9, "cc", ""), (9, "no-such-compiler", "Triton cannot start"), (6, "cc", "compute capability 6.0")],
)
def test_a_patched_model_stays_with_torch_where_triton_cannot_run(tmp_path, major, compiler, complaint):
    """The tensors are fake and the driver is the stub, but Triton's own start-up runs."""
    code = """
        import sys, warnings, torch, maskless.torch as ours
        from unittest import mock
        from torch._subclasses import FakeTensorMode
        sys.path.insert(0, sys.argv[1])
        import stub_driver

        stub_driver.load_library(sys.argv[2])
        model = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Dropout(0.2))
        ours.patch(model)
        with FakeTensorMode(), warnings.catch_warnings(record=True) as caught:
            x = torch.empty(2**20, device="cuda")
            with mock.patch.multiple(
                torch.cuda, is_available=lambda: True, get_device_capability=lambda index: (int(sys.argv[3]), 0),
                is_current_stream_capturing=lambda: True,  # This puts off the known mask, which the stub cannot draw.
            ), mock.patch("torch.nn.functional._VF") as torchs:
                torchs.dropout.return_value = x
                model(x)
        print(torchs.dropout.call_count, [str(each.message) for each in caught if "maskless" in str(each.message)])
    """
    environment = {"CC": compiler, "TRITON_CACHE_DIR": tmp_path / "cache"}
    calls, warnings = run_python(code, ROOT / "benchmarks", tmp_path, major, **environment).split(" ", 1)
    assert (calls, warnings.count("maskless cannot use")) == (("2", 1) if complaint else ("0", 0))
    assert complaint in warnings
