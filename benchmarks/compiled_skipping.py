"""A training step of timm's models under Inductor, stock and with dropped branches skipped, and the time to compile."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from torch._inductor.utils import fresh_cache

import maskless.torch as ml
from measuring import RUNS, Row, row
from skipping import (
    BATCH,
    MODELS,
    SIZE,
    SKIPPING,
    STEPS,
    mean_of_turns,
    pass_trials,
    seconds_of_step,
    stock_model,
    timm_model,
)

UNTUNED = {"PoolFormerV2-S12, rising to 0.5": "poolformerv2_s12"}


def seconds_of_first_step(model: nn.Module, images: torch.Tensor) -> float:
    """Each contender starts with empty caches, and after a tiny function has loaded the compiler."""
    with fresh_cache():
        torch.compile(lambda x: x.sin().sum(), dynamic=False)(torch.ones(8, 8, requires_grad=True)).backward()
        return seconds_of_step(model, images)


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    images = torch.randn(BATCH, 3, SIZE, SIZE)
    for title in (*list(MODELS)[:3], *UNTUNED):
        torch.compiler.reset()
        stock = timm_model(UNTUNED[title], 0.5, False) if title in UNTUNED else stock_model(title)
        report = ml.patch(skipping := copy.deepcopy(stock), skip=True)
        pass_trials(skipping, images)
        models = {"stock": torch.compile(stock), SKIPPING: torch.compile(skipping)}
        yield row(
            "first compiled step", title, {who: seconds_of_first_step(each, images) for who, each in models.items()}
        )
        steps = {who: partial(seconds_of_step, each, images) for who, each in models.items()}
        yield row("compiled skipping step", title, *(mean_of_turns(steps, STEPS) for _ in range(RUNS)))
        assert all("too little" in reason for reason in report.not_skipped.values()), report
