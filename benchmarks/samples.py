"""What masks by sample cost, and what `keyed` does."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch

import maskless.torch as ml
import models
from maskless.torch._keyed import block, survey
from maskless.torch._runtime.ambient import run_in
from maskless.torch._sites.naming import named_modules
from measuring import DTYPES, P, Row, both_ways, leaves, races, row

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
