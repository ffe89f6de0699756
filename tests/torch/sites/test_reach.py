"""Which calls `patch` reaches, and that its report says so truly."""

import functools
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.functional import dropout as imported_dropout

import maskless.torch as ours
from families import bert, output, who_draws
from support import assert_equal

X = torch.linspace(1, 2, 64).view(1, 2, 4, 8)
GAIN, CALLS = 1.0, 0
partial_dropout = functools.partial(F.dropout, p=0.3)
compiled_dropout = torch.compile(lambda x: F.dropout(x, 0.3), backend="eager")


def helper(x):
    return F.dropout(x, 0.3)


def recursive(x, depth=1):
    return recursive(x, depth - 1) if depth else helper(x)


def counting(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        wrapper.calls += 1
        assert "x" in function.__code__.co_varnames
        return function(*args, **kwargs)

    wrapper.calls = 0
    return wrapper


def with_local_import():
    import torch.nn as local

    return lambda self, x: local.functional.dropout(local.functional.relu(x), 0.3)


class Tools:
    @staticmethod
    def drop(x):
        return F.dropout(x, 0.3)


def module_with(forward, base=nn.Module, **methods):
    return type("Own", (base,), {"forward": forward, **methods})()


REACHED = {
    "functional": lambda self, x: F.dropout(x, 0.3),
    "keywords": lambda self, x: F.dropout(input=x, p=0.3, training=True, inplace=False),
    "full path": lambda self, x: torch.nn.functional.dropout(x, 0.3),
    "through nn": lambda self, x: nn.functional.dropout2d(x, 0.3),
    "imported": lambda self, x: imported_dropout(x, 0.3),
    "native": lambda self, x: torch.dropout(x, 0.3, train=True),
    "native in place": lambda self, x: torch.alpha_dropout_(x.clone(), 0.3, True),
    "attention": lambda self, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3),
    "helper": lambda self, x: recursive(x),
    "partial": lambda self, x: partial_dropout(x),
    "default": lambda self, x, drop=F.dropout: drop(x, 0.3),
    "comprehension": lambda self, x: [F.dropout(each, 0.3) for each in [x]],
    "passed on": lambda self, x: next(map(F.dropout, [x])),
    "static helper": lambda self, x: Tools.drop(x),
    "local import": with_local_import(),
    "decorated": torch.no_grad()(counting(lambda self, x: F.dropout(x, 0.3))),
    "static": staticmethod(lambda x: F.dropout(x, 0.3)),
}


@pytest.mark.parametrize("way", REACHED)
def test_ways_of_calling(way):
    module = module_with(REACHED[way])
    assert who_draws(module, X) == (0, 1)
    report = ours.patch(module)
    assert (list(report.taken), report.left, who_draws(module, X)) == ([""], {}, (1, 0))


@pytest.mark.parametrize("way", [way for way in REACHED if way not in ("decorated", "static")])
def test_ways_of_calling_compile(way):
    torch.compiler.reset()
    graphs, module = [], module_with(REACHED[way])
    ours.patch(module)
    torch.compile(module, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph.code) or graph)(X)
    assert "ops.maskless" in graphs[0]


class Trains(nn.Module):
    def training_step(self, x):
        return F.dropout(x, 0.3)


class AlwaysOn(nn.Dropout):
    def forward(self, x):
        return F.dropout(x, self.p, True)


class Extends(nn.Dropout):
    def forward(self, x):
        return super().forward(x) * 2


class OwnMask(nn.Dropout):
    def forward(self, x):
        return x * torch.empty_like(x).bernoulli_(1 - self.p)


class FooAttention(nn.Module):
    dropout = 0.3

    def forward(self, x):
        return x * torch.empty_like(x).bernoulli_(0.7)


class Holds(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = F.dropout

    def forward(self, x):
        return self.drop(x, 0.3)


class SuperOfOwnType(nn.Dropout):
    def forward(self, x):
        return super(type(self), self).forward(x)


class Meta(type):
    pass


class HasMetaclass(nn.Dropout, metaclass=Meta):
    pass


def with_own_forward():
    module = nn.Dropout(0.3)
    module.forward = lambda x: x * torch.empty_like(x).bernoulli_(0.7)
    return module


def test_other_methods():
    module = Trains()
    assert ours.patch(module).taken == {"": "functional dropout in Trains"}
    assert who_draws(module.training_step, X) == (1, 0)


@pytest.mark.vision
def test_timms_forward_head():
    import timm

    model = timm.models.ResNet(timm.models.resnet.BasicBlock, (1, 1, 1, 1), channels=(8, 8, 8, 8), drop_rate=0.3)
    ours.patch(model)
    assert who_draws(model.forward_head, torch.ones(2, 8, 2, 2)) == (1, 0)


@pytest.mark.parametrize("make", [lambda: AlwaysOn().eval(), Extends])
def test_subclasses_of_dropout(make):
    torch.compiler.reset()
    module = make()
    assert ours.patch(module).taken == {"": f"{type(module).__name__} module"}
    assert who_draws(module, X) == (1, 0)
    torch.manual_seed(0)
    expected = module(X)
    torch.manual_seed(0)
    assert_equal(torch.compile(module, fullgraph=True, backend="eager")(X), expected)


class Processor:
    def __call__(self, x):
        return F.dropout(x, 0.3)


def with_processor():
    module = module_with(lambda self, x: self.processor(x))
    module.processor = Processor()
    return module


def imports_as_it_runs(self, x):
    from torch.nn.functional import dropout

    return dropout(x, 0.3)


LEFT = [
    (with_processor, "attribute processor holds"),
    (lambda: module_with(imports_as_it_runs), "imports torch's dropout"),
    (lambda: module_with(classmethod(lambda cls, x: F.dropout(x, 0.3))), "forward is a classmethod"),
    (OwnMask, "draws with bernoulli_"),
    (FooAttention, "draws with bernoulli_"),
    (Holds, "attribute drop holds"),
    (SuperOfOwnType, "super(type(self), self)"),
    (HasMetaclass, "metaclass Meta"),
    (with_own_forward, "replaced on the module itself"),
    (lambda: torch.fx.symbolic_trace(AlwaysOn()), "traced graph"),
    (lambda: module_with(lambda self, x: compiled_dropout(x)), "compiled function"),
    (lambda: nn.LSTM(8, 8, 2, dropout=0.3), "inside torch's C++ code"),
]


@pytest.mark.parametrize(("make", "reason"), LEFT)
def test_what_stays_torchs_is_reported_so(make, reason):
    module = make()
    report = ours.patch(module)
    assert not report.taken
    assert reason in report.left[""]
    assert who_draws(module, X[0]) == (0, 1)


def test_nothing_is_reported_where_nothing_is_replaced():
    report = ours.patch(nn.Sequential(nn.Linear(2, 2), ours.Dropout(), nn.LSTM(2, 2)))
    assert (report.taken, report.left) == ({}, {})


def test_the_reports_text():
    modules = {"a": nn.Dropout(), "b": nn.LSTM(2, 2, 2, dropout=0.1), "c": nn.MultiheadAttention(2, 1, 0.1)}
    taken, left = str(ours.patch(nn.ModuleDict(modules))).split("Left to torch")
    assert "1 x Dropout module (a)" in taken
    assert "attention dropout in MultiheadAttention (c)" in taken
    assert "LSTM: its dropout is inside torch's C++ code, except in `keyed` (b)" in left


def test_bad_models_are_refused():
    for function in (ours.patch, ours.unpatch):
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
            function([])


@pytest.mark.parametrize("compiled", [False, True])
def test_globals_that_change_later_are_followed(compiled):
    torch.compiler.reset()
    module, this = module_with(lambda self, x: helper(x) * GAIN), sys.modules[__name__]
    ours.patch(module)
    run = torch.compile(module, fullgraph=True, backend="eager") if compiled else module
    assert run(X).any()
    with mock.patch.object(this, "GAIN", 0.0):
        assert not run(X).any()
    with mock.patch.object(this, "helper", lambda x: -x):
        assert_equal(run(X), -X)
    with mock.patch.object(F, "dropout", lambda x, p: 2 * x):
        assert_equal(run(X), 2 * X)
    torch.manual_seed(0)
    expected = ours.dropout(X, 0.3)
    torch.manual_seed(0)
    assert_equal(run(X), expected)


def test_globals_and_closures_are_written_through():
    calls = 0

    def forward(self, x):
        global CALLS
        nonlocal calls
        CALLS, calls = CALLS + 1, calls + 1
        self.kept = F.dropout
        return helper(x)

    module, before = module_with(decorated := counting(forward)), CALLS
    ours.patch(module)
    assert who_draws(module, X) == (1, 0)
    assert (CALLS - before, calls, decorated.calls, module.kept) == (1, 1, 1, F.dropout)


def test_an_attention_function_that_is_registered_later(monkeypatch):
    model, registry = bert().train(), transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    ours.patch(model)
    expected, seen = who_draws(output, model), []

    def own(module, query, key, value, mask, dropout, **options):
        seen.append(module)
        return F.scaled_dot_product_attention(query, key, value, mask, dropout).transpose(1, 2), None

    registry["sdpa"] = own
    try:
        assert (who_draws(output, model), len(seen)) == (expected, 2)
    finally:
        del registry["sdpa"]


def doubled(x):
    return 2 * x


def chooses_and_compares(self, x):
    function = helper if x.dim() else doubled
    return function(x) * 0 if function is helper else x


def compares_a_default(self, x, function=helper):
    return function(x) * 0 if function == helper else x


def is_the_helper(function):
    return function in (helper, recursive)


def lets_a_helper_compare(self, x):
    return helper(x) * 0 if is_the_helper(helper) else x


def compares_torchs(self, x):
    function = F.dropout
    return function(x, 0.3) * 0 if F.dropout is function else x


def looks_up(self, x):
    function = helper
    return function(x) * {helper: 0}.get(function, 1) * {doubled: 1, helper: 0}[function]


class ComparesInAMethod(nn.Module):
    def forward(self, x):
        return self.apply_one(helper, x)

    def apply_one(self, function, x):
        return helper(x) * 0 if function is helper else x


@pytest.mark.parametrize(
    "forward", [chooses_and_compares, compares_a_default, lets_a_helper_compare, compares_torchs, looks_up, None]
)
def test_a_function_that_is_compared_stays_itself(forward):
    module = module_with(forward) if forward else ComparesInAMethod()
    report = ours.patch(module)
    assert not module(X).any()
    assert not module.eval()(X).any()
    assert report.left or who_draws(module, X) == (1, 0)


def test_the_report_claims_no_more_than_it_knows():
    text = str(ours.patch(nn.Linear(2, 2)))
    assert "nothing found" not in text
    assert "Nothing was taken over" in text
    assert "audit" in text


def test_a_model_that_the_kernels_cannot_take_is_reported_so():
    with FakeTensorMode():
        elsewhere = nn.Sequential(nn.Sequential(nn.Dropout()))
        elsewhere.weight = nn.Parameter(torch.empty(2, device="mps"), requires_grad=False)
    for model, reason in (
        (elsewhere, "on mps"),
        (nn.Sequential(nn.Linear(2, 2, dtype=torch.cfloat), nn.Dropout()), "complex"),
    ):
        report = ours.patch(model)
        assert not report.taken
        assert reason in "".join(report.left.values())


def test_the_masks_of_sew_d_are_listed():
    from transformers.models.sew_d.modeling_sew_d import StableDropout

    report = ours.patch(StableDropout(0.3))
    assert (report.taken, "bernoulli_" in report.left[""]) == ({}, True)


@pytest.mark.parametrize("depth", range(1, 9))
def test_the_report_has_every_kind_along_a_chain_of_helpers(depth):
    source = "def helper_0(x): return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)\n"
    source += "".join(f"def helper_{at + 1}(x): return helper_{at}(F.dropout(x))\n" for at in range(depth))
    for _ in range(10):
        scope = {"F": F}
        exec(source + f"def forward(self, x): return helper_{depth}(x)", scope)
        taken = ours.patch(type("Chain", (nn.Module,), {"forward": scope["forward"]})()).taken[""]
        assert "attention" in taken
        assert "dropout" in taken
