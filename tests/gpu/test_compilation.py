"""The Triton kernels, compiled without a GPU from the arguments that the launcher really passes."""

import random
from functools import partial
from unittest import mock

import pytest
import torch

import cases
import maskless.torch as ours
from gpu_calls import (
    FUSED,
    attend,
    both_ways,
    by_sample,
    leaf,
    other_attention,
    other_options,
    other_paths,
    with_gradients,
)
from maskless import Key
from maskless._gpu.runtime import launch
from maskless._gpu.runtime.compiling import compile_variant
from variants import TARGETS, code_of, recorded

pytestmark = pytest.mark.heavy

SHARED_BYTES = {"sm_80": 163 << 10, "sm_86": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}


def variants_of(call, backend="cuda"):
    with recorded(backend) as variants:
        call()
    assert variants
    return variants


def codes_of(call):
    """Of the kernels that move the data. None may spill."""
    codes = [code_of(each) for each in variants_of(call) if each.kernel.fn.__name__ != "add_up_partials"]
    assert not [code for code in codes if code.spills]
    return codes


def assert_wide_accesses(code):
    accesses = {name for name in code.whole if name.startswith(("LDG.", "LDGSTS", "STG"))}
    assert any(name.startswith("LDG") and name.endswith(".128") for name in accesses)
    assert not [name for name in accesses if "16" in name or "U8" in name]


def assert_compiles(call, target):
    for variant in variants_of(call, TARGETS[target].backend):
        compiled = compile_variant(variant, TARGETS[target])
        assert compiled.asm["hsaco" if target == "gfx942" else "cubin"]
        assert compiled.metadata.shared <= SHARED_BYTES[target]


CALLS = {case.name: partial(both_ways, case, (64, 4096)) for case in FUSED}
CALLS["linear"] = partial(with_gradients, ours.dropout_linear, leaf(64, 4096), leaf(16, 4096), None, 0.1)
OTHERS = {"paths": other_paths, "options": other_options, "attention": other_attention}


@pytest.mark.parametrize("target", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90", "gfx942"])
@pytest.mark.parametrize("name", [*CALLS, *OTHERS])
def test_kernels_compile(name, target):
    assert_compiles((CALLS | OTHERS)[name], target)


def test_kernels_with_ids_compile_for_amd():
    """The launch test compiles them for NVIDIA."""
    assert_compiles(by_sample, "gfx942")


@pytest.mark.parametrize(
    "size", [pytest.param(64, marks=pytest.mark.slow), 128, pytest.param(256, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_attention_block_fits_the_smallest_shared_memory(size, dtype):
    """Without a mask a 16-bit kernel has its largest blocks. A float32 mask takes most beside them."""
    mask = None if dtype is torch.bfloat16 and size < 256 else leaf(4, 64, 64, dtype=torch.float32)
    assert_compiles(partial(attend, 64, size, mask, dtype), "sm_86")


@pytest.mark.parametrize("name", CALLS)
def test_data_moves_16_bytes_at_a_time(name):
    for code in codes_of(CALLS[name]):
        assert_wide_accesses(code)


def _dropout_of(x):
    return partial(ours.dropout, x, 0.1)


@pytest.mark.parametrize(
    ("call", "limit", "filled"),
    [
        pytest.param(_dropout_of(leaf(10**6 + 8)), 20, 1, id="contiguous"),
        pytest.param(_dropout_of(leaf(8, 56, 56, 64).permute(0, 3, 1, 2)), 30, 1, id="channels-last"),
        pytest.param(_dropout_of(leaf(128, 32, 768).transpose(0, 1)), 22, 1, id="axes swapped"),
        pytest.param(
            partial(ours.dropout_add_layer_norm, *[leaf(64, 4096)] * 2, *[leaf(4096)] * 2, 0.1), 38, 1, id="norm"
        ),
        pytest.param(partial(ours.softmax_dropout, leaf(2, 12, 197, 197), 0.1), 60, 197 / 256, id="softmax"),
    ],
)
def test_instructions_an_element(call, limit, filled):
    (code,) = codes_of(call)
    print(count := code.whole.total() / (code.elements * filled))
    assert count <= limit
    if filled == 1:
        assert_wide_accesses(code)


@pytest.mark.parametrize(("keys", "limits"), [(512, (21, 44)), (197, (30, 63))])
def test_instructions_a_score(keys, limits):
    codes = codes_of(partial(attend, keys))
    forward, *backward = (code.main_loop.total() / code.elements for code in codes)
    print(forward, backward)
    assert forward <= limits[0]
    assert sum(backward) <= limits[1]
    for code in codes:
        assert_wide_accesses(code)


def test_keys_and_rates_need_no_new_kernel():
    words, x = [0, 1, 16, 2**31, 2**32, 2**63, 2**64 - 1], torch.ones(64)
    with recorded() as variants:
        for number in range(200):
            rng = Key(words[number % 7], words[number // 7 % 7]) if number % 5 else torch.tensor([number])
            ours.dropout(x, [2**-32, 1, (number + 1) / 256][number % 3], rng=rng)
    assert len(variants) == 1


def test_batches_and_lengths_need_few_kernels():
    chance = random.Random(0)
    with recorded() as variants:
        for number in range(2000):
            batch, length, case = chance.randint(1, 32), chance.randint(1, 1024), cases.ALL[number % len(cases.ALL)]
            if case is cases.ATTENTION:
                attend(length, batch=batch, is_causal=chance.random() < 0.5)
            else:
                both_ways(case, (batch, 2, length, length) if case is cases.SOFTMAX else (batch, length, 768))
    print(len(variants))
    assert len(variants) <= 50


def _stages_of(call):
    with mock.patch.object(launch, "_launch_of", wraps=launch._launch_of) as launches:
        variants_of(call)
    return [stage for each in launches.call_args_list for stage in each.args[0].stages]


def test_a_program_adds_up_few_partial_sums():
    *_, sums = _stages_of(partial(both_ways, cases.LAYER_NORM, (2048, 768)))
    assert (
        sums.arguments["groups"] * sums.arguments["width"] * len(sums.arguments["outputs"]) * 4 <= sums.programs << 16
    )


@pytest.mark.parametrize(("rows", "width", "rank"), [(512, 2048, 16), (512, 4096, 16), (1024, 768, 64)])
def test_a_short_linear_layer_fills_the_gpu(rows, width, rank):
    stages = _stages_of(partial(with_gradients, ours.dropout_linear, leaf(rows, width), leaf(rank, width), None, 0.1))
    assert len(stages) == 4  # Each direction has a second launch for its sums.
    assert min(stage.programs for stage in stages) >= 132  # An H100 has this many SMs.


def test_a_narrow_linear_layer_takes_one_launch():
    assert len(_stages_of(partial(ours.dropout_linear, leaf(512, 512), leaf(16, 512)))) == 1


def test_two_blocks_of_attention_fit_an_sm():
    variant, *_ = variants_of(partial(attend, 512))
    code = code_of(variant)
    assert 2 * 32 * variant.warps * -(-code.registers // 8) * 8 <= 1 << 16
    assert 2 * (code.shared_bytes + 1024) <= SHARED_BYTES["sm_90"]


@pytest.mark.parametrize(
    "call",
    [partial(attend, 512, 64, torch.ones(2, 1, 512, 512, dtype=torch.bool)), partial(attend, 512, 128, is_causal=True)],
    ids=["Hugging Face's mask", "causal at 128"],
)
def test_attention_does_not_spill(call):
    assert len(codes_of(call)) == 3
