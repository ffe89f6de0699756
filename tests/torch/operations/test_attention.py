"""What is particular to attention."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import maskless.torch as ours
from attending import check_attention
from maskless import Shard
from maskless import _reference as reference
from maskless._portable import tiles
from support import (
    DEVICE,
    INTERPRETED,
    PORTABLE,
    array,
    assert_close,
    assert_equal,
    leaves,
    normal,
    tensor,
)

pytestmark = pytest.mark.kernels
HEADS = 2 if INTERPRETED else 9


@pytest.fixture(autouse=True)
def _several_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_QUERIES", 48)
    monkeypatch.setattr(tiles, "TILE_SIZE", 20000)


@pytest.mark.parametrize(
    ("queries", "keys"), [(63, 63), (64, 64), (65, 65), (130, 130), (40, 130), (130, 40), (300, 290)]
)
def test_causal_attention(queries, keys):
    check_attention(*leaves((2, queries, 24), (2, keys, 24), (2, keys, 40)), is_causal=True)


@pytest.mark.parametrize(
    "shape", [(70,), (50, 70), (2, 1, 1, 70), (1, HEADS, 50, 70), (2, HEADS, 50, 70), (2, 1, 50, 1)]
)
def test_attention_masks_broadcast(shape):
    *inputs, additive = leaves((2, HEADS, 50, 8), *[(2, HEADS, 70, 8)] * 2, shape)
    check_attention(*inputs, additive if shape[-1] > 1 else additive.detach())
    check_attention(*inputs, additive > -0.5)


def test_mask_gradient_shared_by_many_heads_and_causal():
    check_attention(
        *leaves((3, 2 * HEADS - 1, 9, 8), *[(3, 2 * HEADS - 1, 11, 8)] * 2, (2 * HEADS - 1, 9, 11)), is_causal=True
    )


@pytest.mark.parametrize(
    ("leading", "shared", "enable_gqa"),
    [
        ((), (), False),
        ((2, 3, 2), (2, 3, 2), False),
        ((2, 4), (1, 1), False),
        ((4,), (3, 1), False),
        ((2, 6), (2, 2), True),
    ],
)
def test_leading_axes_and_grouped_queries(leading, shared, enable_gqa):
    check_attention(*leaves((*leading, 20, 8), (*shared, 33, 8), (*shared, 33, 150)), enable_gqa=enable_gqa)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_everything_at_once_in_other_dtypes(dtype):
    """Triton has no attention kernel for float64, so that takes the tiles."""
    *inputs, additive = leaves((1, 4, 70, 24), (1, 2, 60, 24), (1, 2, 60, 40), (4, 70, 60), dtype=dtype)
    check_attention(*inputs, additive, is_causal=True, enable_gqa=True)
    check_attention(*inputs, additive[0] > -1, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("size", [1, 128, 256, 257])
def test_head_sizes(size):
    for dtype in ("float16", "bfloat16", "float32"):
        check_attention(*leaves((20, size), (45, size), (45, size), dtype=dtype))


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("kind", ["right", "left", "window", "holes"])
def test_masks_that_hide_whole_blocks(kind, additive):
    queries, keys = np.ogrid[:200, :330]
    allowed = {
        "right": keys < np.array([70, 0])[:, None, None],
        "left": keys >= np.array([200, 329])[:, None, None],
        "window": abs(keys - 2 * queries) < np.array([20, 3])[:, None, None],
        "holes": (keys // 70 != np.array([1, 2])[:, None, None]) & (queries // 70 != 1),
    }[kind]
    attn_mask = tensor(np.where(allowed, np.float32(0), np.float32(-np.inf)) if additive else allowed)
    check_attention(*leaves((2, 200, 8), (2, 330, 8), (2, 330, 8)), attn_mask)


@pytest.mark.parametrize(
    "masking", [{"is_causal": True}, {"attn_mask": np.arange(1000) < 10}], ids=["causal", "padding"]
)
@pytest.mark.skipif(PORTABLE, reason="torch's products read every block")
def test_hidden_blocks_are_not_read(masking):
    query, key, value = (tensor(normal(shape)) for shape in [(10, 8), (1000, 8), (1000, 8)])
    value[512:] = np.nan  # 0 times this would show
    masking = {name: each if each is True else tensor(each) for name, each in masking.items()}
    out = ours.scaled_dot_product_attention(
        query.requires_grad_(), key.requires_grad_(), value, dropout_p=0.3, **masking
    )
    assert all(each.isfinite().all() for each in (out, *torch.autograd.grad(out.sum(), (query, key))))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_mask_of_the_lowest_number_hides_nothing_from_a_row_of_it(dtype):
    """Hugging Face models mask like this."""
    query, key, value = leaves((3, 8), (20, 8), (20, 8), dtype=dtype)
    attn_mask = torch.zeros(3, 20, device=DEVICE)
    attn_mask[0, 5:] = attn_mask[1] = torch.finfo(torch.float32).min
    out = ours.scaled_dot_product_attention(query, key, value, attn_mask, 1e-9, rng=0)
    expected = (query.float() @ key.float().T * 8**-0.5 + attn_mask).softmax(-1) @ value.float()
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(each.sum(), value)[0] for each in (out, expected)))


@pytest.mark.parametrize("scale", [-0.5, 0.0, 30.0])
def test_unusual_scales(scale):
    inputs, mask = leaves((9, 8), (40, 8), (40, 8), dtype="float16"), reference.keep_mask((9, 40), 0.3, 2)
    out = ours.scaled_dot_product_attention(*inputs, None, 0.3, True, scale=scale, rng=2)
    assert_close(out, reference.attention(*map(array, inputs), mask, 0.3, scale, attn_mask=None, is_causal=True))


@pytest.mark.parametrize("size", [2.0**10, 2.0**15])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_huge_scores(dtype, size):
    """Scores reach 10^6 and 10^9. They are exact in float32, and each query has one that is far above the others."""
    query, key = (np.random.default_rng(seed).integers(-8, 9, (length, 24)) / 8 for seed, length in enumerate((9, 40)))
    assert np.diff(np.sort(query @ key.T)[:, -2:]).all()
    query, key = (tensor((each * size).astype(dtype)) for each in (query, key))
    (value,), kept = leaves((40, 8), dtype=dtype), tensor(reference.keep_mask((9, 40), 0.3, 2))
    out = ours.scaled_dot_product_attention(query, key, value, None, 0.3, rng=2)
    expected = ((query.float() @ key.float().T).softmax(-1) * kept / 0.7 @ value.float()).to(out.dtype)
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(each.sum(), value)[0] for each in (out, expected)))


def test_attention_exports_for_any_length():
    class Attend(torch.nn.Module):
        def forward(self, x):
            return ours.scaled_dot_product_attention(x, x[:1], x[:1], None, 0.3, True, rng=2)

    (x,), (longer,) = leaves((2, 5, 8)), leaves((2, 9, 8))
    program = torch.export.export(Attend(), (x,), dynamic_shapes=[{1: torch.export.Dim("length")}]).module()
    found, expected = (
        (out, *torch.autograd.grad(out.sin().sum(), longer)) for out in (program(longer), Attend()(longer))
    )
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)


def test_attention_operators_of_either_kind_give_the_same():
    """An exported program keeps its operator when it moves to another device."""
    inputs, key = leaves(*[(2, 20, 8)] * 3), tensor([5, 0])
    expected = ours.scaled_dot_product_attention(*inputs, None, 0.3, rng=5)
    for operator in (torch.ops.maskless.attention.typed, torch.ops.maskless.flash_attention.typed):
        arguments = *inputs, None, key, 0.3, 1 / 0.7, [], [], [], None, False
        torch.library.opcheck(operator, arguments, test_utils="test_faketensor")
        out = operator(*arguments)[0]
        assert_close(out, expected)
        for pair in zip(
            *(torch.autograd.grad(each.sin().sum(), inputs, retain_graph=True) for each in (out, expected)), strict=True
        ):
            assert_close(*pair)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_an_empty_mask(queries, keys):
    *inputs, additive = leaves((2, queries, 8), (2, keys, 8), (2, keys, 8), (queries, keys))
    check_attention(*inputs, additive)
    check_attention(*inputs, additive > 0)


def test_heads_inside_tokens_stay_so():
    query, key, value = leaves((2, 30, 3, 4, 16))[0].permute(2, 0, 3, 1, 4)
    assert check_attention(query, key, value).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("additive", [False, True])
def test_rows_with_no_key_left(additive):
    allowed = np.ones((4, 2200), bool)
    allowed[1], allowed[2, :2100] = False, False
    attn_mask = tensor(np.where(allowed, np.float32(0), np.float32(-np.inf)) if additive else allowed)
    assert not check_attention(*leaves((4, 8), (2200, 8), (2200, 8)), attn_mask)[1].any()
    (x,) = leaves((4, 2200))
    out = ours.softmax_dropout(x, 0.3, attn_mask=attn_mask)
    assert not out[1].any()
    assert torch.autograd.grad(out.square().sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_causal_shards_join_to_the_whole(p):
    query, key, value = leaves(*[(2, 4, 70, 8)] * 3)
    whole = ours.scaled_dot_product_attention(query, key, value, None, p, True, rng=2)
    shard = Shard((2, 4, 70, 70), (1, 2, 27, 0))
    piece = ours.scaled_dot_product_attention(
        query[1:, 2:, 27:], key[1:, 2:], value[1:, 2:], None, p, True, rng=2, shard=shard
    )
    assert_close(piece, whole[1:, 2:, 27:])


def test_attention_without_dropout_is_torchs():
    inputs = leaves(*[(2, 4, 30, 8)] * 3)
    assert_equal(ours.scaled_dot_product_attention(*inputs), F.scaled_dot_product_attention(*inputs))


@pytest.mark.parametrize(("first_query", "first_key"), [(9, 4), (2, 7), (0, 11)])
def test_a_shard_of_the_keys_keeps_the_whole_diagonal(first_query, first_key):
    query, key, value = (tensor(normal((2, 20, 8), seed=seed), grad=True) for seed in range(3))
    where = {"rng": 2, "shard": Shard((2, 40, 40), (0, first_query, first_key))}
    seen = tensor(np.tril(np.ones((40, 40), bool))[first_query : first_query + 20, first_key : first_key + 20])

    def results(**mask):
        attended = ours.scaled_dot_product_attention(query, key, value, dropout_p=0.3, **mask, **where)
        weights = ours.softmax_dropout(query @ key.mT, 0.3, **mask, **where)
        return attended, weights, *torch.autograd.grad(attended.sin().sum() + weights.sin().sum(), (query, key, value))

    for actual, expected in zip(results(is_causal=True), results(attn_mask=seen), strict=True):
        assert_close(actual, expected)
