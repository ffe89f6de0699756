import numpy as np
import pytest
import torch

import maskless.torch as ours
from maskless import Shard
from maskless import _reference as reference
from measuring import saved_bytes
from support import DEVICE, array, assert_equal, normal, tensor

pytestmark = pytest.mark.kernels
SHAPE = (37, 75)
MASK = reference.keep_mask(SHAPE, 0.3, 4)


def packed(mask):
    return np.packbits(mask, bitorder="little")


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "bfloat16", "float32", "float64"])
def test_written_and_read_in_each_dtype(front, dtype):
    mask, x = front.keep_mask(SHAPE, 0.3, rng=4, dtype=dtype), front.normal(SHAPE)
    assert array(mask).dtype == dtype
    assert_equal(mask, MASK)
    assert_equal(front.ops.apply_mask(x, mask, 0.3), front.ops.dropout(x, 0.3, rng=4))


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (8,), (13,), SHAPE, (3, 20011)])
@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
def test_packed(front, shape, p):
    expected, x = reference.keep_mask(shape, p, 4), normal(shape)
    mask = front.keep_mask(shape, p, rng=4, packed=True)
    assert_equal(mask, packed(expected))
    assert_equal(front.ops.apply_mask(front.put(x), mask, p, packed=True), reference.dropout(x, expected, p))


@pytest.mark.parametrize(
    "where",
    [
        {"shard": Shard((90, 75), (8, 0))},
        {"shard": Shard((90, 75), (3, 0))},
        {"shard": Shard((40, 80), (0, 0))},
        {"shared_axes": (1,)},
    ],
)
def test_packed_pieces(front, where):
    assert_equal(
        front.keep_mask(SHAPE, 0.3, rng=4, packed=True, **where), packed(reference.keep_mask(SHAPE, 0.3, 4, **where))
    )


@pytest.mark.parametrize("is_packed", [False, True])
def test_strided_buffers(front, is_packed):
    expected = packed(MASK) if is_packed else MASK
    wide = front.full((*expected.shape, 2), 7, "uint8")
    out = wide[..., 0]
    assert front.keep_mask(SHAPE, 0.3, rng=4, packed=is_packed, out=out) is out
    assert_equal(wide, np.stack([expected, np.full(expected.shape, 7)], -1))
    x = front.normal(SHAPE[::-1]).T
    assert_equal(front.ops.apply_mask(x, out, 0.3, packed=is_packed), reference.dropout(array(x), MASK, 0.3))


def test_anything_but_zero_keeps(front):
    mask = front.put(np.array([0, 2, -1, 0.5, -0.0], np.float32))
    assert_equal(front.ops.apply_mask(front.full(5, 3), mask, 0.3, mode="downscale_in_infer"), [0, 3, 3, 3, 0])


@pytest.mark.parametrize("is_packed", [False, True])
def test_gradients(is_packed):
    x, dy = tensor(normal(SHAPE), grad=True), tensor(normal(SHAPE, seed=1), grad=True)
    mask = tensor(packed(MASK) if is_packed else MASK)
    (dx,) = torch.autograd.grad(ours.apply_mask(x, mask, 0.3, packed=is_packed), x, dy, create_graph=True)
    assert_equal(dx, reference.dropout(array(dy), MASK, 0.3))
    assert_equal(torch.autograd.grad(dx, dy, x)[0], reference.dropout(array(x), MASK, 0.3))
    unpacked = MASK.size if is_packed and DEVICE == "other" else 0  # Standard operations serve that device.
    assert saved_bytes(lambda: ours.apply_mask(x, mask, 0.3, packed=is_packed), excluding=[mask]) == unpacked


def test_misuse(front):
    x = front.normal(SHAPE)
    with pytest.raises(ValueError, match=r"mask must have shape \(347,\), got \(346,\)"):
        front.ops.apply_mask(x, front.put(packed(MASK)[1:]), 0.3, packed=True)
    with pytest.raises(TypeError, match=r"mask must .*uint8, got .*bool"):
        front.ops.apply_mask(x, front.put(MASK), 0.3, packed=True)
    with pytest.raises(TypeError, match=r"mask must .* got NoneType"):
        front.ops.apply_mask(x, None, 0.3)
    with pytest.raises(ValueError, match=r"out must have shape \(3, 3\), got \(37, 75\)"):
        front.keep_mask((3, 3), 0.3, out=x)
    with pytest.raises(TypeError, match=r"dtype must .*complex64"):
        front.keep_mask(3, 0.3, dtype="complex64")
    assert_equal(x, normal(SHAPE))
