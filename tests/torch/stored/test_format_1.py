"""What users have stored must open in every later release. Add to these bytes; never change them."""

import copy
import pickle
import zipfile

import numpy as np
import pytest
import torch

import maskless.torch as ours
import stored_models
from families import vision, who_draws
from maskless import Key, Shard
from maskless import _reference as reference
from support import STORED, assert_close, assert_equal


def test_format_1():
    stored = pickle.loads((STORED / "format_1.pickle").read_bytes())
    assert (stored["key"], stored["shard"]) == (Key(2**64 - 1, 3), Shard((8, 64), (4, 0)))
    mask = reference.keep_mask([100], 0.3, 4)
    assert_equal(
        ours.apply_mask(torch.ones(100), torch.tensor(list(stored["packed"]), dtype=torch.uint8), 0.0, packed=True),
        mask,
    )
    assert_equal(stored["etl"].fill(np.empty(97)), mask[3:] / 0.7)

    out = np.ones(100)
    stored["lightseq"].d_dropout(out)
    assert_close(out, mask / 0.7)
    stored["deepspeed"].set_mask(np.empty(100, np.uint8))
    stored["deepspeed"].forward(1, out, np.ones(100))
    assert_close(out, mask / 0.7)
    assert (stored["xetla"].offset_step, stored["paddle"].dropout_prob) == (4, 0.3)

    assert [type(module).__name__ for module in stored["modules"]] == [name for name in ours.__all__ if "Drop" in name]
    for module in (stored["modules"][2], stored["patched"]):
        torch.manual_seed(0)
        expected = ours.dropout(torch.ones(100), 0.3)
        torch.manual_seed(0)
        assert_equal(module(torch.ones(100)), expected)


STORED_MODELS = ["eager_bert", "gpt2", "lora", "bart", "t5", "whisper", "swin", "transformer", "attention", "Mixed"]


@pytest.mark.parametrize("name", [*STORED_MODELS, vision("vit")])
def test_patched_models_of_format_1_keep_their_masks(name):
    """Each was pickled beside its output and every seventh entry of its gradients."""
    with zipfile.ZipFile(STORED / "format_1_models.zip") as archive:
        model, expected = (pickle.loads(archive.read(f"{name}.{part}")) for part in ("pickle", "results"))
    assert not [module for module in model.modules() if "_maskless_forward" in vars(module)]
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        out, gradients = stored_models.results(each)
        assert_close(out, expected[0])
        assert_close(gradients[::7], expected[1])
    ours.patch(model)
    assert who_draws(stored_models.results, model)[1] == 0
    ours.unpatch(model)
    assert who_draws(stored_models.results, model)[0] == 0


def test_patched_models_of_format_2():
    model = pickle.loads((STORED / "format_2.pickle").read_bytes())
    assert who_draws(model, torch.ones(2, 3, 4)) == (4, 0)


@pytest.mark.parametrize("version", [1, 2])
def test_an_exported_program(version):
    """It calls every operation. Beside it are its four inputs, its output and its gradients."""
    *inputs, expected, dx, drow, dweight, dmask = np.load(STORED / "format_1_program.npz").values()
    leaves, program = (
        [torch.tensor(each, requires_grad=True) for each in inputs],
        torch.export.load(STORED / f"format_{version}.pt2"),
    )
    torch.manual_seed(1)
    out = program.module()(*leaves)
    assert_close(out, expected)
    for actual, wanted in zip(torch.autograd.grad(out.sin().sum(), leaves), (dx, drow, dweight, dmask), strict=True):
        assert_close(actual, wanted)


def test_released_schemas_are_frozen():
    for line in (STORED / "schemas.txt").read_text().splitlines():
        name, _, overload = line.partition("(")[0].partition(".")
        assert str(getattr(getattr(torch.ops.maskless, name), overload or "default")._schema) == f"maskless::{line}"


def test_pickles_that_hold_a_function():
    """Each line is where a release defined one."""
    for line in (STORED / "functions.txt").read_text().splitlines():
        module, name = line.split()
        assert pickle.loads(f"c{module}\n{name}\n.".encode()) is getattr(ours, name)
