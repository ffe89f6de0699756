"""Stock, unfused and fused runs agree on modules that nobody wrote with fusion in mind."""

import pytest

import generated
from fused_kernels import ACTIVATION, ADD, ATTENTION, NORM

pytestmark = pytest.mark.heavy

SEEDS = 180


def test_stock_unfused_and_fused_modules_agree():
    ran = [kernels for kernels in map(generated.check, range(SEEDS)) if kernels is not None]
    assert len(ran) >= 0.8 * SEEDS
    assert sum(map(bool, ran)) >= SEEDS / 3
    for kernel in (NORM, ADD, ACTIVATION, ATTENTION):
        assert sum(kernel in kernels for kernels in ran) >= 0.05 * SEEDS, kernel
