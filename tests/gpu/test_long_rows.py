"""Rows too long for a GPU's registers add to their program's sums in memory, on each of its turns."""

import pytest

import cases
from support import DEVICE

pytestmark = pytest.mark.kernels

# A GPU has 1,024 programs and blocks of one such row. The interpreter has four, and blocks of eight.
ROWS = 75 if DEVICE == "cpu" else 2051


@cases.each([cases.LAYER_NORM, cases.RMS_NORM, cases.SCALED_NORM])
def test_sums_over_more_blocks_of_rows_than_programs(case):
    shape = ROWS, 8200
    case.check(shape, case.inputs(shape))
