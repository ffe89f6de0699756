"""A tiny model of each family that `patch` takes over, and a way to see who draws its masks."""

import math
from collections import Counter

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.module_tracker import ModuleTracker

import maskless.torch as ours

TOKENS = torch.arange(48).view(4, 12) % 40 + 3
PADDING = (torch.arange(12) < torch.tensor([[12], [9], [5], [12]])).long()
RATE = 0.2
LAYER_SIZES = ("layers", 1), ("attention_heads", 2), ("ffn_dim", 32)
ENCODER_SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}


def bert(**options):
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), RATE)
    return transformers.BertForMaskedLM(transformers.BertConfig(**ENCODER_SIZES, **rates, **options))


def gpt2():
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), RATE)
    sizes = {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(scale_attn_by_inverse_layer_idx=True, **sizes, **rates))


def lora():
    config = peft.LoraConfig(lora_dropout=RATE, target_modules=["query", "key", "value"], init_lora_weights=False)
    return peft.get_peft_model(bert(), config)


def bart():
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in LAYER_SIZES}
    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), RATE)
    return transformers.BartForConditionalGeneration(
        transformers.BartConfig(vocab_size=50, d_model=16, **sizes, **rates)
    )


def t5():
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=RATE, decoder_start_token_id=0)
    )


def mpnet():
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), RATE)
    return transformers.MPNetForMaskedLM(transformers.MPNetConfig(**ENCODER_SIZES, **rates))


def deberta():
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), RATE)
    options = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "max_position_embeddings": 16}
    return transformers.DebertaV2ForMaskedLM(transformers.DebertaV2Config(**ENCODER_SIZES, **rates, **options))


def vit():
    import timm

    rates = dict.fromkeys(("drop_rate", "pos_drop_rate", "proj_drop_rate", "attn_drop_rate", "drop_path_rate"), RATE)
    return timm.models.VisionTransformer(16, 4, num_classes=5, embed_dim=16, depth=2, num_heads=2, **rates)


def whisper():
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in LAYER_SIZES}
    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), RATE)
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    sizes |= {"num_mel_bins": 12, "max_source_positions": 8, "max_target_positions": 12}
    config = transformers.WhisperConfig(vocab_size=50, d_model=16, **sizes, **rates, **tokens)
    return transformers.WhisperForConditionalGeneration(config)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, attention_dropout=RATE, **sizes)
    return transformers.LlamaForCausalLM(config)


def opt():
    sizes = {"hidden_size": 16, "word_embed_proj_dim": 16, "ffn_dim": 32, "num_attention_heads": 2}
    config = transformers.OPTConfig(vocab_size=50, num_hidden_layers=1, dropout=RATE, attention_dropout=RATE, **sizes)
    return transformers.OPTForCausalLM(config)


def swin():
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate"), RATE)
    sizes = {"image_size": 16, "patch_size": 4, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2}
    return transformers.SwinForImageClassification(transformers.SwinConfig(**sizes, **rates))


def convnext():
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    return ConvNeXt([CNBlockConfig(8, None, 2)], RATE, layer_scale=1.0, num_classes=5)


def transformer():
    return nn.Transformer(16, 2, 1, 1, 32, RATE, batch_first=True)


def attention():
    return nn.MultiheadAttention(16, 2, RATE)


def eager_bart():
    model = bart()
    model.set_attn_implementation("eager")
    return model


def eager_bert():
    return bert(attn_implementation="eager")


def vision(make):
    return pytest.param(make, marks=pytest.mark.vision)


FAMILIES = [bert, eager_bert, gpt2, lora, bart, eager_bart, t5, whisper, llama, swin, transformer, attention]
FAMILIES += [mpnet, deberta, vision(vit), vision(convnext)]


def patched(model):
    ours.patch(model)
    return model


def output(model, padded=True):
    inner = getattr(model, "_orig_mod", model)
    dtype, name = next(inner.parameters()).dtype, type(inner).__name__
    x = torch.linspace(-20, 20, 768, dtype=dtype).sin().view(4, 12, 16)
    images, padding = x.repeat(4, 1, 1).view(4, 3, 16, 16), PADDING if padded else torch.ones_like(PADDING)
    if isinstance(inner, nn.Transformer):
        causal = torch.ones(12, 12, dtype=torch.bool).triu(1)
        return model(x, x, tgt_mask=causal, tgt_is_causal=True, src_key_padding_mask=padding == 0)
    if isinstance(inner, nn.MultiheadAttention):
        return model(x, x, x, key_padding_mask=padding[:, 8:].repeat(3, 1) * torch.arange(4) == 2)[0]
    if name in ("VisionTransformer", "ConvNeXt"):
        return model(images)
    if name.startswith("Swin"):
        return model(images).logits
    if name.startswith("Whisper"):
        return model(x, decoder_input_ids=TOKENS, decoder_attention_mask=padding).logits
    return model(input_ids=TOKENS, attention_mask=padding, labels=TOKENS).logits


def step(model, padded=True):
    """The output, and all gradients as one vector."""
    torch.manual_seed(1)
    model.zero_grad()
    out = output(model, padded)
    out.sin().sum().backward()
    return out.detach(), torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def gradients(model):
    return step(model)[1]


class Draws(TorchDispatchMode):
    """Counts the masks that torch draws and that we draw outside backward, by rate and number of decisions."""

    def __init__(self):
        super().__init__()
        self.torchs, self.ours = Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if ModuleTracker().is_bw:
            pass
        elif "bernoulli" in func.__name__:
            self.torchs[round(1 - args[1], 6) if args[1:] else 0.5, args[0].numel()] += 1
        elif func is torch.ops.aten.rand.default and len(args[0]) > 1:  # Hugging Face's drop path
            self.torchs[RATE, math.prod(args[0])] += 1
        elif func.namespace == "maskless":
            named = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
            shape = [*args[0].shape[:-1], args[1].shape[-2]] if "query" in named else args[0].shape
            sizes = [size for axis, size in enumerate(shape) if axis not in named["shared_axes"]]
            self.ours[round(named["p"], 6), math.prod(sizes)] += 1
        return func(*args, **(kwargs or {}))


def who_draws(function, *arguments):
    """How many masks are ours, and how many torch's."""
    with Draws() as draws:
        function(*arguments)
    return draws.ours.total(), draws.torchs.total()
