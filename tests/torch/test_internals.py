"""Torch's private names: each does what we take it to do, and its absence is safe."""

import ast
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.utils.flop_counter import FlopCounterMode

import maskless
from maskless.torch import _internals
from support import assert_equal, run_python

X = torch.ones(3)


def test_no_other_module_names_torchs_internals():
    def private(name):
        return name.startswith("_") and not name.endswith("__")

    found, members = [], {*dir(X), *dir(nn.Module()), "_C", "_orig_mod"}
    for path in Path(maskless.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{each.name}" for each in node.names]
            elif isinstance(node, ast.Import):
                names = [each.name for each in node.names]
            elif isinstance(node, ast.Attribute):
                is_tensors = node.attr in members and ast.unparse(node.value) != "self"
                names = [f"torch.{node.attr}" if is_tensors else ast.unparse(node)]
            parts = [name.split(".") for name in names]
            found += [path.name for each in parts if each[0] in ("torch", "F", "nn") and any(map(private, each))]
    assert set(found) == {"_internals.py", "_tracing.py"}


def test_each_class_name_means_one_thing():
    """The ported interfaces keep their originals' names."""
    paths = [path for path in Path(maskless.__file__).parent.rglob("*.py") if "compat" not in path.parts]
    nodes = (node for path in paths for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef))
    assert [name for name, count in Counter(node.name.lstrip("_") for node in nodes).items() if count > 1] == []


def test_plain_and_real():
    def verdicts(x):
        return _internals.is_plain((x, None)), _internals.is_real((x, None))

    assert verdicts(X) == verdicts(nn.Parameter(X)) == (True, True)
    assert verdicts(X.to("meta")) == verdicts(X.to_sparse()) == verdicts(torch._neg_view(X)) == (False, False)
    with FlopCounterMode(display=False):
        assert verdicts(X) == (False, True)
    with torch.autograd.forward_ad.dual_level():
        assert (verdicts(X), _internals.in_forward_mode()) == ((False, True), True)
    seen = []
    torch.vmap(lambda x: seen.append(verdicts(X)) or x)(X)
    assert (seen, _internals.in_forward_mode()) == ([(False, False)], False)


def test_versions_and_saved_results():
    x = torch.ones(3, requires_grad=True)
    h = x * 1
    before = _internals.version_of(h)
    h[1:].mul_(2)
    assert _internals.version_of(h) == before + 1
    heads = x.expand(1, 1, 2, 3).clone()
    saved = [x.relu(), x.relu()[1:], F.scaled_dot_product_attention(heads, heads, heads)]
    assert [_internals.is_saved_by_its_producer(each) for each in (*saved, x, h)] == [True, True, True, False, False]


def test_views_and_hooks():
    assert _internals.base_of(X[1:][1:]) is _internals.base_of(X) is X
    module, kinds = nn.Dropout(), ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook")
    for kind in kinds:
        for register in (getattr(module, f"register_{kind}"), getattr(nn.modules.module, f"register_module_{kind}")):
            with register(print):
                assert _internals.has_hooks(module)
            assert not _internals.has_hooks(module)
    module.compile()
    assert _internals.has_hooks(module)
    with torch.autograd.graph.save_on_cpu():
        assert _internals.pack_hook() is not None
    assert _internals.pack_hook() is None


def test_autograd_nodes_are_numbered_in_order():
    first, seen = _internals.next_node_number(), []
    out = X.clone().requires_grad_().sum()
    out.grad_fn.register_prehook(lambda _: seen.append(_internals.running_node_number()))
    out.backward()
    assert (seen, _internals.next_node_number(), _internals.running_node_number()) == ([first], first + 1, None)


def test_the_reported_seed_is_apart_from_the_stream():
    expected = torch.rand(700)
    torch.manual_seed(0)
    _internals.set_reported_seed(2**62 + 5)
    assert torch.initial_seed() == 2**62 + 5
    assert_equal(torch.rand(700), expected)


def test_the_profilers_flag():
    with torch.profiler.profile():
        assert _internals.is_profiling()
    assert not _internals.is_profiling()


def test_dynamos_marks():
    torch.compiler.reset()
    calls, mark = [], _internals.runs_while_tracing

    @mark
    def note():
        calls.append(1)

    compiled = torch.compile(lambda x: note() or x + 1, fullgraph=True, backend="eager")
    compiled(X), compiled(X)
    assert calls == [1]
    assert (_internals.is_compiled_function(compiled), _internals.is_compiled_function(note)) == (True, False)
    module = nn.Dropout()
    assert (_internals.is_compiled_wrapper(torch.compile(module)), _internals.is_compiled_wrapper(module)) == (
        True,
        False,
    )


def test_a_causal_bias():
    assert_equal(_internals.materialise_causal_bias(causal_lower_right(2, 3), X.device), [[1, 1, 0], [1, 1, 1]])
    with pytest.raises(TypeError, match="attn_mask must be a plain tensor"):
        _internals.materialise_causal_bias(object(), X.device)


def test_missing_names_that_we_cannot_do_without():
    code = """
        import sys, torch
        from unittest import mock
        from torch.utils import _python_dispatch

        for owner, name in [
            (torch._C, "_AutoDispatchBelowAutograd"),
            (torch.autograd.forward_ad, "_current_level"),
            (_python_dispatch, "TorchDispatchMode"),
            (_python_dispatch, "_get_current_dispatch_mode_stack"),
        ]:
            with mock.patch.dict(vars(owner)):
                del vars(owner)[name]
                try:
                    import maskless.torch._internals
                except ImportError as error:
                    print(name in str(error) and torch.__version__ in str(error))
    """
    assert run_python(code).split() == ["True"] * 4


def test_missing_names_that_have_a_slower_route():
    code = """
        import torch
        from unittest import mock

        with mock.patch.dict(vars(torch._C)), mock.patch.dict(vars(torch.autograd)):
            del vars(torch._C)["_dispatch_keys"], torch.autograd._profiler_enabled
            import maskless.torch as ours
        module, x = torch.nn.Dropout(0.3), torch.ones(64, requires_grad=True)
        ours.patch(module)
        torch.manual_seed(0)
        out = module(x)
        print(type(out.grad_fn).__name__, out.tolist() == torch.autograd.grad(out.sum(), x)[0].tolist(), out.tolist())
        try:
            ours.install()
        except RuntimeError as error:
            print(error)
    """
    torch.manual_seed(0)
    results, refusal = run_python(code).splitlines()
    assert results == f"RegisteredBackward True {maskless.torch.dropout(torch.ones(64), 0.3).tolist()}"
    assert refusal.startswith("install needs")
