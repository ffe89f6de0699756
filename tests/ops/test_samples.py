"""Masks by sample, and the same kernels under `vmap`."""

import hashlib
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

import cases
import maskless.numpy
import maskless.torch as ours
from maskless import Key, Shard
from maskless import _reference as reference
from maskless._ops import plan
from support import DEVICE, INTERPRETED, VECTORS, array, assert_close, assert_equal, normal, tensor

IDS = [7, 2**63 - 1, 0]


@pytest.mark.kernels
@pytest.mark.parametrize("vector", VECTORS["samples"], ids=lambda vector: vector["sha256"][:6])
def test_known_masks(front, vector):
    shape, p = vector["shape"], vector["p"]
    where = {"rng": Key(vector["seed"], vector["stream"]), "samples": vector["samples"]}
    dropped = front.ops.dropout(front.full(shape, 1), p, **where)
    packed = np.unpackbits(array(front.keep_mask(shape, p, packed=True, **where)), bitorder="little")
    for mask in (reference.keep_mask(shape, p, **where), front.keep_mask(shape, p, **where), dropped != 0, packed):
        flat = array(mask).astype(np.uint8).flatten()[: np.prod(shape)]
        assert hashlib.sha256(flat.tobytes()).hexdigest() == vector["sha256"]


@pytest.mark.kernels
@cases.each(cases.ALL)
def test_an_empty_batch(case):
    for shape in [(0, 5, 16), *([(0, 16)] if case is not cases.ATTENTION else [])]:
        case.check(shape, case.inputs(shape), samples=[])
        assert ours.keep_mask(shape, 0.3, samples=[], device=DEVICE).shape == shape


@pytest.mark.kernels
@cases.each(cases.ALL)
def test_values_and_gradients(case):
    for shape, where in [((3, 5, 37), {}), ((3, 2, 16, 8), {"shard": Shard((9, 4, 20, 16), (2, 1, 4, 5))})]:
        case.check(shape, case.inputs(shape), samples=IDS, **where)
    if case is not cases.ATTENTION:
        case.check((3, 20), case.inputs((3, 20)), samples=IDS)
    if case in cases.ELEMENTWISE:
        case.check((3,), case.inputs((3,)), p=0.1, samples=IDS)


@pytest.mark.kernels
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 1, 2, 0), (1, 0, 3, 2)])
@pytest.mark.parametrize("shared_axes", [(), (2, 3), (1, 2, 3)])
def test_layouts(order, shared_axes):
    shape = (3, 9, 4, 5)
    x = tensor(normal(shape)).permute(order).contiguous().permute(*np.argsort(order)).requires_grad_()
    cases.DROPOUT.check(shape, [x], samples=IDS, shared_axes=shared_axes)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_attention_with_keys_and_a_bias_that_samples_share(dtype):
    shapes = (3, 2, 5, 4), (1, 1, 9, 4), (1, 1, 9, 4), (5, 9)
    inputs = [tensor(normal(shape, dtype, seed), grad=True) for seed, shape in enumerate(shapes)]
    mask, (query, key, value, bias) = reference.keep_mask((3, 2, 5, 9), 0.3, 1, samples=IDS), inputs
    expected = (query @ key.mT / 2 + bias).softmax(-1) * tensor(mask) / 0.7 @ value
    out = ours.scaled_dot_product_attention(*inputs, 0.3, rng=1, samples=IDS)
    assert_close(out, expected)
    for found, right in zip(*(torch.autograd.grad(each.sin().sum(), inputs) for each in (out, expected)), strict=True):
        assert_close(found, right)


@pytest.mark.skipif(INTERPRETED, reason="only the CPU cuts this into pieces")
def test_a_linear_layer_in_pieces():
    cases.LINEAR.check((3, 700, 600), cases.LINEAR.inputs((3, 700, 600)), samples=IDS)


FAMILY = [ours.dropout, ours.dropout1d, ours.alpha_dropout, ours.feature_alpha_dropout, ours.drop_path]


@pytest.mark.parametrize("function", [*FAMILY, partial(ours.dropout, inplace=True)])
def test_a_mask_follows_its_sample_and_ignores_padding(function):
    x, ids = torch.randn(16, 6, 10, requires_grad=True), torch.arange(100, 116)
    whole = function(x.clone(), 0.4, True, rng=3, samples=ids)
    rows = torch.arange(16).flip(0)[:12]
    assert_equal(function(x[rows, :4, :7], 0.4, True, rng=3, samples=ids[rows].int()), whole[rows, :4, :7])
    assert not function(x.clone(), 0.4, True, rng=3, samples=ids + 1).equal(whole)


def test_numpy_backward():
    dy, mask = normal((3, 8)), reference.keep_mask((3, 8), 0.3, 2, samples=IDS)
    found = maskless.numpy.bias_dropout_add_backward(dy, 0.3, rng=2, samples=np.array(IDS, np.uint64))
    assert_close(found[0], reference.dropout(dy, mask, 0.3))
    found = maskless.numpy.bias_act_dropout_backward(dy, dy, None, "silu", 0.3, rng=2, samples=IDS)
    assert_close(found[0], reference.bias_act_dropout_backward(dy, dy, None, "silu", mask, 0.3)[0])


@pytest.mark.parametrize("inplace", [False, True])
def test_backward_keeps_its_own_ids(inplace):
    x, ids = torch.ones(3, 40, requires_grad=True), torch.tensor(IDS)
    out = ours.dropout(x.clone(), 0.3, inplace=inplace, samples=ids)
    ids.zero_()
    assert_equal(torch.autograd.grad(out.sum(), x)[0], out)


@pytest.mark.parametrize(
    ("shape", "options", "error", "text"),
    [
        ((2, 3), {"samples": [1, -4]}, ValueError, "samples.*-4"),
        ((2, 3), {"samples": torch.tensor([1, -4])}, ValueError, "samples.*-4"),
        ((2, 3), {"samples": np.array([1, 2**63], np.uint64)}, ValueError, "samples.*9223372036854775808$"),
        ((2, 3), {"samples": [1]}, ValueError, "samples must have an id for each.*got 1"),
        ((2, 3), {"samples": np.ones(2)}, TypeError, "samples.*float64"),
        ((2, 3), {"samples": torch.ones(2).bool()}, TypeError, "samples.*bool"),
        ((2, 3), {"samples": np.ones((2, 1), int)}, ValueError, "samples must have one axis"),
        ((1, 3), {"samples": 5}, TypeError, "samples.*5"),
        ((), {"samples": [1]}, ValueError, "samples needs an input with 1 or more axes"),
        ((2, 3), {"samples": [1, 2], "shared_axes": (0,)}, ValueError, "shared_axes"),
        ((1, 1, 1, 1, 2**15 + 1), {"samples": [1]}, ValueError, "samples allows 32768.*32769 along axis 4"),
    ],
)
def test_bad_ids(front, shape, options, error, text):
    x = front.full(shape, 1)
    for training in (True, False):
        with pytest.raises(error, match=text):
            front.ops.dropout(x, 0.5, training, True, **options)
    assert_equal(x, np.ones(shape))


@cases.each([cases.LAYER_NORM, cases.SOFTMAX, cases.LINEAR, cases.ATTENTION])
def test_samples_cannot_lie_inside_a_row(case):
    shape = (3, 3) if case is cases.ATTENTION else (3,)
    for p in (0.3, 0.0):
        with pytest.raises(ValueError, match="samples needs an input with"):
            case.call(*case.inputs(shape), p, samples=IDS)


def test_compiled_code_takes_new_ids():
    torch.compiler.reset()
    x = torch.randn(3, 4, 9, requires_grad=True)

    def function(rng, ids):
        return ours.dropout(x, 0.3, rng=rng, samples=ids)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    compiled(Key(0), torch.arange(3))
    with torch.compiler.set_stance("fail_on_recompile"):
        out, expected = (each(Key(5, 2**63), torch.tensor(IDS)) for each in (compiled, function))
        assert_equal(out, expected)
        assert_equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (out, expected)))
        with pytest.raises(ValueError, match=r"samples.*-4"):
            compiled(Key(0), torch.tensor([1, -4, 2]))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("case", "where"),
    [
        (cases.DROPOUT, {}),
        (cases.DROPOUT, {"shard": Shard((4, 9, 9), (1, 2, 1))}),
        (cases.LAYER_NORM, {"samples": IDS}),
        (cases.ATTENTION, {}),
    ],
)
def test_vmap_is_one_launch_with_the_masks_of_a_loop(case, where):
    first, *others = (each.detach() for each in case.inputs((3, 4, 7)))
    xs, keys = torch.stack([first, first + 1], 2), torch.tensor([[5], [-6]], device=DEVICE)

    def function(x, key):
        return case.call(x, *others, 0.3, rng=key, **where)

    def gradient(x, key):
        return torch.func.grad(lambda x: function(x, key).sin().sum())(x)

    for each, launches in ((function, 1), (gradient, 2)):
        for key_dim in (0, None):
            with mock.patch.object(plan, "run", wraps=plan.run) as run:
                found = torch.vmap(each, (2, key_dim))(xs, keys[0] if key_dim is None else keys)
            assert run.call_count == launches
            assert_close(found, torch.stack([each(xs[:, :, n], keys[0 if key_dim is None else n]) for n in range(2)]))


def test_vmap_over_ids_and_packed_masks():
    ids = torch.tensor([IDS, [1, 2, 3]])
    for packed in (False, True):
        draw = partial(ours.keep_mask, (3, 7), 0.3, rng=4, packed=packed)
        assert_equal(
            torch.vmap(lambda ids, draw=draw: draw(samples=ids))(ids), torch.stack([draw(samples=each) for each in ids])
        )
