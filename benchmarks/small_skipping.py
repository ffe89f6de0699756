"""A training step with `skip=True` where there is little to gain: on each side of the size at which skipping starts."""

import copy
from collections.abc import Iterator
from functools import partial

import torch

import maskless.torch as ml
from measuring import RUNS, Row, row
from skipping import SKIPPING, STEPS_WITH_TRIALS, mean_of_turns, seconds_of_step, timm_model

STEPS = 6
# Each has a ViT's name, a count of images, their size, the rate in every block, and whether blocks are compiled.
CASES = [
    ("vit_small_patch16_224", 1, 64, 0.4, False),
    ("vit_small_patch16_224", 2, 64, 0.4, False),
    ("vit_small_patch16_224", 13, 64, 0.4, False),
    ("vit_tiny_patch16_224", 26, 64, 0.4, False),
    ("vit_tiny_patch16_224", 9, 224, 0.1, False),
    ("vit_small_patch16_224", 2, 64, 0.4, True),
    ("vit_small_patch16_224", 13, 64, 0.4, True),
    ("vit_tiny_patch16_224", 9, 224, 0.1, True),
]


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    for name, batch, size, rate, is_compiled in CASES:
        torch.compiler.reset()
        stock, images = timm_model(name, rate, True, img_size=size), torch.randn(batch, 3, size, size)
        report = ml.patch(skipping := copy.deepcopy(stock), skip=True)
        for block in (*stock.blocks, *skipping.blocks) if is_compiled else ():
            block.compile()
        for model in (stock, *[skipping] * (STEPS_WITH_TRIALS + 1)):
            seconds_of_step(model, images)
        steps = {who: partial(seconds_of_step, each, images) for who, each in (("stock", stock), (SKIPPING, skipping))}
        how = f"{'compiled' if is_compiled else 'eager'}, {'skipped' if report.skipped else 'whole'}"
        title = f"ViT-{name[4].upper()} at {rate}, {batch} x {size} pixels, {how}"
        yield row("small skipping step", title, *(mean_of_turns(steps, STEPS) for _ in range(RUNS)))
