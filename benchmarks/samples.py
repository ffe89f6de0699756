"""What masks by sample cost."""

from collections.abc import Iterator
from functools import partial

import torch

import maskless.torch as ml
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


def rows() -> Iterator[Row]:
    ids = torch.randperm(10**6)[: SHAPE[0]]
    for title, (shapes, options) in CALLS.items():
        for name, dtype in DTYPES.items():
            plain, (dy, *inputs) = partial(getattr(ml, title), rng=1, **options), leaves(dtype, *shapes)
            functions = {"without ids": plain, "with ids": partial(plain, samples=ids)}
            yield row("samples", f"`{title}`, {name}", *races(both_ways(functions, inputs, dy), rounds=3))
