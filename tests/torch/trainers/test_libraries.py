"""`monte_carlo` and `keyed` around the libraries that set a model's mode themselves, or bring their own layers."""

import os
from unittest import mock

import lightning
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from torch import nn
from torch.utils.data import DataLoader

import families
import maskless.torch as ours
from families import TOKENS, who_draws
from support import assert_equal, run_python


def test_sentence_transformers_encode():
    model, sentences = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"), ["A short one."]
    plain = model.encode(sentences)
    with ours.monte_carlo(model):
        found = ours.audit(model, lambda: model.encode(sentences)).sites
        draws = [ours.keyed(model, key)(model.encode)(sentences) for key in (1, 1, 2)]
    assert sum(site.calls for site in found if site.drawn_by == "maskless") == 19
    assert_equal(draws[0], draws[1])
    assert (draws[0] != draws[2]).any()
    assert_equal(model.encode(sentences), plain)


def test_hugging_faces_trainer_predict(tmp_path):
    model = transformers.BertForSequenceClassification(families.bert().config)
    data = [{"input_ids": row, "labels": number % 2} for number, row in enumerate(TOKENS)]
    options = {"max_steps": 1, "use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=data)
    trainer.train()
    with ours.monte_carlo(model):
        assert who_draws(trainer.predict, data) == (8, 0)
    assert not any(each.training for each in model.modules())
    assert who_draws(model, TOKENS) == (0, 0)


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.BatchNorm1d(4), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return nn.functional.dropout(self.layer(self.norm(x)), 0.3, self.training)

    def validation_step(self, x):
        self(x)


@pytest.mark.parametrize("stage", ["predict", "validate"])
@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
def test_lightnings_loops(stage):
    model, data = Lit(), DataLoader(torch.randn(2, 4, 8), 2)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    with mock.patch.dict(os.environ), ours.monte_carlo(model):
        assert who_draws(getattr(lightning.Trainer(accelerator="cpu", **quiet), stage), model, data) == (5, 0)
    assert model.norm.num_batches_tracked == 0
    assert all(each.training is True for each in model.modules())  # Lightning puts the modes back


def test_keras_layers():
    """Keras takes its back end from the environment, and its mode from an argument of each call."""
    code = r"""
        import keras, pytest, torch
        import maskless.torch as ours

        x = torch.ones(4, 64)
        model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64), keras.layers.Dropout(0.3)])
        mixed = torch.nn.Sequential(torch.nn.Dropout(0.1), model)
        with pytest.warns(ours.MasklessWarning, match="not among its children"), ours.monte_carlo(mixed):
            mixed(x)
        assert ours.patch(model).left
        with pytest.raises(RuntimeError, match=r"\(Functional\), which is left to torch"), ours.keyed(model, 1):
            model(x, training=True)
    """
    run_python(code, KERAS_BACKEND="torch")
