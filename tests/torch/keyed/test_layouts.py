"""Real models under `keyed`, with batches that are padded on the left, packed or folded, and `check_keyed`."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import families
import maskless.torch as ours
from families import PADDING, TOKENS, patched
from maskless.torch import check_keyed, keyed
from support import assert_close, assert_equal, assert_share

IDS, LENGTHS, LEFT = [40, 7, 2**40, 3], PADDING.sum(1).tolist(), PADDING.flip(1)
X = torch.linspace(-20, 20, 384).sin().view(4, 12, 8)


def eager_gpt2():
    model = families.gpt2()
    model.set_attn_implementation("eager")
    return model


def logits_and_gradient(model, run, **options):
    """`run` returns the real tokens' logits. Checkpoints recompute after the block."""
    with keyed(model, 1, folded=isinstance(model, transformers.OPTForCausalLM), **options):
        logits = run()
    gradients = torch.autograd.grad(
        logits.sin().sum(), [each for each in model.parameters() if each.requires_grad], allow_unused=True
    )
    return logits, torch.cat([each.flatten() for each in gradients if each is not None])


def each_alone(model):
    runs = (
        partial(lambda tokens: model(input_ids=tokens[None]).logits[0], TOKENS[row, -length:])
        for row, length in enumerate(LENGTHS)
    )
    logits, gradients = zip(
        *(logits_and_gradient(model, run, samples=[n]) for run, n in zip(runs, IDS, strict=True)), strict=True
    )
    return torch.cat(logits), sum(gradients)


@pytest.mark.parametrize(
    "make", [families.bert, families.lora, families.gpt2, eager_gpt2, families.llama, families.opt]
)
@pytest.mark.parametrize("filler", [-1, 0, 1])
def test_left_padding(make, filler):
    model, positions = patched(make().train()), (LEFT.cumsum(1) - 1).masked_fill(LEFT == 0, filler)
    if filler == 1:
        model.gradient_checkpointing_enable()
    inputs = {"input_ids": TOKENS, "attention_mask": LEFT, "position_ids": positions.clamp(0)}
    found = logits_and_gradient(model, lambda: model(**inputs).logits[LEFT == 1], samples=IDS, positions=positions)
    for pair in zip(found, each_alone(model), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("make", [families.gpt2, eager_gpt2, families.llama])
def test_a_packed_batch(make):
    model, ids = patched(make().train()), np.repeat(IDS, LENGTHS)[None]
    inputs = {"input_ids": TOKENS[LEFT == 1][None], "position_ids": (LEFT.cumsum(1) - 1)[LEFT == 1][None]}
    found = logits_and_gradient(model, lambda: model(**inputs, use_cache=False).logits[0], samples=ids)
    for pair in zip(found, each_alone(model), strict=True):
        assert_close(*pair)


def test_an_id_may_change_while_the_positions_go_on():
    model, positions = patched(nn.Sequential(nn.Dropout(0.5))), [list(range(12))]
    first, second, both = (
        keyed(model, 1, ids, positions=positions)(model)(X[:1]) for ids in ([5], [6], [[5] * 7 + [6] * 5])
    )
    assert_equal(both, torch.cat([first[:, :7], second[:, 7:]], 1))


class Folding(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.flat = nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=True), nn.Dropout(0.3)

    def forward(self, x):
        return self.flat(self.layer(x).flatten(0, 1)).view(x.shape)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.heavy)])
def test_compiled_code_follows_tokens_without_compiling_for_each_length(backend):
    torch.compiler.reset()
    model = patched(Folding())
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for number, length in enumerate((12, 11, 10, 9, 6)):
        x, results = X[:, :length].clone().requires_grad_(), []
        for each in (model, compiled):
            stance = torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default")
            with (
                stance,
                keyed(model, number, IDS, positions=torch.arange(length) - torch.arange(4)[:, None], folded=["flat"]),
            ):
                out = each(x)
            results.append(torch.cat([out, *torch.autograd.grad(out.sin().sum(), x)]))
        assert_close(*results)


def multiple_choice():
    return transformers.BertForMultipleChoice(families.bert().config), {"input_ids": TOKENS.view(4, 3, 4)}


def swin():
    return families.swin(), {"pixel_values": torch.randn(4, 3, 16, 16)}


def opt():
    return families.opt(), {"input_ids": TOKENS, "attention_mask": PADDING}


@pytest.mark.parametrize("make", [multiple_choice, swin, opt])
def test_folded_models(make):
    model, inputs = make()
    ours.patch(model.train(), skip=True)
    assert check_keyed(model, kwargs=inputs).cause == "a folded axis"
    with keyed(model, 1, IDS, folded=True):
        together = model(**inputs).logits
    with keyed(model, 1, IDS[3:], folded=True):
        assert_close(model(**{name: each[3:] for name, each in inputs.items()}).logits, together[3:])
    assert check_keyed(model, kwargs=inputs, folded=True)


def generated(model, prompts, ids, beams, key=1, has_positions=True, **options):
    """Gives the logits of each step for the last prompt."""
    side = "right" if model.config.is_encoder_decoder else "left"
    tokens = nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side=side)
    options |= {"num_beams": beams, "min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0}
    options |= {"decoder_start_token_id": 0, "return_dict_in_generate": True, "output_logits": True}
    positions = tokens.sign().cumsum(1) - 1 if has_positions else None
    with ours.monte_carlo(model), keyed(model, key, ids, positions=positions, folded=True):
        return torch.stack(model.generate(tokens, attention_mask=tokens.sign(), **options).logits)[:, -beams:]


def assert_generates_as_alone(model, lengths, beams, **options):
    prompts = [torch.randint(1, 50, (length,)) for length in lengths]
    together = generated(model, prompts, IDS[:2], beams, **options)
    assert_close(together, generated(model, prompts[1:], IDS[1:2], beams, **options))
    assert not together.allclose(generated(model, prompts, IDS[:2], beams, key=2, **options))


def mistral():
    settings = families.llama().config.to_dict() | {"sliding_window": 8}
    return transformers.MistralForCausalLM(transformers.MistralConfig(**settings))


def without_attention_dropout(make):
    model = make()
    for module in model.modules():
        if hasattr(module, "attn_dropout"):
            module.attn_dropout.p = 0
        elif type(module).__name__ == "OPTAttention":
            module.dropout = 0
    return model


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    ("make", "lengths"),
    [
        (families.gpt2, (12, 12)),
        (families.t5, (12, 5)),
        (partial(without_attention_dropout, families.gpt2), (12, 5)),
    ],
)
def test_generation(make, lengths, beams):
    assert_generates_as_alone(make(), lengths, beams)


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_without_positions(beams):
    model, prompts = families.gpt2(), [torch.randint(1, 50, (length,)) for length in (12, 12, 5)]
    run = partial(generated, model, ids=IDS[:2], beams=beams, has_positions=False)
    assert_close(run(prompts[:2]), run(prompts[:2], has_positions=True))
    padded = run(prompts[1:])
    assert_close(padded, run(prompts[::2]))
    assert not padded.allclose(run(prompts[1:], key=2))


@pytest.mark.parametrize(
    ("make", "length", "beams", "options"),
    [
        (families.gpt2, 12, 1, {}),
        (eager_gpt2, 12, 3, {}),
        (families.gpt2, 12, 1, {"cache_implementation": "static"}),
        (families.llama, 12, 1, {}),
        (mistral, 12, 1, {}),
        (partial(without_attention_dropout, families.gpt2), 12, 1, {"use_cache": False}),
        (partial(without_attention_dropout, families.gpt2), 16, 1, {}),  # This is the model's width.
        (partial(without_attention_dropout, families.opt), 12, 3, {}),
    ],
)
def test_generation_that_would_depend_on_the_padding_raises(make, length, beams, options):
    with pytest.raises(ValueError, match="Generate from prompts of one length without padding"):
        assert_generates_as_alone(make(), (length, 5), beams, **options)
    assert_generates_as_alone(make(), (length, length), beams, **options)


def test_a_module_may_drop_left_padded_tokens_in_two_layouts():
    drop, x = patched(nn.Dropout(0.3)), torch.ones(1, 3, 7, 4)

    def run(x, padding):
        with keyed(drop, 1, [5], positions=torch.arange(x.shape[2])[None] - padding):
            return drop(drop(x).transpose(1, 2))[:, padding:]

    assert_equal(run(x, 2), run(x[:, :, 2:], 0))


class LikeConformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.3)
        self.conv_module = nn.Sequential(nn.Conv1d(8, 8, 1), nn.Dropout(0.3))

    def forward(self, x):
        return self.conv_module(self.layer(x.transpose(0, 1)).permute(1, 2, 0))


def test_sites_with_different_batch_axes():
    model, x = patched(LikeConformer()), X[:, :4]  # With as many tokens as samples, either axis would fit.
    assert check_keyed(model, x, batch_axis={"*": 1, "conv_module.*": 0})
    report = check_keyed(model, x, batch_axis={"*": 1})
    assert (report.module, report.cause) == ("conv_module.1", "a folded axis")


RECURRENT = [partial(nn.LSTM, proj_size=3), partial(nn.LSTM, bidirectional=True, batch_first=True)]
RECURRENT += [partial(nn.GRU, bias=False), partial(nn.RNN, nonlinearity="relu", bidirectional=True)]


def flat(result):
    out, state = result
    out = out if isinstance(out, torch.Tensor) else pad_packed_sequence(out)[0]
    return torch.cat([each.flatten() for each in (out, *([state] if isinstance(state, torch.Tensor) else state))])


@pytest.mark.parametrize("make", RECURRENT)
def test_a_recurrent_layer_computes_what_torchs_does(make):
    stock = make(8, 6, 3, dropout=1e-12)
    layer, x = patched(copy.deepcopy(stock)), X if stock.batch_first else X.transpose(0, 1)
    packed = pack_padded_sequence(X, LENGTHS, batch_first=True, enforce_sorted=False)
    for given, ids in ((x, IDS), (packed, IDS), (X[0], IDS[:1])):
        for state in (None, copy.deepcopy(stock).requires_grad_(False)(given)[1]):
            with keyed(layer, 1, ids):
                found = flat(layer(given, state))
            assert_close(found, expected := flat(stock(given, state)))
            assert_close(
                *(
                    torch.autograd.grad(out.sin().sum(), each.weight_hh_l0)[0]
                    for out, each in ((found, layer), (expected, stock))
                )
            )


@pytest.mark.parametrize("make", RECURRENT)
def test_a_recurrent_layer_follows_the_sample(make):
    stock = make(8, 6, 3, dropout=0.4)
    layer = pickle.loads(pickle.dumps(patched(copy.deepcopy(stock))))
    with keyed(layer, 1, IDS, batch_axis=1):
        out = layer(pack_padded_sequence(X, LENGTHS, batch_first=True, enforce_sorted=False))[0]
    for row, own in enumerate(pad_packed_sequence(out, batch_first=True)[0]):
        for key, is_same in ((1, True), (2, False)):
            with keyed(layer, key, IDS[row : row + 1]):
                assert layer(X[row, : LENGTHS[row]])[0].allclose(own[: LENGTHS[row]], atol=1e-5) == is_same
    outside = [(torch.manual_seed(0), flat(each(X)))[1] for each in (layer, stock)]
    assert_equal(*outside)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recurrent_layer_drops_at_its_rate_and_is_recomputed(reentrant):
    layer, x = patched(nn.RNN(64, 64, 2, "relu", False, True, 0.25)), torch.ones(4, 12, 64, requires_grad=True)
    for inputs, hidden in layer.all_weights:
        nn.init.eye_(inputs), nn.init.zeros_(hidden)
    with keyed(layer, 1, IDS):
        out = checkpoint(lambda x: layer(x)[0], x, use_reentrant=reentrant)
    out.sum().backward()
    assert_share(out == 0, 0.25)
    assert_close(out.max(), 1 / 0.75)
    assert_close(x.grad, out)


STEPS = np.arange(12)[None].repeat(4, 0)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"samples": None, "positions": STEPS}, ValueError, "positions needs the ids"),
        ({"positions": STEPS[:3]}, ValueError, r"a row for each of samples.*\(3, 12\)"),
        ({"positions": STEPS[0]}, ValueError, r"\(batch, tokens\), got \(12,\)"),
        ({"positions": STEPS[:, :11]}, ValueError, r"a column for each token.*\(4, 12, 8\).*\(4, 11\)"),
        ({"positions": STEPS * 1.0}, TypeError, "positions must have an integer dtype"),
        ({"positions": [[0], [0, 1]]}, ValueError, "rows of one length"),
        ({"positions": STEPS % 6}, ValueError, "an id for each token"),
        ({"positions": STEPS + 2**21}, ValueError, "allows 2097152 places"),
        ({"positions": np.where(STEPS < 5, STEPS, STEPS - 1)}, ValueError, "self_attn.*padding between"),
        ({"samples": STEPS[..., None]}, ValueError, r"samples must have the shape \(batch, tokens\)"),
        ({"samples": -STEPS}, ValueError, "each entry of samples"),
        ({"samples": STEPS[:, :11]}, ValueError, "a row holds several samples"),
        ({"samples": STEPS, "positions": STEPS[:, :11]}, ValueError, "a row for each of samples"),
        ({"samples": [1, 2, 3], "folded": True}, ValueError, "there are 3"),
        ({"samples": [1, 2]}, ValueError, "pass folded=True"),
        ({"folded": "linear1"}, TypeError, "folded must be a sequence"),
        ({"folded": ["nothing"]}, ValueError, "each entry of folded must name a module"),
        ({"batch_axis": {"dropout1": -1}}, ValueError, r"batch_axis\['dropout1'\]"),
    ],
)
def test_errors(options, error, text):
    model = patched(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    with pytest.raises(error, match=text), keyed(model, 1, **{"samples": IDS} | options):
        model(X)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.filterwarnings("ignore::maskless.torch.MasklessWarning")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.BatchNorm1d(12), "a batch norm"),
        (lambda: Calls(lambda x: x + torch.randn_like(x)), "noise"),
        (lambda: Calls(lambda x: x - x.mean(0)), "mixed samples"),
        (lambda: Calls(lambda x: x.cumsum(0)), "mixed samples"),
        (lambda: nn.BatchNorm1d(12).eval(), None),
    ],
)
def test_check_keyed_names_the_first_module_and_the_cause(make, cause):
    model = patched(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), make(), nn.Dropout(0.3), nn.Linear(8, 8)))
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = check_keyed(model, (X,))
    assert (bool(report), report.module, report.cause) == (not cause, cause and "2", cause)
    assert (cause or "is the same") in str(report)
    assert_equal(torch.get_rng_state(), state)
    assert all(each.equal(weights[name]) for name, each in model.state_dict().items())


def test_check_keyed_finds_padding():
    model, inputs = patched(families.llama().train()), {"input_ids": TOKENS, "attention_mask": LEFT}
    report = check_keyed(model, kwargs=inputs)
    assert (report.module, report.cause) == ("model.layers.0.self_attn.o_proj", "padding")
    assert check_keyed(model, kwargs=inputs, positions=LEFT.cumsum(1) - 1)
    assert "Nothing was dropped" in str(check_keyed(model.eval(), kwargs=inputs))
    packed = {"input_ids": TOKENS[:1], "position_ids": torch.arange(12)[None] % 6, "use_cache": False}
    assert check_keyed(model.train(), kwargs=packed, samples=STEPS[:1] // 6)
    assert check_keyed(model, kwargs={"input_ids": TOKENS[:1]}, samples=STEPS[:1] // 6).cause == "padding"


def test_check_keyed_refuses_bad_input():
    model = patched(nn.Dropout())
    for arguments, error, text in (
        ({"args": X[:1]}, ValueError, "two or more samples"),
        ({}, ValueError, "must hold a tensor"),
        ({"args": 3}, TypeError, "args must be"),
        ({"args": X, "fold": True}, TypeError, "got fold"),
    ):
        with pytest.raises(error, match=text):
            check_keyed(model, **arguments)
