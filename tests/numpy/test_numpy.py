"""What only the NumPy front end has: `out`, the backward functions, and NumPy's own layouts."""

import numpy as np
import pytest

import maskless.numpy as ours
from maskless import _reference as reference
from maskless._cpu.runtime import pages
from support import DEVICE, DTYPES, assert_close, assert_equal, normal

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(DEVICE != "cpu", reason="NumPy arrays are on the CPU")]
SHAPE = (5, 14, 37)
MASK = reference.keep_mask(SHAPE, 0.3, 8)


@pytest.mark.parametrize("dtype", DTYPES)
def test_fused_functions_and_their_backward(dtype):
    x, residual, dy, bias = (normal(shape, dtype, seed) for seed, shape in enumerate([SHAPE] * 3 + [37]))
    results = [
        ours.bias_dropout_add(x, bias, residual, 0.3, rng=8),
        ours.bias_act_dropout(x, bias, "gelu", 0.3, rng=8),
        *ours.bias_dropout_add_backward(dy, 0.3, rng=8),
        *ours.bias_act_dropout_backward(dy, x, bias, "gelu", 0.3, rng=8),
    ]
    expected = [
        reference.bias_dropout_add(x, bias, residual, MASK, 0.3),
        reference.bias_act_dropout(x, bias, "gelu", MASK, 0.3),
        *reference.bias_dropout_add_backward(dy, MASK, 0.3),
        *reference.bias_act_dropout_backward(dy, x, bias, "gelu", MASK, 0.3),
    ]
    for result, right in zip(results, expected, strict=True):
        assert result.dtype == dtype
        assert_close(result, right)


def test_negative_strides_broadcasts_and_fortran_order():
    x = normal(SHAPE)
    for view in (x[::-1, :, ::-1], np.broadcast_to(x[0], SHAPE), np.asfortranarray(x)):
        out = ours.dropout(view, 0.3, rng=8)
        assert_equal(out, reference.dropout(view, MASK, 0.3))
        assert out.flags.f_contiguous == view.flags.f_contiguous


def test_out_and_in_place():
    x, wide = normal(SHAPE), np.full((5, 14, 80), 9, np.float32)
    expected, out = reference.dropout(x, MASK, 0.3), wide[..., :74:2]
    assert ours.dropout(x, 0.3, rng=8, out=out) is out
    assert_equal(out, expected)
    ours.dropout(out, 0.0, out=wide[..., 1:74:2])  # interleaved with its input, without overlap
    assert_equal(wide[..., 1:74:2], expected)
    assert (wide[..., 74:] == 9).all()
    assert ours.dropout(x, 0.3, True, True, rng=8) is x
    assert_equal(x, expected)


def test_large_outputs(monkeypatch):
    monkeypatch.setattr(pages, "MAPPED_BYTES", 1000)
    out = ours.dropout(normal(SHAPE), 0.3, rng=8)
    assert out.ctypes.data % 2**21 == 0
    assert_equal(out, reference.dropout(normal(SHAPE), MASK, 0.3))


def test_empty_input_gives_a_zero_bias_gradient():
    dx, dbias = ours.bias_dropout_add_backward(np.ones((0, 8), np.float32), 0.3, rng=1)
    assert dx.shape == (0, 8)
    assert_equal(dbias, np.zeros(8))


def test_backward_refuses_to_draw_a_fresh_mask():
    with pytest.raises(ValueError, match=r"rng .* got None"):
        ours.bias_dropout_add_backward(normal(SHAPE), 0.3)
    with pytest.warns(RuntimeWarning, match="rng is a generator"):
        ours.bias_dropout_add_backward(normal(SHAPE), 0.3, rng=np.random.default_rng(0))


def test_bad_outputs_are_refused_untouched():
    buffer = normal(50)
    frozen, x = buffer.copy()[:20], buffer[:20]
    frozen.flags.writeable = False
    repeated = np.lib.stride_tricks.as_strided(buffer[30:], (20,), (0,))
    for out, message in [
        (frozen, "writable"),
        (buffer[1:21], "overlap x"),
        (x[::-1], "overlap x"),
        (repeated, "itself"),
    ]:
        with pytest.raises(ValueError, match=f"out must .*{message}"):
            ours.dropout(x, 0.3, out=out)
    with pytest.raises(ValueError, match="out must not overlap bias"):
        ours.bias_dropout_add(buffer.reshape(5, 10), buffer[:10], None, out=buffer.reshape(5, 10))
    with pytest.raises(ValueError, match=r"out must have shape \(20,\), got \(19,\)"):
        ours.dropout(x, out=buffer[30:49])
    with pytest.raises(TypeError, match="out must have dtype float32, got float64"):
        ours.dropout(x, out=np.empty(20))
    with pytest.raises(TypeError, match=r"x must .* got >f4"):
        ours.dropout(x.astype(">f4"))
    assert_equal(buffer, normal(50))
