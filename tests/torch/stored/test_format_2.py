"""Fused pickles of format 2, and what they gave, must stay as they were. Add to these bytes; never change them."""

import contextlib
import copy
import io
import pickle
import zipfile
from collections import Counter

import numpy as np
import pytest
import torch

import families
import maskless.torch as ours
from fused_kernels import ACTIVATION, ADAPTER, ADD, ATTENTION, NORM, fused_kernels
from maskless import Key
from support import STORED, assert_close

ARCHIVE = STORED / "format_2_models.zip"
KERNELS = {
    "bert": {NORM: 4, ATTENTION: 2},
    "lora": {NORM: 4, ATTENTION: 2, ADAPTER: 6},
    "bart": {NORM: 5, ATTENTION: 3, ACTIVATION: 2},
    "t5": {ADD: 5, ATTENTION: 3, ACTIVATION: 2},
    "mpnet": {NORM: 4, ATTENTION: 2},
    "deberta": {NORM: 4},
    "swin": {ADD: 2, ATTENTION: 2},
    "transformer": {NORM: 5, ATTENTION: 3, ACTIVATION: 2},
    "tokens_first": {NORM: 2, ATTENTION: 1, ACTIVATION: 1},
    "vit": {ATTENTION: 2, ACTIVATION: 2},
    "convnext": {},  # It has only drop paths, which are never fused.
}
KEY, IDS = Key(2**63 + 5, 9), [40, 7, 2**40, 3]
KEYED = {
    "bert_without_ids": ("bert", {}),
    "swin_without_ids": ("swin", {}),
    "lora_with_ids": ("lora", {"samples": IDS}),
    "bart_with_ids": ("bart", {"samples": IDS}),
    "mpnet_with_ids": ("mpnet", {"samples": IDS}),
    "batch_on_axis_1": ("tokens_first", {"samples": IDS, "batch_axis": 1}),
    "unbatched": ("deberta", {"samples": IDS, "unbatched": ["pos_dropout"]}),
    "t5_in_monte_carlo": ("t5", {"samples": IDS}),
    "transformer_in_monte_carlo": ("transformer", {"samples": IDS}),
}


def read(member):
    with zipfile.ZipFile(ARCHIVE) as archive:
        return archive.read(member)


def output(model):
    if isinstance(model, torch.nn.TransformerEncoderLayer):
        return model(torch.linspace(-20, 20, 768).sin().view(12, 4, 16))
    return families.output(model)


def results(model):
    """Only every seventh entry is kept, so that the archive stays small."""
    model.zero_grad()
    out = output(model)
    out.sin().sum().backward()
    gradients = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
    return out.detach().flatten()[::7], gradients[::7]


def seeded_results(model):
    torch.manual_seed(1)
    return results(model)


def keyed_results(model, case):
    sampling = ours.monte_carlo(model.eval()) if case.endswith("monte_carlo") else contextlib.nullcontext()
    with sampling, ours.keyed(model, KEY, **KEYED[case][1]):
        return results(model)


def assert_as_stored(found, name):
    for actual, expected in zip(found, np.load(io.BytesIO(read(f"{name}.npz"))).values(), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("name", [families.vision(each) if each in ("vit", "convnext") else each for each in KERNELS])
def test_fused_models_keep_their_masks_and_kernels(name):
    model = pickle.loads(read(f"{name}.pickle"))
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert_as_stored(seeded_results(each), name)
        assert fused_kernels(output, each) >= Counter(KERNELS[name])
    assert families.who_draws(output, model)[1] == 0
    for fuse in (False, True):
        ours.patch(model, fuse=fuse)
        assert_as_stored(seeded_results(model), name)
    ours.unpatch(model)
    assert families.who_draws(output, model)[0] == 0


@pytest.mark.parametrize("case", KEYED)
def test_keyed_models_keep_their_masks(case):
    model = pickle.loads(read(f"{KEYED[case][0]}.pickle"))
    assert_as_stored(keyed_results(model, case), case)
    ours.patch(model, fuse=False)
    assert_as_stored(keyed_results(model, case), case)


def test_all_functions():
    stored = pickle.loads((STORED / "format_2_functions.pickle").read_bytes())
    assert len(stored) == 30
    assert stored == {name: getattr(ours, name) for name in stored}


def test_a_model_that_skips():
    """Its outputs were stored for a seed, and for a key with ids."""
    with zipfile.ZipFile(STORED / "format_2_skipping.zip") as archive:
        model, report = (pickle.loads(archive.read(f"{name}.pickle")) for name in ("model", "report"))
        expected = np.load(io.BytesIO(archive.read("results.npz")))
    images = torch.linspace(-20, 20, 8 * 3 * 256).sin().view(8, 3, 16, 16)
    for each in (pickle.loads(pickle.dumps(model)), model):
        torch.manual_seed(1)
        assert_close(each(images)[0], expected["seeded"])
        with ours.keyed(each, Key(5, 9), range(8)):
            assert_close(each(images)[0], expected["keyed"])
    assert ours.patch(model, skip=True) == report


def test_a_new_pickle_names_no_private_module():
    for name in ours.__all__:
        assert pickle.dumps(getattr(ours, name), 0).startswith(f"cmaskless.torch\n{name}\n".encode())
