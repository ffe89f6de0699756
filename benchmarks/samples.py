"""What masks by sample cost, and what `keyed` does."""

import contextlib
import statistics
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
from measuring import DTYPES, P, Row, both_ways, leaves, races, row

MINILM, DISTILBERT = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
TRAINED, TRAINER_STEPS, TRAINER_TURNS = [(MINILM, 4, 32), (MINILM, 4, 128), (DISTILBERT, 8, 64)], 10, 5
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


class Clock(transformers.TrainerCallback):
    """Times each step with the fetching of its batches, and without its optimiser, whose time would hide ours."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.start = time.perf_counter()

    on_train_begin = on_step_end

    def on_pre_optimizer_step(self, *args: object, **kwargs: object) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def seconds_of_steps(name: str, batch: int, tokens: int, is_reproducible: bool) -> list[float]:
    ml.patch(model := transformers.AutoModelForSequenceClassification.from_pretrained(name))
    # Each batch has the same lengths, so that its steps are alike.
    lengths = [tokens - 3 * (number % batch) for number in range(batch * TRAINER_STEPS)]
    data = [{"input_ids": list(range(1000, 1000 + length)), "labels": length % 2} for length in lengths]
    collator, clock = transformers.DataCollatorWithPadding(transformers.AutoTokenizer.from_pretrained(name)), Clock()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        settings = {
            "per_device_train_batch_size": batch,
            "num_train_epochs": 1,
            "train_sampling_strategy": "sequential",
        }
        arguments = transformers.TrainingArguments(
            folder, use_cpu=True, save_strategy="no", disable_tqdm=True, **settings
        )
        trainer = transformers.Trainer(model, arguments, collator, data, callbacks=[clock])
        (reproducible(trainer) if is_reproducible else trainer).train()
    return clock.seconds


def trainer_rows() -> Iterator[Row]:
    """Whole runs of Hugging Face's `Trainer` take turns, after one of each that loads the kernels."""
    for name, batch, tokens in TRAINED:
        runs = []
        for turn in range(TRAINER_TURNS + 1):
            found = {flag: seconds_of_steps(name, batch, tokens, flag) for flag in (turn % 2 == 0, turn % 2 == 1)}
            later = {flag: statistics.median(seconds[2:]) for flag, seconds in found.items()}
            extra = found[True][0] - found[False][0]
            runs.append({"patched": later[False], "`reproducible`": later[True], "the check, once": extra})
        yield row("trainer step", f"{name.partition('/')[2]}, {batch} x {tokens} tokens", *runs[1:])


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
