"""No finding outlives its evidence."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import editing
import maskless.torch as ours
from drawing import X, assert_same, loop, sample
from support import ROOT, assert_close, assert_share, run_python

SEEDS = range(6)


def test_an_edited_model_gives_what_a_fresh_copy_gives_in_a_new_process(tmp_path):
    code = f"import sys, torch, editing; torch.save([editing.of_fresh_copies(seed) for seed in {SEEDS}], sys.argv[1])"
    run_python(f"import sys; sys.path.insert(0, sys.argv[2]); {code}", tmp_path / "fresh", ROOT / "tests" / "helpers")
    for seed, expected in zip(SEEDS, torch.load(tmp_path / "fresh"), strict=True):
        assert_close(editing.after_each_edit(seed), expected)


def more(self, x):
    return F.dropout(self.drop(x), 0.5, self.training)


def helper(x, is_on):
    return x


def dropping_helper(x, is_on):
    return F.dropout(x, 0.5, is_on)


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("change", ["forward", "an inherited forward", "a helper"])
def test_code_that_is_replaced_after_monte_carlo_has_seen_it(change, is_patched, monkeypatch):
    class Base(nn.Module):
        def forward(self, x):
            return helper(self.drop(x), self.training)

    class Model(Base):
        pass

    def dropped():
        with ours.monte_carlo(model):
            return model(torch.ones(10_000)) == 0

    model = Model()
    model.drop = nn.Dropout(0.1)
    if is_patched:
        ours.patch(model)
    assert_share(dropped(), 0.1)
    if change == "a helper":
        monkeypatch.setitem(globals(), "helper", dropping_helper)
    else:
        (Base if change == "forward" else Model).forward = more
    assert_share(dropped(), 0.55)


class Picky(nn.Module):
    """Puts its tokens first. With 2 of them it takes only a batch of 4, and with 8 it has another site."""

    def __init__(self):
        super().__init__()
        self.drop, self.extra = nn.Dropout(0.5), nn.Dropout(0.3)

    def forward(self, x):
        if x.shape[1] == 2:
            return self.extra(x.view(4, 8))
        h = self.drop(x.transpose(0, 1))
        return (self.extra(h) if len(h) == 8 else h).transpose(0, 1)


def test_a_probe_that_failed_or_missed_a_site_is_made_again():
    model = Picky()
    sample(model, X.view(4, 2, 4))
    for x in (X.view(4, 4, 2), X.view(4, 8, 1).repeat(1, 1, 2)):
        assert_same(sample(model, x), loop(model, lambda x=x: model(x), batch_axis=1))
