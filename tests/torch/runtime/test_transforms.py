"""Every operation under PyTorch's transforms."""

import contextlib
import io

import onnx
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import cases
import maskless.torch as ours
from maskless import Key, Shard
from maskless._ops import plan
from support import DEVICE, assert_close, assert_equal, assert_independent, normal, tensor

SHAPE = (2, 3, 5)
MORE = [
    cases.Case(
        "alpha", lambda shape: [shape], lambda x, p, **where: ours.alpha_dropout(x, p, True, **where), None, None
    ),
    cases.Case(
        "masked_attention",
        lambda shape: [(2, *shape[:-1], 3), (2, 1, shape[-1], 3), (2, 1, shape[-1], 2), shape[1:]],
        lambda *inputs, **where: ours.scaled_dot_product_attention(*inputs, True, enable_gqa=True, **where),
        None,
        None,
    ),
    cases.Case(
        "prenorm",
        lambda shape: [shape, shape, shape[-1:]],
        lambda *inputs, **where: torch.mul(*ours.dropout_add_rms_norm(*inputs, prenorm=True, **where)),
        None,
        None,
    ),
    cases.Case(
        "apply_mask",
        lambda shape: [shape],
        lambda x, p, **where: ours.apply_mask(
            x, ours.keep_mask(x.shape, p, packed=True, device=x.device, **where), p, packed=True
        ),
        None,
        None,
    ),
]
EVERY = cases.ALL + MORE


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def keyed(case, rng=7):
    return lambda *inputs: case.call(*inputs, 0.3, rng=rng)


def loss_of(function):
    return lambda *inputs: function(*inputs).sin().sum()


def assert_all_close(found, expected):
    for each, right in zip(found, expected, strict=True):
        assert_close(each, right)


def results(function, inputs, *extra):
    out = function(*inputs, *extra)
    return out, *torch.autograd.grad(out.sin().sum(), inputs)


@cases.each(EVERY)
def test_first_and_second_derivatives_in_both_modes(case):
    inputs = case.inputs(SHAPE, "float64")
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(keyed(case), inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(keyed(case), inputs, check_fwd_over_rev=True, **options)


@cases.each(EVERY)
def test_func_grad_jvp_and_hessians(case):
    inputs, loss = tuple(case.inputs(SHAPE, "float64")), loss_of(keyed(case))
    expected = torch.autograd.grad(loss(*inputs), inputs)
    assert_all_close(torch.func.grad(loss, tuple(range(len(inputs))))(*inputs), expected)
    slope = sum((gradient * each).sum() for gradient, each in zip(expected, inputs, strict=True))
    assert_close(torch.func.jvp(loss, inputs, inputs)[1], slope)
    hessian = torch.func.jacrev(torch.func.jacrev(loss))(*inputs)
    assert hessian.any()
    assert_close(torch.func.jacfwd(torch.func.jacfwd(loss))(*inputs), hessian)
    assert_close(torch.func.hessian(loss)(*inputs), hessian)


@cases.each(EVERY)
def test_per_sample_gradients(case):
    (first, *rest), keys = case.inputs(SHAPE), tensor([[1, 2], [3, 4], [5, 6]])
    samples = torch.stack([first, first * 2, -first], 1)
    gradient = torch.func.grad(lambda key, *inputs: loss_of(keyed(case, key))(*inputs), len(rest) + 1)
    mapped = torch.vmap(gradient, (0, 1, *[None] * len(rest)))(keys, samples, *rest)
    for sample, key, found in zip(samples.unbind(1), keys, mapped, strict=True):
        assert_close(found, results(keyed(case, key), [sample, *rest])[-1])


@cases.each(EVERY)
@pytest.mark.parametrize("mapped", [True, False])
def test_vmap_randomness(case, mapped):
    first, *rest = case.inputs((2, 8, 16))

    def run(randomness):
        return torch.vmap(lambda x: case.call(x if mapped else first, *rest, 0.3), randomness=randomness)(
            torch.stack([first] * 2)
        )

    assert_equal(*run("same"))
    assert not torch.equal(*run("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        run("error")


def test_vmap_draws_independent_masks():
    assert_independent(
        *torch.vmap(lambda x: ours.dropout(x, 0.3), randomness="different")(torch.ones(2, 9000, device=DEVICE)), 0.3
    )


@cases.each(EVERY)
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(case, reentrant):
    def run(wrap):
        torch.manual_seed(1)
        inputs = case.inputs(SHAPE)
        wrap(lambda *inputs: case.call(*inputs, 0.3).sin(), *inputs).sum().backward()
        return *(each.grad for each in inputs), torch.rand(4, device=DEVICE)

    expected = run(lambda function, *inputs: function(*inputs))
    assert_all_close(run(lambda *arguments: checkpoint(*arguments, use_reentrant=reentrant)), expected)


def test_checkpointing_a_generator_is_not_silent():
    generator, x = torch.Generator(DEVICE), tensor(normal(8), grad=True)
    out = checkpoint(lambda x: ours.dropout(x, 0.3, rng=generator), x, use_reentrant=True)
    with pytest.warns(RuntimeWarning, match="gradients are wrong"):
        out.sum().backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_compiled_checkpointing(reentrant):
    def function(x):
        return checkpoint(lambda x: ours.dropout(x * x, 0.3).square(), x, use_reentrant=reentrant)

    x = torch.ones(2000, device=DEVICE, requires_grad=True)
    out = torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    state = torch.get_rng_state()
    out.sum().backward()
    assert_close(x.grad, 4 * out)
    assert_equal(torch.get_rng_state(), state)


def test_inductor_with_dynamic_shapes():
    """One graph holds every operation, because each compilation takes many seconds."""

    def function(groups, key, x):
        outs = [case.call(*inputs, 0.3, rng=key) for case, inputs in zip(cases.ALL, groups, strict=True)]
        recomputed = checkpoint(lambda x: ours.dropout(x * x, 0.3).square(), x, use_reentrant=False)
        return outs, ours.dropout(x, 0.3), ours.dropout(x, 0.3), recomputed

    counter, fresh = CompileCounterWithBackend("inductor"), []
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for shape, key in [((3, 7, 40), Key(1)), ((4, 9, 24), Key(2**64 - 1, 5))]:
        groups, x = [case.inputs(shape) for case in cases.ALL], torch.ones(9000, device=DEVICE, requires_grad=True)
        outs, *twins, recomputed = compiled(groups, key, x)
        (sum(out.sin().sum() for out in outs) + recomputed.sum()).backward()
        for case, inputs, out in zip(cases.ALL, groups, outs, strict=True):
            assert_all_close([out, *(each.grad for each in inputs)], results(keyed(case, key), inputs))
        assert_close(x.grad, 4 * recomputed)
        assert_independent(*twins, 0.3)
        fresh.append(twins[0])
    assert_independent(*fresh, 0.3)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "keys", [[3, 4, 2**64 - 1], [torch.tensor([seed]) for seed in range(3)]], ids=["int", "tensor"]
)
def test_new_keys_do_not_recompile(keys):
    def function(x, key):
        return ours.dropout(x.clone(), 0.3, inplace=True, rng=key, shared_axes=(0,), shard=Shard((9, 99), (1, 2)))

    counter, x = CompileCounterWithBackend("aot_eager"), tensor(normal((4, 40)))
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for key in keys:
        assert_equal(compiled(x, key), function(x, key))
    assert counter.frame_count == 1


@cases.each(MORE)
def test_fullgraph(case):
    inputs = case.inputs(SHAPE)
    assert_all_close(
        results(torch.compile(keyed(case), fullgraph=True, backend="aot_eager"), inputs), results(keyed(case), inputs)
    )


class Calls(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, *inputs):
        return self.case.call(*inputs, 0.3, self.training)


def exported(module, inputs):
    buffer = io.BytesIO()
    torch.export.save(torch.export.export(module, inputs), buffer)
    return torch.export.load(buffer).module()


CAPTURES = {
    "export": exported,
    "make_fx": lambda module, inputs: make_fx(lambda *inputs: module(*inputs))(*inputs),
}
HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")  # torch 2.16 has neither `script` nor `trace`
if HAS_TORCHSCRIPT:
    CAPTURES["trace"] = lambda module, inputs: torch.jit.trace(module, inputs, check_trace=False)


@cases.each(cases.ALL)
@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:this program is exported")
def test_captured_graphs_draw_afresh(case, capture):
    inputs = tuple(case.inputs((2, 8, 16)))
    captured = CAPTURES[capture](Calls(case), inputs)
    torch.manual_seed(3)
    found = [results(captured, inputs) for _ in range(3)]
    torch.manual_seed(3)
    for each in found:
        assert_all_close(each, results(Calls(case), inputs))
    assert not torch.equal(found[0][0], found[1][0])


@cases.each(cases.ALL)
def test_evaluation_exports_standard_operations(case):
    module, inputs = Calls(case).eval(), tuple(case.inputs(SHAPE))
    program = torch.export.export(module, inputs)
    assert "ops.maskless" not in program.graph_module.code
    assert_close(program.module()(*inputs), module(*inputs))


def test_a_model_with_our_modules_leaves_python():
    model = nn.Sequential(
        nn.Linear(5, 5), ours.Dropout(0.3), ours.Dropout1d(0.3), ours.AlphaDropout(0.3), ours.DropPath(0.3)
    )
    model, x = model.eval(), torch.randn(SHAPE)
    scripted = (torch.jit.script(model), torch.jit.trace(model, x)) if HAS_TORCHSCRIPT else ()
    for converted in (*scripted, torch.fx.symbolic_trace(model)):
        assert_equal(converted(x), model(x))
    program = torch.onnx.export(model, (x,), verbose=False)
    onnx.checker.check_model(program.model_proto)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    assert_close(program(x)[0], model(x))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "maskless":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


@cases.each(EVERY)
def test_opcheck(case):
    inputs = case.inputs(SHAPE)
    with Recorder() as recorder:
        found = results(keyed(case), inputs)
    assert_all_close(found, results(keyed(case), inputs))
    assert recorder.calls
    for number, (operator, arguments) in enumerate(recorder.calls):
        arguments = [
            each.detach().requires_grad_(each.is_floating_point()) if torch.is_tensor(each) else each
            for each in arguments
        ]
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"] + ["test_aot_dispatch_dynamic"] * (
            not number
        )
        torch.library.opcheck(operator, tuple(arguments), test_utils=checks)


@cases.each(EVERY)
def test_meta_fake_inference_and_autocast(case):
    inputs = case.inputs(SHAPE)
    expected = results(keyed(case), inputs)
    metas = [each.detach().to("meta").requires_grad_() for each in inputs]
    with FakeTensorMode() as mode:
        fakes = results(keyed(case, None), [mode.from_tensor(each) for each in inputs])
    for found in (fakes, results(keyed(case, None), metas)):
        assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in expected]
    with torch.inference_mode():
        assert_equal(keyed(case)(*(each.clone() for each in inputs)), expected[0])
    with torch.autocast(DEVICE, torch.bfloat16):
        lowered = results(keyed(case), inputs)
    assert (lowered[0].dtype == torch.bfloat16) == (case.name in ("linear", "attention", "masked_attention"))
    for found, right in zip(lowered, expected, strict=True):
        torch.testing.assert_close(found.float(), right, rtol=0.1, atol=0.1)


def test_forward_mode_on_another_thread_does_not_confuse_layouts(monkeypatch):
    """Its level is the process's, so it can begin between the start of a launch and its end."""
    x, run = torch.ones(4, 8, requires_grad=True), plan.run
    out, dy = ours.dropout(x, 0.37, rng=1), torch.arange(32.0).view(8, 4).T
    with contextlib.ExitStack() as meanwhile:

        def run_and_enter(*arguments):
            monkeypatch.undo()
            meanwhile.enter_context(torch.autograd.forward_ad.dual_level())
            return run(*arguments)

        monkeypatch.setattr(plan, "run", run_and_enter)
        torch.autograd.grad(out, x, dy.contiguous(), retain_graph=True)
        found = torch.autograd.grad(out, x, dy)[0]
    assert_close(found, ours.dropout(dy, 0.37, rng=1))
