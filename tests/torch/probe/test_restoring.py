"""Sampling leaves the model and its arguments as they were, whatever happens."""

import copy
import itertools
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import families
import maskless.torch as ours
from drawing import Body, X, assert_same, loop, sample
from families import TOKENS, who_draws
from support import assert_close, assert_equal


def state_of(model):
    own = [(id(type(each)), sorted(vars(each)), each.training, repr(each)) for each in model.modules()]
    return own, {name: values.tolist() for name, values in model.state_dict().items()}


@pytest.mark.parametrize("rates", [(None, None), (0.2, 0.6)])
def test_threads_that_sample_one_model(rates):
    model = Body().eval()
    before, expected = state_of(model), [sample(model, X, rate=rate) for rate in rates]
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda rate: [sample(model, X, rate=rate) for _ in range(40)], rates)
        for calls, right in zip(found, expected, strict=True):
            assert_same(torch.stack(calls), right.expand(40, *right.shape))
    assert state_of(model) == before


def test_blocks_that_overlap():
    model, entered, left = Body().eval(), threading.Event(), threading.Event()
    before = state_of(model)

    def outlast():
        with ours.monte_carlo(model):
            entered.set()
            assert left.wait(60)
            return who_draws(model, X), sample(model, X)

    with ThreadPoolExecutor(1) as pool:
        with ours.monte_carlo(model):
            other = pool.submit(outlast)
            assert entered.wait(60)
        left.set()
        assert other.result()[0] == (1, 0)
        assert_same(other.result()[1], sample(model, X))
        with ours.monte_carlo(model, rate=0.2), pytest.raises(ValueError, match="other thread"):
            pool.submit(sample, model, X).result()
    assert state_of(model) == before
    assert [who_draws(model.train(mode), X) for mode in (True, False)] == [(0, 1), (0, 0)]


@pytest.mark.parametrize("is_held", [False, True])
def test_a_cache_of_keys_and_values(is_held):
    model = families.llama().eval()
    cache, expected = model(TOKENS[:, :7]).past_key_values, model(TOKENS[:, :8]).logits[:, 7:].detach()
    holder = nn.Module()
    holder.model, holder.cache = model, cache
    holder.forward = lambda tokens: model(tokens, past_key_values=holder.cache)
    sampled, kwargs = (holder, {}) if is_held else (model, {"past_key_values": cache})
    for _ in range(2):
        assert_same(sample(sampled, TOKENS[:, 7:8], kwargs, rate=1e-9), expected.expand(5, *expected.shape))
    assert cache.get_seq_length() == 7


class Observes(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("largest", torch.zeros(width))
        self.step, self.seen = nn.Parameter(torch.ones(())), []

    def forward(self, x):
        self.largest.data.add_(x.abs().max())
        self.step.data = self.step * 2
        self.seen.append(len(x))
        return x * self.largest[0] * self.step


def fake_quantiser():
    from torch.ao import quantization

    observer = quantization.MovingAveragePerChannelMinMaxObserver
    return quantization.FakeQuantize(observer, ch_axis=1)


def embedding():
    module = nn.Embedding(4, 8, max_norm=0.5)
    module.register_forward_pre_hook(lambda _, args: args[0].long() % 4)
    return module


@pytest.mark.parametrize("make", [lambda: Observes(1), lambda: Observes(1 << 17), embedding, fake_quantiser])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_draw_finds_the_model_as_it_was(make, mode):
    model = nn.Sequential(nn.Dropout(0.3), make())
    before, twins = state_of(model), [copy.deepcopy(model) for _ in range(2)]
    with mode():
        found = sample(model, X)
        assert_same(sample(model, X), found)
    assert (state_of(model), getattr(model[1], "seen", [])) == (before, [])
    assert_same(found[0], loop(twins[0], lambda: twins[0](X), 1)[0])
    ours.patch(model)
    ours.check_keyed(model, X)
    assert state_of(model)[1] == before[1]


def test_a_lazy_module_is_still_built():
    model = nn.Sequential(nn.Dropout(0.3), nn.LazyLinear(3))
    assert_same(sample(model, X), loop(model, lambda: model(X)))


def test_a_configuration_is_saved_with_its_own_rates(tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.FalconModel(transformers.FalconConfig(**sizes))
    with ours.monte_carlo(model, rate=0.5):
        assert who_draws(model, TOKENS)[0]
        model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert (saved["hidden_dropout"], saved["attention_dropout"]) == (0, 0)


def interrupted(call, moment, name=None):
    """Raises as a Ctrl-C would, at the start of a function. Tells whether the call lasted that long."""
    calls = itertools.count()

    def interrupt(frame, event, _):
        # In a finaliser Python would print the error and go on, and the progress bar would keep its own lock.
        is_spared = frame.f_code.co_filename.endswith("weakref.py") or "tqdm" in frame.f_code.co_filename
        if event == "call" and not is_spared and name in (None, frame.f_code.co_name) and next(calls) == moment:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(calls) > moment


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("way", ["sample_outputs", "monte_carlo"])
def test_ctrl_c_at_any_moment(way):
    model = Body()
    model.head.eval()
    sampling = ours.monte_carlo(model, rate=0.3)(lambda: model(X))
    call = sampling if way == "monte_carlo" else lambda: sample(model, X, rate=0.3, progress=False)
    before, expected = state_of(model), sample(model, X)
    call()
    for moment in itertools.count(0, 5 if way == "monte_carlo" else 19):
        if not interrupted(call, moment):
            break
        assert (state_of(model), torch.is_grad_enabled(), torch.initial_seed()) == (before, True, 0), moment
    assert moment > 500
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(sample, model, X).result(), expected)
    assert_equal(ours.dropout(X, 0.5, rng=1) != 0, ours.keep_mask(X.shape, 0.5, rng=1))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_as_any_context_ends():
    model = Body()
    before, expected = state_of(model), sample(model, X)
    moments = itertools.takewhile(lambda each: interrupted(lambda: sample(model, X), each, "__exit__"), range(999))
    assert 5 < len(list(moments)) < 999
    assert state_of(model) == before
    assert_same(sample(model, X), expected)


def test_a_model_that_cannot_be_mapped_is_sampled_while_a_ctrl_c_is_handled():
    class ReadsAValue(nn.Dropout):
        def forward(self, x):
            return (y := super().forward(x)) + y[0, 0].item()

    expected = sample(model := ReadsAValue(0.3), X)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert_same(sample(model, X), expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_backward_through_a_checkpoint_after_the_block(use_reentrant):
    model, x = Body().eval(), X.clone().requires_grad_()
    gradients = []
    with ours.monte_carlo(model):
        for call in (model, lambda x: checkpoint(model, x, use_reentrant=use_reentrant)):
            torch.manual_seed(0)
            call(x).sum().backward()
            gradients.append(x.grad)
            x.grad = None
        plain, late = model(x), call(x)
    assert_close(*gradients)
    plain.sum().backward()
    with pytest.raises(RuntimeError, match="Run backward inside the block"):
        late.sum().backward()


def test_a_write_that_only_a_probes_larger_batch_makes_is_undone():
    class WritesInBatches(nn.Dropout):
        def __init__(self):
            super().__init__(0.3)
            self.weight = nn.Parameter(torch.zeros(8))

        def forward(self, x):
            if len(x) > 1:
                self.weight.data.add_(1)
            return super().forward(x) + self.weight

    ours.sample_outputs(model := WritesInBatches(), torch.ones(1, 8), draws=4)
    assert not model.weight.any()
