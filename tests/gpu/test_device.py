"""What only a real GPU can show. `make gpu` runs these."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import branching
import cases
import maskless.torch as ours
from maskless import Shard
from maskless import _reference as reference
from maskless.compat import lightseq, xetla
from support import DEVICE, DTYPES, assert_close, assert_equal, assert_independent, normal, tensor

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not DEVICE.startswith("cuda"), reason="needs a GPU")]


@pytest.mark.parametrize("dtype", DTYPES)
def test_cpu_and_gpu_give_the_same_bits(dtype):
    x = tensor(normal((1001, 1032), dtype))
    for view in (x, x.T, x[:, 3:]):
        assert_equal(ours.dropout(view, 0.3, rng=7), ours.dropout(view.cpu(), 0.3, rng=7))


@cases.each(cases.ALL)
def test_gradients_are_the_same_from_run_to_run(case):
    inputs = case.inputs((6, 700, 264), "bfloat16")
    out = case.call(*inputs, 0.3, rng=1)
    first, *others = (torch.autograd.grad(out, inputs, out.detach(), retain_graph=True) for _ in range(5))
    assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))


def test_a_captured_graph_draws_afresh():
    x = torch.ones(100, 200, device=DEVICE, requires_grad=True)

    def step():
        out = ours.dropout(x, 0.3)
        return out.detach(), torch.autograd.grad(out.sum(), x)[0]

    side, graph, masks = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        out, gradient = step()
    for _ in range(3):
        graph.replay()
        assert_equal(gradient, out)
        masks.append(out.clone())
    for first, second in [(0, 1), (1, 2), (0, 2)]:
        assert_independent(masks[first], masks[second], 0.3)


def test_work_queues_on_a_side_stream():
    big, side = torch.ones(8192, 8192, device=DEVICE), torch.cuda.Stream()
    ours.dropout(big[0], 0.3, rng=7)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        out = ours.dropout((big @ big)[0], 0.3, rng=7)
    side.synchronize()
    assert_close(out, reference.keep_mask([8192], 0.3, 7) * 8192 / 0.7)


@cases.each(cases.ALL)
def test_the_host_never_waits(case):
    inputs, key, mask = case.inputs((3, 9, 72)), tensor([1, 2]), torch.empty(8, 32, dtype=torch.uint8, device=DEVICE)
    buffer = inputs[0].detach().clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for rng in (None, 7, key):
            case.call(*inputs, 0.3, rng=rng).sum().backward()
            lightseq.Dropout(lightseq.Config(0.3), 9999, rng=rng).dropout(buffer, buffer)
        xetla.MaskGen(32, 8, 32, 8)(mask, 0.3, rand_offset=key[:1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert inputs[0].grad.isfinite().all()


def test_a_skipped_branch_sees_few_batch_sizes_and_the_host_never_waits():
    x, sizes = tensor(normal((64, 4, 8)), grad=True), set()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in range(101):
            ours.drop_branch(lambda x: sizes.add(len(x)) or x.sin(), x, p=step / 100).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sizes == set(range(8, 65, 8))


@pytest.mark.parametrize("cls", [branching.AfterAShortcut, branching.WithAttention, branching.WithACheckpoint])
def test_a_patched_model_skips_and_waits_only_in_its_trial(cls):
    plain, x = cls().to(DEVICE), tensor(normal((32, 4, branching.WIDTH)), grad=True)
    ours.patch(skipping := copy.deepcopy(plain), skip=True), ours.patch(plain)

    def step(model):
        with FlopCounterMode(display=False) as counter, ours.keyed(model, 1, range(32)):
            out = model(x, x)
        return out, torch.autograd.grad(out.sin().sum(), x)[0], counter.get_total_flops()

    expected = step(plain)
    for _ in range(5):  # Its trials come in steps 1, 2, 3, 5 and 9.
        step(skipping)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(skipping)
        skipping(x, x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found[0], expected[0]), assert_close(found[1], expected[1])
    assert found[2] < expected[2]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_current():
    out = ours.dropout(torch.ones(999, device="cuda:1"), 0.3, rng=7)
    assert (out.device.index, torch.cuda.current_device()) == (1, 0)
    assert_equal(out != 0, reference.keep_mask([999], 0.3, 7))


def test_more_than_2_to_the_31_elements():
    size = 2**31 + 1024
    x = ours.dropout(torch.ones(size, dtype=torch.bfloat16, device=DEVICE), 0.3, inplace=True, rng=7)
    assert_equal(x[-4096:] != 0, reference.keep_mask([4096], 0.3, 7, shard=Shard([size], [size - 4096])))
