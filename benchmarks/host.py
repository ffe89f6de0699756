"""The host's time: tensors so small that Python is all there is. An eager step on a GPU often waits for it."""

import copy
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import maskless.torch as ml
from measuring import OURS, P, Row, leaves, races, row

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "pad_token_id": 0}
WIDE = {"intermediate_size": 32}
TOKENS, IDS = torch.tensor([[3, 4, 5, 6]]), torch.tensor([7])


def tiny(kind: str, family: str, **options: object) -> nn.Module:
    config = transformers.AutoConfig.for_model(family, **SIZES | options)
    return getattr(transformers, f"AutoModel{kind}").from_config(config)


def llama_with_lora() -> nn.Module:
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=P, target_modules="all-linear")
    return peft.get_peft_model(tiny("ForCausalLM", "llama", num_key_value_heads=2, **WIDE), config)


MODELS = {
    "BERT": partial(tiny, "", "bert", **WIDE),
    "GPT-2": partial(tiny, "ForCausalLM", "gpt2"),
    "T5": partial(tiny, "ForSeq2SeqLM", "t5", d_kv=8, d_ff=32, num_decoder_layers=4, decoder_start_token_id=0),
    "Llama with LoRA on all linear layers": llama_with_lora,
    "DistilBERT": partial(tiny, "", "distilbert", hidden_dim=32),
    "MPNet": partial(tiny, "", "mpnet", **WIDE),
}


def calls() -> Iterator[Row]:
    (x, residual, weight, bias), (larger,) = leaves(torch.float32, *[64] * 4), leaves(torch.float32, 4096)
    cases = {
        "`dropout` of 64 elements": (partial(F.dropout, x, P), partial(ml.dropout, x, P)),
        "the same with a key": (partial(F.dropout, x, P), partial(ml.dropout, x, P, rng=3)),
        "`dropout` of 4096 elements": (partial(F.dropout, larger, P), partial(ml.dropout, larger, P)),
        "`dropout_add_layer_norm` of 64 elements": (
            lambda: F.layer_norm(F.dropout(x, P) + residual, (64,), weight, bias),
            lambda: ml.dropout_add_layer_norm(x, residual, weight, bias, P),
        ),
    }
    for case, (stock, ours) in cases.items():
        yield row("calls", case, *races({"torch": stock, OURS: ours}, 1, calls=100))


def _race_on_the_stub() -> list[Row]:
    from maskless._gpu.runtime import launch
    from stub_driver import StubDriver

    os.environ["MASKLESS_BACKEND"], launch.backend_for = "triton", lambda device: "cuda"
    with tempfile.TemporaryDirectory() as folder:
        driver, (x,) = StubDriver(folder), leaves(torch.float32, 64)
        contenders = {"torch": partial(F.dropout, x, P), OURS: partial(ml.dropout, x, P)}
        return races(contenders, 1, calls=100, wait=driver.take_launches)


def triton_calls() -> Iterator[Row]:
    """The stub stays loaded, so it gets a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        times = pool.submit(_race_on_the_stub).result()
    yield row("calls", "the host's share of a Triton `dropout` of 64 elements, on a stub of the CUDA driver", *times)


def patched_copy(stock: nn.Module) -> nn.Module:
    ml.patch(patched := copy.deepcopy(stock))
    return patched


def output_of(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    if x.is_floating_point():
        return model(x)
    return model(x, **{"decoder_input_ids": x} if model.config.is_encoder_decoder else {})[0]


def step(model: nn.Module, x: torch.Tensor = TOKENS, is_keyed: bool = False) -> None:
    with ml.keyed(model, 1, IDS) if is_keyed else nullcontext():
        loss = output_of(model, x).sum()
    loss.backward()


def of_both(function: Callable[[nn.Module], object], stock: nn.Module, patched: nn.Module) -> list[Row]:
    return races({"stock": partial(function, stock), "patched": partial(function, patched)}, 1)


def generate(model: nn.Module) -> None:
    model.generate(input_ids=TOKENS, min_new_tokens=8, max_new_tokens=8)


def model_rows(name: str) -> Iterator[Row]:
    patched = patched_copy(stock := MODELS[name]().train())
    yield row("host step", name, *of_both(step, stock, patched))
    with torch.no_grad():
        yield row("host evaluation", name, *of_both(partial(output_of, x=TOKENS), stock.eval(), patched.eval()))
    if stock.can_generate():
        yield row("host evaluation", f"{name}, `generate`", *of_both(generate, stock, patched))
    yield row("host copy", name, *of_both(copy.deepcopy, stock, patched))


def keyed_row(name: str) -> Row:
    patched = patched_copy(stock := MODELS[name]().train())
    steps = {"stock": partial(step, stock), "in `keyed`, with ids": partial(step, patched, is_keyed=True)}
    return row("host keyed step", name, *races(steps, 1))


def narrow_models() -> Iterator[Row]:
    mlp = nn.Sequential(*(layer for _ in range(40) for layer in (nn.Linear(48, 48), nn.ReLU(), nn.Dropout(P))))
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, P, batch_first=True), 6)
    for case, stock, x in [
        ("an MLP of 40 layers and width 48", mlp, torch.randn(1, 48)),
        ("an `nn.TransformerEncoder` of 6 layers", encoder, torch.randn(1, 4, 16)),
    ]:
        yield row("host step", case, *of_both(partial(step, x=x), stock, patched_copy(stock)))


def preparations() -> Iterator[Row]:
    bert = tiny("", "bert", num_hidden_layers=12, **WIDE)
    entries = {
        "`patch` and then `unpatch`, once the classes are known": lambda: (ml.patch(bert), ml.unpatch(bert)),
        "entering and leaving `monte_carlo`": ml.monte_carlo(bert)(lambda: None),
    }
    for case, call in entries.items():
        yield row("host preparation", case, *races({"BERT of 12 layers": call}))


def draws() -> Iterator[Row]:
    layers = nn.Linear(16, 64), nn.ReLU(), nn.Dropout(P), nn.Linear(64, 64), nn.ReLU(), nn.Dropout(P), nn.Linear(64, 1)
    mlp, x = nn.Sequential(*layers), torch.randn(1, 16)
    contenders = {
        "the plain loop": torch.no_grad()(lambda: torch.stack([mlp(x) for _ in range(50)])),
        "`sample_outputs`": partial(ml.sample_outputs, copy.deepcopy(mlp), x, draws=50),
    }
    yield row("host draws", "50 draws of one sample through an MLP of 3 layers", *races(contenders, 1))


def rows() -> Iterator[Row]:
    torch.set_num_threads(1)
    yield from calls()
    yield from triton_calls()
    yield from narrow_models()
    for name in MODELS:
        yield from model_rows(name)
    yield from map(keyed_row, MODELS)
    yield from preparations()
    yield from draws()
