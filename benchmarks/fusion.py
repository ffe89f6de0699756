"""A training step of patched models, with and without fusion."""

from collections.abc import Iterator
from functools import partial

from measuring import OURS, Row, races, row
from models import MODELS, UNFUSED, loss_for, step, variants

LONG_TOO = ("all-MiniLM-L6-v2", "nn.TransformerEncoder")


def rows() -> Iterator[Row]:
    for name in MODELS:
        models = variants(name)
        for tokens in (128, 512) if name in LONG_TOO else (128,):
            loss = loss_for(name, models[OURS], tokens, "float32")
            steps = {who: partial(step, loss, models[who]) for who in (OURS, UNFUSED)}
            yield row("fused step", f"{name}, {tokens} tokens", *races(steps, 4, 3))
