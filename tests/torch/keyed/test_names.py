"""A site's name chooses its mask, so these known answers must hold in every release."""

from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper

import maskless.torch as ours
from maskless import Key
from maskless import _reference as reference
from support import assert_equal

SHAPE, KEY = (4, 50), Key(3, 9)
# These follow from docs/mask.md, for each name's first draw and then its second.
STREAMS = {
    "": [1966214655630584574],
    "outer.inner": [15703806857043494732, 1202790068021340785],
    "module.module": [1204692209768282546],
}


class OnOneRank(nn.parallel.DistributedDataParallel):
    """It needs no process group."""

    def __init__(self, module):
        nn.Module.__init__(self)
        self.module = module

    def forward(self, x):
        return self.module(x)


WRAPPERS = {
    "checkpoint": checkpoint_wrapper,
    "reentrant_checkpoint": partial(checkpoint_wrapper, checkpoint_impl=CheckpointImpl.REENTRANT),
    "compile": partial(torch.compile, backend="eager"),
    "ddp": OnOneRank,
    "all_three": lambda module: torch.compile(OnOneRank(checkpoint_wrapper(module)), backend="eager"),
}


def holding(**children):
    return nn.Sequential(OrderedDict(children))


def assert_draws_as(name, model, *calls):
    ours.patch(model)
    leaves = [torch.ones(SHAPE, requires_grad=True) for _ in calls]
    with ours.keyed(model, KEY):
        outputs = [call(x) for call, x in zip(calls, leaves, strict=True)]
    for count, (x, out) in enumerate(zip(leaves, outputs, strict=True)):
        out.sum().backward()
        for each in (out, x.grad):
            assert_equal(each != 0, reference.keep_mask(SHAPE, 0.3, Key(KEY.seed, STREAMS[name][count])))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("wrapped", ["model", "outer", "inner"])
def test_a_wrapper_does_not_count_in_a_name(wrapper, wrapped):
    def wrap(place, module):
        return WRAPPERS[wrapper](module) if place == wrapped else module

    torch.compiler.reset()
    model = wrap("model", holding(outer=wrap("outer", holding(inner=wrap("inner", nn.Dropout(0.3))))))
    assert_draws_as("outer.inner", model, model, model)


def test_the_model_itself_has_an_empty_name():
    model = checkpoint_wrapper(nn.Dropout(0.3))
    assert_draws_as("", model, model)


def test_a_child_that_is_only_named_as_ddps_counts():
    model = holding(module=holding(module=nn.Dropout(0.3)))
    assert_draws_as("module.module", model, model)


def test_a_shared_module_takes_its_first_name():
    """That name is neither the shortest nor the first in the alphabet, and both uses count as its draws."""
    shared = nn.Dropout(0.3)
    model = holding(outer=holding(inner=shared), a=shared, last=holding(one=shared))
    assert_draws_as("outer.inner", model, model.last, model.a)
