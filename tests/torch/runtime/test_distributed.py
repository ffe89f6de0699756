import itertools
import os

import numpy as np
import pytest

from maskless import Shard
from support import ROOT, array, assert_equal, output_of, start_python

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("size", [2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_ranks_agree_with_one_process(size, tmp_path):
    environment = {"PYTHONPATH": f"{ROOT}/tests/helpers{os.pathsep}{ROOT}/examples", "OMP_NUM_THREADS": 1}
    code = "import runpy; runpy.run_module('ranks', run_name='__main__')"
    ranks = [start_python(code, rank, size, (tmp_path / "ranks").as_uri(), **environment) for rank in range(size)]
    try:
        assert all(output_of(rank).endswith("done") for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.kernels
@pytest.mark.parametrize(("axis", "cuts"), [(0, [0, 4, 8]), (0, [0, 3, 3, 8]), (1, [0, 32, 64]), (1, [0, 5, 27, 64])])
def test_shards_join_to_the_whole(front, axis, cuts):
    x, pieces = front.normal((8, 64)), []
    for start, stop in itertools.pairwise(cuts):
        shard = Shard((8, 64), (0, start) if axis else (start, 0))
        pieces.append(array(front.ops.dropout(x[:, start:stop] if axis else x[start:stop], 0.3, rng=1, shard=shard)))
    assert_equal(np.concatenate(pieces, axis), front.ops.dropout(x, 0.3, rng=1))
