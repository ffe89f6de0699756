"""No call's results depend on the calls that came before it."""

import pytest

import histories


@pytest.mark.parametrize("seed", range(len(histories.FUNCTIONS)))
def test_each_call_gives_what_it_gives_with_empty_caches(seed):
    with_gradients = histories.check(seed)
    if histories.FUNCTIONS[seed].call is not histories.keep_mask:
        assert with_gradients >= histories.LENGTH / 3
