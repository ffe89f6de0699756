import copy
import inspect
import pickle
from collections import Counter

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from sklearn.datasets import load_digits
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import maskless.torch as ours
from measuring import saved_bytes
from support import assert_close, assert_equal, assert_share
from timm_without_torchvision import timm

TOKENS = torch.arange(48).view(4, 12) % 40 + 3
PADDING = (torch.arange(12) < torch.tensor([[12], [9], [5], [12]])).long()
RATE = 0.2


def bert(**options):
    sizes = {
        "vocab_size": 50,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=RATE, attention_probs_dropout_prob=RATE, **options)
    return transformers.BertForMaskedLM(config)


def gpt2():
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), RATE)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, **rates))


def lora():
    config = peft.LoraConfig(lora_dropout=RATE, target_modules=["query", "key", "value"], init_lora_weights=False)
    return peft.get_peft_model(bert(), config)


def bart():
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 32)]
    }
    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), RATE)
    return transformers.BartForConditionalGeneration(
        transformers.BartConfig(vocab_size=50, d_model=16, **sizes, **rates)
    )


def t5():
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=RATE, decoder_start_token_id=0)
    )


def vit():
    rates = dict.fromkeys(("drop_rate", "pos_drop_rate", "proj_drop_rate", "attn_drop_rate", "drop_path_rate"), RATE)
    return timm.models.VisionTransformer(16, 4, num_classes=5, embed_dim=16, depth=2, num_heads=2, **rates)


def transformer():
    return nn.Transformer(16, 2, 1, 1, 32, RATE, batch_first=True)


def attention():
    return nn.MultiheadAttention(16, 2, RATE)


def eager_bert():
    return bert(attn_implementation="eager")


def output(model):
    x = torch.linspace(-2, 2, 768).sin().view(4, 12, 16)
    inner = getattr(model, "_orig_mod", model)
    if isinstance(inner, nn.Transformer):
        return model(x, x, src_key_padding_mask=PADDING == 0)
    if isinstance(inner, nn.MultiheadAttention):
        return model(x, x, x)[0]
    if isinstance(inner, timm.models.VisionTransformer):
        return model(x.repeat(4, 1, 1).view(4, 3, 16, 16))
    return model(input_ids=TOKENS, attention_mask=PADDING, labels=TOKENS).logits


def gradients(model):
    torch.manual_seed(1)
    model.zero_grad()
    output(model).sin().sum().backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


class Draws(TorchDispatchMode):
    """Counts the masks that torch draws and that we draw, by rate and number of decisions."""

    def __init__(self):
        super().__init__()
        self.torchs, self.ours = Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "bernoulli" in func.__name__:
            self.torchs[round(1 - args[1], 6), args[0].numel()] += 1
        elif func.namespace == "maskless" and "backward" not in func.__name__:
            named = dict(zip((each.name for each in func._schema.arguments), args, strict=True))
            shape = [*args[0].shape[:-1], args[1].shape[-2]] if "query" in named else args[0].shape
            self.ours[
                round(named["p"], 6),
                np.prod([size for axis, size in enumerate(shape) if axis not in named["shared_axes"]]),
            ] += 1
        return func(*args, **(kwargs or {}))


MODELS = [bert, eager_bert, gpt2, lora, bart, t5, vit, transformer, attention]


@pytest.mark.parametrize("make", MODELS)
def test_every_mask_becomes_ours_at_its_rate(make):
    model, other = make().train(), make().train()
    with Draws() as stock:
        gradients(model)
    report = ours.patch(model)
    assert report.taken
    assert not report.left
    with Draws() as patched:
        gradients(model)
    assert patched.ours == stock.torchs != Counter()
    with torch.profiler.profile() as profile:
        gradients(model)
    assert not [event for event in profile.events() if "bernoulli" in event.name]
    ours.unpatch(model)
    for unpatched in (other, model):
        with Draws() as after:
            gradients(unpatched)
        assert (after.torchs, after.ours) == (stock.torchs, Counter())


@pytest.mark.parametrize("make", MODELS)
def test_nothing_else_changes(make):
    model = make().eval()
    with torch.no_grad():
        expected, keys, signature = output(model), list(model.state_dict()), inspect.signature(model.forward)
        attributes = [set(vars(module)) for module in model.modules()]
        assert ours.patch(model) == ours.patch(model)
        assert_equal(output(model), expected)
    assert (list(model.state_dict()), inspect.signature(model.forward)) == (keys, signature)
    expected = gradients(model.train())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_equal(gradients(twin), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert F.cosine_similarity(gradients(model), expected, 0) > 0.9
    ours.unpatch(model)
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_hooks_rates_tied_weights_and_saving(tmp_path):
    model, seen = bert().train(), []
    dropout = model.bert.embeddings.dropout
    dropout.register_forward_hook(lambda module, inputs, out: seen.append(out))
    ours.patch(model)
    dropout.p = 0.7
    output(model)
    assert_share(seen[0] == 0, 0.7)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    model.save_pretrained(tmp_path)
    assert_equal(output(type(model).from_pretrained(tmp_path)), output(model.eval()))


def test_adapters_share_their_saved_input():
    model = lora().train()
    ours.patch(model)
    with_dropout, fused = saved_bytes(lambda: output(model), model.parameters()), gradients(model)
    adapters = [module for name, module in model.named_modules() if name.endswith("lora_dropout.default")]
    with Draws():  # under a dispatch mode, adapters take the ordinary path
        assert_close(gradients(model), fused)
    for module in adapters:
        module.p = 0.0
    assert with_dropout == saved_bytes(lambda: output(model), model.parameters())


def test_a_hook_on_an_adapters_dropped_input_still_fires():
    model, seen = lora().train(), []
    ours.patch(model)
    last = [module for name, module in model.named_modules() if name.endswith("lora_dropout.default")][-1]
    last.register_forward_hook(lambda module, inputs, out: out.register_hook(seen.append) and None)
    gradients(model)
    assert seen[0].any()


@pytest.mark.parametrize("make", [bert, lora, bart])
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers(make, reentrant):
    model = make().train()
    ours.patch(model)
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_close(gradients(model), expected)


class Nested(nn.Module):
    """Its dropout calls are in methods, so a recomputation passes through no module."""

    def __init__(self, outer, inner):
        super().__init__()
        self.weight, self.outer, self.inner = nn.Parameter(torch.linspace(1, 2, 200)), outer, inner

    def forward(self, x):
        return self.outer(lambda x: F.dropout(self.inner(self.block, x), 0.3).sin(), x)

    def block(self, x):
        return torch.dropout(x * self.weight, 0.3, True).sin()


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x, ctx.state = function, x.detach().requires_grad_(), torch.get_rng_state()
        return function(x)

    @staticmethod
    def backward(ctx, dy):
        with torch.random.fork_rng(), torch.enable_grad():
            torch.set_rng_state(ctx.state)
            ctx.function(ctx.x).backward(dy)
        return None, ctx.x.grad


WRAPPERS = {
    "plain": lambda function, x: function(x),
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
    "hooks": lambda function, x: checkpoint(function, x, use_reentrant=False),
}


def nested_results(model):
    torch.manual_seed(1)
    out = model(torch.ones(200, requires_grad=True))
    out.sum().backward()
    return torch.stack([out, model.weight.grad])


@pytest.mark.parametrize("outer", WRAPPERS)
@pytest.mark.parametrize("inner", WRAPPERS)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpointed_methods(outer, inner):
    models = Nested(WRAPPERS[outer], WRAPPERS[inner]), Nested(WRAPPERS["plain"], WRAPPERS["plain"])
    for model in models:
        ours.patch(model)
    assert_close(*map(nested_results, models))


def test_an_unknown_checkpoint_is_left_to_torch():
    model = Nested(OwnCheckpoint.apply, WRAPPERS["plain"])
    expected = nested_results(copy.deepcopy(model))
    ours.patch(model)
    with pytest.warns(UserWarning, match="custom autograd.Function"):
        assert_close(nested_results(model), expected)


@pytest.mark.parametrize("make", [lora, vit, transformer])
def test_compiling_a_patched_model(make):
    torch.compiler.reset()
    model = make().train()
    ours.patch(model)
    assert_close(gradients(torch.compile(model, fullgraph=True, backend="aot_eager")), gradients(model))


def test_compiling_checkpointed_layers():
    torch.compiler.reset()
    model = bert(use_cache=False).train()
    ours.patch(model)
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # its hook breaks the graph
    assert_close(gradients(torch.compile(model, fullgraph=True, backend="aot_eager")), expected)


def test_compiling_across_a_graph_break():
    torch.compiler.reset()
    model = Nested(lambda function, x: torch._dynamo.graph_break() or function(x), WRAPPERS["hooks"])
    ours.patch(model)
    expected = nested_results(copy.deepcopy(model))
    assert_close(nested_results(torch.compile(model, backend="aot_eager")), expected)


def test_exporting_a_patched_model():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3)), torch.ones(2, 4)
    ours.patch(model)
    assert "ops.maskless" in torch.export.export(model, (x,)).graph_module.code
    assert "ops.maskless" not in torch.export.export(model.eval(), (x,)).graph_module.code


def test_an_error_leaves_no_mode_behind():
    model = nn.Sequential(nn.Dropout(0.3), nn.Linear(3, 3))
    ours.patch(model)
    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.ones(2, 5))
    assert not torch.overrides._get_current_function_mode_stack()


def test_report():
    text = str(ours.patch(nn.ModuleDict({"a": nn.Dropout(), "b": nn.LSTM(2, 2, 2, dropout=0.1), "c": attention()})))
    taken, left = text.split("Left to torch")
    assert "1 x Dropout module (a)" in taken
    assert "attention dropout in MultiheadAttention (c)" in taken
    assert "LSTM: its dropout is inside torch's C++ code (b)" in left


def test_trainer(tmp_path):
    model = bert()
    ours.patch(model)
    options = {"max_steps": 30, "learning_rate": 0.02, "logging_steps": 10, "save_steps": 30, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], disable_tqdm=True, **options)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": row, "labels": row, "unused": "x"} for row in TOKENS]
    )
    with Draws() as draws:
        trainer.train()
    assert draws.ours
    assert not draws.torchs
    assert trainer.state.log_history[2]["loss"] < 0.8 * trainer.state.log_history[0]["loss"]


def test_learning_is_unharmed():
    digits = load_digits()
    x, y = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    held_out = torch.arange(len(y)) % 4 == 0

    def accuracy(seed, patched):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Dropout(0.1), nn.Linear(64, 96), nn.ReLU(), nn.Dropout(0.4), nn.Linear(96, 10))
        if patched:
            ours.patch(model)
        optimiser = torch.optim.Adam(model.parameters(), 0.02)
        for _ in range(80):
            optimiser.zero_grad()
            F.cross_entropy(model(x[~held_out]), y[~held_out]).backward()
            optimiser.step()
        return (model.eval()(x[held_out]).argmax(1) == y[held_out]).float().mean().item()

    stock, patched = (np.mean([accuracy(seed, flag) for seed in range(5)]) for flag in (False, True))
    print(f"held-out accuracy: stock {stock:.4f}, patched {patched:.4f}")
    assert patched > 0.96
    assert abs(patched - stock) < 0.01
