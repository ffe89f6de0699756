"""How the CPU's threads share attention's work and memory."""

import tracemalloc

import numpy as np
import pytest
import torch

import maskless.torch as ours
from attending import check_attention
from support import assert_close, leaves, tensor

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(
    ("mask", "dtype"),
    [("none", "bfloat16"), ("causal", "float32"), ("rows", "bfloat16"), ("one row", "float32"), ("padding", "float32")],
)
@pytest.mark.parametrize(("queries", "keys"), [(600, 70), (150, 5500)], ids=["many queries", "streamed keys"])
def test_few_heads_on_many_threads(queries, keys, mask, dtype):
    shapes = (2, 2, queries, 8), (2, 1, keys, 8), (2, 1, keys, 9), (queries if mask == "rows" else 1, keys)
    *inputs, additive = leaves(*shapes, dtype=dtype)
    padding = tensor(abs(np.arange(keys) - keys // 2) < np.array([keys // 4, 3])[:, None, None, None])
    attn_mask = {"rows": additive, "one row": additive, "padding": padding}.get(mask)
    out = check_attention(*inputs, attn_mask, mask == "causal", enable_gqa=True)
    wanted, threads, results = [*inputs, additive][: 4 if attn_mask is additive else 3], torch.get_num_threads(), []
    try:
        for count in (1, 7):
            torch.set_num_threads(count)
            again = ours.scaled_dot_product_attention(*inputs, attn_mask, 0.3, mask == "causal", rng=2)
            results.append([again, *torch.autograd.grad(again, wanted, out.detach())])
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "size", "threads"),
    [(1, 1, 500_000, 8, 2), (2, 16, 200_000, 64, 64), (32, 8, 8192, 128, 2), (24, 32, 27_000, 64, 16)],
)
def test_scratch_memory_is_in_proportion_to_the_inputs(heads, queries, keys, size, threads):
    query, key = (torch.zeros(shape, requires_grad=True) for shape in [(heads, queries, size), (1, keys, size)])
    before = torch.get_num_threads()
    ours.scaled_dot_product_attention(query, key, key, None, 0.3).sum().backward()  # it may have to compile
    torch.set_num_threads(threads)
    tracemalloc.start()  # scratch memory comes from NumPy, which reports to it
    try:
        ours.scaled_dot_product_attention(query, key, key, None, 0.3).sum().backward()
        assert 0 < tracemalloc.get_traced_memory()[1] < 3 * key.nbytes
    finally:
        tracemalloc.stop()
        torch.set_num_threads(before)


@pytest.mark.parametrize(("keys", "leading"), [(9000, (2, 3)), (3000, (2, 3)), (9000, (1, 3))])
def test_shared_keys_of_few_queries_take_turns_with_their_sums(keys, leading):
    """The last keys are shared by the batch too, along an axis that is not the innermost."""
    shapes = (2, 24, 8, 64), *[(*leading, keys, 64)] * 2
    narrow = [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes]

    def gradients(inputs):
        out = ours.scaled_dot_product_attention(*inputs, None, 0.3, enable_gqa=True, rng=1)
        return torch.autograd.grad(out.sum(), inputs)

    expected, _ = gradients([each.detach().float().requires_grad_() for each in narrow]), gradients(narrow)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    tracemalloc.start()
    try:
        found, peak = gradients(narrow), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        torch.set_num_threads(before)
    for each, right in zip(found, expected, strict=True):
        assert_close(each, right)
    if keys == 9000:  # Shorter keys are also copied whole, by each thread.
        assert peak < 2 * 9000 * 128 * 4
