"""Models with drop paths from other libraries, and a way to get a model with and without skipping."""

import copy

import pytest
import transformers

import maskless.torch as ours

IDS = [40, 7, 9, 3, 11, 2, 85, 6]


def pair(make, **options):
    """The same model, patched without skipping and with it, and the second one's report."""
    plain = make().double().train()
    skipping = copy.deepcopy(plain)
    ours.patch(plain, **options)
    return plain, skipping, ours.patch(skipping, skip=True, **options)


def hugging_face(name, **options):
    config = transformers.AutoConfig.for_model(name, drop_path_rate=0.5, image_size=32, **options)
    return transformers.AutoModel.from_config(config)


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
RATES = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}


def timm_model(name, **options):
    import timm

    return timm.create_model(name, drop_path_rate=0.5, num_classes=3, **options)


def torchvisions(name):
    from torchvision import models

    if name == "swin":
        return models.SwinTransformer([4, 4], 8, [2], [2], [4, 4], stochastic_depth_prob=0.5, num_classes=3)
    return models.ConvNeXt([models.convnext.CNBlockConfig(8, None, 3)], 0.5, num_classes=3)


VIT = {"img_size": 32, "depth": 3, "embed_dim": 24, "num_heads": 2, "patch_size": 8}
# Each comes with its count of drop paths.
LIBRARIES = {
    "dinov2": (lambda: hugging_face("dinov2", **SIZES, **RATES), 2),
    "dinov3": (lambda: hugging_face("dinov3_vit", **SIZES, intermediate_size=32, pos_embed_rescale=None), 2),
    "beit": (lambda: hugging_face("beit", **SIZES, **RATES, intermediate_size=32, use_relative_position_bias=True), 1),
    "convnext": (lambda: hugging_face("convnext", hidden_sizes=[8, 8], depths=[1, 2], num_stages=2), 2),
    "timm vit": (lambda: timm_model("vit_tiny_patch16_224", **VIT, proj_drop_rate=0.1, attn_drop_rate=0.1), 4),
    "timm eva": (lambda: timm_model("eva02_tiny_patch14_224", **VIT), 4),
    "timm swin": (lambda: timm_model("swin_tiny_patch4_window7_224", img_size=32, depths=[3], num_heads=[3]), 4),
    "timm convnext": (lambda: timm_model("convnext_atto", depths=[1, 1, 1, 1], conv_mlp=False), 3),
    "torchvision convnext": (lambda: torchvisions("convnext"), 3),
    "torchvision swin": (lambda: torchvisions("swin"), 2),
}
EACH_LIBRARY = [pytest.param(name, marks=[pytest.mark.vision] if " " in name else []) for name in LIBRARIES]
