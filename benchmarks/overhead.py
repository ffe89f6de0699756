"""What a call costs beside its kernel: tiny tensors that need gradients, and patched models of narrow layers."""

import copy
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import maskless.torch as ml
from measuring import OURS, P, Row, leaves, races, row


def calls() -> Iterator[Row]:
    (x, residual, weight, bias), (larger,) = leaves(torch.float32, *[64] * 4), leaves(torch.float32, 4096)
    cases = {
        "`dropout` of 64 elements": (partial(F.dropout, x, P), partial(ml.dropout, x, P)),
        "the same with a key": (partial(F.dropout, x, P), partial(ml.dropout, x, P, rng=3)),
        "`dropout` of 4096 elements": (partial(F.dropout, larger, P), partial(ml.dropout, larger, P)),
        "`dropout_add_layer_norm` of 64 elements": (
            lambda: F.layer_norm(F.dropout(x, P) + residual, (64,), weight, bias),
            lambda: ml.dropout_add_layer_norm(x, residual, weight, bias, P),
        ),
    }
    for case, (stock, ours) in cases.items():
        yield row("calls", case, *races({"torch": stock, OURS: ours}, 1, calls=100))


def _race_on_the_stub() -> list[Row]:
    from maskless._gpu.runtime import launch
    from stub_driver import StubDriver

    os.environ["MASKLESS_BACKEND"], launch.backend_for = "triton", lambda device: "cuda"
    with tempfile.TemporaryDirectory() as folder:
        driver, (x,) = StubDriver(folder), leaves(torch.float32, 64)
        contenders = {"torch": partial(F.dropout, x, P), OURS: partial(ml.dropout, x, P)}
        return races(contenders, 1, calls=100, wait=driver.take_launches)


def triton_calls() -> Iterator[Row]:
    """The stub stays loaded, so it gets a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        times = pool.submit(_race_on_the_stub).result()
    yield row("calls", "the host's share of a Triton `dropout` of 64 elements, on a stub of the CUDA driver", *times)


def step(model: nn.Module, x: torch.Tensor) -> None:
    model(x).sum().backward()


def narrow_models() -> Iterator[Row]:
    mlp = nn.Sequential(*(layer for _ in range(40) for layer in (nn.Linear(48, 48), nn.ReLU(), nn.Dropout(P))))
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, P, batch_first=True), 6)
    for case, stock, x in [
        ("a step of a patched 40-layer MLP of width 48, on one sample", mlp, torch.randn(1, 48)),
        (
            "a step of a patched 6-layer `nn.TransformerEncoder` of width 16, on 4 tokens",
            encoder,
            torch.randn(1, 4, 16),
        ),
    ]:
        patched = copy.deepcopy(stock)
        ml.patch(patched)
        yield row(
            "calls", case, *races({"torch": partial(step, stock, x), OURS: partial(step, patched, x)}, 1, calls=3)
        )


def rows() -> Iterator[Row]:
    yield from calls()
    yield from triton_calls()
    yield from narrow_models()
