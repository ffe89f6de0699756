"""What masks by sample cost, and what `keyed` does."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
import transformers

import maskless.torch as ml
import models
from maskless.torch._keyed import block, survey
from maskless.torch._runtime.ambient import run_in
from maskless.torch._sites.naming import named_modules
from maskless.transformers import reproducible
from measuring import DTYPES, RUNS, P, Row, both_ways, leaves, race, races, row

MINILM, DISTILBERT = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
TRAINED = [(MINILM, 4, 32), (MINILM, 4, 128), (DISTILBERT, 8, 64)]
SHAPE, HEADS = (32, 512, 768), (32, 12, 512, 64)
CALLS = {  # with the shapes of the result and of the inputs
    "dropout": ([SHAPE] * 2, {"p": P}),
    "bias_dropout_add": ([SHAPE, SHAPE, 768, SHAPE], {"p": P}),
    "bias_act_dropout": ([SHAPE, SHAPE, 768], {"activation": "gelu", "p": P}),
    "dropout_add_layer_norm": ([SHAPE] * 3 + [768] * 2, {"p": P}),
    "softmax_dropout": ([SHAPE] * 2, {"p": P}),
    "dropout_linear": ([(32, 512, 16), SHAPE, (16, 768)], {"p": P}),
    "scaled_dot_product_attention": ([HEADS] * 4, {"dropout_p": P}),
}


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


def trainer_rows() -> Iterator[Row]:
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


def keyed_rows() -> Iterator[Row]:
    """Watching is measured against a block that has it taken out, since no user can turn it off."""
    model = models.MODELS["all-MiniLM-L6-v2"]().train()
    ml.patch(model)
    run, ids = models.text_step(model, 128), torch.arange(models.BATCHES[128])

    def step(is_keyed: bool, is_watching: bool = True) -> None:
        unwatched = mock.patch.object(block, "watch", block.watch if is_watching else lambda *_: nullcontext())
        with unwatched, ml.keyed(model, 1, ids) if is_keyed else nullcontext():
            loss = run(model).sin().mean()
        loss.backward()
        model.zero_grad()

    def first_step() -> None:
        survey.survey_of(model, named_modules(model)).is_trusted = False
        step(True)

    steps = {"keyed, not watching": partial(step, True, False), "keyed": partial(step, True)}
    steps |= {"keyed, a watched block": first_step, "patched only": partial(step, False)}
    yield row("keyed step", "all-MiniLM-L6-v2, 4 x 128 tokens", *races(steps, 20, 10))
    yield from trainer_rows()
    bert = models.MODELS["bert-base-uncased"]().train()
    ml.patch(bert)
    ml.keyed(bert, 1)(models.text_step(bert, 128))(bert)
    yield row(
        "keyed entry", "bert-base-uncased", *races({"entering and leaving": ml.keyed(bert, 1, ids)(lambda: None)})
    )


def in_own_block(function: Callable[..., torch.Tensor], **batch: torch.Tensor) -> Callable[..., torch.Tensor]:
    """Each call pays for the checks and the table that a model's sites would share."""
    site = torch.nn.Module()

    def call(*inputs: torch.Tensor) -> torch.Tensor:
        with ml.keyed(site, 1, **batch):
            return run_in(site, function, *inputs)

    return call


def rows() -> Iterator[Row]:
    yield from keyed_rows()
    ids = torch.randperm(10**6)[: SHAPE[0]]
    columns = torch.arange(SHAPE[1])
    padded = {"samples": ids, "positions": (columns - torch.randint(200, (SHAPE[0], 1))).clamp(min=0)}
    packed = {"samples": 8 * ids[:, None] + columns // torch.randint(70, 200, (SHAPE[0], 1))}
    for title, (shapes, options) in CALLS.items():
        for name, dtype in DTYPES.items():
            call, (dy, *inputs) = partial(getattr(ml, title), **options), leaves(dtype, *shapes)
            functions = {"without ids": partial(call, rng=1), "with ids": partial(call, rng=1, samples=ids)}
            left, full = torch.nn.Module(), torch.nn.Module()
            functions |= {"padded on the left": partial(run_in, left, call), "packed": partial(run_in, full, call)}
            functions |= {"packed, opening a block": in_own_block(call, **packed)}
            for site in (left, full):  # A module's first block is watched, which would slow all contenders.
                ml.keyed(site, 1, ids)(run_in)(site, call, *inputs)
            with ml.keyed(left, 1, **padded), ml.keyed(full, 1, **packed):
                runs = races(both_ways(functions, inputs, dy), rounds=3)
            yield row("samples", f"`{title}`, {name}", *runs)
