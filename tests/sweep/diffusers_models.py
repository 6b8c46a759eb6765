"""A tiny model of each of diffusers' best-known families: denoisers, and the autoencoders around them."""

import diffusers
import torch
from torch import randn

from tests.sweep.subject import checked_subject

TEXT = 24
"""The width of the prompt's embeddings."""
_HEADS = {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 1}
_LATENTS = _HEADS | {"in_channels": 4, "out_channels": 4}
_STAGES = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
_DOWN = _STAGES | {
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "cross_attention_dim": TEXT,
    "attention_head_dim": 4,
}
_UNET = _DOWN | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
_CODER = _STAGES | {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
_XL = {
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 4,
    "projection_class_embeddings_input_dim": 6 * 4 + TEXT,
    "use_linear_projection": True,
}


def _noisy(name, batch, *shape):
    return {name: randn(batch, *shape), "timestep": torch.randint(1, 1000, (batch,))}


def _prompt(batch):
    return {"encoder_hidden_states": randn(batch, batch + 3, TEXT)}


def _mask(batch, name="encoder_attention_mask"):
    return {name: torch.arange(batch + 3) < torch.arange(3, batch + 3)[:, None] + 1}


def _pooled(batch):
    return {"pooled_projections": randn(batch, TEXT)}


def _picture(batch, width):
    return {"sample": randn(batch, 3, 8, width)}


def _for_unet(batch, width):
    return _noisy("sample", batch, 4, 8, width) | _prompt(batch)


def _for_xl(batch, width):
    return _for_unet(batch, width) | {
        "added_cond_kwargs": {"text_embeds": randn(batch, TEXT), "time_ids": randn(batch, 6)}
    }


def _image(batch, width):
    return _noisy("hidden_states", batch, 4, 8, width) | _prompt(batch)


def _video(batch, width):
    return _noisy("hidden_states", batch, 4, 2, 4, width) | _prompt(batch)


def _tokens(batch, width):
    return _noisy("hidden_states", batch, 4 * width, 4) | _prompt(batch)


def _for_flux(batch, width):
    places = {"img_ids": torch.rand(4 * width, 3) * 8, "txt_ids": torch.zeros(batch + 3, 3)}
    return _tokens(batch, width) | _pooled(batch) | places | {"timestep": torch.rand(batch)}


FAMILIES = {
    "animatediff": (
        "UNetMotionModel",
        _STAGES
        | {
            "down_block_types": ("CrossAttnDownBlockMotion", "DownBlockMotion"),
            "up_block_types": ("UpBlockMotion", "CrossAttnUpBlockMotion"),
            "cross_attention_dim": TEXT,
            "num_attention_heads": 4,
            "motion_num_attention_heads": 4,
        },
        lambda batch, width: (
            _noisy("sample", batch, 4, 2, 8, width) | {"encoder_hidden_states": randn(2 * batch, 5, TEXT)}
        ),
    ),
    "auraflow": (
        "AuraFlowTransformer2DModel",
        {
            "num_attention_heads": 4,
            "attention_head_dim": 16,
            "num_mmdit_layers": 1,
            "num_single_dit_layers": 1,
            "joint_attention_dim": TEXT,
            "caption_projection_dim": 64,
            "pos_embed_max_size": 64,
        },
        _image,
    ),
    "autoencoder-kl": ("AutoencoderKL", _CODER, _picture),
    "autoencoder-tiny": (
        "AutoencoderTiny",
        {
            "encoder_block_out_channels": (16, 16),
            "decoder_block_out_channels": (16, 16),
            "num_encoder_blocks": (1, 1),
            "num_decoder_blocks": (1, 1),
        },
        _picture,
    ),
    "cogvideox": (
        "CogVideoXTransformer3DModel",
        _LATENTS
        | {
            "time_embed_dim": 16,
            "text_embed_dim": TEXT,
            "sample_width": 8,
            "sample_height": 8,
            "sample_frames": 5,
            "max_text_seq_length": 5,
        },
        lambda batch, width: (
            _noisy("hidden_states", batch, 2, 4, 8, width) | {"encoder_hidden_states": randn(batch, 5, TEXT)}
        ),
    ),
    "controlnet": (
        "ControlNetModel",
        _DOWN | {"conditioning_embedding_out_channels": (8, 16)},
        lambda batch, width: _for_unet(batch, width) | {"controlnet_cond": randn(batch, 3, 16, 2 * width)},
    ),
    "ddpm": (
        "UNet2DModel",
        _STAGES
        | {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        lambda batch, width: _noisy("sample", batch, 3, 8, width),
    ),
    "dit": (
        "DiTTransformer2DModel",
        _LATENTS | {"sample_size": 8, "num_embeds_ada_norm": 10},
        lambda batch, width: (
            _noisy("hidden_states", batch, 4, width, width) | {"class_labels": torch.arange(batch)}
        ),
    ),
    "flux": (
        "FluxTransformer2DModel",
        _LATENTS
        | {
            "num_single_layers": 1,
            "joint_attention_dim": TEXT,
            "pooled_projection_dim": TEXT,
            "axes_dims_rope": (4, 6, 6),
        },
        _for_flux,
    ),
    "hunyuan-video": (
        "HunyuanVideoTransformer3DModel",
        _LATENTS
        | {
            "num_single_layers": 1,
            "num_refiner_layers": 1,
            "text_embed_dim": TEXT,
            "pooled_projection_dim": TEXT,
            "rope_axes_dim": (4, 6, 6),
        },
        lambda batch, width: (
            _video(batch, width) | _mask(batch) | _pooled(batch) | {"guidance": torch.rand(batch)}
        ),
    ),
    "ltx-video": (
        "LTXVideoTransformer3DModel",
        _LATENTS | {"cross_attention_dim": 64, "caption_channels": TEXT},
        lambda batch, width: (
            _tokens(batch, width) | _mask(batch) | {"num_frames": 2, "height": 2, "width": width}
        ),
    ),
    "mochi": (
        "MochiTransformer3DModel",
        _HEADS
        | {
            "num_layers": 2,
            "in_channels": 4,
            "pooled_projection_dim": 32,
            "text_embed_dim": TEXT,
            "time_embed_dim": 16,
        },
        lambda batch, width: _video(batch, width) | _mask(batch),
    ),
    "pixart": (
        "PixArtTransformer2DModel",
        _LATENTS | {"sample_size": 8, "cross_attention_dim": 64, "caption_channels": TEXT},
        _image,
    ),
    "qwen-image": (
        "QwenImageTransformer2DModel",
        _LATENTS | {"out_channels": 1, "joint_attention_dim": TEXT, "axes_dims_rope": (4, 6, 6)},
        lambda batch, width: (
            _tokens(batch, width)
            | _mask(batch, "encoder_hidden_states_mask")
            | {"img_shapes": [(1, 4, width)] * batch, "timestep": torch.rand(batch)}
        ),
    ),
    "sana": (
        "SanaTransformer2DModel",
        _LATENTS
        | {
            "num_cross_attention_heads": 4,
            "cross_attention_head_dim": 16,
            "cross_attention_dim": 64,
            "caption_channels": TEXT,
            "sample_size": 8,
        },
        _image,
    ),
    "stable-diffusion": ("UNet2DConditionModel", _UNET, _for_unet),
    "stable-diffusion-3": (
        "SD3Transformer2DModel",
        _LATENTS
        | {
            "num_layers": 2,
            "sample_size": 8,
            "joint_attention_dim": TEXT,
            "caption_projection_dim": 64,
            "pooled_projection_dim": TEXT,
            "pos_embed_max_size": 8,
        },
        lambda batch, width: _image(batch, width) | _pooled(batch),
    ),
    "stable-diffusion-xl": ("UNet2DConditionModel", _UNET | _XL, _for_xl),
    "vq-model": ("VQModel", _CODER, _picture),
    "wan": (
        "WanTransformer3DModel",
        _LATENTS | {"text_dim": TEXT, "freq_dim": 16, "ffn_dim": 96, "rope_max_seq_len": 32},
        _video,
    ),
}
"""The class, its arguments, and what makes a call from a batch size and a width."""


def names():
    return list(FAMILIES)


def subject(name):
    kind, options, call = FAMILIES[name]
    return checked_subject(lambda: getattr(diffusers, kind)(**options), call(2, 8), call(3, 12))
