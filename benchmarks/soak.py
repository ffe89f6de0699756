"""Checks too long for CI. It fails if one does, and writes its findings into the docs."""

import math
import random
import sys
from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np
import torch
from tabulate import tabulate
from tqdm import tqdm

import generated
import histories
import honesty
import maskless.numpy as mn
import maskless.torch as ml
import reporting
import set_ups
from maskless import Key, Shard
from maskless import _reference as reference
from maskless.compat import etl, lightseq
from measuring import P, leaves, peak_bytes, race

Finding = tuple[str, str, bool]
PIECE, PIECES = (256, 512, 512), 150
LAGS = (1, 2, 3, 4, 7, 8, 16, 64)
SIGMAS = 5
MODULES, HISTORIES = 2000, 300


def ones(words: np.ndarray) -> int:
    return int(np.bitwise_count(words).sum(dtype=np.uint64))


def centred_pairs(first: np.ndarray, second: np.ndarray, bits: int) -> np.ndarray:
    """The pairs that are both kept, centred so that they measure correlation alone; and the number of pairs."""
    return np.array([ones(first & second) - (1 - P) * (ones(first) + ones(second)) + bits * (1 - P) ** 2, bits])


def correlations(pairs: dict[tuple, np.ndarray]) -> Iterator[Finding]:
    """The worst of those with each title."""
    for title in sorted({name[0] for name in pairs}):
        found = [(total / (P * (1 - P)), bits) for name, (total, bits) in pairs.items() if name[0] == title]
        total, bits = max(found, key=lambda pair: abs(pair[0]) / math.sqrt(pair[1]))
        score = total / math.sqrt(bits)
        yield f"correlation with {title}", f"at worst {total / bits:+.1e}, {score:+.1f} sigma", abs(score) < SIGMAS


def statistics() -> Iterator[Finding]:
    kept, pairs = 0, {}

    def count(name: tuple, first: np.ndarray, second: np.ndarray, bits: int) -> None:
        pairs[name] = pairs.get(name, 0) + centred_pairs(first, second, bits)

    for piece in tqdm(range(PIECES), "draws"):
        shard = Shard((PIECES * PIECE[0], *PIECE[1:]), (piece * PIECE[0], 0, 0))
        mask, *others = (
            mn.keep_mask(PIECE, P, rng=key, shard=shard, packed=True).view(np.uint64).reshape(*PIECE[:2], -1)
            for key in (Key(41, 7), Key(42, 7), Key(41, 8))
        )
        kept += ones(mask)
        for name, other in zip(("the next seed", "the next stream"), others, strict=True):
            count((name,), mask, other, mask.size * 64)
        for lag in LAGS:
            for axis, along in enumerate((mask, mask.swapaxes(0, 1))):
                count((f"lags on axis {axis}", lag), along[lag:], along[:-lag], along[lag:].size * 64)
            moved = mask[..., 1:] if lag == 64 else mask[..., :-1] >> lag | mask[..., 1:] << 64 - lag
            count(("lags on axis 2", lag), mask[..., :-1], moved, moved.size * 64)
    draws = PIECES * math.prod(PIECE)
    score = (kept - draws * (1 - P)) / math.sqrt(draws * P * (1 - P))
    yield f"rate of {draws:.3g} draws", f"{1 - kept / draws:.7f} dropped, {score:+.1f} sigma", abs(score) < SIGMAS
    yield from correlations(pairs)


def keyed_statistics() -> Iterator[Finding]:
    """The worst is taken over each pair of neighbours by itself, and over their sum."""
    sites, x, pairs = torch.nn.ModuleList(ml.Dropout(P) for _ in range(2)), torch.ones(64, 256, 512), {}

    def masks(key: Key, first_id: int, calls: list[int]) -> list[np.ndarray]:
        with ml.keyed(sites, key, range(first_id, first_id + len(x))):
            return [np.packbits(sites[call](x).numpy() != 0).view(np.uint64).reshape(len(x), -1) for call in calls]

    for number in tqdm(range(PIECES), "keyed draws"):
        mask, again, beside = masks(Key(number, 7), number * len(x), [0, 0, 1])
        others = {"a site's next call": again, "the next site": beside}
        for name, key in (("the next seed", Key(number + 1, 7)), ("the next stream", Key(number, 8))):
            (others[name],) = masks(key, number * len(x), [0])
        neighbours = {name: (mask, other) for name, other in others.items()} | {"the next id": (mask[1:], mask[:-1])}
        for name, (first, second) in neighbours.items():
            title, found = f"{name}, in `keyed`", centred_pairs(first, second, first.size * 64)
            pairs[title, number], pairs[title, "all"] = found, pairs.get((title, "all"), 0) + found
    yield from correlations(pairs)


def mixed_calls() -> Iterator[Finding]:
    chooser, layer, stream = random.Random(0), lightseq.Dropout(lightseq.Config(P), 10**6), etl.dropout_mask(P)
    calls = [
        lambda x, bias, p: ml.dropout(x, p).sum().backward(),
        lambda x, bias, p: ml.bias_act_dropout(x, bias, "gelu", p).sum().backward(),
        lambda x, bias, p: ml.dropout_add_layer_norm(x, x, bias, bias, p).sum().backward(),
        lambda x, bias, p: ml.scaled_dot_product_attention(x, x, x, None, p).sum().backward(),
        lambda x, bias, p: mn.dropout(x.detach().numpy(), p, rng=chooser.getrandbits(64)),
        lambda x, bias, p: layer.dropout(torch.empty_like(x), x),
        lambda x, bias, p: stream.like(x.detach()),
    ]
    for number in tqdm(range(110_000), "calls"):
        if number == 10_000:  # by now the kernels are loaded, and the cache of plans is full
            before = peak_bytes()
        fresh = number < 5000 or number % 20 == 0
        shape = (chooser.randint(2, 40), chooser.randint(2, 100)) if fresh else (chooser.randint(2, 4), 37)
        chooser.choice(calls)(*leaves(torch.float32, shape, shape[1]), chooser.random())
    growth = (peak_bytes() - before) / 1e6
    yield "100,000 mixed calls of varied shapes, rates and keys", f"peak memory grew by {growth:.1f} MB", growth < 10


def scaling() -> Iterator[Finding]:
    arrays = {size: np.ones((2, size), np.float32) for size in (2 * 10**7, 6 * 10**7, 2 * 10**8)}
    times = race({size: partial(mn.dropout, x, P, out=out) for size, (x, out) in arrays.items()})
    costs = [1e9 * seconds / size for size, seconds in times.items()]
    yield (
        "time per element at 2e7, 6e7 and 2e8 elements",
        ", ".join(f"{cost:.2f} ns" for cost in costs),
        max(costs) < 1.3 * min(costs),
    )


def huge_tensor() -> Iterator[Finding]:
    size = 2**31 + 1024
    x = ml.dropout(torch.ones(size, dtype=torch.bfloat16), P, inplace=True, rng=3)
    starts = [*range(0, 2**31, 2**26), size - 4096]
    windows = [reference.keep_mask([4096], P, 3, shard=Shard([size], [start])) for start in starts]
    agrees = all(
        ((x[start : start + 4096] != 0).numpy() == mask).all() for start, mask in zip(starts, windows, strict=True)
    )
    written = not any((part == 1).any() for part in x.split(2**26))
    yield (
        "one tensor of 2^31 + 1024 elements",
        f"all written; {len(starts)} windows compared, the last across 2^31",
        agrees and written,
    )


def properties() -> Iterator[Finding]:
    """A disagreement raises, and shows its seed."""
    with mock.patch("maskless.torch._runtime.devices.LEAST_FUSED", 0):  # Most of these are too small to be fused.
        kernels = [generated.check(seed) for seed in tqdm(range(MODULES), "generated modules")]
    ran, fused = sum(each is not None for each in kernels), sum(map(bool, kernels))
    yield "generated modules: stock, unfused and fused", f"{ran:,} agree, of which {fused:,} were fused", fused > 0
    with_gradients = sum(histories.check(seed) for seed in tqdm(range(HISTORIES), "call histories"))
    text = f"all agree; {with_gradients:,} calls had gradients"
    yield f"{HISTORIES} sequences of {histories.LENGTH} calls, against empty caches", text, with_gradients > 0


def trainers() -> Iterator[Finding]:
    alone = {
        name: set_ups.verdict(name, *(set_ups.outcome(name, count) for count in (1, 4)))
        for name in tqdm(set_ups.SET_UPS, "set-ups")
    }
    for layout, verdicts, own in (
        ("four micro-batches", alone, {}),
        ("two ranks", set_ups.verdicts_on_ranks(set_ups.FOR_RANKS), set_ups.ON_RANKS),
    ):
        faults = [f"{name}: {verdict}" for name, verdict in verdicts.items() if verdict]
        told = sum(bool(own.get(name, set_ups.SET_UPS[name].says)) for name in verdicts)
        text = (
            "; ".join(faults) or f"{len(verdicts) - told} agree in silence, and {told} get their one warning or error"
        )
        yield f"{len(verdicts)} training jobs, as one batch and as {layout}", text, not faults


def main() -> int:
    checks = mixed_calls, statistics, keyed_statistics, scaling, huge_tensor, properties, honesty.findings, trainers
    findings = [finding for check in checks for finding in check()]
    cells = [(check, result, "pass" if passed else "**fail**") for check, result, passed in findings]
    table = tabulate(cells, ["check", "result", "verdict"], "github")
    print(table)
    reporting.write_section(reporting.ROOT, "soak", f"{table}\n\nMeasured on: {reporting.machine()}.")
    return not all(passed for *_, passed in findings)


if __name__ == "__main__":
    sys.exit(main())
