"""`patch` and `unpatch` between the two runs of a checkpoint."""

import sysconfig
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed._composable import checkpoint as checkpoint_by_hooks
from torch.utils.checkpoint import checkpoint

import maskless.torch as ours
from support import assert_equal, run_python

REFUSAL = "patch or unpatch was called between its two runs"


def nested(model, x):
    return checkpoint(partial(checkpoint, model, use_reentrant=False), x, use_reentrant=True)


def compiled(model, x):
    return checkpoint(torch.compile(model, backend="eager"), x, use_reentrant=True)


def by_hooks(model, x):
    holder = nn.Sequential(model)
    checkpoint_by_hooks(holder)
    return holder(x)


WAYS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpoint, use_reentrant=False),
    "nested": nested,
    "compiled": compiled,
    "by hooks": by_hooks,
}


class Squared(nn.Dropout):
    def forward(self, x):
        return super().forward(x) * x


def forward(way, model):
    x = torch.ones(64, requires_grad=True)
    return x, WAYS[way](model, x)


def assert_backward_is_right(x, out):
    out.sum().backward()
    assert_equal(x.grad, 2 * out)


@pytest.mark.parametrize("way", WAYS)
def test_a_change_between_the_runs_raises_and_the_advice_works(way):
    model = Squared(0.5)
    for change in (ours.patch, ours.unpatch):
        _, out = forward(way, model)
        change(model)
        with pytest.raises(RuntimeError, match=REFUSAL):
            out.sum().backward()
        assert_backward_is_right(*forward(way, model))


@pytest.mark.parametrize("way", ["reentrant", "not reentrant"])
def test_a_call_that_changes_nothing_is_harmless(way):
    ours.patch(model := Squared(0.5))
    x, out = forward(way, model)
    ours.patch(model)
    ours.unpatch(nn.Dropout())
    assert_backward_is_right(x, out)


def test_the_heap_is_searched_only_while_a_checkpoint_exists():
    """It needs a process of its own, since other tests leave checkpoints alive."""
    code = f"""
        import gc, pytest, torch
        from unittest import mock
        from torch.utils.checkpoint import checkpoint
        import maskless.torch as ours

        model, x = torch.nn.Dropout(0.5), torch.ones(4, requires_grad=True)
        ours.patch(model)
        for reentrant in (None, True, False):
            gc.collect()
            out = None if reentrant is None else checkpoint(torch.sin, x, use_reentrant=reentrant)
            with mock.patch.object(gc, "get_referrers", wraps=gc.get_referrers) as search:
                ours.unpatch(model), ours.patch(model)
            print(search.called)
            if out is not None:
                pytest.raises(RuntimeError, out.sum().backward).match({REFUSAL!r})
            del out
    """
    assert run_python(code).split() == [str(bool(sysconfig.get_config_var("Py_GIL_DISABLED"))), "True", "True"]
