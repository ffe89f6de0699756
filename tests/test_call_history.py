"""No call's results depend on the calls that came before it."""

import pytest

import histories
from support import run_python


@pytest.mark.parametrize("seed", range(len(histories.FUNCTIONS)))
def test_each_call_gives_what_it_gives_with_empty_caches(seed):
    with_gradients = histories.check(seed)
    if histories.FUNCTIONS[seed].call is not histories.keep_mask:
        assert with_gradients >= histories.LENGTH / 3


@pytest.mark.xfail(strict=True, reason="The CPU's elementwise kernel reads a key from the empty table, and crashes.")
def test_an_empty_batch_with_ids():
    """Longer runs of histories make this call. It has a process of its own, since a crash would end the others."""
    code = """
        import torch, maskless.torch as ours
        print(*ours.dropout(torch.ones(0, 16), 0.3, samples=[]).shape, *ours.keep_mask((0, 16), 0.3, samples=[]).shape)
    """
    assert run_python(code) == "0 16 0 16"
