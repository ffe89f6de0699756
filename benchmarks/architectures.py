"""Tiny, randomly initialised models of many architectures, each with all its dropout on and a fixed batch."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from transformers import CONFIG_MAPPING, AutoModel, AutoModelForSequenceClassification, PreTrainedConfig

Options = dict[str, Any]
Built = tuple[nn.Module, Options]
RATE, BATCH, LENGTH, WIDTH, IMAGE, FRAMES = 0.2, 3, 16, 32, 64, 80

HUGGING_FACE = """
    albert bert bert-generation big_bird camembert canine convbert data2vec-text deberta deberta-v2 distilbert electra
    ernie esm eurobert flaubert fnet funnel ibert layoutlm lilt longformer luke markuplm megatron-bert mobilebert
    modernbert mpnet nomic_bert nystromformer reformer rembert roberta roberta-prelayernorm roformer splinter
    squeezebert tapas xlm xlm-roberta xlm-roberta-xl xlnet xmod yoso

    bamba biogpt bloom codegen cohere ctrl doge falcon gemma gemma2 gemma3_text glm4 gpt2 gpt_bigcode gpt_neo
    gpt_neox gpt_neox_japanese gptj granite imagegpt llama mistral modernbert-decoder mpt nemotron olmo2 openai-gpt opt
    persimmon phi phi3 qwen2 qwen3 recurrent_gemma stablelm starcoder2 xglm

    dbrx deepseek_v3 gpt_oss granitemoe jamba jetmoe mixtral nllb-moe olmoe qwen2_moe qwen3_moe
    switch_transformers

    bart bigbird_pegasus blenderbot blenderbot-small fsmt led longt5 m2m_100 marian mbart mt5 mvp pegasus pegasus_x
    plbart prophetnet t5 t5gemma umt5

    audio-spectrogram-transformer data2vec-audio hubert moonshine parakeet_encoder patchtsmixer patchtst sew sew-d
    speech_to_text unispeech unispeech-sat wav2vec2 wav2vec2-bert wav2vec2-conformer wavlm whisper

    beit conditional_detr convnext convnextv2 cvt data2vec-vision deformable_detr deit detr dinov2 dinov3_vit
    donut-swin dpt focalnet glpn hiera ijepa mobilevit poolformer pvt pvt_v2 segformer swiftformer swin swin2sr swinv2
    table-transformer timesformer videomae vit vitdet vivit yolos

    altclip blip chinese_clip clip clipseg flava git groupvit owlvit siglip visual_bert
"""
# These get a head, so that their classifier's and pooler's dropout runs too.
CLASSIFIERS = {"albert", "camembert", "deberta", "distilbert", "electra", "ernie", "flaubert", "modernbert"}
TIMM = """
    beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny coatnet_pico_rw_224 convit_tiny convnext_atto convnextv2_atto
    crossvit_tiny_240 cs3darknet_focus_s davit_tiny deit_tiny_distilled_patch16_224 densenet121 edgenext_xx_small
    efficientnet_b0 efficientvit_b0 eva02_tiny_patch14_224 fastvit_t8 focalnet_tiny_srf gcvit_xxtiny ghostnet_050
    gmlp_ti16_224 hiera_tiny_224 inception_next_atto levit_128s mambaout_femto maxvit_pico_rw_256 mixer_s32_224
    mobilenetv3_small_050 mobilenetv4_conv_small_035 mobilevit_xxs mvitv2_tiny nest_tiny pit_ti_224 poolformer_s12
    pvt_v2_b0 regnety_002 resmlp_12_224 resnet10t rexnet_100 sequencer2d_s swin_tiny_patch4_window7_224
    swinv2_tiny_window8_256 test_nfnet test_resnet tiny_vit_5m_224 tnt_s_patch16_224 twins_svt_small visformer_tiny
    vit_relpos_small_patch16_224 vit_small_patch16_224 vit_tiny_patch16_224 volo_d1_224 xcit_nano_12_p16_224
"""

# A field of a config gets the value of the first pattern that matches its whole name.
FIELDS = {
    r".*layerdrop|.*jitter_noise|mask_(time|feature)_prob": 0.0,
    r"apply_spec_augment|use_cache|token_dropout": False,
    r"(?!normalize).*(dropout|pdrop).*|(.*_)?drop_(.*_)?rate": RATE,
    r"(.*_)?(hidden_size|embedding_size|embed_dim)|d_model|n_embd|(emb_|word_embed_proj_)?dim|lru_width": WIDTH,
    r"(.*_)?(intermediate_size|ffn_dim)|d_ff|dff|d_inner|hidden_dim|feed_forward_size|conv_channels": 48,
    r"(.*_)?(attention|key_value|kv)_heads|n_heads?|num_heads": 2,
    r"head_dim|d_head|d_kv|kv_channels|attention_head_size|rotary_dim": WIDTH // 2,
    r"(.*_)?(hidden|encoder|decoder)_layers|n_layers?|num_layers": 2,
    r"(num|num_local|n_routed)_experts": 4,
    r"num_experts_per_tok|.*_sparse_step": 2,
    r"(.*_)?vocab_size(?<!type_vocab_size)": 100,
    r"(image|input)_size": IMAGE,
    r"(attention_)?window(_size)?|sliding_window": 8,
    r"initializer_range": 0.15,
    r"num_(frames|queries|detection_tokens)": 4,
}
# Each stage of a hierarchical model gets these sizes.
STAGES = {"depths?": 2, "hidden_sizes|embed_dims?|conv_dim": WIDTH, "num_(attention_)?heads": 2}
OVERRIDES: dict[str, Options] = {
    "audio-spectrogram-transformer": {"max_length": FRAMES},
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "big_bird": {"attention_type": "original_full"},
    "bigbird_pegasus": {"attention_type": "original_full"},
    "cvt": {"depth": [1, 2, 3]},
    "dbrx": {"attn_config": {"attn_pdrop": RATE, "rope_theta": 1e4, "clip_qkv": 8}},
    "dinov3_vit": {"pos_embed_rescale": None},
    "donut-swin": {"window_size": 2},
    "esm": {"pad_token_id": 1},
    "funnel": {"architectures": ["FunnelModel"], "block_sizes": [1, 1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hiera": {"image_size": [IMAGE, IMAGE]},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "lilt": {"hidden_size": 48},
    "pegasus_x": {"block_size": 8, "num_global_tokens": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_shape": [4, 4], "axial_pos_embds_dim": [16, 16], "attn_layers": ["local", "lsh"]},
    "swin": {"window_size": 2},
    "swin2sr": {"depths": [2], "num_heads": [2], "window_size": 4},
    "timm_backbone": {"backbone": "test_resnet", "out_indices": [1, 2, 3, 4]},  # The DETR models have this backbone.
    "whisper": {"max_source_positions": FRAMES // 2},
    "xmod": {"default_language": "en_XX"},
}
TIMM_OVERRIDES: dict[str, Options] = {
    "coatnet_pico_rw_224": {"transformer_attn_drop": RATE, "transformer_proj_drop": RATE},
    "crossvit_tiny_240": {"img_size": 48, "img_scale": (1.0, 1.0)},
    "levit_128s": {"img_size": IMAGE},
    "maxvit_pico_rw_256": {"transformer_attn_drop": RATE, "transformer_proj_drop": RATE},
    "resnet10t": {"drop_block_rate": RATE},
    "vit_small_patch16_224": {"patch_drop_rate": RATE},
}


class Architecture(NamedTuple):
    """`build()` gives a model in training mode, and a batch for it."""

    library: str
    name: str
    build: Callable[[], Built]


def lookup(table: Options, name: str) -> Any:
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)


def shrunk(default: PreTrainedConfig) -> PreTrainedConfig:
    """A small config of the same class. It is made anew, so that its derived fields follow the new sizes."""
    options: Options = {}
    for field in dataclasses.fields(default):
        name, old = field.name, getattr(default, field.name, None)
        new = lookup(FIELDS, name)
        if isinstance(old, PreTrainedConfig):
            options[name] = shrunk(old)
        elif isinstance(old, list | tuple):
            if each := RATE if new == RATE else lookup(STAGES, name):
                options[name] = [each] * len(old)
        elif new is not None:
            options[name] = new
        elif name.endswith("_token_id") and isinstance(old, int):
            options[name] = min(old, 3)
    options |= OVERRIDES.get(default.model_type, {})
    # MPT and TimeSformer declare a rate as an integer, so those are set past the validation.
    integers = [field.name for field in dataclasses.fields(default) if field.type is int]
    rates = {name: options.pop(name) for name in integers if options.get(name) == RATE}
    config = type(default)(**options)
    vars(config).update(rates)
    return config


def inputs(model: nn.Module) -> Options:
    """A batch for the arguments that the model's forward names. Text is padded at its end."""
    config, names = model.config, inspect.signature(model.forward).parameters
    tokens = torch.randint(4, 90, (BATCH, LENGTH))
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    fields = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")
    bands = next((getattr(config, name) for name in fields if hasattr(config, name)), None)
    batch = {
        "input_ids": tokens,
        "decoder_input_ids": tokens[:, :12].flip(1),
        "pixel_values": torch.randn(BATCH, *frames, 3, IMAGE, IMAGE),
        "input_values": torch.randn(BATCH, FRAMES, bands) if bands else torch.randn(BATCH, 4000),
        "input_features": torch.randn(BATCH, FRAMES, bands or 1),
        "past_values": torch.randn(BATCH, 32, 1),
    }
    if "input_ids" in names:
        batch["attention_mask"] = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [11], [7]])).long()
    return {name: value for name, value in batch.items() if name in names}


def hugging_face(name: str) -> tuple[nn.Module, Options]:
    auto = AutoModelForSequenceClassification if name in CLASSIFIERS else AutoModel
    model = auto.from_config(shrunk(CONFIG_MAPPING[name]()))
    return model, inputs(model)


def image_model(name: str) -> tuple[nn.Module, Options]:
    with torch.device("meta"):
        classes = type(timm.create_model(name)).__mro__
    defaults = {key: each.default for cls in classes for key, each in inspect.signature(cls).parameters.items()}
    options: Options = {key: RATE for key in defaults if re.fullmatch(r"(?!patch)(.*_)?drop_(path_)?rate", key)}
    options |= {"depth": 2} if isinstance(defaults.get("depth"), int) else {}
    options |= {"img_size": IMAGE} if "img_size" in defaults else {}
    options |= TIMM_OVERRIDES.get(name, {})
    size = options.get("img_size", IMAGE)
    return timm.create_model(name, num_classes=10, **options), {"x": torch.randn(BATCH, 3, size, size)}


def by_sample(out: Any) -> Tensor:
    """All of a model's float outputs, with one row for each sample. Similarities between samples are left out."""
    parts = [out] if isinstance(out, Tensor) else [x for name, x in out.items() if "logits_per" not in name]
    floats = [x for x in parts if isinstance(x, Tensor) and x.is_floating_point()]
    return torch.cat([x.reshape(len(floats[0]), -1) for x in floats], 1)


def run(batch: Options, model: nn.Module) -> Tensor:
    dtype = next(model.parameters()).dtype
    given = {name: x.to(dtype if x.is_floating_point() else x.dtype, copy=True) for name, x in batch.items()}
    return by_sample(model(**given))


def build(make: Callable[[str], tuple[nn.Module, Options]], name: str) -> Built:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model, batch = make(name)
        # A layer scale or a head that starts at or near zero would hide the masks from the output.
        for parameter in model.parameters():
            if (parameter.abs() < 1e-3).all():
                parameter.normal_(std=0.1)
        # With their initial statistics, batch norms let the input fade away in evaluation.
        if momenta := {each: each.momentum for each in model.modules() if isinstance(each, _BatchNorm)}:
            model.eval()
            for norm in momenta:
                norm.train().momentum = 1.0
            run(batch, model)
            for norm, momentum in momenta.items():
                norm.momentum = momentum
    return model.train(), batch


def architectures() -> Iterator[Architecture]:
    for library, names, make in ("transformers", HUGGING_FACE, hugging_face), ("timm", TIMM, image_model):
        for name in names.split():
            yield Architecture(library, name, partial(build, make, name))
