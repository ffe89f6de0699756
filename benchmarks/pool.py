"""Scoring a whole pool by BALD: `sample_batches` against baal's `predict_on_dataset`, with the same sites dropping."""

import contextlib
import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate
from transformers import AutoModelForSequenceClassification

import maskless.torch as ml
from measuring import OURS, Row, in_new_process, peak_bytes, race, row

DRAWS, SLICES = 20, 5
BAAL = "baal"


class Texts(nn.Module):
    """baal passes the batch as one argument. It cannot turn on attention's dropout, so that is 0 for both."""

    def __init__(self) -> None:
        super().__init__()
        name = "sentence-transformers/all-MiniLM-L6-v2"
        self.inner = AutoModelForSequenceClassification.from_pretrained(name, attention_probs_dropout_prob=0.0)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.inner(**batch).logits


class Segments(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner = torchvision.models.segmentation.fcn_resnet50(weights_backbone=None)

    def forward(self, images: Tensor) -> Tensor:
        return self.inner(images)["out"]


def texts(count: int, shortest: int, longest: int) -> list[tuple[Tensor, int]]:
    lengths = torch.randint(shortest, longest + 1, (count,)).tolist()
    return [(torch.randint(1000, 20000, (length,)), 0) for length in lengths]


def images() -> list[tuple[Tensor, int]]:
    return [(image, 0) for image in torch.randn(60, 3, 128, 128)]


def padded(samples: list[tuple[Tensor, int]]) -> tuple[dict[str, Tensor], Tensor]:
    tokens, labels = zip(*samples, strict=True)
    ids = nn.utils.rnn.pad_sequence(tokens, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.sign()}, torch.tensor(labels)


class Case(NamedTuple):
    model: Callable[[], nn.Module]
    pool: Callable[[], list[Any]]
    collate: Callable[[list[Any]], Any]
    batch: int


CASES = {
    "MiniLM, 2,000 texts of 4 to 32 tokens": Case(Texts, partial(texts, 2000, 4, 32), padded, 32),
    "MiniLM, 160 texts of 18 tokens": Case(Texts, partial(texts, 160, 18, 18), padded, 32),
    "FCN, 60 images of 128 pixels": Case(Segments, images, default_collate, 4),
}


def our_scores(model: nn.Module, case: Case, pool: list[Any]) -> Tensor:
    found = ml.sample_batches(
        model, DataLoader(pool, case.batch, collate_fn=case.collate), draws=DRAWS, rng=0, progress=False
    )
    return torch.cat([ml.mutual_information(draws, logits=True, axis=2) for _, draws in found])


def scorer(who: str, model: nn.Module, case: Case) -> Callable[[list[Any]], object]:
    """baal gets the faster of its ways for each model. Its heuristic is left out, so it only makes the draws."""
    if who == OURS:
        return partial(our_scores, model, case)
    from baal.bayesian import caching_utils, dropout
    from baal.modelwrapper import ModelWrapper, TrainingArgs

    model = dropout.patch_module(model, inplace=False)
    model = caching_utils.patch_module(model) if isinstance(model, Segments) else model
    settings = {"batch_size": case.batch, "collate_fn": case.collate, "workers": 0, "replicate_in_memory": False}
    wrapper = ModelWrapper(model, TrainingArgs(use_cuda=False, **settings))
    return partial(wrapper.predict_on_dataset, iterations=DRAWS, verbose=False)


def prepared(title: str) -> tuple[Case, nn.Module, list[Any]]:
    torch.manual_seed(0)
    case = CASES[title]
    return case, case.model().eval(), case.pool()


def peak_of(title: str, who: str, count: int) -> int:
    case, model, pool = prepared(title)
    with contextlib.redirect_stdout(io.StringIO()):
        scorer(who, model, case)(pool[:count])
    return peak_bytes()


def rows() -> Iterator[Row]:
    for title in CASES:
        case, model, pool = prepared(title)
        scorers, few = {who: scorer(who, model, case) for who in (BAAL, OURS)}, pool[: case.batch]
        scorers[BAAL](few)
        scores = scorers[OURS](few)
        in_threes = our_scores(model, case._replace(batch=3), few)
        torch.testing.assert_close(in_threes, scores, rtol=0.01, atol=1e-6)
        size, runs = len(pool) // SLICES, []
        for start in range(0, len(pool), size):
            racing = {who: partial(each, pool[start : start + size]) for who, each in scorers.items()}
            runs.append(race(racing, 0, 1, is_warm=True))
        yield row("pool", title, *runs)
    for title, count in zip(list(CASES)[::2], (96, 60), strict=True):
        code = f"import pool; print(pool.peak_of({title!r}, {{!r}}, {count}))"
        peaks = {who: in_new_process(code.format(who)) for who in (BAAL, OURS)}
        yield row("pool memory", f"{title.partition(',')[0]}, {count} samples", peaks, unit="B")
