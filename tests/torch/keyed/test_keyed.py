"""Inside `keyed`, masks depend on the key, the site and the sample's id, and recomputation finds them again."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import families
import maskless.torch as ours
from families import PADDING, TOKENS, output, patched
from maskless import Key
from maskless import _reference as reference
from maskless.torch import keyed
from maskless.torch._keyed import passes
from support import assert_close, assert_equal, assert_independent, site_key

IDS = torch.tensor([40, 7, 2**40, 3])
X = torch.linspace(-20, 20, 384).sin().view(4, 12, 8)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop, self.norm = nn.Linear(8, 8), nn.Dropout(0.3), nn.LayerNorm(8)

    def forward(self, x):
        x = self.norm(self.drop(self.linear(x)) + x)
        return F.dropout(F.dropout(x.sin(), 0.2, self.training).cos(), 0.2, self.training)


class Stack(nn.Module):
    def __init__(self, run=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.run = nn.ModuleList([Block(), Block()]), run

    def forward(self, x):
        for block in (*self.blocks, self.blocks[0]):
            x = self.run(block, x)
        return x


class CallsOurs(nn.Module):
    def forward(self, x):
        return ours.dropout(x, 0.3, inplace=True)


def test_the_definition_of_a_sites_mask():
    model, key = patched(nn.ModuleDict({"a": nn.Dropout(0.3), "b": ours.Dropout(0.3), "c": CallsOurs()})), Key(3, 9)
    for samples in (None, IDS.tolist()):
        with keyed(nn.DataParallel(model), key, samples):
            for count in range(2):
                for name, module in model.items():
                    expected = reference.keep_mask((4, 50), 0.3, site_key(key, name, count), samples=samples)
                    assert_equal(module(torch.ones(4, 50)) != 0, expected)
    assert site_key(key, "a").stream == 14963743599651544114


@pytest.mark.parametrize(
    "make", [getattr(families, name) for name in ("bert", "eager_bert", "gpt2", "lora", "t5", "mpnet", "deberta")]
)
def test_a_sample_gets_its_masks_in_any_batch(make):
    model, state = patched(make().train()), torch.get_rng_state()
    unfused, unbatched = copy.deepcopy(model), ["pos_dropout"] if make is families.deberta else []
    ours.patch(unfused, fuse=False)

    def logits(model, rows, length, key=1):
        tokens = TOKENS[rows, :length]
        with keyed(model, key, IDS[rows], unbatched=unbatched):
            return model(input_ids=tokens, attention_mask=PADDING[rows, :length], labels=tokens).logits[:, :5]

    whole = logits(model, [0, 1, 2, 3], 12)
    assert_close(logits(model, [2, 1], 9), whole[[2, 1]])
    assert_close(logits(unfused, [2], 5), whole[[2]])
    assert (logits(model, [2], 5, key=2) - whole[[2]]).abs().max() > 1e-3
    assert_equal(torch.get_rng_state(), state)
    assert not [module for module in model.modules() if any("maskless" in name for name in vars(module))]


@pytest.mark.parametrize("make", families.FAMILIES)
def test_a_key_replays_a_whole_pass(make):
    model, outputs = patched(make().train()), []
    for key in (1, 1, 2):
        with keyed(model, key):
            outputs.append(output(model))
    assert_equal(outputs[0], outputs[1])
    assert not outputs[0].equal(outputs[2])


def test_tokens_first():
    layer, attention = nn.TransformerEncoderLayer(8, 2, 16, 0.3), nn.MultiheadAttention(8, 2, 0.3)
    model = patched(nn.ModuleList([layer, attention]))

    def run(rows):
        with keyed(model, 1, IDS[rows], batch_axis=1):
            x = layer(X[rows].transpose(0, 1))
            return attention(x, x, x, need_weights=True)[0]

    assert_close(run([3, 0]), run([0, 1, 2, 3])[:, [3, 0]])


def results(model, inside=False, keys=(1, 2), forward=None):
    """The gradients of several keyed passes and an ordinary one, from one backward pass."""
    x, total = X.clone().requires_grad_(), 0
    model.zero_grad()
    for key in keys:
        with keyed(model, key, IDS + key):
            total = total + (forward or model)(x).sum() * key
    torch.manual_seed(5)
    if inside:
        with keyed(model, 9, IDS):
            (total + (forward or model)(x).sum()).backward()
    else:
        (total if forward else total + model(x).sum()).backward()
    return torch.cat([each.grad.flatten() for each in (x, *model.parameters())])


def nested(block, x):
    return checkpoint(partial(checkpoint, block, use_reentrant=False), x, use_reentrant=True)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("run", [partial(checkpoint, use_reentrant=each) for each in (False, True)] + [nested])
def test_recomputation(run, inside):
    assert_close(results(patched(Stack(run)), inside), results(patched(Stack()), inside))
    assert torch.initial_seed() == 5


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_does_not_restore_the_generator_raises(reentrant, inside):
    model = patched(Stack(partial(checkpoint, use_reentrant=reentrant, preserve_rng_state=False)))
    with pytest.raises(RuntimeError, match=r"blocks.\d.drop is being recomputed"):
        results(model, inside, forward=model)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("attention_dropout", [0.0, 0.2])
def test_a_checkpoint_that_starts_inside_a_method(reentrant, attention_dropout):
    """Hugging Face's do, and BART's layers call `F.dropout` themselves."""
    model, found = patched(families.bart().train()), []
    model.model.encoder.layers[0].self_attn.dropout = attention_dropout
    for _ in range(2):
        model.zero_grad()
        with keyed(model, 1, IDS):
            loss = output(model).sin().sum()
        loss.backward()
        found.append(torch.cat([each.grad.flatten() for each in model.parameters()]))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(*found)


def assert_one_mask(run, around_backward=None):
    """`run` gives a dropped tensor times the input. At 1, the gradient is twice that."""
    x = torch.ones(4, 64, requires_grad=True)
    out = run(x)
    with around_backward or contextlib.nullcontext():
        out.sum().backward()
    assert_equal(x.grad, 2 * out)


@pytest.mark.parametrize("reentrant", [False, True])
def test_blocks_inside_checkpoints_and_beside_other_models(reentrant):
    first, second, unkeyed = (patched(nn.Dropout(0.5)) for _ in range(3))

    def function(x):
        with keyed(first, 1, IDS):
            h = unkeyed(first(x))
        return second(h) * x

    run = partial(checkpoint, function, use_reentrant=reentrant)
    assert_one_mask(run, keyed(second, 2, IDS))
    assert_one_mask(keyed(second, 2, IDS)(run))


def test_a_generator_that_is_restored_inside_a_block():
    model, x = patched(nn.Dropout(0.5)), torch.ones(4, 64, requires_grad=True)
    with keyed(model, 1, IDS):
        state, first = torch.get_rng_state(), model(x)
        torch.set_rng_state(state)
        assert_equal(model(x), first)
    with keyed(model, 2, IDS):
        torch.set_rng_state(state)
        second = checkpoint(model, x, use_reentrant=True)
    assert not second.equal(first)
    with pytest.raises(RuntimeError, match="must not be seeded or restored"):
        second.sum().backward()


def test_compiled_code_never_takes_another_mask():
    torch.compiler.reset()
    model, other, x = patched(nn.Dropout(0.5)), patched(nn.Dropout(0.5)), torch.ones(4, 64, requires_grad=True)
    compiled = torch.compile(lambda x: model(x) * x, backend="eager")
    run = partial(checkpoint, compiled, use_reentrant=True)
    with keyed(other, 1, IDS):
        unkeyed = run(x)
    assert_one_mask(keyed(model, 1, IDS)(keyed(model, 2, IDS)(run)))
    with pytest.raises(RuntimeError, match="is being recomputed"):
        unkeyed.sum().backward()
    teacher = torch.compile(copy.deepcopy(model), backend="eager")
    with keyed(model, 1, IDS):
        masks = teacher(x), compiled(x)
    with keyed(model, 1, IDS):
        assert_equal(model(x), masks[1])
    assert not masks[0].equal(masks[1])


def test_a_forgotten_pass_raises(monkeypatch):
    monkeypatch.setattr(passes, "MOST_PASSES", 1)
    passes.PASSES.clear()
    with pytest.raises(RuntimeError, match="not among the last 1"):
        results(patched(Stack(partial(checkpoint, use_reentrant=False))))


@pytest.mark.parametrize(
    ("way", "backend"), [("whole", "aot_eager"), ("checkpoint inside", "inductor"), ("checkpoint outside", "aot_eager")]
)
@pytest.mark.heavy
def test_compiled_code_has_the_same_masks_and_compiles_once(way, backend):
    torch.compiler.reset()
    plain, model = (
        patched(Stack()),
        patched(Stack() if way == "whole" else Stack(partial(checkpoint, use_reentrant=False))),
    )
    for each in model.blocks if way == "checkpoint outside" else [model]:
        each.compile(fullgraph=True, backend=backend)
    assert_close(results(model, forward=model), results(plain, forward=plain))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(results(model, keys=[3], forward=model), results(plain, keys=[3], forward=plain))
        with pytest.raises(ValueError, match=r"blocks\.0\.drop does not fit"), keyed(model, 1, [1, 2]):
            model(X.clone().requires_grad_())
    if way == "whole":
        assert not model(X).equal(model(X))


def test_other_models_and_nested_blocks():
    first, second, x = patched(nn.Dropout(0.3)), patched(nn.Sequential(nn.Dropout(0.3))), torch.ones(4, 5000)
    with keyed(second, 2, IDS):
        expected = second(x)
    with keyed(first, 1, IDS):
        assert_independent(second(x), second(x), 0.3)
        with keyed(second, 2, IDS):
            assert_independent(first(x), first(x), 0.3)
            assert_equal(second(x), expected)
        with pytest.raises(RuntimeError, match="needs an rng"):
            ours.dropout(x)
        with pytest.raises(RuntimeError, match="under vmap"):
            torch.vmap(first)(x[None])
        with ThreadPoolExecutor(1) as pool:
            for call in (partial(first, x), keyed(second, 1).__enter__):
                with pytest.raises(RuntimeError, match="another thread"):
                    pool.submit(call).result()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripted_dropout_is_named():
    model = nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.Dropout())))
    with pytest.raises(RuntimeError, match=r"the dropout in 0\.1 "), keyed(model, 1):
        pass
    with ours.monte_carlo(model.eval()):
        assert not model(X).equal(model(X))


def test_bad_arguments():
    model = patched(families.deberta().train())
    with (
        pytest.raises(ValueError, match=r"layer.0.attention.self.pos_dropout does not fit.*unbatched"),
        keyed(model, 1, IDS),
    ):
        output(model)
    for arguments, error, text in [
        ({"rng": None}, TypeError, "rng"),
        ({"samples": [-1]}, ValueError, "samples.*-1"),
        ({"batch_axis": -1}, ValueError, "batch_axis"),
        ({"unbatched": "pos_dropout"}, TypeError, "unbatched"),
        ({"unbatched": ["missing"]}, ValueError, "unbatched.*missing"),
    ]:
        with pytest.raises(error, match=text), keyed(model, **{"rng": 1} | arguments):
            pass


class KeyedTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        with keyed(model, Key(self.args.seed, self.state.global_step), samples=inputs.pop("id")):
            return super().compute_loss(model, inputs, *args, **kwargs)


def test_a_trainer_that_opens_its_own_blocks(tmp_path):
    start = transformers.BertForSequenceClassification(families.bert().config)
    dataset = [{"input_ids": row, "labels": number % 2, "id": number} for number, row in enumerate(TOKENS)]

    def weights(size):
        options = {"gradient_accumulation_steps": 4 // size, "gradient_checkpointing": size == 1, "optim": "sgd"}
        options |= {"learning_rate": 1.0, "max_steps": 2, "save_strategy": "no", "report_to": [], "use_cpu": True}
        options |= {"per_device_train_batch_size": size, "remove_unused_columns": False}
        model = patched(copy.deepcopy(start))
        trainer = KeyedTrainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=dataset)
        trainer.model_accepts_loss_kwargs = False
        trainer.train()
        return nn.utils.parameters_to_vector(model.parameters())

    assert_close(weights(1), weights(4))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_plain_checkpoint_on_another_thread_after_keyed_steps(reentrant):
    """Each new thread numbers its autograd nodes from 0, so these two use the same numbers."""
    model = patched(Stack(partial(checkpoint, use_reentrant=reentrant)))
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(results, model).result()
        found = second.submit(results, model, keys=()).result()
    assert_close(found, results(patched(Stack()), keys=()))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("saved", ["at the start", "halfway", "at the end", "long ago"])
@pytest.mark.parametrize("rows", [4, 3])
def test_a_generator_state_from_inside_a_block_that_is_restored_outside(saved, rows, reentrant, monkeypatch):
    def gradient(run):
        model, states = patched(Stack()), {}
        torch.manual_seed(7)
        with keyed(model, 1, IDS):
            states["at the start"], x = torch.get_rng_state(), model.blocks[0](X)
            states["halfway"] = torch.get_rng_state()
            model.blocks[1](x)
            states["at the end"] = states["long ago"] = torch.get_rng_state()
        if saved == "long ago":
            monkeypatch.setattr(passes, "PASSES", {0: next(iter(passes.PASSES.values()))})
        torch.set_rng_state(states[saved])
        model.run, x = run, X[:rows].clone().requires_grad_()
        model(x).sum().backward()
        assert not model(X).equal(model(X))
        assert saved == "long ago" or torch.initial_seed() == 7
        monkeypatch.undo()
        return x.grad

    assert_close(gradient(partial(checkpoint, use_reentrant=reentrant)), gradient(lambda block, x: block(x)))


def test_a_generator_state_from_inside_a_block_replays_its_masks_outside():
    """Cached contrastive losses do this."""
    model = patched(Stack())
    with keyed(model, 1, IDS), torch.no_grad():
        state, expected = torch.get_rng_state(), model(X)
    torch.set_rng_state(state)
    assert_close(model(X), expected)
    with keyed(model, 2):
        pass
    assert torch.initial_seed() == 0
