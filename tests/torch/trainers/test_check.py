"""A run's check of itself leaves no trace and gives advice that works, and checkpoints say how a run was keyed."""

import contextlib
import io
import json
import random
import zipfile

import lightning
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import maskless.torch as ours
import set_ups
from maskless.lightning import Reproducible
from maskless.torch import MasklessWarning
from maskless.transformers import reproducible
from set_ups import Module, classified, lightning_trainer, mlp, points, weights
from support import ROOT, assert_equal
from trainers import hugging_face, train


def generators():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    )


def without_dropout(model):
    for module in model.modules():
        for name in ("p", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)


@pytest.mark.parametrize("case", ["BERT", pytest.param("SFT", marks=pytest.mark.heavy)])
def test_without_dropout_a_checked_run_is_the_stock_one(case, tmp_path):
    def run(wrap):
        trainer = hugging_face(case, tmp_path, logging_steps=1, save_strategy="no")
        without_dropout(trainer.model)
        wrap(trainer).train()
        return weights(trainer.model), trainer.state.log_history[:-1], generators()

    found, stock = run(reproducible), run(lambda trainer: trainer)
    assert_equal(found[0], stock[0])
    assert found[1:] == stock[1:]


class Noting(Module):
    """Changes a buffer, a list and an attribute in each step, and draws."""

    def __init__(self):
        super().__init__(classified, net=nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 2)))
        self.seen, self.total = [], 0

    def training_step(self, batch, batch_idx):
        self.seen.append(batch[0].tolist())
        self.total += torch.rand(()) + np.random.rand() + random.random()
        self.log("total", self.total, on_epoch=True)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("is_stream", [False, True])
def test_lightnings_buffers_data_and_logs_are_the_stock_ones(is_stream):
    def run(callbacks):
        transformers.set_seed(0)
        module, rows = Noting(), points()
        loader = DataLoader(set_ups.Stream(iter(rows)), 4) if is_stream else DataLoader(rows, 4, shuffle=True)
        (trainer := lightning_trainer(1, callbacks, max_epochs=1 if is_stream else 2)).fit(module, loader)
        assert isinstance(trainer.train_dataloader, DataLoader)
        assert loader.collate_fn is torch.utils.data.default_collate
        state = {name: x.tolist() for name, x in (module.state_dict() | trainer.callback_metrics).items()}
        return state, module.seen, generators()

    with pytest.warns(MasklessWarning, match="draws") as caught:
        found = run([Reproducible()])
    assert sum(one.category is MasklessWarning for one in caught) == 1
    assert found == run([])


def test_the_weighing_is_logged_once_and_only_if_it_changes_something(tmp_path, caplog):
    for micro_batches, lines in ((1, 0), (4, 1)):
        train("BERT", tmp_path, micro_batches)
        assert sum(record.name == "maskless" for record in caplog.records) == lines


@pytest.mark.parametrize("name", ["BERT with masked words", "BERT classifier with class weights"])
def test_a_mean_is_not_summed_even_if_it_depends_on_the_layout(name):
    whole, split = (set_ups.outcome(name, micro_batches) for micro_batches in (1, 4))
    assert split.loss == pytest.approx(whole.loss, rel=0.05)


def in_two_layouts(name, change=lambda trainer: None, **options):
    """Trains a set-up after a change to its trainer."""

    def changed(trainer):
        change(trainer)
        return reproducible(trainer, **options)

    with pytest.MonkeyPatch.context() as patching:
        patching.setattr(set_ups, "reproducible", changed)
        return [set_ups.outcome(name, micro_batches) for micro_batches in (1, 4)]


def silence(part):
    def change(trainer):
        for name, module in trainer.model.named_modules():
            if part in name:
                setattr(module, "p" if isinstance(module, nn.Dropout) else "dropout", 0.0)

    return change


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("prompt tuning on the left, with attention dropout", silence("self_attn")),
        (
            "prefix tuning on the left, with attention dropout",
            lambda trainer: setattr(trainer.data_collator.tokenizer, "padding_side", "right"),
        ),
        ("LLaVA with LoRA and 0 to 3 images", silence("vision_tower")),
    ],
)
def test_the_cures_work(name, change):
    assert set_ups.verdict(name, *in_two_layouts(name, change), says="") is None


def test_a_wrong_option_is_refused_with_its_cure():
    for found in in_two_layouts("BERT classifier", unbatched=["embeddings.dropout"]):
        assert found.change is None
        assert "embeddings.dropout (Dropout) depend" in found.said[0]
        assert "pass this check: leave out unbatched;" in found.said[0]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_a_site_that_the_loss_does_not_yet_notice(precision):
    """The last layer starts at 0, as a LoRA's does, and the rate is too low for bfloat16 to show."""
    net = nn.Sequential(nn.Linear(6, 64), nn.Dropout(0.001), nn.Linear(64, 2))
    nn.init.zeros_(net[2].weight)
    module = Module(lambda parts, batch: parts.net(batch).sum(2)[:, -1].mean(), net=net)
    loader = DataLoader(set_ups.sequences(), 4, collate_fn=set_ups.padded_rows("left"))
    with pytest.raises(ValueError, match=r"parts\.net\.1 \(Dropout\) depend on what else"):
        lightning_trainer(precision=precision).fit(module, loader)
    assert not net[2].weight.any()


def test_a_dropout_in_the_step_itself():
    class InStep(Module):
        def training_step(self, batch):
            return self.parts.net(nn.functional.dropout(batch, 0.1))[:, -1].square().mean()

    loader = DataLoader(set_ups.sequences(), 4, collate_fn=set_ups.padded_rows("left"))
    with pytest.raises(ValueError, match=r"the model itself \(InStep\) depend"):
        lightning_trainer().fit(InStep(None, net=nn.Linear(6, 2)), loader)


def test_a_later_batch_that_is_unlike_the_checked_ones():
    def loss(parts, batch):
        return parts.net(batch[0][: 3 if batch[1].eq(7).any() else None]).sum(1).mean()

    rows = points(40)
    rows[38] = rows[38][0], 7
    with pytest.raises(ValueError, match="were not like these") as caught:
        lightning_trainer().fit(Module(loss, net=mlp()), DataLoader(rows, 4))
    assert "folded" not in str(caught.value)


def test_what_cannot_be_checked_gives_one_warning():
    def with_a_gradient(parts, batch):
        x = batch[0].requires_grad_()
        return torch.autograd.grad(parts.net(x).sum(), x, create_graph=True)[0].square().mean()

    batches = DataLoader(list(DataLoader(points(), 4)), None)
    for loss, loader in ((classified, batches), (with_a_gradient, DataLoader(points(), 4))):
        with pytest.warns(MasklessWarning, match="unchecked") as caught:
            lightning_trainer().fit(Module(loss, net=mlp()), loader)
        assert sum(one.category is MasklessWarning for one in caught) == 1


def test_a_weight_for_a_class_that_no_checked_sample_has():
    def weighed(weights):
        return Module(
            lambda parts, batch: nn.functional.cross_entropy(parts.net(batch[0]), batch[1], weights), net=mlp()
        )

    loader = DataLoader([(x, int(number == 1)) for number, (x, _) in enumerate(points(40))], 4)
    with pytest.warns(MasklessWarning, match="weigh classes"):
        lightning_trainer().fit(weighed(torch.tensor([1.0, 9.0])), loader)
    lightning_trainer().fit(weighed(torch.tensor([2.0, 2.0])), loader)  # Any warning of ours would fail this.


def test_micro_batches_that_others_weigh():
    class ByHand(Module):
        def __init__(self, micro_batches):
            super().__init__(classified, net=mlp())
            self.automatic_optimization, self.micro_batches = False, micro_batches

        def training_step(self, batch, number):
            self.manual_backward(classified(self.parts, batch))
            if not (number + 1) % self.micro_batches:
                self.optimizers().step()

    class Accumulating(lightning.pytorch.strategies.SingleDeviceStrategy):
        handles_gradient_accumulation = True

    loader = DataLoader(points(), 4)
    lightning_trainer().fit(ByHand(1), loader)
    lightning_trainer(1, strategy=Accumulating()).fit(Module(classified, net=mlp()), loader)
    with pytest.warns(MasklessWarning, match="unchecked.* its manual optimisation weighs"):
        lightning_trainer().fit(ByHand(2), loader)
    with pytest.warns(MasklessWarning, match="unchecked.* its strategy weighs"):
        lightning_trainer(2, strategy=Accumulating()).fit(Module(classified, net=mlp()), loader)


def test_a_sampler_that_goes_by_the_layout(tmp_path):
    with pytest.raises(ValueError, match="batch_rebalance"):
        reproducible(hugging_face("BERT", tmp_path, train_sampling_strategy="batch_rebalance"))
    with pytest.warns(MasklessWarning, match="forms batches of its own"):
        lightning_trainer().fit(Module(classified, net=mlp()), DataLoader(points(), batch_sampler=[[0, 1, 2], [3, 4]]))
    whole_steps = DataLoader(points(20), 4, sampler=range(16), drop_last=True)
    lightning_trainer(2).fit(Module(classified, net=mlp()), whole_steps)  # Any warning of ours would fail this.


def test_a_wrapper_of_any_kind_stays_out_of_the_names(tmp_path):
    class Engine(nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

        def forward(self, **inputs):
            return self.module(**inputs)

    trainer = reproducible(hugging_face("BERT", tmp_path))
    trainer.model_wrapped = Engine(trainer.model)
    trainer.train()
    assert isinstance(trainer.model_wrapped, Engine)
    assert_equal(weights(trainer.model), train("BERT", tmp_path))


class DropsItself(nn.Linear):
    def forward(self, x, labels):
        return {"loss": super().forward(nn.functional.dropout(x, 0.3, self.training)).square().mean()}


def test_a_model_that_train_makes_in_bfloat16(tmp_path):
    data = [{"x": x, "labels": y} for x, y in points(16)]

    def trained(micro_batches):
        sizes = {"per_device_train_batch_size": 8 // micro_batches, "gradient_accumulation_steps": micro_batches}
        arguments = transformers.TrainingArguments(
            tmp_path, bf16=True, use_cpu=True, optim="sgd", learning_rate=1, **sizes
        )
        trainer = transformers.Trainer(None, arguments, train_dataset=data, model_init=lambda: DropsItself(6, 2))
        reproducible(trainer).train()
        return weights(trainer.model)

    torch.testing.assert_close(trained(1), trained(4), atol=0.01, rtol=0)


@pytest.mark.heavy
def test_a_compiled_lightning_module():
    class InStep(Module):
        def training_step(self, batch):
            return classified(self.parts, (nn.functional.dropout(batch[0], 0.3), batch[1]))

    def fitted(prepare, micro_batches=1):
        torch.manual_seed(0)
        module, loader = InStep(None, net=mlp()), DataLoader(points(16), 8 // micro_batches)
        lightning_trainer(micro_batches).fit(prepare(module), loader)
        return weights(module)

    with pytest.raises(ValueError, match=r"patch\(module\) before torch.compile"):
        fitted(lambda module: torch.compile(module, backend="aot_eager"))
    found = fitted(lambda module: (ours.patch(module), torch.compile(module, backend="aot_eager"))[1], 2)
    torch.testing.assert_close(found, fitted(lambda module: module))


@pytest.mark.parametrize("case", ["BERT", "Lightning"])
def test_a_released_checkpoint_resumes_with_its_masks(case, tmp_path):
    zipfile.ZipFile(ROOT / "tests" / "stored" / "format_2_trainers.zip").extractall(tmp_path)
    with pytest.warns(MasklessWarning, match="no record") if case == "BERT" else contextlib.nullcontext():
        found = train(case, tmp_path / case, 2, resumes=True)
    torch.testing.assert_close(found, torch.load(tmp_path / "final.pt")[case])


def test_a_resume_that_changes_the_run(tmp_path):
    train("BERT", tmp_path)
    state = json.loads((tmp_path / "checkpoint-2" / "trainer_state.json").read_text())
    assert state["stateful_callbacks"]["maskless"] == {"seed": 42, "global_batch": 8, "earlier_steps": 0}
    with pytest.warns(MasklessWarning, match="global batch was 8, and is now 4"):
        train("BERT", tmp_path, resumes=True, per_device_train_batch_size=4)
    train("Lightning", tmp_path, is_keyed=False)
    with pytest.warns(MasklessWarning, match="no record"):
        train("Lightning", tmp_path, resumes=True)


class OwnOptimizer(Module):
    """Lightning does not count its steps."""

    def __init__(self):
        super().__init__(None, net=nn.Linear(64, 1), drop=nn.Dropout(0.5))
        self.automatic_optimization, self.masks = False, []

    def training_step(self, batch):
        dropped, optimizer = self.parts.drop(batch), self.optimizers(use_pl_optimizer=False)
        self.masks += map(tuple, dropped.tolist())
        self.manual_backward(self.parts.net(dropped).mean())
        optimizer.step()


def test_a_count_of_steps_that_stands_still_and_a_second_fit(tmp_path):
    def masks(callback, epochs, size=4, resumes=False, shuffle=False):
        module, trainer = OwnOptimizer(), lightning_trainer(1, [callback], max_epochs=epochs)
        trainer.fit(module, DataLoader(torch.ones(8, 64), size, shuffle), ckpt_path=tmp_path / "a" if resumes else None)
        trainer.save_checkpoint(tmp_path / ("b" if resumes else "a"))
        return module.masks

    whole = masks(callback := Reproducible(1), 2)
    assert len(set(whole + masks(callback, 2))) == 32
    assert masks(Reproducible(1), 1) + masks(Reproducible(), 2, resumes=True) == whole
    with pytest.warns(MasklessWarning, match="global batch was 4, and is now 2"):
        masks(Reproducible(), 2, size=2, resumes=True)
    with pytest.warns(MasklessWarning, match="shuffles its samples in another way"):
        masks(Reproducible(), 2, resumes=True, shuffle=True)


def test_a_second_train_gets_new_masks(tmp_path):
    trainer = reproducible(hugging_face("BERT", tmp_path, learning_rate=0, max_steps=1))
    assert trainer.train().training_loss != trainer.train().training_loss


def test_the_callback_is_plain_data_in_the_middle_of_a_fit():
    class Saves(Module):
        def on_train_batch_end(self, *_):
            torch.save(callback, stored := io.BytesIO())
            with torch.serialization.safe_globals([Reproducible]):
                loaded.append(torch.load(io.BytesIO(stored.getvalue()), weights_only=True).state_dict())

    callback, loaded = Reproducible(5), []
    lightning_trainer(1, [callback]).fit(Saves(classified, net=mlp()), DataLoader(points(), 4))
    assert loaded[-1] == callback.state_dict()
    assert loaded[-1]["step"] == 9
