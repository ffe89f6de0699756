"""`drop_branch`, against the expression that it stands for."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskless.torch as ours
from drawing import calls_of
from maskless import Key
from maskless.torch._subsets import Computed, Subset
from support import DEVICE, assert_close, assert_equal, assert_share, leaves, normal, tensor

IDS = [40, 7, 9, 3, 11, 2, 85, 6]
ON_CPU = pytest.mark.skipif(DEVICE != "cpu", reason="other devices round the batch up, or run it whole")


def written_out(branch, x, *batched, p, training=True, residual=None, scale_by_keep=True, **options):
    y = ours.drop_path(branch(x, *batched), p, training, scale_by_keep, **options)
    return (x if residual is None else residual) + y


def results(out, inputs):
    dy = tensor(normal(out.shape, seed=9)).to(out.dtype)
    return [out, *torch.autograd.grad(out, inputs, dy)]


def assert_same(found, expected, dtype=None):
    for each, right in zip(found, expected, strict=True):
        assert each.dtype == right.dtype
        assert_close(each, right, dtype)


@pytest.mark.kernels
@settings(max_examples=40)
@given(
    batch=st.integers(1, 20),
    inner=st.sampled_from([(), (5,), (3, 4), (2, 4100)]),
    p=st.sampled_from([0.0, 0.05, 0.5, 0.95, 1.0]),
    key=st.integers(0, 99),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_result_and_gradients(batch, inner, p, key, flags):
    training, scales, has_residual, has_ids = flags
    x, other, residual, weight = inputs = leaves(*[(batch, *inner)] * 3, (), dtype="float64")
    options = {"p": p, "training": training or p == 0.5, "scale_by_keep": scales, "rng": key}
    options |= {"residual": residual if has_residual else None, "samples": range(7, 7 + batch) if has_ids else None}
    found, expected = (
        results(call(lambda x, _, y: (x * weight).sin() * y, x, None, other, **options) + 0 * residual, inputs)
        for call in (ours.drop_branch, written_out)
    )
    assert_same(found, expected)


@ON_CPU
@pytest.mark.parametrize("rng", [3, Key(3, 1), torch.tensor([5, 6])])
def test_the_branch_sees_only_the_kept_samples(rng):
    x, seen = torch.arange(32.0), []
    ours.drop_branch(lambda x, y: seen.extend([x, y]) or x, x, x.long(), p=0.4, rng=rng)
    for each in seen:
        assert_equal(each, x[ours.keep_mask(32, 0.4, rng=rng)])


def test_fresh_masks_follow_the_seed_and_the_rate():
    x = tensor(normal(4000)) * 0
    outs = [torch.manual_seed(seed) and ours.drop_branch(lambda x: x + 1, x, p=0.3) for seed in (1, 1, 2)]
    assert outs[0].equal(outs[1])
    assert not outs[0].equal(outs[2])
    assert_share(outs[0] == 0, 0.3)


@pytest.mark.parametrize("width", [3, 3000])
def test_nothing_is_saved_but_the_rows(width):
    (x,), saved = leaves((8, 4, width)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        ours.drop_branch(torch.neg, x, p=0.5, rng=1)
    assert sum(each.numel() for each in saved) <= 8


def test_every_parameter_has_a_gradient_when_all_samples_are_dropped():
    layer, (x,) = nn.Linear(4, 4, device=DEVICE), leaves((6, 4))
    out = ours.drop_branch(layer, x, p=1.0)
    out.sum().backward()
    assert_equal(out, x)
    assert all(each.grad is not None and not each.grad.any() for each in layer.parameters())


@ON_CPU
@pytest.mark.parametrize("size", [2, 64])
def test_channels_last_stays_so(size):
    x, seen = torch.randn(8, 3, size, size).contiguous(memory_format=torch.channels_last), []
    out = ours.drop_branch(lambda x: seen.append(x) or x.contiguous(), x, p=0.5, rng=1)
    assert out.stride() == seen[0].stride() == x.stride()


@ON_CPU
@pytest.mark.parametrize("width", [4, 9000])
def test_second_derivatives(width):
    x = torch.randn(6, 1, dtype=torch.float64, requires_grad=True)

    def call(x):
        return ours.drop_branch(torch.sin, x.expand(6, width), p=0.5, rng=1)[:, :2]

    assert torch.autograd.gradcheck(call, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, x)


@ON_CPU
@pytest.mark.parametrize("shape", [(8, 16), (8, 600, 16)])
def test_autocast(shape):
    layer, inputs = nn.Linear(16, 16), leaves(shape)
    with torch.autocast("cpu"):
        outs = [call(layer, *inputs, p=0.5, rng=1) for call in (ours.drop_branch, written_out)]
    assert_same(*(results(out, inputs) for out in outs), "bfloat16")


@ON_CPU
@pytest.mark.parametrize("width", [4, 9000])
def test_samples_that_only_fill_a_gpus_batch_count_for_nothing(width):
    inputs, factors = leaves((40, width)), ours.drop_path(torch.ones(40, 1), 0.45, True, rng=2)
    subset = Subset.chosen_by(factors, torch.device("cuda"))
    assert subset.kept < len(subset.rows) < 40
    out = Computed(subset.of(*inputs).sin(), subset).plus(*inputs, is_first=False)
    assert_same(results(out, inputs), results(written_out(torch.sin, *inputs, p=0.45, rng=2), inputs))


def test_a_result_that_broadcasts_and_an_input_of_integers():
    table, residual = inputs = leaves((9, 1, 5), (8, 3, 5))
    tokens = torch.arange(8, device=DEVICE)
    outs = [
        call(table.__getitem__, tokens, p=0.5, residual=residual, rng=1) for call in (ours.drop_branch, written_out)
    ]
    assert_same(*(results(out, inputs) for out in outs))


class Inner(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.drop = call, nn.Dropout(0.3)

    def forward(self, x):
        if self.call is written_out:
            return x + ours.drop_path(self.drop(x.sin()), 0.4, True)
        return ours.drop_branch(lambda x: self.drop(x.sin()), x, p=0.4)


class Outer(nn.Module):
    def __init__(self, call, wrap):
        super().__init__()
        self.call, self.wrap, self.drop, self.inner = call, wrap, nn.Dropout(0.3), Inner(call)

    def forward(self, x):
        return self.wrap(self.block, x)

    def block(self, x):
        def branch(x):
            return self.drop(self.wrap(self.inner, x))

        if self.call is written_out:
            return x + ours.drop_path(branch(x), 0.4, True)
        return ours.drop_branch(branch, x, p=0.4)


WRAPS = {
    "plain": lambda function, x: function(x),
    "checkpoint": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
}


@pytest.mark.kernels
@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("options", [{}, {"batch_axis": 1}, {"unbatched": ["inner.drop"]}])
def test_keyed_dropout_inside_keeps_each_samples_mask(wrap, options):
    found = []
    for call in (ours.drop_branch, written_out):
        (x,), model = leaves((8, 8, 6)), Outer(call, WRAPS[wrap])
        ours.patch(model)
        with ours.keyed(model, 5, IDS, **options):
            out = model(x)
        out.sin().sum().backward()
        found.append([out, x.grad])
    assert_same(*found)


class OnlyABranch(nn.Module):
    def forward(self, x):
        return ours.drop_branch(torch.sin, x, p=0.5, training=self.training)


def test_keyed_and_monte_carlo_find_a_module_that_only_calls_it():
    (x,), model = leaves((8, 3)), OnlyABranch().eval()
    with ours.monte_carlo(model), ours.keyed(model, 5, IDS):
        out = model(x)
    assert 0 < (out == x).all(1).sum() < 8
    ours.patch(model.train())
    with ours.keyed(model, 5, IDS[::-1]):
        assert_close(model(x.flip(0)).flip(0), out)


@ON_CPU
def test_compiled_and_transformed_calls():
    (x,) = inputs = leaves((8, 5))

    def call(x):
        return ours.drop_branch(torch.sin, x, p=0.5, rng=1)

    expected = results(written_out(torch.sin, x, p=0.5, rng=1), inputs)
    assert_same(results(torch.compile(call, backend="aot_eager", fullgraph=True)(x), inputs), expected)
    assert_close(torch.func.vjp(call, x)[1](tensor(normal(x.shape, seed=9)))[0], expected[1])
    assert call(x.to("meta")).shape == x.shape


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"p": 1.5}, ValueError, r"p must.*1\.5"),
        ({"p": -0.1}, ValueError, r"p must.*-0\.1"),
        ({"p": float("nan")}, ValueError, "p must.*nan"),
        ({"branch": 3}, TypeError, "branch must.*int"),
        ({"x": [1.0]}, TypeError, "x must.*list"),
        ({"x": torch.ones(())}, ValueError, r"x must.*\(\)"),
        ({"batched": [None, torch.ones(7)]}, ValueError, r"batched\[1\] must have 8 samples.*\(7,\)"),
        ({"batched": [2]}, TypeError, r"batched\[0\] must.*int"),
        ({"residual": torch.ones(1, 4)}, ValueError, r"residual must have 8 samples.*\(1, 4\)"),
        ({"branch": lambda x: x[1:]}, ValueError, "result of branch must have . samples"),
        ({"branch": lambda x: x[:, 0]}, ValueError, "result of branch must have 2 axes"),
        ({"branch": lambda x: (x,)}, TypeError, "result of branch must.*tuple"),
        ({"branch": torch.relu_}, ValueError, "branch must not change its arguments"),
        ({"residual": torch.ones(8, 5)}, ValueError, r"residual must fit.*\(8, 5\)"),
        ({"training": "no"}, TypeError, "training must be True or False, got 'no'"),
        ({"scale_by_keep": None}, TypeError, "scale_by_keep must be"),
        ({"samples": [1, 2]}, ValueError, "samples"),
        ({"rng": "seed"}, TypeError, "rng"),
    ],
)
def test_bad_input(change, error, message, training):
    given = {"branch": torch.neg, "x": torch.ones(8, 4), "batched": [], "p": 0.5, "rng": 1}
    given |= {"training": training} | change
    with pytest.raises(error, match=message):
        ours.drop_branch(given.pop("branch"), given.pop("x"), *given.pop("batched"), **given)


class DropsInAMethod(nn.Module):
    def branch(self, x):
        return torch.nn.functional.dropout(x.sin(), 0.3)

    def forward(self, x):
        return ours.drop_branch(self.branch, x, p=0.4)


@pytest.mark.kernels
def test_a_keyed_sample_gets_its_masks_on_every_route():
    (x,), model = leaves((8, 3, 5)), DropsInAMethod()
    ours.patch(model)
    together = results(ours.keyed(model, 5, IDS)(model)(x), [x])
    alone = torch.cat([ours.keyed(model, 5, [number])(model)(x[row : row + 1]) for row, number in enumerate(IDS)])
    assert_same(results(alone, [x]), together)
    assert ours.check_keyed(model, x)


def test_compiled_and_mapped_routes_draw_in_the_same_order():
    torch.compiler.reset()
    x, model = torch.randn(8, 3, 5), DropsInAMethod()
    ours.patch(model)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(*(ours.keyed(model, 5, IDS)(each)(x) for each in (compiled, model)))
    calls = calls_of(model)
    draws = ours.sample_outputs(model, x, draws=20, rng=1)
    assert len(calls) < 20
    assert_close(draws[:2], ours.sample_outputs(model, x, draws=2, rng=1))


class WithNorms(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixing, self.frozen = nn.Sequential(nn.BatchNorm1d(2)), nn.BatchNorm1d(2).eval()

    def helper(self, x):
        return self.mixing(x)

    def method(self, x):
        return self.helper(x).sin()


def inner_function(block):
    def inner(x):
        return block.mixing(x)

    return lambda x: inner(x).sin()


def in_a_list(block):
    layers = [block.mixing]
    return lambda x: layers[0](x)


def through_a_helper(block, x):
    return block.mixing(x)


class HoldingANorm:
    def __init__(self, block):
        self.block = block

    def __call__(self, x):
        return self.block.mixing(x)


REACHING_A_NORM = {
    "a module": lambda block: block.mixing,
    "a module without statistics": lambda block: nn.BatchNorm1d(2, track_running_stats=False).eval(),
    "a method": lambda block: block.method,
    "a forward": lambda block: block.mixing.forward,
    "a closure": lambda block: lambda x: block.method(x),
    "a default": lambda block: lambda x, layer=block.mixing: layer(x),
    "a partial call": lambda block: partial(WithNorms.method, block),
    "a checkpoint": lambda block: partial(checkpoint, block.method, use_reentrant=False),
    "an inner function": inner_function,
    "a list": in_a_list,
    "a helper": lambda block: lambda x: block.frozen(through_a_helper(block, x)),
    "an object": HoldingANorm,
    "the function": lambda block: lambda x: F.batch_norm(x, None, None, training=True),
    "the operator": lambda block: lambda x: torch.batch_norm(x, None, None, None, None, True, 0.1, 1e-5, False),
}


@pytest.mark.filterwarnings("ignore:drop_branch runs its branch whole.*batch norm")
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("way", REACHING_A_NORM)
def test_a_branch_with_a_batch_norm_in_training_runs_whole(way, is_compiled):
    torch.compiler.reset()
    blocks, x = [WithNorms(), WithNorms()], torch.randn(8, 2, 5)
    branch, twin = map(REACHING_A_NORM[way], blocks)
    call = torch.compile(ours.drop_branch, backend="eager") if is_compiled else ours.drop_branch
    assert_close(call(branch, x, p=0.5, rng=1), written_out(twin, x, p=0.5, rng=1))
    assert_close(*(block.mixing[0].running_mean for block in blocks))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripted_batch_norms():
    block, x = WithNorms(), torch.randn(8, 2, 5)
    for branch in (torch.jit.script(block.mixing), torch.jit.freeze(torch.jit.script(block.frozen))):
        assert_close(*(call(branch, x, p=0.5, rng=1) for call in (ours.drop_branch, written_out)))


class FunctionalNorm(nn.Module):
    def forward(self, x):
        return F.batch_norm(x, torch.zeros(2).to(x), torch.ones(2).to(x), training=self.training)


def view_of_an_edited_result(norm, x):
    view = (y := norm(x))[:]
    y.mul_(2)
    return view


HIDING_A_NORM = {
    "a view": lambda block: partial(view_of_an_edited_result, block.functional),
    "a forward": lambda block: block.functional,
    "a computed name": lambda block: lambda x, name="mixing": block.frozen(getattr(block, name)(x)),
    "tokens as samples": lambda block: lambda x: block.functional(x.mT.flatten(0, 1)).view(len(x), 5, 2).mT,
    "a checkpoint": lambda block: partial(checkpoint, block.functional, use_reentrant=False),
}


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("way", HIDING_A_NORM)
def test_a_batch_norm_that_only_the_run_shows_is_refused(way, wrap):
    block, (x,) = WithNorms().to(DEVICE), leaves((8, 2, 5))
    block.functional = FunctionalNorm()
    branch = HIDING_A_NORM[way](block)
    with pytest.raises(ValueError, match=r"branch must treat each sample by itself.*batch norm.*eval\(\)"):
        WRAPS[wrap](partial(ours.drop_branch, branch, p=0.5, rng=1), x).sum().backward()
    block.eval()
    assert_same(*(results(call(branch, x, p=0.5, rng=1), [x]) for call in (ours.drop_branch, written_out)))


class StandardisedConvolution(nn.Conv1d):
    def forward(self, x):
        weight = F.batch_norm(self.weight.view(1, 2, -1), None, None, training=True).view_as(self.weight)
        return F.instance_norm(F.conv1d(x, weight, padding=1))


@pytest.mark.parametrize("p", [0.5, 1.0])
def test_batch_norms_before_the_branch_or_of_one_row_do_not_stop_it(p):
    layer, x, seen = StandardisedConvolution(2, 2, 3), nn.BatchNorm1d(2)(torch.randn(8, 2, 5)), []
    out = ours.drop_branch(lambda x: seen.append(len(x)) or layer(x), x, p=p, rng=1)
    assert seen[0] < 8
    assert_close(out, written_out(layer, x, p=p, rng=1))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_frozen_batch_norm_beside_one_in_training_is_skipped(is_compiled):
    block, x = WithNorms(), torch.randn(8, 2, 5)
    call = torch.compile(ours.drop_branch, backend="eager", fullgraph=True) if is_compiled else ours.drop_branch
    for _ in range(2):  # The first profile would show the compiler's tensors too.
        with torch.profiler.profile(record_shapes=True) as profile:
            call(lambda x: block.frozen(x), x, p=0.5, rng=1)
    sizes = {each.input_shapes[0][0] for each in profile.events() if each.name == "aten::batch_norm"}
    assert sizes == {int(ours.keep_mask(8, 0.5, rng=1).sum())} != {8}
