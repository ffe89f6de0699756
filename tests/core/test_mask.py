"""The mask itself: known answers, keys and statistics."""

import hashlib
import itertools

import numpy as np
import pytest
import torch

import maskless.torch
from maskless import Key, Shard
from maskless import _reference as reference
from support import DEVICE, DTYPES, INTERPRETED, VECTORS, array, assert_equal, assert_independent, assert_share, tensor

pytestmark = pytest.mark.kernels


def words(text):
    return [int(word, 16) for word in text.split()]


@pytest.mark.parametrize("vector", VECTORS["philox"])
def test_reference_philox(vector):
    c, k = words(vector["counter"]), words(vector["key"])
    block = reference.philox([c[0] | c[1] << 32], [c[2] | c[3] << 32], k[0] | k[1] << 32, vector["rounds"])
    assert block[0].tolist() == words(vector["words"])


@pytest.mark.parametrize("vector", VECTORS["draws"])
def test_known_draws_decide_to_the_last_bit(front, vector):
    key, draws = Key(vector["seed"], vector["stream"]), words(vector["first_8"])
    assert reference.draws(np.arange(8, dtype=np.uint64), key).tolist() == draws
    for place, draw in enumerate(draws):
        assert front.keep_mask(8, draw / 2**32, rng=key)[place]
        assert not front.keep_mask(8, (draw + 1) / 2**32, rng=key)[place]


def test_draws_at_the_ends_of_their_range_decide_to_the_last_bit(front):
    """On x86, a draw's upper half decides by itself, in saturating arithmetic, unless it is the threshold's."""
    count = 1 << 20
    draws = reference.draws(np.arange(count, dtype=np.uint64), Key(1))
    for upper in (0, 1, 0x7FFF, 0x8000, 0xFFFF):
        place = int(np.flatnonzero(draws >> 16 == upper)[0])
        start = place // 128 * 128
        for threshold in (int(draws[place]), int(draws[place]) + 1):
            mask = front.keep_mask(128, threshold / 2**32, rng=1, shard=Shard([count], [start]))
            assert_equal(mask, draws[start : start + 128] >= threshold)


@pytest.mark.parametrize("vector", VECTORS["keep_mask"], ids=lambda vector: vector["sha256"][:6])
def test_known_masks(front, vector):
    shape, p = vector["shape"], vector["p"]
    where = {"rng": Key(vector["seed"], vector["stream"]), "shared_axes": vector.get("shared", ())}
    where["shard"] = Shard(vector["whole"], vector["start"]) if "whole" in vector else None
    dropped = front.ops.dropout(front.full(shape, 1), p, **where)
    for mask in (reference.keep_mask(shape, p, **where), front.keep_mask(shape, p, **where), dropped != 0):
        assert hashlib.sha256(array(mask).astype(np.uint8).tobytes()).hexdigest() == vector["sha256"]


def test_every_form_of_rng_that_names_a_key(front):
    x, expected = front.full(100, 1), reference.keep_mask([100], 0.3, 2**64 - 2)
    for rng in (2**64 - 2, np.uint64(2**64 - 2), Key(2**64 - 2), tensor([-2]), tensor([-2, 0]), torch.tensor(-2)):
        assert_equal(front.ops.dropout(x, 0.3, rng=rng) != 0, expected)
    strided = tensor([7, 0, -1, 0])[::2]
    assert_equal(front.ops.dropout(x, 0.3, rng=strided) != 0, reference.keep_mask([100], 0.3, Key(7, 2**64 - 1)))


@pytest.mark.parametrize(
    "seeded",
    [np.random.default_rng, lambda seed: torch.Generator("cpu" if DEVICE == "other" else DEVICE).manual_seed(seed)],
)
def test_generators_give_a_repeatable_sequence(front, seeded):
    x, generator = front.full(20000, 1), seeded(1)
    first, second, again = (front.ops.dropout(x, 0.3, rng=rng) for rng in (generator, generator, seeded(1)))
    assert_independent(first, second, 0.3)
    assert_equal(again, first)


def test_unseeded_calls_differ_and_torch_reseeds(front):
    x = front.full(20000, 1)
    first, second = front.ops.dropout(x, 0.3), front.ops.dropout(x, 0.3)
    torch.manual_seed(0)
    assert_independent(first, second, 0.3)
    assert np.array_equal(array(front.ops.dropout(x, 0.3)), array(first)) == front.is_torch


@pytest.mark.parametrize("transposed", [False, True])
def test_neighbours_are_uncorrelated(transposed):
    x = torch.ones(4, 512, 64, device=DEVICE)
    mask = array(maskless.torch.dropout(x.mT if transposed else x, 0.3, rng=1) != 0)
    for axis in range(3):
        along = np.moveaxis(mask - 0.7, axis, 0)
        for lag in range(1, min(65, len(along))):
            products = along[lag:] * along[:-lag]
            assert abs(products.mean()) < 5 * 0.21 / np.sqrt(products.size)
    rows = mask.reshape(-1, mask.shape[-1])
    assert len(np.unique(rows, axis=0)) == len(rows)


def test_extreme_seeds_and_streams_are_independent(front):
    values = (0, 1, 2**32, 2**63, 2**64 - 1)
    keys = [Key(seed, stream) for seed in values for stream in values]
    masks = [front.keep_mask(8192, 0.3, rng=key) for key in keys]
    for key, mask in zip(keys, masks, strict=True):
        assert_equal(mask, reference.keep_mask([8192], 0.3, key))
    for first, second in itertools.combinations(masks, 2):
        assert_independent(first, second, 0.3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("p", [0.001, 0.1, 0.999])
def test_rate(dtype, p):
    x = tensor(np.ones(2**17 if INTERPRETED else 2**22, dtype))
    assert_share(maskless.torch.dropout(x, p, rng=3) == 0, p)


def test_keys_and_shards_are_values():
    assert {Key(1, 2), Key(np.int8(1), 2)} == {Key(1, 2)}
    assert {Shard([4, 4], [0, 2]), Shard(torch.Size([4, 4]), (0, 2))} == {Shard((4, 4), (0, 2))}
    for make, arguments in [(Key, (-1,)), (Key, (0, 2**64)), (Shard, ((4,), (5,))), (Shard, ((2**33, 2**33), (0, 0)))]:
        with pytest.raises(ValueError, match="got"):
            make(*arguments)
    with pytest.raises(TypeError, match=r"seed.*1\.5"):
        Key(1.5)
