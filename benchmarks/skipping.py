"""A training step of timm's models with drop paths: stock, patched, and with dropped branches skipped.

The work of a step varies with its masks, so each figure is a mean over steps.
"""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import timm
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import maskless.torch as ml
from measuring import RUNS, Row, row, saved_bytes

BATCH, SIZE, STEPS, COUNTED_STEPS = 32, 224, 2, 8
LONG_RUN, STEPS_WITH_TRIALS, FEW = 200, 32, 9
SKIPPING = "`skip=True`"
MODELS = {
    "ViT-S, 0.4 in every block": ("vit_small_patch16_224", 0.4),
    "ConvNeXt-T, rising to 0.5": ("convnext_tiny", 0.5),
    "Swin-T, rising to 0.5": ("swin_tiny_patch4_window7_224", 0.5),
    "ViT-S, rising to 0.1": ("vit_small_patch16_224", 0.1),
}


def timm_model(name: str, rate: float, is_even: bool, **options: object) -> nn.Module:
    model = timm.create_model(name, drop_path_rate=rate, **options).train()
    for block in model.blocks if is_even else ():
        block.drop_path1, block.drop_path2 = timm.layers.DropPath(rate), timm.layers.DropPath(rate)
    return model


def stock_model(title: str) -> nn.Module:
    return timm_model(*MODELS[title], "every block" in title)


def pass_trials(model: nn.Module, images: Tensor) -> None:
    """The next trial then comes after the steps that are measured. A few images are enough for each branch to skip."""
    with torch.no_grad():
        for _ in range(STEPS_WITH_TRIALS + 1):
            model(images[:FEW])


def seconds_of_step(model: nn.Module, images: Tensor) -> float:
    start = time.perf_counter()
    model(images).logsumexp(1).mean().backward()
    model.zero_grad()
    return time.perf_counter() - start


def _attention_flops(query: torch.Size, key: torch.Size, *rest: object, **options: object) -> int:
    return 4 * query.numel() * key[-2]


def counts(model: nn.Module, images: Tensor) -> tuple[float, float]:
    """The saved bytes and the FLOPs of a forward pass. Torch's counter has no formula for its attention on the CPU."""
    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        saved = saved_bytes(partial(model, images), model.parameters())
    return saved, counter.get_total_flops()


def mean_of_turns(contenders: dict[str, Callable[[], float]], turns: int) -> Row:
    found: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(turns):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            found[name].append(contenders[name]())
    return {name: statistics.mean(values) for name, values in found.items()}


def long_run(images: Tensor) -> Row:
    """A new model's first steps, with all their trials. Stock's steps are all alike, so it takes one for every ten."""
    stock = stock_model(title := next(iter(MODELS)))
    ml.patch(skipping := copy.deepcopy(stock), skip=True)
    seconds_of_step(stock, images)
    own, stocks = [], []
    for number in range(LONG_RUN):
        own.append(seconds_of_step(skipping, images))
        stocks += [seconds_of_step(stock, images)] if number % 10 == 0 else []
    return row("long skipping run", title, {"stock": statistics.mean(stocks), SKIPPING: statistics.mean(own)})


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    images = torch.randn(BATCH, 3, SIZE, SIZE)
    yield long_run(images[: BATCH // 2])
    for title in MODELS:
        stock = stock_model(title)
        report = ml.patch(skipping := copy.deepcopy(stock), skip=True)
        assert not report.not_skipped, report
        steps = {who: partial(seconds_of_step, each, images) for who, each in (("stock", stock), (SKIPPING, skipping))}
        yield row("first skipping step", title, mean_of_turns(steps, 1))
        pass_trials(skipping, images)
        yield row("skipping step", title, *(mean_of_turns(steps, STEPS) for _ in range(RUNS)))
        means = map(statistics.mean, zip(*(counts(skipping, images) for _ in range(COUNTED_STEPS)), strict=True))
        for table, unit, whole, part in zip(
            ("bytes", "FLOPs"), ("B", "FLOP"), counts(stock, images), means, strict=True
        ):
            yield row(f"skipping {table}", title, {"stock": whole, SKIPPING: part}, unit=unit)
