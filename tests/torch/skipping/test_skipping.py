"""`patch(skip=True)` computes less, and never anything else."""

import copy
import pickle
import random
import re
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import branching
import maskless.torch as ours
from branching import WIDTH, Block
from maskless.torch._skipping import trial
from maskless.torch._skipping.history import histories_of
from skipped_models import EACH_LIBRARY, IDS, LIBRARIES, pair, timm_model
from support import assert_close, assert_equal, assert_share, leaves


def step(model, key=1, run=None, **options):
    """The result, the gradients and the buffers of a keyed step, and its arithmetic."""
    inputs = leaves(*[(8, 4, WIDTH)] * 2, dtype="float64")
    model.zero_grad()
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    with FlopCounterMode(display=False) as counter:
        with ours.keyed(model, key, IDS, **options):
            out = (run or model)(*inputs)
        out.sin().sum().backward()
    gradients = [each.grad for each in (*inputs, *model.parameters()) if each.grad is not None]
    found = out, *(each.flatten() for each in (*gradients, *model.buffers()))
    return [out, torch.cat(found[1:])], counter.get_total_flops()


def share_of_work(plain, skipping, key=1, run=lambda model: model, **options):
    """Checks that the two agree."""
    (expected, all_work), (found, work) = (step(each, key, run(each), **options) for each in (plain, skipping))
    for each, right in zip(found, expected, strict=True):
        assert_close(each, right)
    return work / all_work


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("cls", branching.SKIPPED)
def test_each_way_of_writing_a_branch(cls, fuse):
    plain, skipping, report = pair(cls, fuse=fuse)
    assert report.skipped
    usual = ours.patch(plain, fuse=fuse)
    assert (report.taken, report.fused) == (usual.taken, usual.fused)
    assert np.mean([share_of_work(plain, skipping, key) for key in range(4)]) < 0.9


@pytest.mark.parametrize("cls", branching.WHOLE)
def test_a_branch_that_a_subset_would_change_runs_whole_and_says_why(cls):
    plain, skipping, _ = pair(cls)
    with pytest.warns(ours.MasklessWarning, match=f"{cls.__name__} is not skipped: .*({branching.WHOLE[cls]})") as said:
        assert [share_of_work(plain, skipping, key) for key in range(5)] == [1] * 5
    assert len([each for each in said if "not skipped" in str(each.message)]) == 1
    report = ours.patch(skipping, skip=True)
    assert not report.skipped
    assert re.search(branching.WHOLE[cls], str(report))


def test_a_batch_norm_is_skipped_only_while_it_is_frozen():
    plain, skipping, report = pair(branching.WithABatchNorm)
    assert "batch norm" in report.not_skipped["path"]
    for is_frozen in (True, False, True):
        for model in (plain, skipping):
            model.statistics.train(not is_frozen)
        assert (share_of_work(plain, skipping) < 1) == is_frozen


def test_the_report_tells_of_a_drop_path_with_nothing_of_its_own():
    plain, skipping, report = pair(lambda: nn.ModuleList([branching.NeededWhole(), Block()]))
    assert report.skipped == {"1.path": "a branch of Block"}
    assert list(report.not_skipped) == ["0.path"]
    assert "Call drop_branch" in report.not_skipped["0.path"]
    assert share_of_work(plain[0], skipping[0]) == 1


def test_the_default_is_not_to_skip():
    plain, skipping, _ = pair(Block)
    report = ours.patch(skipping)
    assert not report.skipped | report.not_skipped
    assert share_of_work(plain, skipping) == 1
    with pytest.raises(TypeError, match="skip must be True or False, got 1"):
        ours.patch(skipping, skip=1)


@pytest.mark.parametrize("name", ["first", "path"])
def test_hooks_see_the_whole_batch_and_no_trial(name):
    plain, skipping, _ = pair(type("Hooked", (Block,), {}))
    assert share_of_work(plain, skipping) < 1
    seen = []
    with getattr(skipping, name).register_forward_hook(lambda module, args, out: seen.append(len(out))):
        assert "hooks" in ours.patch(skipping, skip=True).not_skipped["path"]
        with pytest.warns(ours.MasklessWarning, match="hooks"):
            assert share_of_work(plain, skipping) == 1
    assert seen == [8]
    assert share_of_work(plain, skipping) < 1


def test_global_hooks_see_the_whole_batch_and_audit_finds_the_same_sites():
    plain, skipping, _ = pair(Block)
    seen, x = [], torch.ones(8, 4, WIDTH).double()
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: seen.append(len(out))):
        skipping(x, x)
    assert seen == [8] * 5
    assert ours.audit(skipping, lambda: skipping(x, x)) == ours.audit(plain, lambda: plain(x, x))


def test_a_ruling_does_not_outlive_a_change_of_the_model():
    plain, skipping, _ = pair(branching.MixesOnRequest)
    assert share_of_work(plain, skipping) < 1
    plain.mixing = skipping.mixing = 0.5
    with pytest.warns(ours.MasklessWarning, match="rest of the batch"):
        assert share_of_work(plain, skipping) == 1
    plain.mixing = skipping.mixing = 0.0
    plain.path, skipping.path = ours.Dropout(0.5), ours.Dropout(0.5)
    with pytest.warns(ours.MasklessWarning, match="no longer a drop path"):
        assert share_of_work(plain, skipping) == 1


def test_a_list_with_an_entry_for_each_sample():
    plain, skipping, _ = pair(branching.WithLengths)
    assert share_of_work(plain, skipping) < 1
    plain.lengths = skipping.lengths = 4, 1, 2, 3, 2, 1, 3, 4
    with pytest.warns(ours.MasklessWarning, match="an entry for each sample"):
        assert share_of_work(plain, skipping) == 1


def test_a_branch_is_tried_ever_more_rarely_and_runs_whole_once_it_disagrees(monkeypatch):
    plain, skipping, _ = pair(branching.MixesLater)
    x, tried, ruling_on = torch.randn(8, 4, WIDTH).double(), [], trial.ruling_on
    monkeypatch.setattr(trial, "ruling_on", lambda *args: tried.append(skipping.steps - 10) or ruling_on(*args))
    for skipping.steps in range(10, 138):
        skipping(x, x)
    skipping.steps += 1
    with pytest.warns(ours.MasklessWarning, match="rest of the batch"):
        skipping(x, x)
    plain.steps = skipping.steps = 10
    assert share_of_work(plain, skipping) == 1
    assert tried == [0, 1, 2, 4, 8, 16, 32, 64, 128]
    assert not ours.patch(skipping, skip=True).skipped


def test_hooks_on_parameters_see_no_trial():
    plain, skipping, _ = pair(Block)
    seen = []
    skipping.first.weight.register_hook(lambda gradient: seen.append(gradient))
    assert share_of_work(plain, skipping) < 1
    assert_equal(torch.stack(seen), skipping.first.weight.grad[None])


def test_a_cache_or_a_result_of_zero_only_puts_skipping_off():
    plain, skipping, _ = pair(branching.FillsACache)
    assert [share_of_work(plain, skipping) < 1 for _ in range(2)] == [False, True]
    plain, skipping, _ = pair(type("StartsAtZero", (branching.ByPlace,), {}))
    for model in (plain, skipping):
        nn.init.zeros_(model.second.weight), nn.init.zeros_(model.second.bias)
    assert share_of_work(plain, skipping) == 1
    for model in (plain, skipping):
        nn.init.eye_(model.second.weight)
    with pytest.warns(ours.MasklessWarning, match="place"):
        assert share_of_work(plain, skipping) == 1


def test_a_schedule_of_rates_and_sizes_needs_few_trials():
    _, model, _ = pair(Block)
    for number in range(40):
        model.path.rate = number / 40
        model(*[torch.randn(7 + number, 50 + number, WIDTH).double()] * 2)
    (site,) = histories_of(model).by_site.values()
    assert len(site.rulings) == 1


@pytest.mark.parametrize("rate", [0.0, 1e-9, 1.0])
def test_all_kept_and_all_dropped(rate):
    plain, skipping, _ = pair(Block)
    plain.path.rate = skipping.path.rate = rate
    assert share_of_work(plain, skipping) == (1 / 8 if rate == 1 else 1)


@pytest.mark.parametrize("options", [{"batch_axis": 1}, {"unbatched": ["dropout"]}])
def test_keyed_sites_without_ids_along_axis_0_keep_the_batch_whole(options):
    plain, skipping, _ = pair(Block)
    run = lambda model: lambda *inputs: model(*[each.repeat(1, 2, 1) for each in inputs])  # noqa: E731
    assert share_of_work(plain, skipping, run=run, **options) == 1


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpoints(use_reentrant):
    plain, skipping, _ = pair(branching.Nesting)
    run = lambda model: lambda *inputs: checkpoint(model, *inputs, use_reentrant=use_reentrant)  # noqa: E731
    assert share_of_work(plain, skipping, run=run) < 1

    found = []
    for call in (run(skipping), skipping):  # Without a key, and with a hook that comes too late for the first run.
        torch.manual_seed(3)
        x, other = leaves(*[(8, 4, WIDTH)] * 2, dtype="float64")
        out = call(x, other)
        with skipping.first.register_forward_hook(lambda *args: None):
            out.sin().sum().backward()
        found.append(x.grad)
    assert_close(*found)


def test_a_trial_draws_nothing_and_leaves_no_gradient():
    _, model, _ = pair(branching.WithAttention)
    x, outs = torch.randn(8, 4, WIDTH).double(), []
    for _ in range(2):
        torch.manual_seed(3)
        outs += [torch.cat([model(x, x).flatten(), torch.rand(1)])]
    assert_equal(*outs)
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize("cls", [Block, branching.AddedInPlace, branching.AfterAShortcut])
def test_autocast(cls):
    plain, skipping, _ = pair(cls)
    x, outs = torch.randn(8, 4, WIDTH), []
    for model in (plain.float(), skipping.float()):
        with torch.autocast("cpu"), ours.keyed(model, 1, IDS), FlopCounterMode(display=False) as counter:
            outs.append((model(x, x), counter.get_total_flops()))
    assert outs[1][0].dtype == outs[0][0].dtype
    assert outs[1][1] < outs[0][1]
    assert_close(outs[1][0], outs[0][0], "bfloat16")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_monte_carlo(mode):
    plain, skipping, _ = pair(branching.WithABatchNorm)
    x, outs = torch.randn(8, 4, WIDTH).double(), []
    for model in (plain.eval(), skipping.eval()):
        with mode(), ours.monte_carlo(model), ours.keyed(model, 1, IDS), FlopCounterMode(display=False) as counter:
            outs.append((model(x, x), counter.get_total_flops()))
    assert_close(outs[1][0], outs[0][0])
    assert outs[1][1] < outs[0][1]
    assert_equal(skipping(x, x), plain(x, x))


def test_without_a_key_the_distribution_is_the_same():
    _, model, _ = pair(Block)
    x = torch.randn(1, 1, WIDTH).double().expand(4000, 1, WIDTH)
    branch = (model(x, x) - x).detach()
    assert_share(branch[:, 0, 0] == 0, 0.6)
    assert_close(branch.abs().amax(0), (model.eval()(x, x) - x)[0].abs() / 0.4)


def test_without_other_dropout_a_seed_trains_the_same_weights():
    weights = []
    for model in pair(branching.AfterAShortcut)[:2]:
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(10):
            model(torch.randn(8, 4, WIDTH).double(), None).sin().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        weights.append(nn.utils.parameters_to_vector(model.parameters()))
    assert_close(*weights)


RECORDERS = {"export": lambda model, inputs: torch.export.export(model, inputs).module()}
if hasattr(torch.jit, "trace"):
    RECORDERS["trace"] = partial(torch.jit.trace, check_trace=False)


@pytest.mark.parametrize("record", RECORDERS.values(), ids=RECORDERS)
@pytest.mark.filterwarnings("ignore:this program is exported")
def test_a_recorded_program_does_not_freeze_a_subset(record):
    _, model, _ = pair(branching.AddedInPlace)
    x = torch.randn(64, 4, WIDTH).double()
    model(x, x)
    program = record(model, (x, x.clone()))
    assert not (program(x, x) == x).equal(program(x, x) == x)


def test_the_report_follows_the_latest_step():
    _, model, report = pair(Block)
    x = torch.randn(8, 4, WIDTH).double()
    replica = model._replicate_for_data_parallel()
    others = {
        "too little": lambda: model(x[:1], x[:1]),
        "transformed": lambda: torch.func.vjp(model, x, x),
        "DataParallel": lambda: replica(x, x),
    }
    for reason, run in others.items():
        run()
        assert reason in report.not_skipped["path"]
        assert not report.skipped
        model(x, x)
        assert (list(report.skipped), report.not_skipped) == (["path"], {})


def test_copies_and_pickles_go_on_skipping_and_unpatch_ends_it():
    plain, skipping, report = pair(branching.Fused)
    share = share_of_work(plain, skipping)
    for other in (copy.deepcopy(skipping), pickle.loads(pickle.dumps(skipping))):
        assert share_of_work(plain, other) == share < 1
    assert pickle.loads(pickle.dumps(report)) == report
    ours.unpatch(skipping)
    assert type(skipping) is branching.Fused
    assert vars(skipping).keys() == vars(branching.Fused()).keys()


def test_a_report_that_was_pickled_without_the_new_fields():
    report = ours.PatchReport({"a": "b"})
    del report.skipped, report.not_skipped
    assert pickle.loads(pickle.dumps(report)) == ours.PatchReport({"a": "b"})


@pytest.mark.parametrize("name", EACH_LIBRARY)
def test_libraries(name):
    make, count = LIBRARIES[name]
    plain, skipping, report = pair(make)
    assert (len(report.skipped), report.not_skipped) == (count, {})
    images = torch.randn(8, 3, 32, 32).double()

    def run(model):
        return lambda *_: out if isinstance(out := model(images), torch.Tensor) else out[0]

    assert share_of_work(plain, skipping, run=run) < 0.95
    # Torchvision's first block has a drop path with a rate of 0.
    assert len(report.skipped) == count - name.startswith("torchvision")


def test_as_many_images_as_patches():
    plain, skipping, _ = pair(LIBRARIES["dinov3"][0])
    images = torch.randn(8, 3, 16, 32).double()
    assert share_of_work(plain, skipping, run=lambda model: lambda *_: model(images)[0]) < 0.95
    assert not ours.patch(skipping, skip=True).not_skipped


@pytest.mark.vision
def test_the_advice_for_timms_resnet():
    model = timm_model("resnet10t")
    assert "A frozen one" in ours.patch(model, skip=True).not_skipped["layer2.0.drop_path"]
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.eval()
    assert "Call drop_branch" in ours.patch(model, skip=True).not_skipped["layer2.0.drop_path"]


def test_hugging_faces_checkpointing_and_hidden_states():
    plain, skipping, _ = pair(LIBRARIES["dinov2"][0])
    images = torch.randn(8, 3, 32, 32).double()
    for model in (plain, skipping):
        model.gradient_checkpointing_enable()
    assert share_of_work(plain, skipping, run=lambda model: lambda *_: model(images)[0]) < 0.95
    run = lambda model: lambda *_: torch.stack(model(images, output_hidden_states=True).hidden_states)  # noqa: E731
    with pytest.warns(ours.MasklessWarning, match="hooks"):
        assert share_of_work(plain, skipping, run=run) < 1
