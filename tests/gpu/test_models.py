"""What a user does with a model on a real GPU. `make gpu` runs these."""

import contextlib
import copy
import os
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import branching
import maskless.torch as ours
from maskless import Key
from maskless.torch._subsets import Subset
from skipped_models import pair
from support import DEVICE, assert_close, assert_equal, assert_independent, normal, tensor

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not DEVICE.startswith("cuda"), reason="needs a GPU")]

IDS = [7, 2**40, 0, 3]
each_family = pytest.mark.parametrize("family", ["bert", "gpt2", "t5"])


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def patched(model):
    ours.patch(model)
    return model


def language_model(family):
    import families

    return getattr(families, family)()


def batch(device):
    from families import PADDING, TOKENS

    return {"input_ids": TOKENS.to(device), "attention_mask": PADDING.to(device), "labels": TOKENS.to(device)}


def gradients(model, out):
    found = torch.autograd.grad(out.sin().sum(), list(model.parameters()), allow_unused=True)
    return torch.cat([each.flatten() for each in found if each is not None])


def distance(found, expected):
    """Rounding adds up through a model, so the error is taken over the whole tensor, as a share of its norm."""
    assert found.shape == expected.shape
    found, expected = (each.detach().cpu().double() for each in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


@each_family
def test_a_keyed_model_matches_the_cpus(family):
    def step(device, key):
        model = patched(copy.deepcopy(stock).to(device))
        with ours.keyed(model, key, IDS):
            out = model(**batch(device)).logits
        return out, gradients(model, out)

    stock = language_model(family)
    for found, expected, other in zip(step(DEVICE, 1), step("cpu", 1), step("cpu", 2), strict=True):
        assert distance(found, expected) < 1e-4
        assert distance(found, other) > 1e-2


def update(folder, micro_batches, is_keyed=True, **settings):
    """What two steps of a `Trainer` add to the weights."""
    import transformers

    from families import TOKENS, bert
    from maskless.transformers import reproducible

    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(bert().config)
    data = [{"input_ids": TOKENS[number % 4] + number // 4, "labels": number % 2} for number in range(16)]
    before = nn.utils.parameters_to_vector(model.parameters())
    settings |= {"per_device_train_batch_size": 8 // micro_batches, "gradient_accumulation_steps": micro_batches}
    settings |= {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "report_to": []}
    with mock.patch.dict(os.environ):  # Some releases keep the precision and the compiler there.
        arguments = transformers.TrainingArguments(str(folder), disable_tqdm=True, **settings)
        arguments._n_gpu = min(arguments.n_gpu, 1)  # With several, it would use `nn.DataParallel`.
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        (reproducible(trainer) if is_keyed else trainer).train()
    assert model.device.type == torch.device(DEVICE).type
    return nn.utils.parameters_to_vector(model.parameters()).cpu() - before


CHECKPOINTS = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
TRAINING = {
    "float16": {"fp16": True},
    "checkpoints": CHECKPOINTS,
    "reentrant checkpoints": CHECKPOINTS | {"gradient_checkpointing_kwargs": {"use_reentrant": True}},
    "compiled": {"torch_compile": True},
    "compiled checkpoints": CHECKPOINTS | {"torch_compile": True},
}


@pytest.mark.parametrize("way", TRAINING)
def test_a_reproducible_run_is_the_same_in_micro_batches(way, tmp_path):
    expected = update(tmp_path, 1)
    assert distance(update(tmp_path, 2, **TRAINING[way]), expected) < (2e-2 if way == "float16" else 2e-3)
    assert distance(update(tmp_path, 2, is_keyed=False), expected) > 0.1


def test_sampled_outputs_match_the_cpus():
    def draws(device):
        model = copy.deepcopy(stock).to(device)
        return ours.sample_outputs(model, kwargs=batch(device), draws=5, rng=1, samples=IDS, select="logits")

    stock = language_model("bert").eval()
    found = draws(DEVICE)
    assert found.device.type == torch.device(DEVICE).type
    assert distance(found, draws("cpu")) < 1e-4
    assert distance(found[1:], found[:-1]) > 1e-2


class Blocks(nn.Module):
    def __init__(self, is_checkpointed=False):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.3), nn.Tanh()) for _ in range(2))
        self.is_checkpointed = is_checkpointed

    def forward(self, x):
        for block in (*self.blocks, self.blocks[0]):  # A site that runs twice needs its count restored.
            x = checkpoint(block, x, use_reentrant=False) if self.is_checkpointed else block(x)
        return x


def assert_follows_eager(model, compiled, steps):
    x = tensor(normal((4, 12, 16)))
    for step in range(steps):
        results = []
        for each in (compiled, model):
            torch.compiler.cudagraph_mark_step_begin()
            with ours.keyed(each, Key(1, step), [number + step for number in IDS]):
                out = each(x)
            results.append((out.detach().clone(), gradients(model, out)))
        for found, expected in zip(*results, strict=True):
            assert distance(found, expected) < 1e-4


def test_keyed_follows_each_key_under_reduce_overhead():
    """Torch warms up in the first step and records in the second, so only the later ones can be replays."""
    model = patched(Blocks().to(DEVICE))
    assert_follows_eager(model, torch.compile(model, mode="reduce-overhead"), steps=5)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_checkpoint_in_keyed_gives_the_eager_gradients(backend):
    model = patched(Blocks(is_checkpointed=True).to(DEVICE))
    assert_follows_eager(model, torch.compile(model, backend=backend), steps=2)


@each_family
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_dtypes_under_autocast_are_stocks(family, dtype):
    def dtypes(model, block):
        def record(name, module, args, out):
            found[name] = getattr(out[0] if isinstance(out, tuple) else out, "dtype", None)

        found = {}
        with contextlib.ExitStack() as stack, torch.autocast(torch.device(DEVICE).type, dtype), block:
            for name, module in model.named_modules():
                stack.enter_context(module.register_forward_hook(partial(record, name)))
            out = model(**batch(DEVICE))
        return found | {"logits": out.logits.dtype, "loss": out.loss.dtype}

    stock = language_model(family)
    model, expected = patched(copy.deepcopy(stock).to(DEVICE)), dtypes(stock.to(DEVICE), contextlib.nullcontext())
    assert {dtype, torch.float32} <= set(expected.values())
    assert dtypes(model, contextlib.nullcontext()) == expected
    assert dtypes(model, ours.keyed(model, 1, IDS)) == expected


RECURRENT = {
    "LSTM": nn.LSTM,
    "LSTM both ways": partial(nn.LSTM, bidirectional=True),
    "LSTM with projections": partial(nn.LSTM, bidirectional=True, proj_size=3),
    "LSTM without biases": partial(nn.LSTM, bias=False, proj_size=3),
    "GRU without biases": partial(nn.GRU, bidirectional=True, bias=False),
    "RNN": nn.RNN,
}


@pytest.mark.parametrize("kind", RECURRENT)
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_keyed_recurrent_layer_matches_the_cpus_without_a_warning(kind, is_packed):
    def step(device):
        layer, x = patched(copy.deepcopy(stock).to(device)), tensor(normal((4, 5, 8), "float64")).to(device)
        x = pack_padded_sequence(x, [3, 5, 1, 4], batch_first=True, enforce_sorted=False) if is_packed else x
        addresses = [each.data_ptr() for each in layer.parameters()]
        with warnings.catch_warnings(), ours.keyed(layer, 1, IDS):
            warnings.filterwarnings("error", "RNN module weights")
            out = layer(x)[0]
        assert addresses == [each.data_ptr() for each in layer.parameters()]
        out = out.data if is_packed else out
        return out, gradients(layer, out)

    stock = RECURRENT[kind](8, 6, 3, batch_first=True, dropout=0.3).double()  # In float32, cuDNN may round to TF32.
    for found, expected in zip(step(DEVICE), step("cpu"), strict=True):
        assert distance(found, expected) < 1e-9


def captured(step):
    """Returns a function that replays the step, after other tensors have taken whatever memory it freed."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        results = step()

    def replay():
        others = [torch.full((size,), -1, device=on) for size in (2, 4, 8, 64) * 64 for on in ("cpu", DEVICE)]
        graph.replay()
        torch.cuda.synchronize()
        assert all(each.eq(-1).all() for each in others)
        return [each.clone() for each in results]

    return replay


def test_capturing_ids_on_the_host_is_refused():
    x, key = torch.ones(4, 999, device=DEVICE), tensor([1, 2])
    with pytest.raises(RuntimeError, match="CUDA graph"):
        captured(lambda: [ours.dropout(x, 0.3, rng=key, samples=IDS)])


def dropped_by_sample(x, ids, rng):
    out = ours.dropout(x, 0.3, rng=rng, samples=ids)
    return out.detach(), torch.autograd.grad(out.sum(), x)[0]


def test_a_captured_graph_follows_its_ids_and_its_key():
    x, ids, key = torch.ones(4, 999, device=DEVICE, requires_grad=True), tensor(IDS), tensor([1, 2])
    replay = captured(partial(dropped_by_sample, x, ids, key))
    for step in range(3):
        expected = ours.dropout(x.cpu(), 0.3, rng=key.cpu(), samples=ids.tolist())
        for found in replay():
            assert_close(found, expected)
        (key if step else ids).add_(1)


def test_a_captured_graph_with_ids_draws_afresh():
    x = torch.ones(4, 9999, device=DEVICE, requires_grad=True)
    replay = captured(partial(dropped_by_sample, x, tensor([5, 9, 5, 2]), None))
    first, second = replay(), replay()
    assert_independent(first[0][1], second[0][1], 0.3)
    for out, gradient in (first, second):
        assert_equal(gradient, out), assert_equal(out[0], out[2])
        assert_independent(out[0], out[1], 0.3)


@pytest.mark.parametrize("ids", [None, IDS])
def test_capturing_inside_keyed_is_refused(ids):
    model, x = patched(Blocks().to(DEVICE)), tensor(normal((4, 12, 16)))
    with pytest.raises(RuntimeError, match="CUDA graph"), ours.keyed(model, 1, ids):
        captured(lambda: [model(x)])


@pytest.mark.parametrize(("size", "drawn_by"), [(2**20 - 1, "torch"), (2**20, "maskless")])
def test_a_small_call_with_no_key_stays_torchs(size, drawn_by):
    model, x = patched(nn.Sequential(nn.Dropout(0.3))), torch.ones(size, device=DEVICE)
    assert [site.drawn_by for site in ours.audit(model, lambda: model(x)).sites] == [drawn_by]


def compiled_skipping(cls=branching.AfterAShortcut, **options):
    """Returns a block that does not skip, a copy that does, that copy compiled, and its report."""
    torch.compiler.reset()
    plain, skipping, report = pair(lambda: type(cls.__name__, (cls,), {})().to(DEVICE))
    return plain, skipping, torch.compile(skipping, fullgraph=True, **options), report


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_branch_is_skipped_with_few_sizes_and_no_wait(backend, monkeypatch):
    plain, skipping, run, report = compiled_skipping(branching.Block, backend=backend)
    x, sizes, chosen_by = (
        torch.randn(32, 4, branching.WIDTH).double().to(DEVICE).requires_grad_(),
        set(),
        Subset.chosen_by,
    )
    monkeypatch.setattr(Subset, "chosen_by", lambda *args: sizes.add(len((found := chosen_by(*args)).rows)) or found)

    def step(model, call, key):
        with ours.keyed(model, key, range(32)):
            out = call(x, x)
        return out, torch.autograd.grad(out.sin().sum(), x)[0]

    for key in range(9):  # The last of these has a trial.
        assert distance(step(skipping, run, key)[1], step(plain, plain, key)[1]) < 1e-9
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(skipping, run, 9)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert report.skipped
    assert sizes < set(range(4, 32, 4))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_captured_branch_runs_whole_with_a_fresh_mask_in_each_replay(is_compiled):
    _, skipping, run, report = compiled_skipping(backend="aot_eager")
    x = torch.randn(64, 4, branching.WIDTH).double().to(DEVICE)
    with pytest.warns(ours.MasklessWarning, match="CUDA graph"):
        replay = captured(lambda: [(run if is_compiled else skipping)(x, x).detach()])
    assert "CUDA graph" in report.not_skipped["path"]
    assert not (replay()[0] == x).equal(replay()[0] == x)


def test_a_back_end_that_captures_gets_whole_branches():
    *_, run, report = compiled_skipping(mode="reduce-overhead")
    with pytest.warns(ours.MasklessWarning, match="CUDA graph"):
        run(*[torch.randn(64, 4, branching.WIDTH).double().to(DEVICE)] * 2)
    assert "CUDA graph" in report.not_skipped["path"]
