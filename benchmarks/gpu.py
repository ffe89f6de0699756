"""The GPU benchmark, in bfloat16. On the device "cpu" it only rehearses, under Triton's interpreter at tiny sizes."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import triton

import maskless.torch as ml
import reporting
from measuring import OURS, P, Row, both_ways, leaves, race, row

TARGET_SIZE = 2**27


def rows(device: str) -> Iterator[Row]:
    real = device != "cpu"
    wait = partial(torch.get_device_module(device).synchronize, device)
    timed = partial(race, seconds=0.5, calls=20, wait=wait) if real else partial(race, seconds=0, rounds=1, wait=wait)
    compiled = partial(torch.compile, dynamic=False, backend="inductor" if real else "eager")

    stock = compiled(lambda x: F.dropout(x, P))
    for size in [10**5, 10**6, 10**7, TARGET_SIZE, 10**9] if real else [1000]:
        x = torch.randn(size, dtype=torch.bfloat16, device=device)
        contenders = {"device copy": partial(torch.empty_like(x).copy_, x), OURS: partial(ml.dropout, x, P)}
        times = timed(contenders | {"torch": partial(F.dropout, x, P), "`torch.compile`": partial(stock, x)})
        yield row("gpu dropout", f"{size:,} elements", times, 1 / 0.9 if size == TARGET_SIZE else None)
        if size == TARGET_SIZE or not real:
            yield row(
                "gpu against torch", f"{size:,} elements", {name: times[name] for name in ("torch", OURS)}, 1 / 1.2
            )

    shape = (16384, 4096) if real else (8, 64)
    fusions = {
        "`bias_dropout_add`": (3, lambda x, b, r: F.dropout(x + b, P) + r, partial(ml.bias_dropout_add, p=P)),
        "`bias_act_dropout`": (
            2,
            lambda x, b: F.dropout(F.gelu(x + b), P),
            partial(ml.bias_act_dropout, activation="gelu", p=P),
        ),
        "`dropout_add_layer_norm`": (
            3,
            lambda x, w, r: F.layer_norm(F.dropout(x, P) + r, shape[1:], w),
            lambda x, w, r: ml.dropout_add_layer_norm(x, r, w, None, P),
        ),
        "`softmax_dropout`": (1, lambda x: F.dropout(x.softmax(-1), P), partial(ml.softmax_dropout, p=P)),
    }
    for title, (count, theirs, ours) in fusions.items():
        dy, *inputs = leaves(torch.bfloat16, shape, *[shape, shape[1], shape][:count], device=device)
        times = timed(both_ways({"`torch.compile`": compiled(theirs), OURS: ours, "torch": theirs}, inputs, dy))
        yield row("gpu fusions", f"{title} {shape}", times, 1 / 1.1 if "bias" in title else None)

    dy, *inputs = leaves(torch.bfloat16, *[(4, 12, 1024, 64) if real else (1, 2, 16, 8)] * 4, device=device)
    attention = {"`torch.compile`": compiled(F.scaled_dot_product_attention), OURS: ml.scaled_dot_product_attention}
    attention = {
        name: partial(function, dropout_p=P)
        for name, function in (attention | {"torch": F.scaled_dot_product_attention}).items()
    }
    yield row("gpu fusions", f"attention {tuple(dy.shape)}", timed(both_ways(attention, inputs, dy)))

    (x,) = leaves(torch.bfloat16, 64, device=device)
    for title, rng in [("a fresh key", None), ("an int key", 1)]:
        times = timed({"`F.dropout`": partial(F.dropout, x, P), OURS: partial(ml.dropout, x, P, rng=rng)})
        yield row("gpu host time", f"64 elements, needing gradients, {title}", times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("root", type=Path, help="the folder whose docs/ and benchmarks/results/ are written")
    options = parser.parse_args()
    name = "Triton's interpreter" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    reporting.store(
        options.root,
        "gpu",
        f"{name}; torch {torch.__version__}, Triton {triton.__version__}",
        list(rows(options.device)),
    )
    reporting.write_tables(options.root, "gpu")


if __name__ == "__main__":
    main()
