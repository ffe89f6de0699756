"""Skipping inside `torch.compile` computes less, in one graph, and never anything else."""

import contextlib
import copy
import gc
import random
import re
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import branching
import maskless.torch as ours
from branching import WIDTH, Block
from maskless.torch._skipping import trial
from skipped_models import IDS, LIBRARIES, pair
from support import assert_close, assert_equal, leaves


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()


def compiled(model, backend="aot_eager", fullgraph=True, **options):
    return torch.compile(model, backend=backend, fullgraph=fullgraph, **options)


def step(model, run, key, batch=8, is_counted=True, **options):
    """The result and the gradients of a keyed step, and its arithmetic. A FLOP counter would turn the compiler off."""
    inputs = leaves(*[(batch, 4, WIDTH)] * 2, dtype="float64")
    model.zero_grad()
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    with torch.profiler.profile(with_flops=True) if is_counted else contextlib.nullcontext() as profile:
        with ours.keyed(model, key, IDS[:batch], **options):
            out = run(*inputs)
        out.sin().sum().backward()
    gradients = [(each * 0 if each.grad is None else each.grad).flatten() for each in (*inputs, *model.parameters())]
    work = sum(each.flops for each in profile.events() if "mm" in each.name) if is_counted else 1
    return out, torch.cat(gradients), work


def share_of_work(plain, skipping, run, keys=range(3), run_plain=None, **options):
    """Checks that it agrees with the eager model that does not skip. The first step compiles, and is not counted."""
    shares = []
    for key in keys:
        options["is_counted"] = bool(shares)
        *expected, all_work = step(plain, plain if run_plain is None else run_plain, key, **options)
        *found, work = step(skipping, run, key, **options)
        for each, right in zip(found, expected, strict=True):
            assert_close(each, right)
        shares.append(work / all_work)
    return np.mean(shares[1:])


def apart(cls):
    """Each class gets one warning on a topic."""
    return type(cls.__name__, (cls,), {})


TRACEABLE = [cls for cls in branching.SKIPPED if cls not in (branching.Nesting, branching.WithAWeightMadeBefore)]


@pytest.mark.parametrize("cls", TRACEABLE)
def test_each_way_of_writing_a_branch(cls):
    plain, skipping, report = pair(cls)
    backend = CompileCounterWithBackend("aot_eager")
    expected = copy.deepcopy(report)
    assert share_of_work(plain, skipping, compiled(skipping, backend), range(4)) < 0.9
    assert (backend.frame_count, report) == (1, expected)


@pytest.mark.parametrize("cls", branching.WHOLE)
def test_a_branch_that_a_subset_would_change_runs_whole_and_says_why(cls):
    plain, skipping, report = pair(apart(cls))
    run, run_plain = (compiled(each, "eager", fullgraph=False) for each in (skipping, plain))
    with pytest.warns(ours.MasklessWarning, match=f"{cls.__name__} is not skipped"):
        share_of_work(plain, skipping, run, range(2), run_plain)
    assert not report.skipped
    assert re.search(f"{branching.WHOLE[cls]}|sets an attribute", str(report))


class MixesUnderAFlag(Block):
    is_mixing = False

    def inner(self, x):
        return x - x.mean(0) if self.is_mixing or IS_MIXING else x

    def forward(self, x, other):
        self.is_mixing = True
        x = x + self.path(self.inner(self.first(x)))
        self.is_mixing = False
        return x


class MixesUnderAGlobal(MixesUnderAFlag):
    def forward(self, x, other):
        x = x + set_mixing(True)
        x = x + self.path(self.inner(self.first(x)))
        set_mixing(False)
        return x


def set_mixing(value):
    global IS_MIXING
    IS_MIXING = value
    return 0


IS_MIXING = False


@pytest.mark.parametrize("cls", [MixesUnderAFlag, MixesUnderAGlobal, branching.WithAWeightMadeBefore])
def test_a_branch_runs_whole_after_a_change_that_only_the_graph_knows_of(cls):
    plain, skipping, _ = pair(cls)
    with pytest.warns(ours.MasklessWarning, match="sets an attribute or a global"):
        assert share_of_work(plain, skipping, compiled(skipping)) == 1


def test_a_branch_inside_a_skipped_one_runs_whole():
    plain, skipping, report = pair(branching.Nesting)
    with pytest.warns(ours.MasklessWarning, match="inside a branch"):
        assert share_of_work(plain, skipping, compiled(skipping)) < 0.9
    assert (list(report.skipped), list(report.not_skipped)) == (["path"], ["block.path"])


class Stack(nn.Module):
    def __init__(self, cls=Block, count=3, call=lambda block, *inputs: block(*inputs)):
        super().__init__()
        self.blocks, self.call = nn.ModuleList(cls() for _ in range(count)), call

    def forward(self, x, other):
        for block in self.blocks:
            x = self.call(block, x, other)
        return x


def checkpointed(block, *inputs):
    return checkpoint(block, *inputs, use_reentrant=False)


def reentrant(block, *inputs):
    return checkpoint(block, *inputs, use_reentrant=True)


@pytest.mark.parametrize(
    ("options", "is_by_block", "fullgraph"),
    [
        ({}, False, False),
        ({}, True, True),
        ({"call": checkpointed}, False, True),
        ({"call": checkpointed}, True, False),
        ({"call": reentrant}, False, False),
        ({"call": reentrant}, True, True),
    ],
)
def test_whole_or_by_block_with_no_graph_for_another_count_or_block(options, is_by_block, fullgraph):
    plain, skipping, _ = pair(lambda: Stack(**options))
    skipping, backend = copy.deepcopy(skipping), CompileCounterWithBackend("aot_eager")
    for part in skipping.blocks if is_by_block else [skipping]:
        part.compile(backend=backend, fullgraph=fullgraph)
    assert share_of_work(plain, skipping, skipping, range(6)) < 0.8
    assert backend.frame_count <= 1 + (is_by_block and options.get("call") is reentrant) * 2
    assert len(ours.patch(skipping, skip=True).skipped) == 3


@pytest.mark.parametrize("skip", [True, False])
def test_blocks_that_are_compiled_apart_keep_their_own_rates(skip):
    plain, other, _ = pair(Stack)
    ours.patch(other, skip=skip)
    for rate, block, twin in zip((0.3, 0.5, 0.7), other.blocks, plain.blocks, strict=True):
        block.path.rate = twin.path.rate = rate
        block.compile(backend="aot_eager", fullgraph=True)
    assert (share_of_work(plain, other, other) < 1) == skip


@pytest.mark.heavy
def test_inductor():
    plain, skipping, _ = pair(lambda: Stack(count=2, call=checkpointed))
    assert share_of_work(plain, skipping, compiled(skipping, "inductor", fullgraph=False)) < 0.9


def test_a_batch_of_any_size():
    plain, skipping, report = pair(branching.ReadsItsSizeFirst)
    run = compiled(skipping, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert all(share_of_work(plain, skipping, run, batch=batch) < 1 for batch in (8, 7, 5, 3))
    for batch in (2, 1):
        assert share_of_work(plain, skipping, run, batch=batch) == 1
        assert "too little" in report.not_skipped["path"]


@pytest.mark.parametrize("rate", [0.0, 1.0])
def test_all_kept_and_all_dropped(rate):
    plain, skipping, _ = pair(Block)
    plain.path.rate = skipping.path.rate = rate
    assert share_of_work(plain, skipping, compiled(skipping)) == (2 / 8 if rate else 1)


def test_a_dropped_sample_that_only_fills_up_may_be_nan():
    _, model, _ = pair(branching.ByOurModule)
    x, run = torch.randn(8, 4, WIDTH).double(), compiled(model)
    model.path = ours.DropPath(1.0)
    for _ in range(3):  # No trial comes next.
        run(x, x)
    x[:2, 0] = torch.nan
    assert_equal(run(x, x)[:, 1:], x[:, 1:])


def test_keyed_sites_without_ids_along_axis_0_keep_the_batch_whole():
    plain, skipping, report = pair(Block)
    run = compiled(skipping)
    assert share_of_work(plain, skipping, run) < 1
    assert share_of_work(plain, skipping, run, unbatched=["dropout"]) == 1
    assert "keyed has ids" in report.not_skipped["path"]


class MixesByABuffer(Block):
    """No guard sees the buffer's value, so only a trial on the real call can."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mixing", torch.zeros(1))

    def inner(self, x):
        return torch.where(self.mixing > 0, x - x.mean(0), x)


def test_trials_go_on_in_each_block_that_shares_a_graph(monkeypatch):
    plain, skipping, report = pair(lambda: Stack(apart(MixesByABuffer), 2))
    backend, tried, ruling_on = CompileCounterWithBackend("aot_eager"), [], trial.ruling_on
    for block in skipping.blocks:
        block.compile(backend=backend, fullgraph=True)
    monkeypatch.setattr(trial, "ruling_on", lambda call, cut: tried.append(call.owner) or ruling_on(call, cut))
    share_of_work(plain, skipping, skipping, range(8))
    assert tried == [skipping.blocks[0], *list(skipping.blocks) * 4]
    for model in (plain, skipping):
        model.blocks[1].mixing.fill_(1)
    with pytest.warns(ours.MasklessWarning, match="rest of the batch"):
        assert share_of_work(plain, skipping, skipping) < 1
    assert (list(report.skipped), list(report.not_skipped)) == (["blocks.0.path"], ["blocks.1.path"])
    assert backend.frame_count == 1


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_checkpoint_follows_its_first_run_when_the_ruling_has_changed_since(is_inside):
    """Dropout in the branch has other masks on a subset, so a second run of the other kind would show."""
    found, x = [], torch.randn(8, 4, WIDTH).double()
    for has_another_pass in (False, True):
        torch.manual_seed(1)
        _, model, report = pair(lambda: Stack(count=1, call=checkpointed))
        (block,) = model.blocks
        (model if is_inside else block).compile(backend="aot_eager", fullgraph=True)
        with torch.autograd.set_detect_anomaly(False):
            model(x, x)
        with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():  # No trial is made under this.
            out = model(x, x)
        assert report.not_skipped
        if has_another_pass:
            model(x, x)
            assert report.skipped
        found.append(torch.autograd.grad(out.sin().sum(), block.first.weight)[0])
    assert_equal(*found)


def test_a_result_of_zero_only_puts_skipping_off():
    plain, skipping, _ = pair(Block)
    backend = CompileCounterWithBackend("aot_eager")
    run = compiled(skipping, backend)
    for fill in (nn.init.zeros_, nn.init.ones_):
        for model in (plain, skipping):
            fill(model.second.weight), fill(model.second.bias)
        assert (share_of_work(plain, skipping, run, range(1, 3)) < 1) == (fill is nn.init.ones_)
    assert backend.frame_count == 1


class InPieces(Block):
    def inner(self, x):
        return torch.cat([piece.sin() for piece in x.split(3)])


class WithAGraphBreak(Block):
    def inner(self, x):
        torch._dynamo.graph_break()
        return x


@pytest.mark.parametrize("cls", [InPieces, WithAGraphBreak])
def test_a_branch_that_torch_cannot_compile_for_any_count_runs_whole_with_one_warning(cls):
    plain, skipping, report = pair(lambda: Stack(cls))
    with pytest.warns(ours.MasklessWarning, match="cannot compile it for any count") as said:
        assert share_of_work(plain, skipping, compiled(skipping, fullgraph=cls is InPieces)) == 1
    assert len([each for each in said if "not skipped" in str(each.message)]) == 1
    assert (len(report.not_skipped), report.skipped) == (3, {})
    assert share_of_work(plain, skipping, skipping) < 1
    assert (len(report.skipped), report.not_skipped) == (3, {})


def test_the_advice_for_a_compiled_module_inside_a_branch():
    plain, skipping, _ = pair(apart(Block))
    skipping.first.compile(backend="aot_eager")
    with pytest.warns(ours.MasklessWarning, match="Compile the module that holds the drop path"):
        assert share_of_work(plain, skipping, skipping) == 1
    plain, skipping, _ = pair(Block)
    skipping.compile(backend="aot_eager")
    assert share_of_work(plain, skipping, skipping) < 1


def test_a_graph_keeps_no_block_alive():
    _, model, _ = pair(Block)
    compiled(model)(*[torch.randn(8, 4, WIDTH).double()] * 2)
    alive = weakref.ref(model)
    del model, _
    torch.compiler.reset(), gc.collect()
    assert alive() is None


def test_autocast():
    plain, skipping, report = pair(branching.AfterAShortcut)
    x, outs = torch.randn(8, 4, WIDTH), []
    for model, run in ((plain.float(), plain), (skipping.float(), compiled(skipping))):
        with torch.autocast("cpu"), ours.keyed(model, 1, IDS):
            outs.append(run(x, x))
    assert outs[1].dtype == outs[0].dtype
    assert_close(outs[1], outs[0], "bfloat16")
    assert report.skipped


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise = nn.Conv2d(4, 4, 3, padding=1, groups=4)
        self.uneven = nn.Conv2d(4, 4, (2, 3), padding="same", dilation=(1, 2), bias=False)
        self.line, self.volume = nn.Conv1d(4, 4, 3, padding="valid"), nn.Conv3d(1, 1, 1)

    def forward(self, x):
        x = self.uneven(self.depthwise(x))
        return self.volume(F.pad(self.line(x.flatten(2)), (1, 1)).view(-1, 1, 4, 6, 6)).squeeze(1)


@pytest.mark.parametrize(
    ("backend", "layout", "is_autocast"),
    [
        ("aot_eager", torch.contiguous_format, True),
        ("aot_eager", torch.channels_last, False),
        pytest.param("inductor", torch.channels_last, False, marks=pytest.mark.heavy),
    ],
)
def test_drop_branch_with_convolutions(backend, layout, is_autocast):
    branch, x = Convolutions(), torch.randn(8, 4, 6, 6).contiguous(memory_format=layout).requires_grad_()
    run = compiled(lambda x, key: ours.drop_branch(branch, x, p=0.5, rng=key), backend)
    for key in torch.tensor([[1, 0], [2, 0]]):
        with torch.autocast("cpu", enabled=is_autocast), torch.profiler.profile(record_shapes=True) as profile:
            found = run(x, key)
        with torch.autocast("cpu", enabled=is_autocast):
            expected = x + ours.drop_path(branch(x), 0.5, True, rng=key)
        both = ([out, *torch.autograd.grad(out.sin().sum(), [x, *branch.parameters()])] for out in (found, expected))
        for each, right in zip(*both, strict=True):
            assert (each - right).norm() <= (3e-2 if is_autocast else 1e-5) * right.norm()
    sizes = {each.input_shapes[0][0] for each in profile.events() if each.name == "aten::convolution"}
    assert sizes == {int(ours.keep_mask(8, 0.5, rng=key).sum())}


class CallsDropBranch(Block):
    def forward(self, x, other):
        return ours.drop_branch(lambda x, _, y: self.dropout(self.first(x) * y), x, None, other, p=0.5)


@pytest.mark.parametrize("options", [{}, {"call": checkpointed}], ids=["", "checkpoint"])
def test_drop_branch_in_a_keyed_model(options):
    model, backend = Stack(CallsDropBranch, 2, **options).double(), CompileCounterWithBackend("aot_eager")
    ours.patch(model)
    assert share_of_work(model, model, compiled(model, backend, fullgraph=False)) < 1.1  # The eager one skips too.
    assert backend.frame_count == 1


def test_drop_branch_runs_whole_what_a_subset_would_change_or_torch_cannot_compile():
    x, run = torch.randn(8, 5), lambda branch, x: ours.drop_branch(branch, x, p=0.5, rng=1)
    with pytest.warns(ours.MasklessWarning, match="cannot compile it for any count"):
        out = compiled(run)(lambda y: y + x, x)
    assert_close(out, x + ours.drop_path(x + x, 0.5, True, rng=1))
    edited = x.clone()
    compiled(run)(torch.relu_, edited)
    assert_equal(edited, x.relu())


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name", ["dinov2", *(pytest.param(name, marks=pytest.mark.vision) for name in ("timm swin", "timm convnext"))]
)
def test_libraries(name):
    make, count = LIBRARIES[name]
    plain, skipping, report = pair(make)
    images = torch.randn(8, 3, 32, 32).double()

    def run(model):
        return lambda *_: out if isinstance(out := model(images), torch.Tensor) else out[0]

    assert share_of_work(plain, skipping, run(compiled(skipping)), range(2), run(plain)) < 0.95
    assert len(report.skipped) == count


def wide_stack():
    """DDP cuts a graph after each megabyte of parameters, which here is inside a branch."""
    model = Stack(count=2)
    for block in model.blocks:
        block.first, block.second = nn.Linear(WIDTH, 25_000), nn.Linear(25_000, WIDTH)
        del block.norm
    return model


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_ddp(backend):
    plain, skipping, _ = pair(wide_stack)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        backend = CompileCounterWithBackend(backend)
        run = compiled(nn.parallel.DistributedDataParallel(skipping, bucket_cap_mb=1), backend, fullgraph=False)
        assert share_of_work(plain, skipping, run) < 0.9
    finally:
        torch.distributed.destroy_process_group()
    assert backend.frame_count > 2
