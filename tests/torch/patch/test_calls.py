"""A patched model accepts every call that the stock one does, with the same results."""

import copy
import io
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskless.torch as ours
from families import lora, output, who_draws
from measuring import saved_bytes
from support import assert_close, assert_equal, normal, run_python, tensor

TINY = 1e-12


def randoms(*shapes):
    return [tensor(normal(shape, "float64", seed), grad=True) for seed, shape in enumerate(shapes)]


def both(forward):
    """A stock and a patched module with this forward."""
    cls = type("Own", (nn.Module,), {"forward": forward})
    stock, patched = cls(), cls()
    ours.patch(patched)
    return stock, patched


def results(module, inputs):
    out = module(*inputs)
    wanted = [*inputs, *(each for each in module.parameters() if each.requires_grad)]
    return [out, *torch.autograd.grad(out.sin().sum(), wanted, materialize_grads=True)]


def assert_same_results(patched, stock, inputs):
    for actual, expected in zip(results(patched, inputs), results(stock, inputs), strict=True):
        assert_close(actual, expected, "float32")


def attend(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, k, v, mask, TINY, **options)


def with_inference_mask(self, q, k, v):
    with torch.inference_mode():
        mask = torch.ones(6, 6).tril() > 0
    return attend(q, k, v, mask)


def edits_its_mask(self, q, k, v):
    mask = torch.ones(6, 6, dtype=torch.bool).tril()
    first = attend(q, k, v, mask)
    mask[1:, 0] = False
    second = attend(q, k, v, mask)
    mask.numpy()[2:, 1] = False  # this passes the version counter by
    return first + second * attend(q, k, v, mask)


def edits_its_inputs(self, q, k, v):
    h, k = q * 1, k * 1
    h += attend(h, k, v)
    k *= 2
    return h + k


def edits_the_result(self, q, k, v):
    out = attend(q, k, v)
    out *= 2
    return out


def views_the_result(self, q, k, v):
    return attend(*(each.transpose(1, 2).contiguous().transpose(1, 2) for each in (q, k, v))).view(-1)


ATTENTION = {
    "boolean mask": lambda self, q, k, v: attend(q, k, v, (torch.arange(6) < 4).expand(2, 4, 6, 6)),
    "learned mask": lambda self, q, k, v: attend(q, k, v, q[:1, :, :, :6].expand(2, 4, 6, 6)),
    "causal": lambda self, q, k, v: attend(q, k, v, is_causal=True),
    "scale": lambda self, q, k, v: attend(q, k, v, scale=0.9),
    "tensor scale": lambda self, q, k, v: attend(q, k, v, scale=torch.tensor(0.75)),
    "grouped": lambda self, q, k, v: attend(q, k[:, :2], v[:, :2], enable_gqa=True),
    "one tensor": lambda self, q, k, v: attend(q, q, q),
    "inference mask": with_inference_mask,
    "edited mask": edits_its_mask,
    "edited inputs": edits_its_inputs,
    "edited result": edits_the_result,
    "viewed result": views_the_result,
}


@pytest.mark.parametrize("call", ATTENTION)
def test_attention(call):
    (stock, patched), inputs = both(ATTENTION[call]), randoms(*[(2, 4, 6, 8)] * 3)
    assert_same_results(patched, stock, inputs)
    assert who_draws(patched, *inputs) == who_draws(stock, *inputs)[::-1]


@pytest.mark.parametrize("call", ATTENTION)
def test_installed_attention(call):
    stock, inputs = both(ATTENTION[call])[0], randoms(*[(2, 4, 6, 8)] * 3)
    expected = results(stock, inputs)
    ours.install()
    try:
        for actual, wanted in zip(results(stock, inputs), expected, strict=True):
            assert_close(actual, wanted, "float32")
        assert who_draws(stock, *inputs)[1] == 0
    finally:
        ours.uninstall()


@pytest.mark.parametrize("tracer", ["compile", "export"])
@pytest.mark.filterwarnings("ignore:this program is exported")
def test_a_symbolic_scale(tracer):
    torch.compiler.reset()
    stock, patched = both(lambda self, q, k, v: attend(q, k, v, scale=q.shape[-1] ** -0.25))
    inputs = tuple(randoms(*[(2, 4, 6, 8)] * 3))
    if tracer == "compile":
        traced = torch.compile(patched, fullgraph=True, dynamic=True, backend="aot_eager")
        assert_same_results(traced, stock, randoms(*[(2, 4, 6, 10)] * 3))
    else:
        traced = torch.export.export(patched, inputs, dynamic_shapes=[{3: torch.export.Dim.AUTO}] * 3).module()
        assert "ops.maskless" in traced.code
    assert_same_results(traced, stock, inputs)


BAD = {
    "rate": lambda self, x: F.dropout(x, 1.5),
    "integers": lambda self, x: F.dropout(x.long(), 0.3),
    "head size": lambda self, x: attend(x, x[..., :3], x),
    "mask and causal": lambda self, x: attend(x, x, x, torch.ones(6, 6) > 0, is_causal=True),
    "keyword": lambda self, x: attend(x, x, x, unknown=1),
}


@pytest.mark.parametrize("call", BAD)
@pytest.mark.filterwarnings("ignore:maskless leaves")
def test_errors_are_torchs(call):
    errors = []
    for module in both(BAD[call]):
        with pytest.raises((ValueError, TypeError, RuntimeError)) as caught:
            module(torch.ones(2, 4, 6, 8))
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_layers_share_one_copy_of_their_mask():
    mask, inputs = torch.zeros(64, 64, dtype=torch.float64).expand(2, 4, 64, 64), randoms((2, 4, 64, 2))
    patched = both(lambda self, x: attend(*[attend(x, x, x, mask)] * 3, mask))[1]
    assert saved_bytes(lambda: patched(*inputs)) == mask[0, 0].nbytes + 2 * inputs[0].nbytes


def test_a_subclass_sees_torchs_function():
    seen = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    with mock.patch("maskless.torch._runtime.devices._warn_once") as warn:
        out = both(lambda self, x: F.dropout(x, 0.3))[1](torch.ones(4).as_subclass(Watching))
    assert (type(out), seen, warn.call_count) == (Watching, [F.dropout], 1)


def test_linear_with_out():
    def forward(self, x):
        return F.linear(F.dropout(x, TINY), x, out=torch.empty(4, 4))

    assert_close(*(module(torch.eye(4) + 1) for module in both(forward)))


@pytest.mark.parametrize("name", ["linear", "dropout", "scaled_dot_product_attention"])
@pytest.mark.parametrize("wrap_first", [True, False])
def test_others_wrappers_run_once(name, wrap_first):
    stock, calls, function = lora().train(), [], getattr(F, name)
    model = copy.deepcopy(stock)

    def wrapper(*args, **kwargs):
        calls.append(name)
        return function(*args, **kwargs)

    if not wrap_first:
        ours.patch(model)
    with mock.patch.object(F, name, wrapper):
        if wrap_first:
            ours.patch(model)
        output(stock)
        expected = len(calls)
        output(model)
        assert len(calls) == 2 * expected > 0
        assert who_draws(output, model)[1] == 0


def test_a_wrapper_from_before_our_import():
    code = """
        import functools, torch, torch.nn.functional as F
        calls, own = [], F.dropout
        F.dropout = functools.wraps(own)(lambda *args: calls.append(1) or own(*args))
        import maskless.torch
        module = torch.nn.Dropout()
        maskless.torch.patch(module)
        print(type(module(torch.ones(4096, requires_grad=True)).grad_fn).__name__, len(calls))
    """
    assert run_python(code) == "FusedBackward 1"


@pytest.mark.vision
def test_timms_drop_path_in_unusual_forms():
    from timm.layers import DropPath, drop_path

    class Older(DropPath):
        def forward(self, x):
            return drop_path(x, self.drop_prob, self.training)

    older, x = Older(0.3), torch.ones(64, 2)
    del older.scale_by_keep
    for module, like in ([DropPath(torch.tensor(0.3))] * 2, (older, ours.DropPath(0.3))):
        torch.manual_seed(0)
        expected = like(x)
        ours.patch(module)
        torch.manual_seed(0)
        assert_equal(module(x), expected)


def drop_paths():
    from timm.layers import DropPath
    from torchvision.ops import StochasticDepth
    from transformers.models.swin.modeling_swin import SwinDropPath

    return [
        DropPath(0.25),
        DropPath(0.25, False),
        SwinDropPath(0.25),
        *(StochasticDepth(0.25, mode) for mode in ("row", "batch")),
    ]


@pytest.mark.vision
@pytest.mark.parametrize("place", range(5))
def test_drop_paths_keep_their_scale_and_extent(place):
    def outcomes():
        outputs = torch.stack([module(torch.ones(2, 3, 2)) for _ in range(200)])
        return outputs.flatten(1).unique(dim=0), outputs.flatten(1)[:, 0].eq(0).float().mean()

    module = drop_paths()[place]
    expected = outcomes()[0]
    assert ours.patch(module).taken == {"": "drop path"}
    found, dropped = outcomes()
    assert_close(found, expected)
    assert 0.15 < dropped < 0.35
    assert who_draws(module, torch.ones(2, 3)) == (1, 0)


class Adapted(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.first, self.second, self.run = nn.Linear(8, 8), nn.Linear(8, 8), run

    def forward(self, x):
        return self.run(self, x * 1)


def adapted(run=lambda self, h: self.first(h) * self.second(h), p=TINY):
    config = peft.LoraConfig(r=2, lora_dropout=p, target_modules=["first", "second"], init_lora_weights=False)
    stock = peft.inject_adapter_in_model(config, Adapted(run)).double()
    patched = copy.deepcopy(stock)
    ours.patch(patched)
    return stock, patched


def adds_in_place(self, h):
    h += self.first(h)
    h += self.second(h)
    return h


@pytest.mark.parametrize("run", [adds_in_place, lambda self, h: self.first(h.relu()) + self.second(h.T.T[:1])])
def test_adapters_whose_input_is_edited_or_saved(run):
    stock, patched = adapted(run)
    assert_same_results(patched, stock, randoms((5, 8)))


def test_adapters_gradients_use_the_forward_mask_to_second_order():
    patched = adapted(p=0.3)[1]
    names = [name for name, each in patched.named_parameters() if each.requires_grad]

    def function(x, *weights):
        torch.manual_seed(0)
        return torch.func.functional_call(patched, dict(zip(names, weights, strict=True)), (x,))

    inputs = *randoms((3, 8)), *(patched.get_parameter(name).detach().clone().requires_grad_() for name in names)
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("when", ["register_forward_pre_hook", "register_forward_hook"])
def test_an_adapters_dropped_input_is_an_ordinary_tensor(when):
    def observe(model):
        seen, buffer = [], io.BytesIO()

        def hook(module, inputs, *output):
            inputs[0].register_hook(seen.append)
            inputs[0].retain_grad()
            seen.append(inputs[0])

        getattr(model.first.lora_A.default, when)(hook)
        model(*randoms((5, 8))).sin().sum().backward()
        torch.save(seen[0], buffer)
        return seen[0].grad, seen[1], torch.load(io.BytesIO(buffer.getvalue()))

    stock, patched = adapted()
    for actual, expected in zip(observe(patched), observe(stock), strict=True):
        assert_close(actual, expected, "float32")


@pytest.mark.parametrize("edit", [lambda x: x.mul_(3), lambda x: (x.data.mul_(3), x)[1]], ids=["tracked", "data"])
@pytest.mark.parametrize("hooked", ["lora_dropout", "lora_A"])
def test_a_hook_may_edit_an_adapters_dropped_input(hooked, edit):
    stock, patched = adapted()
    for layer in (stock.first, patched.first):
        if hooked == "lora_A":
            layer.lora_A.default.register_forward_pre_hook(lambda module, inputs: edit(inputs[0]))
        else:
            layer.lora_dropout.default.register_forward_hook(lambda module, inputs, out: edit(out))
    assert_same_results(patched, stock, randoms((5, 8)))


def test_code_may_edit_an_adapters_dropped_input():
    stock, patched = adapted(lambda self, h: self.first.lora_A.default(self.first.lora_dropout.default(h).mul_(3)))
    found = []
    for model in (stock, patched):
        found += torch.autograd.grad(model(*randoms((5, 8))).sin().sum(), model.first.lora_A.default.weight)
    assert_close(*found, "float32")


@pytest.mark.parametrize("run", [lambda self, h: self.first(h) + self.second(h), lambda self, h: self.first(h.relu())])
def test_adapters_save_no_more_than_without_dropout(run):
    inputs, models = randoms((50, 8)), (adapted(run, 0.3)[1], adapted(run, 0.0)[0])
    with_dropout, without = (saved_bytes(lambda model=model: model(*inputs), model.parameters()) for model in models)
    assert with_dropout == without


def test_adapters_on_a_buffer_that_numpy_refills():
    def gradient(model):
        buffer = normal((5, 8), "float64")
        x, outputs = torch.from_numpy(buffer), []
        for _ in range(3):
            outputs.append(model.first(x))
            buffer += 1
        return torch.autograd.grad(sum(outputs[1:]).sin().sum(), model.first.lora_A.default.weight)[0]

    assert_close(*map(gradient, adapted()), "float32")


def test_batched_gradients_through_adapters():
    def gradients(model):
        out = model(*randoms((2, 5, 8)))
        return torch.autograd.grad(out, model.first.lora_A.default.weight, randoms((3, 2, 5, 8)), is_grads_batched=True)

    assert_close(*(gradients(model)[0] for model in adapted()), "float32")


def test_the_gradient_of_an_expanded_input_is_by_element():
    stock, patched = both(lambda self, q, k, v, mask: attend(q, k, v, mask))
    shapes = (1, 4, 6, 8), (2, 1, 6, 8), (2, 4, 6, 8), (1, 1, 6, 6)
    assert_same_results(patched, stock, [each.expand(2, 4, 6, -1) for each in randoms(*shapes)])
