"""A caller may step a key tensor, or refill a tensor of ids, before backward runs."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import cases
import maskless.torch as ours
from maskless import Key
from support import DEVICE, assert_close, tensor

SHAPE, IDS = (6, 5, 12), [40, 7, 2**40, 3, 0, 11]


def of_one_input(name, call):
    return cases.Case(name, lambda shape: [shape], call, None, None)


def in_place(x, p, training, **where):
    return ours.dropout(x.clone(), p, training, inplace=True, **where)


FAMILY = (ours.dropout1d, ours.alpha_dropout, ours.feature_alpha_dropout, ours.drop_path)
OPERATIONS = [*cases.ALL, of_one_input("in_place", in_place), *(of_one_input(each.__name__, each) for each in FAMILY)]
OPERATIONS += [
    of_one_input("dropout2d", lambda x, *rest, **where: ours.dropout2d(x[..., None], *rest, **where)),
    of_one_input("dropout3d", lambda x, *rest, **where: ours.dropout3d(x[..., None, None], *rest, **where)),
]


def eagerly(loss, inputs):
    return torch.autograd.grad(loss(*inputs), inputs)


def under_a_dispatch_mode(loss, inputs):
    with FlopCounterMode(display=False):
        total = loss(*inputs)
    return torch.autograd.grad(total, inputs)


def under_func_grad(loss, inputs):
    return torch.func.grad(loss, tuple(range(len(inputs))))(*inputs)


def under_vmap(loss, inputs):
    total = torch.vmap(loss, randomness="same")(*(each[None] for each in inputs))
    return torch.autograd.grad(total.sum(), inputs)


def weighted_sum(out):
    return (out * torch.arange(out.numel(), device=DEVICE).sin().view(out.shape)).sum()


@cases.each(OPERATIONS)
@pytest.mark.parametrize("differentiate", [eagerly, under_a_dispatch_mode, under_func_grad, under_vmap])
@pytest.mark.parametrize("samples", [None, IDS], ids=["by_place", "by_sample"])
def test_an_edit_before_backward_changes_no_gradient(case, differentiate, samples):
    def unedited(*inputs):
        return weighted_sum(case.call(*inputs, 0.3, True, rng=Key(3, 4), samples=samples))

    def edited(*inputs):
        key, ids = torch.tensor([3, 4], device=DEVICE), samples and torch.tensor(samples)
        out = case.call(*inputs, 0.3, True, rng=key, samples=ids)
        key += 1
        if samples:
            ids += 1
        return weighted_sum(out)

    inputs = case.inputs(SHAPE)
    for actual, expected in zip(differentiate(edited, inputs), eagerly(unedited, inputs), strict=True):
        assert_close(actual, expected)


@cases.each(OPERATIONS)
def test_an_edit_between_func_vjp_and_its_pullback_changes_no_gradient(case):
    key, inputs = tensor([3, 4]), case.inputs(SHAPE)
    total, pull_back = torch.func.vjp(lambda *inputs: weighted_sum(case.call(*inputs, 0.3, True, rng=key)), *inputs)
    key += 1
    unedited = torch.autograd.grad(weighted_sum(case.call(*inputs, 0.3, True, rng=Key(3, 4))), inputs)
    for actual, expected in zip(pull_back(torch.ones_like(total)), unedited, strict=True):
        assert_close(actual, expected)
