"""`keyed` looks at what a pass really draws: a mask of torch's is an error, and other draws give one warning."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

import families
import maskless.torch as ours
from families import output, patched
from maskless.torch import MasklessWarning, keyed
from own_masks import HIDDEN_MASKS, MASKS, NOISE, module_with
from support import assert_equal

X = torch.linspace(1, 2, 384).view(4, 12, 8)
REFUSED = r"keyed cannot choose the mask of the dropout in 1\b.*left to torch"


def around(module):
    return patched(nn.Sequential(nn.Dropout(0.1), module))


def run(model, key=1, x=X):
    with keyed(model, key, range(len(x))):
        return model(x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("way", [*MASKS, *HIDDEN_MASKS])
def test_a_mask_of_torchs_is_refused_each_time(way, mode):
    model = around((MASKS | HIDDEN_MASKS)[way]())
    for _ in range(2):
        with pytest.raises(RuntimeError, match=REFUSED), mode():
            run(model)
    assert _get_current_dispatch_mode() is None


@pytest.mark.parametrize("way", [*MASKS, *NOISE])
def test_the_report_lists_what_the_audit_finds(way):
    model = nn.Sequential(nn.Dropout(0.1), (MASKS | NOISE)[way]())
    report = ours.patch(model)
    assert (list(report.taken), list(report.left)) == (["0"], ["1"])
    assert way == "another thread" or ours.audit(model, lambda: model(X)).sites[-1].drawn_by == "torch"


def test_our_own_dropout_outside_the_models_children_is_refused():
    for make in (lambda: ours.Dropout(0.3), lambda: patched(nn.Dropout(0.3))):
        with pytest.raises(RuntimeError, match=REFUSED):
            run(around(module_with(lambda self, x: self.drops[0](x), drops=[make()])))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.heavy)])
def test_a_mask_of_torchs_in_compiled_code_is_refused(backend):
    torch.compiler.reset()
    model = torch.compile(around(MASKS["a held function"]()), backend=backend, fullgraph=True)
    with pytest.raises(RuntimeError, match=REFUSED):
        run(model)


@pytest.mark.parametrize("way", NOISE)
def test_other_draws_give_one_warning(way):
    model = around(NOISE[way]())
    with pytest.warns(MasklessWarning, match=r"(1 \(Own\) draws|another thread).*another result") as said:
        run(model), run(model), run(model.eval())
    assert len(said) == 1


class DrawsWhenTold(nn.Module):
    name = ""

    def forward(self, x):
        return getattr(F, self.name)(x) if self.name else x


def test_a_mask_that_only_a_later_pass_draws():
    model = around(DrawsWhenTold())
    assert_equal(run(model), run(model))
    model[1].name = "dropout"
    with pytest.warns(MasklessWarning, match="next block is watched"):
        run(model)
    with pytest.raises(RuntimeError, match=REFUSED):
        run(model)


def test_a_mask_that_the_code_shows_is_refused_in_the_first_pass_that_draws_it():
    model = around(module_with(lambda self, x: nn.Dropout(0.3)(x) if len(x) == 3 else x))
    assert_equal(run(model), run(model))
    with pytest.raises(RuntimeError, match=REFUSED):
        run(model, x=X[:3])


@pytest.mark.parametrize("make", [families.bert, families.bart])
def test_an_ordinary_model_is_watched_once_and_hears_nothing(make):
    model, is_watched = patched(make().train()), []
    for _ in range(3):
        with keyed(model, 1):
            is_watched.append(_get_current_dispatch_mode() is not None)
            output(model).sum().backward()
    assert is_watched == [True, False, False]


class DropsLayers(nn.Module):
    def forward(self, x):
        return x if torch.rand([]) < 0.5 or torch.bernoulli(torch.tensor(0.5)) else x * 1


def test_layer_drop_and_draws_outside_the_model_are_no_news():
    model, teacher = around(DropsLayers()), patched(nn.Dropout(0.3))
    for _ in range(3):
        with keyed(model, 1):
            model(teacher(F.dropout(torch.randn_like(X))))
    model = around(nn.Identity())
    for disturb in (lambda: None, lambda: torch.manual_seed(3), lambda: teacher(X), lambda: None):
        with keyed(model, 1):
            disturb()
            model(X)


def test_the_advice_is_what_helps():
    def advice(model):
        with pytest.raises(RuntimeError, match=REFUSED) as error:
            run(model)
        return str(error.value)

    unpatched = nn.Sequential(nn.Identity(), nn.Dropout(0.3))
    assert "Call patch(model) first" in advice(unpatched)
    recurrent, by_hand = nn.GRU(8, 8, 2, dropout=0.5, batch_first=True), advice(around(MASKS["a helper"]()))
    assert "Call patch(model) first" in advice(nn.Sequential(nn.Identity(), recurrent))
    assert "patch(model) first" not in by_hand
    assert "call F.dropout" in by_hand
    assert "maskless.torch.keep_mask" in by_hand
    for cured in (
        patched(unpatched),
        around(recurrent),
        around(module_with(lambda self, x: x * ours.keep_mask(x.shape, 0.3))),
    ):
        first, again, other = (run(cured, key)[0] for key in (1, 1, 2))
        assert_equal(first, again)
        assert not first.equal(other)


def test_watching_keeps_no_model_alive():
    model = around(nn.Linear(8, 8))
    run(model), run(model)
    weight = weakref.ref(model[1].weight)
    gc.collect()
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("source", [np.random.rand, lambda count: [random.random() for _ in range(count)]])
def test_draws_of_numpy_and_python_give_one_warning_unless_single(source):
    def make(count):
        return around(module_with(lambda self, x: x * torch.tensor(source(count)).sum()))

    run(make(1))
    with pytest.warns(MasklessWarning, match=r"1 \(Own\) draws random numbers with NumPy"):
        run(make(5))
