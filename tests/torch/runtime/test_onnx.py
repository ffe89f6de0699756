"""An export to ONNX with dropout on holds standard operators, which drop in ONNX Runtime."""

import contextlib

import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

import families
import maskless.torch as ours


def exported(model, *inputs):
    proto = torch.onnx.export(model, inputs, verbose=False).model_proto
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} == {""}
    return proto


def in_the_runtime(proto):
    return onnxruntime.InferenceSession(proto.SerializeToString())


def draws(session, count, **inputs):
    feed = {name: x.numpy() for name, x in inputs.items()}
    return torch.stack([torch.from_numpy(session.run(None, feed)[0]) for _ in range(count)])


def assert_same_distribution(first, second):
    for moment in (lambda x: x, lambda x: (x - x.mean(0)) ** 2):
        a, b = moment(first.double()), moment(second.double())
        assert ((a - b).mean(0).abs() <= 5.5 * ((a.var(0) + b.var(0)) / len(a)).sqrt() + 1e-5).all()
    assert not first[0].equal(first[1])


class Everything(nn.Module):
    def forward(self, x):
        parts = [ours.dropout(x, 0.3), ours.dropout(x, 0.3), ours.dropout(x, 1.0), ours.alpha_dropout(x, 0.3, True)]
        parts += [ours.dropout1d(x, 0.3), ours.drop_path(x, 0.3, True, False), ours.softmax_dropout(x, 0.3)]
        parts += [ours.bias_act_dropout(x, x[0, 0], "gelu", 0.3), ours.dropout_add_layer_norm(x, x, None, None, 0.3)]
        parts += [ours.scaled_dot_product_attention(x, x, x, dropout_p=0.3, is_causal=True)]
        parts += [ours.drop_branch(torch.sin, x, p=0.3), ours.dropout(x.clone(), 0.3, inplace=True)]
        return torch.stack([*parts, parts[0] * parts[1], parts[4][..., :1] * parts[4]])


class Logits(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = families.bert(initializer_range=0.5)

    def forward(self, tokens):
        return self.inner(tokens).logits[:, :2, :4]


def test_our_functions():
    """ONNX Runtime seeds a weak generator with a counter, so single elements are compared in ONNX's own evaluator."""
    model, x = Everything(), torch.randn(2, 3, 4)
    proto, expected = exported(model, x), torch.stack([model(x) for _ in range(600)])
    assert_same_distribution(draws(ReferenceEvaluator(proto), 600, x=x), expected)
    assert abs((draws(in_the_runtime(proto), 600, x=x)[:, :2] == 0).float().mean() - 0.3) < 0.04


def rates_in(proto):
    values = {each.name: onnx.numpy_helper.to_array(each) for each in proto.graph.initializer}
    return [[values[name].item() for name in node.input[1:]] for node in proto.graph.node if node.op_type == "Dropout"]


@pytest.mark.parametrize("is_patched", [True, False])
def test_a_model_in_training_or_inside_monte_carlo(is_patched):
    model, tokens = Logits(), families.TOKENS[:2]
    with torch.no_grad():
        stock = torch.stack([model(tokens) for _ in range(300)])
    if is_patched:
        ours.patch(model)
    with contextlib.nullcontext() if is_patched else ours.monte_carlo(model.eval()):
        proto = exported(model, tokens)
    assert rates_in(proto) == [[pytest.approx(families.RATE), True]] * 7
    found = draws(in_the_runtime(proto), 300, tokens=tokens)
    assert 0.8 < found.std(0).mean() / stock.std(0).mean() < 1.25
    assert (found.mean(0) - stock.mean(0)).abs().mean() < 0.3 * stock.std(0).mean()


def test_a_key_is_refused():
    model = families.patched(nn.Sequential(nn.Dropout()))
    with pytest.raises(torch.onnx.OnnxExporterError, match="masks of its own"), ours.keyed(model, 0):
        torch.onnx.export(model, (torch.ones(3),), verbose=False)
