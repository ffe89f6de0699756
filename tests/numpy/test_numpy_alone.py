"""The known masks, with nothing imported that needs torch. `pytest --noconftest` runs this where torch is missing."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import maskless.numpy as ml
from maskless import Key, Shard

KNOWN = json.loads((Path(__file__).parents[1] / "stored" / "vectors.json").read_text())["keep_mask"]


@pytest.mark.parametrize("known", KNOWN, ids=lambda known: known["sha256"][:6])
def test_known_masks(known):
    where = {"rng": Key(known["seed"], known["stream"]), "shared_axes": known.get("shared", ())}
    where["shard"] = Shard(known["whole"], known["start"]) if "whole" in known else None
    masks = [ml.dropout(np.ones(known["shape"], dtype), known["p"], **where) != 0 for dtype in (np.float32, np.float16)]
    for mask in (ml.keep_mask(known["shape"], known["p"], **where), *masks):
        assert hashlib.sha256(mask.tobytes()).hexdigest() == known["sha256"]
