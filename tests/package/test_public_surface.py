"""What `help` and a type checker tell a user."""

import inspect

import pytest
from mypy import api

import maskless.numpy
import maskless.torch

FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (maskless.numpy, maskless.torch)
    for name in module.__all__
    if name.islower() and name not in ("patch", "unpatch", "install", "uninstall", "audit")
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_help_explains_each_argument(name):
    text, parameters = inspect.getdoc(FUNCTIONS[name]), inspect.signature(FUNCTIONS[name]).parameters
    assert not [each for each in parameters if f"\n    {each}: " not in text]


@pytest.mark.heavy
def test_a_type_checker_finds_mistakes_and_nothing_else(tmp_path):
    program = """
import numpy as np, torch, maskless.numpy as mn, maskless.torch as mt
from typing import assert_type
from maskless import Key
x, a = torch.ones(3), np.ones(3)
mt.dropout(x, rng=Key(1)), mt.dropout(x, rng=x), mt.dropout(x, rng=torch.Generator(), mode="downscale_in_infer")
mn.dropout(a, rng=1), mn.dropout(a, rng=np.random.default_rng()), mn.dropout(a, rng=torch.Generator())
assert_type(mt.dropout_add_layer_norm(x, x, x, x), torch.Tensor)
assert_type(mt.dropout_add_rms_norm(x, x, x, prenorm=True), tuple[torch.Tensor, torch.Tensor])
mt.dropout(x, rng="seed")  # wrong
mn.dropout(a, rng=0.5)  # wrong
mt.dropout(x, mode="up")  # wrong
mt.bias_act_dropout(x, x, "tanh")  # wrong
mn.bias_act_dropout(a, a, "tanh")  # wrong
"""
    lines = [number for number, line in enumerate(program.splitlines(), 1) if line.endswith("wrong")]
    report = api.run(["--config-file=", f"--cache-dir={tmp_path}", "-c", program])[0]
    assert [int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line] == lines, report
