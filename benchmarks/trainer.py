"""What `reproducible` costs in Hugging Face's `Trainer`: its check, and each later step."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import transformers

import maskless.torch as ml
from maskless.transformers import reproducible
from measuring import RUNS, Row, race, row

MINILM, DISTILBERT = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
TRAINED = [(MINILM, 4, 32), (MINILM, 4, 128), (DISTILBERT, 8, 64)]


def new_trainer(folder: str, name: str, batch: int, tokens: int) -> transformers.Trainer:
    ml.patch(model := transformers.AutoModelForSequenceClassification.from_pretrained(name))
    lengths = [tokens - 3 * (number % batch) for number in range(10 * batch)]
    data = [{"input_ids": list(range(1000, 1000 + length)), "labels": length % 2} for length in lengths]
    collator = transformers.DataCollatorWithPadding(transformers.AutoTokenizer.from_pretrained(name))
    settings = {"per_device_train_batch_size": batch, "max_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    return transformers.Trainer(model, transformers.TrainingArguments(folder, use_cpu=True, **settings), collator, data)


def trainer_step(trainer: transformers.Trainer) -> None:
    """Fetches a batch and trains on it, without the optimiser, whose time would hide ours."""
    batch = trainer.data_collator(trainer.train_dataset[: trainer.args.per_device_train_batch_size])
    (inputs,), labels = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)
    trainer.training_step(trainer.model, inputs, labels)
    trainer.model.zero_grad()


class Racing(transformers.TrainerCallback):
    """Times the start of a run, which holds its check. Then it races further steps against another trainer's."""

    def __init__(self, own: transformers.Trainer, patched: transformers.Trainer) -> None:
        self.steps = {"patched": partial(trainer_step, patched), "`reproducible`": partial(trainer_step, own)}

    def on_epoch_begin(self, *args: object, **kwargs: object) -> None:
        self.start = time.perf_counter()

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self.check = time.perf_counter() - self.start

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.run = race(self.steps, 8, 10) | {"the check, once": self.check}


def rows() -> Iterator[Row]:
    """Each race has a new run of Hugging Face's `Trainer`. The first only loads the kernels."""
    for case in TRAINED:
        runs = []
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
            (patched := new_trainer(folder, *case)).train()
            for _ in range(RUNS + 1):
                own = reproducible(new_trainer(folder, *case))
                own.add_callback(racing := Racing(own, patched))
                own.train()
                runs.append(racing.run)
        yield row("trainer step", "{}, {} x {} tokens".format(case[0].partition("/")[2], *case[1:]), *runs[1:])
