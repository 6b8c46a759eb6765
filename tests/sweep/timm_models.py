"""A tiny model of each of timm's best-known families."""

import timm
import torch
from timm.models.metaformer import MetaFormer
from timm.models.mlp_mixer import MlpMixer
from timm.models.vgg import VGG

from tests.sweep.subject import checked_subject

_ONE_EACH = (1, 1, 1, 1)
_VIT = {"img_size": 64, "embed_dim": 64, "depth": 2, "num_heads": 4}
_SWIN = {"img_size": 64, "embed_dim": 16, "depths": (2, 2), "num_heads": (2, 4), "window_size": 4}
_PYRAMID = {"depths": _ONE_EACH, "dims": (16, 32, 48, 64)}

FAMILIES = {
    "beit": ("beit_base_patch16_224", _VIT),
    "cait": ("cait_xxs24_224", _VIT),
    "convnext": ("convnext_atto", _PYRAMID),
    "deit": ("deit_tiny_distilled_patch16_224", _VIT),
    "densenet": ("densenet121", {"growth_rate": 8, "block_config": (2, 2)}),
    "efficientnet": ("test_efficientnet", {}),
    "eva": ("eva02_tiny_patch14_224", _VIT | {"img_size": 56}),
    "maxvit": ("maxvit_pico_rw_256", {"img_size": 64, "depths": (1, 1), "embed_dim": (32, 64)}),
    "mlp_mixer": (MlpMixer, {"img_size": 64, "embed_dim": 64, "num_blocks": 2}),
    "mobilenetv3": ("mobilenetv3_small_050", {}),
    "nfnet": ("test_nfnet", {}),
    "poolformer": (MetaFormer, _PYRAMID),
    "pvt_v2": ("pvt_v2_b0", {"depths": _ONE_EACH, "embed_dims": (16, 32, 40, 64)}),
    "regnet": ("regnetx_002", {}),
    "resnet": ("resnet26", {"layers": _ONE_EACH, "channels": (8, 16, 24, 32)}),
    "resnetv2": ("resnetv2_50d_gn", {"layers": (1, 1), "channels": (128, 256)}),
    "swin": ("swin_tiny_patch4_window7_224", _SWIN),
    "swinv2": ("swinv2_tiny_window8_256", _SWIN),
    "vgg": (VGG, {"cfg": [8, "M", 16, "M", 16, "M"], "mlp_ratio": 1 / 64}),
    "vit": ("vit_tiny_patch16_224", _VIT),
}


def names():
    return list(FAMILIES)


def subject(name):
    kind, options = FAMILIES[name]

    def make():
        if isinstance(kind, str):
            return timm.create_model(kind, num_classes=10, **options)
        return kind(num_classes=10, **options)

    side = options.get("img_size", 64)
    width = side if "img_size" in options else side + 32
    return checked_subject(make, {"x": torch.randn(2, 3, side, side)}, {"x": torch.randn(3, 3, side, width)})
