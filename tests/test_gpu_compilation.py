"""The Triton kernels, compiled without a GPU from the arguments that the launcher really passes."""

import re
import subprocess
from collections import Counter

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import maskless.torch as ours
from gpu_calls import FUSED, both_ways, other_options, other_paths
from maskless import Key
from maskless._gpu import launch
from maskless._ops import plan
from maskless.torch._runtime import routes

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


@pytest.fixture
def launches(monkeypatch):
    """Record launches in place of making them."""
    recorded = []
    monkeypatch.setenv("MASKLESS_BACKEND", "triton")
    monkeypatch.setattr(launch, "check_device", lambda device: None)
    monkeypatch.setattr(
        launch, "start_kernel", lambda kernel, programs, device, arguments: recorded.append((kernel, arguments))
    )
    yield recorded
    plan._PLANS.clear()
    routes.ROUTES.clear()


def source_of(kernel, arguments, target):
    """What Triton's own launcher makes of the arguments."""
    backend = make_backend(target)
    bound, specialisation, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
        **arguments
    )
    options, signature, constants, attributes = kernel._pack_args(backend, {}, bound, specialisation, options)
    return ASTSource(kernel, signature, constants, attributes), options


def compiled(kernel, arguments, target):
    source, options = source_of(kernel, arguments, target)
    return triton.compile(source, target=target, options=options.__dict__)


def disassembled(binary, tmp_path):
    """The count of each instruction, after checking that nothing spills."""
    (tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
    text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "kernel.cubin"], text=True)
    counts = Counter(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]*)", text))
    assert counts
    assert not [name for name in counts if name.startswith(("STL", "LDL"))]
    del counts["NOP"]
    return counts


CALLS = {case.name: lambda case=case: both_ways(case, (64, 4096), rng=torch.tensor([1, 2])) for case in FUSED}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("call", [*CALLS.values(), other_paths, other_options], ids=[*CALLS, "paths", "options"])
def test_kernels_compile(launches, call, target):
    call()
    assert launches
    for kernel, arguments in launches:
        assert compiled(kernel, arguments, TARGETS[target]).asm["hsaco" if target == "gfx942" else "cubin"]


@pytest.mark.parametrize("name", CALLS)
def test_data_moves_16_bytes_at_a_time(launches, name, tmp_path):
    CALLS[name]()
    for kernel, arguments in launches:
        counts = disassembled(compiled(kernel, arguments, TARGETS["sm_90"]), tmp_path)
        if kernel is not launch.add_up_partials:
            accesses = {name for name in counts if name.startswith(("LDG", "STG"))}
            assert {"LDG.E.128", "STG.E.128"} <= accesses
            assert not [name for name in accesses if "16" in name]


@pytest.mark.parametrize("size", [2**20, 10**6 + 8])
def test_instructions_per_element(launches, size, tmp_path):
    ours.dropout(torch.ones(size, dtype=torch.bfloat16), 0.1, rng=torch.tensor([1, 2]))
    ((kernel, arguments),) = launches
    binary = compiled(kernel, arguments, TARGETS["sm_90"])
    per_thread = arguments["ROWS"] * arguments["COLUMNS"] / (32 * binary.metadata.num_warps)
    counts = disassembled(binary, tmp_path)
    print(f"{counts.total() / per_thread:.1f} instructions per element: {counts}")
    assert counts.total() / per_thread <= 20
    assert binary.metadata.shared == 0


def test_keys_and_rates_need_no_new_kernel(launches):
    words = [0, 1, 16, 2**31, 2**32, 2**63, 2**64 - 1]
    for number in range(200):
        ours.dropout(
            torch.ones(64),
            [2**-32, 1, (number + 1) / 256][number % 3],
            rng=Key(words[number % 7], words[number // 7 % 7]),
        )
    assert len(launches) == 200
    assert len({source_of(*each, TARGETS["sm_90"])[0].hash() for each in launches}) == 1
