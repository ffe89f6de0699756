"""Attention and the row operations, forward and backward."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

import maskless.torch as ml
from measuring import DTYPES, OURS, RUNS, P, Row, both_ways, in_new_process, leaves, races, row, saved_bytes

CASES = [
    ((16, 12, 128, 64), "padded"),
    ((8, 12, 197, 64), "plain"),
    ((8, 12, 512, 32), "padded"),
    ((2, 12, 1024, 64), "plain"),
    ((2, 12, 1024, 64), "causal"),
]
GROUPED = (2, 32, 128, 128), (2, 4, 8192, 128)
_FLASH, _STOCK = "flash, no dropout", "torch with dropout"


def attention() -> Iterator[Row]:
    for name, dtype in DTYPES.items():
        for shape, kind in CASES:
            dy, *inputs = leaves(dtype, *[shape] * 4)
            lengths = torch.linspace(shape[2] // 2, shape[2], shape[0])
            padding = (torch.arange(shape[2]) < lengths[:, None])[:, None, None]
            options = {"plain": {}, "padded": {"attn_mask": padding}, "causal": {"is_causal": True}}[kind]
            flash = partial(F.scaled_dot_product_attention, **options)
            ours = partial(ml.scaled_dot_product_attention, dropout_p=P, **options)
            functions = {_FLASH: flash, OURS: ours, _STOCK: partial(flash, dropout_p=P)}
            times = races(both_ways(functions, inputs, dy), rounds=3, slow=_STOCK)
            yield row("attention", f"{shape} {name}, {kind}", *times)
    dy, *inputs = leaves(torch.float32, GROUPED[0], *GROUPED, GROUPED[1])
    functions = {
        _FLASH: partial(F.scaled_dot_product_attention, enable_gqa=True),
        OURS: partial(ml.scaled_dot_product_attention, dropout_p=P, enable_gqa=True),
    }
    yield row("attention", "grouped queries, float32", *races(both_ways(functions, inputs, dy), rounds=2))


def attention_memory() -> Iterator[Row]:
    code = """import torch, maskless.torch as ml
def status(name):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(name))
def step(queries, keys):
    q, dy, k, v = (torch.randn(shape, requires_grad=True) for shape in (queries, queries, keys, keys))
    open("/proc/self/clear_refs", "w").write("5")  # forget the earlier peak
    before = status("VmRSS")
    {function}(q, k, v, None, {p}, enable_gqa=True).backward(dy)
    return status("VmHWM") - before
step(*{shapes})
print(step(*{shapes}))"""
    calls = {
        _FLASH: {"function": "torch.nn.functional.scaled_dot_product_attention", "p": 0.0},
        OURS: {"function": "ml.scaled_dot_product_attention", "p": P},
    }
    for case, shapes in {"(1, 12, 4096, 64)": [(1, 12, 4096, 64)] * 2, "grouped queries": GROUPED}.items():
        # A low threshold makes the allocator hand the warm-up's memory back.
        texts = {who: code.format(shapes=shapes, **call) for who, call in calls.items()}
        peaks = [
            {who: in_new_process(text, MALLOC_MMAP_THRESHOLD_="65536") for who, text in texts.items()}
            for _ in range(RUNS)
        ]
        yield row("attention memory", f"{case}, float32", *peaks, unit="B")


def row_operations() -> Iterator[Row]:
    matrix, scores = (4096, 1024), (8, 12, 512, 512)
    operations = {
        "`dropout_add_layer_norm`, against `layer_norm(x + residual)`": (
            [matrix, matrix, matrix, 1024, 1024],
            lambda x, residual, *parameters: F.layer_norm(x + residual, (1024,), *parameters),
            partial(ml.dropout_add_layer_norm, p=P),
        ),
        "`softmax_dropout`, against `softmax`": (
            [scores] * 2,
            lambda x: x.softmax(-1),
            partial(ml.softmax_dropout, p=P),
        ),
        "`dropout_linear`, against `F.linear(F.dropout(x))`": (
            [(4096, 16), matrix, (16, 1024)],
            lambda x, weight: F.linear(F.dropout(x, P), weight),
            partial(ml.dropout_linear, p=P),
        ),
    }
    for title, (shapes, theirs, ours) in operations.items():
        for name, dtype in DTYPES.items():
            dy, *inputs = leaves(dtype, *shapes)
            yield row("rows", f"{title}, {name}", *races(both_ways({"torch": theirs, OURS: ours}, inputs, dy)))
    assert saved_bytes(partial(ours, *inputs), inputs) == 0


def rows() -> Iterator[Row]:
    for part in (row_operations, attention, attention_memory):
        yield from part()
