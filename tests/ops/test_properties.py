"""Seeded property tests, and proof that the kernels stay inside their buffers."""

import ctypes
import dataclasses
import math
import mmap
import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cases
import maskless.torch as ours
from maskless import Key, Shard
from maskless import _reference as reference
from maskless._ops import plan
from maskless.compat import xetla
from maskless.torch._runtime import dispatch, replay
from support import DEVICE, DTYPES, INTERPRETED, array, assert_equal, normal, tensor

pytestmark = pytest.mark.kernels
WORDS = st.integers(0, 2**64 - 1)


@st.composite
def problems(draw, least_rank=0):
    sizes = st.sampled_from([1, 2, 3, 8, 31, 33, 64, 300])
    shape = draw(st.lists(sizes, min_size=least_rank, max_size=4).filter(lambda shape: math.prod(shape) < 100_000))
    starts = [draw(st.sampled_from([0, 0, 5, 8, 40000])) for _ in shape]
    shard = Shard([start + size + draw(st.integers(0, 3)) for start, size in zip(starts, shape, strict=True)], starts)
    where = {"rng": Key(draw(WORDS), draw(WORDS)), "shard": draw(st.sampled_from([None, shard]))}
    p = draw(st.sampled_from([0.0, 1.0, 2**-33, 1 - 2**-20]) | st.floats(0.05, 0.95))
    return tuple(shape), p, where, draw(st.permutations(range(len(shape)))), draw(st.integers(1, 4))


def laid_out(x, order, spacing=1):
    """The same values, with the axes in another order in memory, and gaps between the elements."""
    room = torch.empty_permuted((*x.shape, spacing), (*order, x.dim()), dtype=x.dtype, device=x.device)
    return room[..., 0].copy_(x)


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@settings(max_examples=40 if INTERPRETED else 150)
@given(problems(), st.sampled_from(DTYPES), st.sampled_from([1, 1, 1, 2]), st.sets(st.integers(0, 3), max_size=2))
def test_dropout(problem, dtype, spacing, axes):
    shape, p, where, order, threads = problem
    torch.set_num_threads(threads)
    x = laid_out(tensor(np.abs(normal(shape)) + 1).to(getattr(torch, dtype)), order, spacing)
    where["shared_axes"] = [axis for axis in axes if axis < len(shape)]
    out, mask = ours.dropout(x, p, **where), reference.keep_mask(shape, p, **where)
    assert_equal(out != 0, mask)
    if not (INTERPRETED and dtype == "bfloat16"):
        assert_equal(out, reference.dropout(array(x), mask, p))


@settings(max_examples=12 if INTERPRETED else 40)
@given(
    problems(least_rank=2),
    st.sampled_from([cases.BIAS_ADD, cases.BIAS_ADD, cases.RMS_NORM, cases.SOFTMAX, cases.ATTENTION]),
)
def test_fused_operations(problem, case):
    shape, p, where, order, threads = problem
    torch.set_num_threads(threads)
    inputs = [laid_out(each, order) if each.dim() > 1 else each for each in case.inputs(shape, "float64")]
    case.check(shape, inputs, min(p, 0.9), **where)


class Fenced:
    """Makes CPU tensors with a protected page on one side, and a band of known bytes on the other."""

    def __init__(self, at_end):
        self.at_end, self.bands = at_end, []

    def __call__(self, like):
        size = like.numel() * like.element_size()
        room = (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        memory = torch.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), dtype=torch.uint8)
        for offset in (0, room + mmap.PAGESIZE):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + offset), mmap.PAGESIZE, 0) == 0
        inside = memory[mmap.PAGESIZE : -mmap.PAGESIZE].fill_(0xA5)
        band, data = inside.split([room - size, size]) if self.at_end else inside.split([size, room - size])[::-1]
        self.bands.append(band)
        return data.view(like.dtype).as_strided(like.shape, like.stride()).copy_(like)

    def check(self):
        assert self.bands
        assert all((band == 0xA5).all() for band in self.bands)


class Banded(Fenced):
    """A GPU has no pages to protect, and Windows has no `mprotect`, so there are bands on both sides."""

    def __call__(self, like):
        memory = torch.full((like.numel() * like.element_size() + 8192,), 0xA5, dtype=torch.uint8, device=DEVICE)
        self.bands += [memory[:4096], memory[-4096:]]
        return memory[4096:-4096].view(like.dtype).as_strided(like.shape, like.stride()).copy_(like)


@pytest.fixture(params=[True, False], ids=["end", "start"])
def fenced(request):
    fence = (Fenced if DEVICE == "cpu" and os.name == "posix" else Banded)(request.param)
    yield fence
    fence.check()


@cases.each(cases.ALL)
@pytest.mark.parametrize(("shape", "dtype"), [((3, 5, 37), "float32"), ((2, 3, 7), "bfloat16")])
def test_operations_stay_inside_their_buffers(case, shape, dtype, fenced, monkeypatch):
    def run_fenced(call, draw, host, *rest, run=plan.run):
        plan.allocate_outputs(call, host)
        given = {name: each for name in call.ROLES if (each := getattr(call, name)) is not None}
        copies = {id(each): fenced(each.detach().contiguous()) for each in given.values()}
        run(dataclasses.replace(call, **{name: copies[id(each)] for name, each in given.items()}), draw, host, *rest)
        for name, each in given.items():
            if call.ROLES[name].is_written:
                each.copy_(copies[id(each)])

    monkeypatch.setattr(plan, "run", run_fenced)
    monkeypatch.setattr(replay, "_recording", lambda *arguments: None)
    dispatch._ROUTES.clear()
    case.check(shape, case.inputs(shape, dtype))
    dispatch._ROUTES.clear()


@pytest.mark.parametrize("shape", [(1, 1), (3, 37), (70, 45)])
def test_masks_stay_inside_their_buffers(shape, fenced):
    mask = reference.keep_mask(shape, 0.3, 1)
    for packed, expected in [(False, mask), (True, np.packbits(mask, bitorder="little"))]:
        out = ours.keep_mask(shape, 0.3, rng=1, packed=packed, out=fenced(tensor(expected * 0).byte()))
        assert_equal(out, expected)
        for x in (tensor(normal(shape)), tensor(normal(shape[::-1])).T):
            assert_equal(ours.apply_mask(fenced(x), out, 0.3, packed=packed), reference.dropout(array(x), mask, 0.3))
    xetla.MaskGen(64, 16, 32, 8)(out := fenced(tensor(mask).byte()), 0.3, 1)
    assert_equal(out, reference.tile_mask(shape, 0.3, (16, 64), (8, 32), 1, 1, 0, 16))
