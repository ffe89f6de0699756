"""Real models, patched: the masks are ours, and nothing else changes."""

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
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers.trainer_pt_utils import get_module_class_from_name

import families
import maskless.torch as ours
from families import (
    FAMILIES,
    TOKENS,
    Draws,
    bart,
    bert,
    gradients,
    lora,
    output,
    step,
    transformer,
    vision,
    vit,
    who_draws,
)
from support import assert_close, assert_equal, assert_share


@pytest.mark.parametrize("make", FAMILIES)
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


@pytest.mark.parametrize("make", FAMILIES)
def test_nothing_else_changes(make):
    model = make().eval()
    with torch.no_grad():
        expected, keys, signature = output(model), list(model.state_dict()), inspect.signature(model.forward)
        attributes = [set(vars(module)) for module in model.modules()]
        classes = [type(module) for module in model.modules()]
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
    assert all(type(module) is cls for module, cls in zip(model.modules(), classes, strict=True))


@pytest.mark.parametrize("make", FAMILIES)
@pytest.mark.parametrize("padded", [True, False])  # without padding, decoders pass is_causal and no mask
def test_at_a_negligible_rate_it_is_the_stock_model(make, padded, monkeypatch):
    monkeypatch.setattr(families, "RATE", 1e-12)
    stock = make().double().train()
    for parameter in stock.parameters():  # large enough for attention to be far from uniform
        parameter.data += 0.3 * torch.randn_like(parameter)
    model = copy.deepcopy(stock)
    ours.patch(model)
    with Draws() as draws:
        step(model, padded)
    assert draws.ours
    for actual, expected in zip(step(model, padded), step(stock, padded), strict=True):
        assert_close(actual, expected, "float32")  # some models compute their norms in float32
    with torch.autocast("cpu", torch.bfloat16):
        assert output(model.float()).dtype == output(stock.float()).dtype


def test_fsdps_wrap_policies_find_patched_layers():
    model = bart()
    by_class = ModuleWrapPolicy({type(model.model.encoder.layers[0])})
    ours.patch(model)
    by_name = ModuleWrapPolicy({get_module_class_from_name(model, "BartEncoderLayer")})
    for policy in (by_class, by_name):
        assert [module for module in model.modules() if policy(module, False)] == [*model.model.encoder.layers]


def test_peft_adapts_a_patched_model():
    model = bert()
    ours.patch(model)
    model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.1)).train()
    assert who_draws(output, model) == (7, 4)
    ours.patch(model)
    assert who_draws(output, model) == (11, 0)
    assert who_draws(output, model.merge_and_unload()) == (7, 0)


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
    assert model.config.architectures == ["BertForMaskedLM"]
    assert_equal(output(type(model).from_pretrained(tmp_path)), output(model.eval()))


@pytest.mark.parametrize("make", [bert, lora, bart])
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers(make, reentrant):
    model = make().train()
    ours.patch(model)
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    runs = Counter()
    for name, module in model.named_modules():
        if name.endswith(("0.output.dense", "0.fc2")):
            module.register_forward_pre_hook(lambda module, inputs: runs.update([module]))
    assert_close(gradients(model), expected)
    assert set(runs.values()) == {2}


@pytest.mark.parametrize("make", [lora, bart, vision(vit), transformer])
@pytest.mark.heavy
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


def test_exporting_a_patched_model():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3)), torch.ones(2, 4)
    ours.patch(model)
    with pytest.warns(ours.MasklessWarning):
        assert "ops.maskless" in torch.export.export(model, (x,)).graph_module.code
    assert "ops.maskless" not in torch.export.export(model.eval(), (x,)).graph_module.code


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


@pytest.mark.heavy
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
