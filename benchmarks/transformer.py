"""Attention and the row operations, forward and backward."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

import maskless.torch as ml
from elementwise import in_new_process
from measuring import DTYPES, OURS, P, Row, both_ways, leaves, race, row, saved_bytes

SHAPES = [(16, 12, 128, 64), (8, 12, 512, 32), (4, 12, 1024, 64), (8, 12, 197, 64)]
_STOCK = "torch with dropout"


def attention() -> Iterator[Row]:
    for name, dtype in DTYPES.items():
        for shape in SHAPES:
            dy, *inputs = leaves(dtype, *[shape] * 4)
            lengths = torch.linspace(shape[2] // 2, shape[2], shape[0])
            padding = (torch.arange(shape[2]) < lengths[:, None])[:, None, None]
            for kind, options in {"plain": {}, "padded": {"attn_mask": padding}, "causal": {"is_causal": True}}.items():
                flash = partial(F.scaled_dot_product_attention, **options)
                ours = partial(ml.scaled_dot_product_attention, dropout_p=P, **options)
                functions = {"flash, no dropout": flash, OURS: ours, _STOCK: partial(flash, dropout_p=P)}
                times = race(both_ways(functions, inputs, dy), rounds=6 if name == "float32" else 3, slow=_STOCK)
                yield row("attention", f"{shape} {name}, {kind}", times, 1.2)


def attention_memory() -> Iterator[Row]:
    code = """import torch, maskless.torch as ml
def status(name):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(name))
def step(length):
    q, k, v, dy = (torch.randn(1, 12, length, 64, dtype=torch.{dtype}, requires_grad=True) for _ in range(4))
    open("/proc/self/clear_refs", "w").write("5")  # forget the earlier peak
    before = status("VmRSS")
    {call}.backward(dy)
    return status("VmHWM") - before
step(64)
print(step(8192))"""
    calls = {
        "flash, no dropout": "torch.nn.functional.scaled_dot_product_attention(q, k, v)",
        OURS: "ml.scaled_dot_product_attention(q, k, v, None, 0.1)",
    }
    for name in DTYPES:
        peaks = {who: in_new_process(code.format(dtype=name, call=call)) for who, call in calls.items()}
        yield row("attention memory", f"(1, 12, 8192, 64) {name}", peaks, 1.5, "B")


def row_operations() -> Iterator[Row]:
    matrix, scores = (4096, 1024), (8, 12, 512, 512)
    operations = {
        "`dropout_add_layer_norm`, against `layer_norm(x + residual)`": (
            [matrix, matrix, matrix, 1024, 1024],
            lambda x, residual, *parameters: F.layer_norm(x + residual, (1024,), *parameters),
            partial(ml.dropout_add_layer_norm, p=P),
            1.0,
        ),
        "`softmax_dropout`, against `softmax`": (
            [scores] * 2,
            lambda x: x.softmax(-1),
            partial(ml.softmax_dropout, p=P),
            1.2,
        ),
        "`dropout_linear`, against `F.linear(F.dropout(x))`": (
            [(4096, 16), matrix, (16, 1024)],
            lambda x, weight: F.linear(F.dropout(x, P), weight),
            partial(ml.dropout_linear, p=P),
            1 / 5,
        ),
    }
    for title, (shapes, theirs, ours, limit) in operations.items():
        for name, dtype in DTYPES.items():
            dy, *inputs = leaves(dtype, *shapes)
            yield row("rows", f"{title}, {name}", race(both_ways({"torch": theirs, OURS: ours}, inputs, dy), 3), limit)
    assert saved_bytes(partial(ours, *inputs), inputs) == 0


def rows() -> Iterator[Row]:
    for part in (row_operations, attention, attention_memory):
        yield from part()
