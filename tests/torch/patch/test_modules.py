"""A patched module is an ordinary module to Python, Dynamo, accelerate and torch's own tools."""

import abc
import copy
import functools
import gc
import inspect
import io
import pickle
import typing
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator, hooks, state
from accelerate.utils import compile_regions
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn.utils import parametrize
from torch.optim.swa_utils import AveragedModel

import maskless.torch as ours
from families import TOKENS, bart, lora, output, patched, who_draws
from support import assert_close, assert_equal, run_python

X = torch.linspace(1, 2, 64).view(8, 8)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(8, 8), nn.Dropout(0.3)

    def forward(self, x: torch.Tensor, gain: float = 1.0) -> torch.Tensor:
        """Its own docstring."""
        return F.dropout(self.dropout(self.linear(x)), 0.2, self.training) * gain


@pytest.fixture
def accelerator():
    state.AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(cpu=True, mixed_precision="bf16")
    state.AcceleratorState._reset_state(reset_partial_state=True)


def saved_and_loaded(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


COPIES = {"deepcopy": copy.deepcopy, "averaged": lambda model: AveragedModel(model).module, "saved": saved_and_loaded}


@pytest.mark.parametrize("make_copy", ["deepcopy", "averaged"])
@pytest.mark.parametrize("patch_first", [True, False])
def test_a_copy_made_after_mixed_precision_has_its_own_weights(accelerator, make_copy, patch_first):
    model = accelerator.prepare(patched(Block())) if patch_first else patched(accelerator.prepare(Block()))
    twin = COPIES[make_copy](model)
    twin(X).sum().backward()
    assert twin.linear.weight.grad.any()
    assert model.linear.weight.grad is None
    for parameter in twin.parameters():
        parameter.data.zero_()
    assert not twin(X).any()
    assert who_draws(twin, X) == who_draws(model, X)


@pytest.mark.usefixtures("accelerator")
def test_a_copy_made_after_the_trainer_has_its_own_weights(tmp_path):
    model = patched(bart())
    options = {"max_steps": 1, "bf16": True, "use_cpu": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], disable_tqdm=True, **options)
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS]).train()
    model.zero_grad()
    twin = copy.deepcopy(model)
    output(twin).sum().backward()
    assert twin.lm_head.weight.grad.any()
    assert model.lm_head.weight.grad is None
    assert who_draws(output, twin)[1] == 0


@pytest.mark.parametrize("make_copy", COPIES)
def test_copies_are_patched_and_apart(make_copy):
    model = patched(Block())
    twin = COPIES[make_copy](model)
    assert type(twin) is type(model)
    ours.unpatch(model)
    assert (who_draws(twin, X), who_draws(model, X)) == ((2, 0), (0, 2))


def test_a_pickle_opens_patched_in_a_new_process(tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps(patched(nn.Sequential(nn.Dropout(0.3)))))
    code = """
        import pickle, sys, torch
        print(pickle.load(open(sys.argv[1], "rb"))(torch.ones(4096, requires_grad=True)).grad_fn)
    """
    assert "Fused" in run_python(code, tmp_path / "model")


class Reduces(nn.Dropout):
    def __reduce__(self):
        return type(self), (self.p,)


def test_a_class_with_its_own_way_of_pickling():
    twin = pickle.loads(pickle.dumps(patched(Reduces(0.3))))
    assert (twin.p, who_draws(twin, X)) == (0.3, (1, 0))


def test_a_shallow_copy_has_its_own_mode():
    module = patched(nn.Dropout(0.3))
    assert copy.copy(module).eval()(X) is X
    assert who_draws(module, X) == (1, 0)
    assert who_draws(copy.copy(module.eval()).train(), X) == (1, 0)


def test_regional_compilation():
    torch.compiler.reset()
    counter, model = CompileCounter(), nn.Sequential()
    model.append(nn.ModuleList([Block(), Block()]))
    blocks = compile_regions(patched(model), backend=counter, fullgraph=True).eval()[0]
    assert_equal(blocks[0](X), blocks[0].linear(X))
    assert counter.frame_count == 1


def sequence(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Dropout(0.3), nn.Linear(8, 8))


@pytest.mark.parametrize(
    "make", [Block, functools.partial(nn.TransformerEncoderLayer, 8, 2, 16), sequence, lambda: sequence(nn.GELU())]
)
def test_equal_blocks_compile_once(make):
    torch.compiler.reset()
    counter, x = CompileCounter(), X.clone().requires_grad_()
    for number in range(12):
        torch.compile(patched(make()), backend=counter, fullgraph=True)(x)
        if number < 2:
            gc.collect()  # this must not take the patched class with it
    assert counter.frame_count == 1


def test_blocks_of_many_classes_do_not_share_a_compilation_limit():
    torch.compiler.reset()
    for number in range(12):
        scope = {"F": F, "nn": nn, "__name__": __name__}
        exec(f"class Own(nn.Module):\n def forward(self, x): return F.dropout(x, 0.3) + {number}", scope)
        block, counter = patched(scope["Own"]()), CompileCounter()
        block.compile(backend=counter, fullgraph=True)
        block(X)
        assert counter.frame_count == 1


def test_forward_is_a_method():
    model, stock = patched(Block()), Block()
    assert inspect.ismethod(model.forward)
    assert model.forward.__self__ is model
    assert who_draws(model.forward.__func__, model, X) == (2, 0)
    for read in (typing.get_type_hints, inspect.signature, inspect.getdoc, inspect.getsource):
        assert read(model.forward) == read(stock.forward)
    assert (repr(model), repr(type(model)), vars(model).keys()) == (repr(stock), repr(Block), vars(stock).keys())


def test_a_modules_class_still_compares_equal():
    module = patched(nn.Dropout())
    assert type(module) == nn.Dropout  # noqa: E721  (a common way to find dropout layers)
    assert {nn.Dropout: "found"}[type(module)] == "found"
    assert type(module) not in (nn.Dropout2d, nn.Module)


@pytest.mark.parametrize("patch_first", [True, False])
def test_unwrapping_after_mixed_precision(accelerator, patch_first):
    model = accelerator.prepare(patched(Block())) if patch_first else patched(accelerator.prepare(Block()))
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    if not patch_first:  # the wrapper hid the model's own forward, as the report says
        assert "replaced on the module itself" in ours.patch(accelerator.prepare(Block())).left[""]
        ours.patch(model)
    assert who_draws(model, X) == (2, 0)
    assert_equal(model.eval()(X), model.linear(X))
    ours.unpatch(model)
    assert who_draws(model.train(), X) == (0, 2)


def test_unpatching_beneath_another_wrapper(accelerator):
    model = accelerator.prepare(patched(Block()))
    assert who_draws(model, X) == (2, 0)
    ours.unpatch(model)
    assert who_draws(model, X) == (0, 2)


@pytest.mark.parametrize("make", [Block, lora])
def test_weights_go_with_the_model(make):
    model = patched(make().train())
    (model(X) if make is Block else output(model)).sum().backward()
    weights = [weakref.ref(each) for each in model.parameters()]
    gc.collect()
    gc.disable()
    try:
        del model
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()


def test_accelerates_hooks_in_any_order():
    model = Block()
    for module in (model, model.dropout):
        hooks.add_hook_to_module(module, hooks.ModelHook())
    for _ in range(2):
        report = ours.patch(model)
        assert (report.taken.keys(), report.left, who_draws(model, X)) == ({"", "dropout"}, {}, (2, 0))
        hooks.remove_hook_from_module(model, recurse=True)
        assert who_draws(model, X) == (2, 0)
    ours.unpatch(model)
    assert who_draws(model, X) == (0, 2)
    assert model.forward.__func__ is Block.forward


@pytest.mark.parametrize("patch_first", [True, False])
def test_parametrizations_come_and_go(patch_first):
    def attend():
        return who_draws(model, X, X, X)

    model = nn.MultiheadAttention(8, 2, 0.3)
    if patch_first:
        ours.patch(model)
    parametrize.register_parametrization(model, "in_proj_weight", nn.Tanh())
    ours.unpatch(model)
    assert attend() == (0, 1)
    ours.patch(model)
    assert attend() == (1, 0)
    parametrize.remove_parametrizations(model, "in_proj_weight")
    assert attend() == (1, 0)
    ours.unpatch(model)
    assert type(model) is nn.MultiheadAttention


def test_the_classes_and_functions_of_others_stay_as_they_are():
    def everything():
        return [dict(vars(cls)) for cls in (Block, nn.Dropout)], F.dropout, F.linear, torch.dropout

    before, seen = everything(), []
    model = patched(Block())
    model.linear.register_forward_hook(lambda *_: seen.append(torch.overrides.has_torch_function((X,))))
    model(X)
    assert (everything(), seen, who_draws(Block(), X)) == (before, [False], (0, 2))


def test_subclass_hooks_do_not_see_the_patch():
    registry = []

    class Registered(Block, abc.ABC):
        def __init_subclass__(cls):
            registry.append(cls)

    assert (who_draws(patched(Registered()), X), registry) == ((2, 0), [])


def test_a_method_that_is_replaced_later_is_followed():
    model = patched(Block())
    with mock.patch.object(Block, "forward", lambda self, x: F.dropout(x, 0.3) * 0):
        assert not model(X).any()
        assert who_draws(model, X) == (1, 0)
    assert who_draws(model, X) == (2, 0)


def test_a_traced_graph_keeps_its_dropout_modules():
    traced = torch.fx.symbolic_trace(patched(nn.Sequential(nn.Dropout(0.3), Block())))
    assert who_draws(traced, X) == (2, 1)
    assert F.dropout in [node.target for node in traced.graph.nodes]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript compiler")
def test_scripting_gives_torchs_dropout():
    model = patched(Block()).eval()
    assert_close(torch.jit.script(model)(X), model(X))


class Counts(Block):
    calls = 0

    def __init__(self):
        super(self.__class__, self).__init__()

    def forward(self, x):
        type(self).calls += 1
        return super().forward(x)


def test_a_modules_class_passes_for_the_original(monkeypatch):
    monkeypatch.setattr(Counts, "calls", 0)
    cls = type(patched(Counts()))
    assert (who_draws(cls(), X), Counts.calls) == ((1, 1), 1)  # the new module's child is not patched
    assert isinstance(Counts(), cls)
    assert pickle.loads(pickle.dumps(cls)) is Counts


class Delegates(Block):
    def forward(self, x):
        return F.dropout(self.linear(x), 0.3)

    def __getattr__(self, name):
        return super().__getattr__(name)


def test_compiling_a_class_that_calls_super_in_a_special_method():
    torch.compiler.reset()
    assert torch.compile(patched(Delegates()), fullgraph=True, backend="eager")(X).shape == X.shape


class Stores(nn.Module):
    def forward(self, x):
        self.drop = functools.partial(F.dropout, p=0.3)
        return F.dropout(x, RATES[F.dropout])


RATES = {F.dropout: 0.3}


def test_no_stand_in_is_stored_or_used_as_a_key():
    module = patched(Stores())
    assert who_draws(module, X) == (1, 0)
    assert pickle.loads(pickle.dumps(module)).drop.func is F.dropout


@pytest.mark.vision
def test_a_tracer_records_the_helpers_that_it_wraps():
    from torchvision.models import swin_transformer

    model = patched(nn.Sequential(swin_transformer.ShiftedWindowAttention(8, [2, 2], [0, 0], 2, dropout=0.3)))
    assert swin_transformer.shifted_window_attention in [
        each.target for each in torch.fx.symbolic_trace(model).graph.nodes
    ]


class Rebuilds(nn.Dropout):
    """As baal's layers do, to undo its own change of a model."""

    def forward(self, x):
        return F.dropout(x, self.p, True)

    def undone(self):
        return self.__class__.__bases__[0](self.p), type(self).__base__(self.p)


def test_a_modules_class_has_the_originals_bases():
    assert all(type(each) is nn.Dropout for each in patched(Rebuilds(0.3)).undone())


def test_a_program_that_is_exported_in_training_says_that_it_cannot_be_switched_off():
    for strict in (False, True):
        model = patched(Block())
        with pytest.warns(ours.MasklessWarning, match=r"unpatch\(model\)"):
            torch.export.export(model, (X,), strict=strict)
        torch.export.export(model.eval(), (X,), strict=strict)


@pytest.mark.vision
def test_torchao_switches_off_what_was_unpatched_before_the_export():
    from torchao.quantization.pt2e import move_exported_model_to_eval

    model = patched(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)))
    ours.unpatch(model)
    assert_equal(move_exported_model_to_eval(torch.export.export(model, (X,)).module())(X), model[0](X))


def test_a_pickle_of_an_unpatched_model_does_not_need_us():
    model = patched(Block())
    with ours.keyed(model, 1), ours.monte_carlo(model):
        model(X)
    assert b"maskless" in pickle.dumps(model)
    ours.unpatch(model)
    assert b"maskless" not in pickle.dumps(model)
