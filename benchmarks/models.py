"""A training step of real models: with all rates 0, patched, and as they come."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import peft
import timm
import torch
from torch import nn
from transformers import AutoModel, DebertaV2Config

import maskless.torch as ml
from measuring import OURS, P, Row, races, row, saved_bytes

BATCHES = {128: 4, 512: 2}


def text_step(model: nn.Module, tokens: int) -> Callable[[nn.Module], torch.Tensor]:
    batch, generator = BATCHES[tokens], torch.Generator().manual_seed(0)
    ids = torch.randint(1000, 20000, (batch, tokens), generator=generator)
    attended = torch.arange(tokens) < torch.linspace(tokens // 2, tokens, batch)[:, None]
    if isinstance(model, nn.TransformerEncoder):
        x = torch.randn(batch, tokens, 512)
        return lambda model: model(x, src_key_padding_mask=~attended)
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return lambda model: model(input_ids=ids, attention_mask=attended.long(), use_cache=False, **more).last_hidden_state


def image_step(model: nn.Module, tokens: int) -> Callable[[nn.Module], torch.Tensor]:
    images = torch.randn(BATCHES[tokens], 3, 128, 2 * tokens)  # 16 x 16 pixels a token, and then the class token
    return lambda model: model(images)


def lora() -> nn.Module:
    config = peft.LoraConfig(r=16, lora_dropout=P, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(AutoModel.from_pretrained("distilbert/distilgpt2"), config)


def vit() -> nn.Module:
    rates = dict.fromkeys(("drop_rate", "pos_drop_rate", "proj_drop_rate", "attn_drop_rate", "drop_path_rate"), P)
    return timm.create_model("vit_small_patch16_224", dynamic_img_size=True, **rates)


def encoder() -> nn.Module:
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 6, enable_nested_tensor=False)


def deberta() -> nn.Module:
    """The shape of deberta-v3-xsmall."""
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536, "vocab_size": 20000}
    positions = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    return AutoModel.from_config(DebertaV2Config(num_hidden_layers=12, share_att_key=True, **sizes, **positions))


MODELS = {
    "all-MiniLM-L6-v2": partial(AutoModel.from_pretrained, "sentence-transformers/all-MiniLM-L6-v2"),
    "bert-base-uncased": partial(AutoModel.from_pretrained, "google-bert/bert-base-uncased"),
    "all-mpnet-base-v2": partial(AutoModel.from_pretrained, "sentence-transformers/all-mpnet-base-v2"),
    "DeBERTa-v3": deberta,
    "distilgpt2 with LoRA": lora,
    "t5-small": partial(AutoModel.from_pretrained, "google-t5/t5-small"),
    "timm ViT-S/16": vit,
    "nn.TransformerEncoder": encoder,
}
CASES = [(128, "float32"), (512, "float32")]
AUTOCAST_CASES = {"all-MiniLM-L6-v2": [(512, "bfloat16")], "distilgpt2 with LoRA": [(128, "bfloat16")]}
# With AVX2 alone, torch's bfloat16 products are so slow that they hide dropout, and these two cases take 35 minutes.
HAS_USABLE_BFLOAT16 = torch.backends.cpu.get_cpu_capability() == "AVX512"
UNFUSED = "`fuse=False`"


def without_dropout(model: nn.Module) -> nn.Module:
    for module in model.modules():
        for name, value in vars(module).items():
            if type(value) is float and (name == "p" or "drop" in name):
                setattr(module, name, 0.0)
    return model


def loss_of(run: Callable[[nn.Module], torch.Tensor], precision: str, model: nn.Module) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
        return run(model).float().sin().mean()


def step(loss: Callable[[nn.Module], torch.Tensor], model: nn.Module) -> None:
    loss(model).backward()
    model.zero_grad()


def loss_for(name: str, model: nn.Module, tokens: int, precision: str) -> Callable[[nn.Module], torch.Tensor]:
    make_step = image_step if MODELS[name] is vit else text_step
    return partial(loss_of, make_step(model, tokens), precision)


def measure(name: str, models: dict[str, nn.Module], tokens: int, precision: str) -> Iterator[Row]:
    loss, case = loss_for(name, models[OURS], tokens, precision), f"{name}, {tokens} tokens, {precision}"
    steps = {who: partial(step, loss, model) for who, model in models.items() if who != UNFUSED or tokens == 128}
    yield row("step time", case, *races(steps, 4, 3, slow="stock"))
    saved = {}
    for who, model in models.items():
        with torch.profiler.profile() as profile:
            saved[who] = saved_bytes(partial(loss, model), model.parameters())
        assert any("bernoulli" in event.name for event in profile.events()) == (who == "stock")
    yield row("saved bytes", case, saved, unit="B")


def variants(name: str) -> dict[str, nn.Module]:
    stock = MODELS[name]().train()
    models = {who: copy.deepcopy(stock) for who in ("all rates 0", OURS, UNFUSED)}
    without_dropout(models["all rates 0"])
    ml.patch(models[OURS])
    ml.patch(models[UNFUSED], fuse=False)
    return models | {"stock": stock}


def rows() -> Iterator[Row]:
    for name in MODELS:
        models = variants(name)
        autocast_cases = AUTOCAST_CASES.get(name, []) if HAS_USABLE_BFLOAT16 else []
        for tokens, precision in CASES + autocast_cases:
            yield from measure(name, models, tokens, precision)
