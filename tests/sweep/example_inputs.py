"""Guesses at a transformers model's inputs, from the names that its `forward` takes.

Libraries hold an image or a sound in many forms. Each is offered in turn, and the unsplit model decides.
"""

import inspect
from typing import NamedTuple

import torch

from tests.sweep.small_configs import TEXT_IDS

_FEATURES = {
    "fun_asr_nano_encoder": 560,
    "gemma4_audio": 128,
    "granite_speech5_encoder": 320,
    "liquid_codec_encoder": 1923,
}
"""Of a frame of sound, where the config does not say."""


class Size(NamedTuple):
    batch: int
    tokens: int
    stretch: int = 0
    """Images and sounds are larger by so many steps."""


def setting(config, *names, default=None):
    """The first of these that the config, or else one of its parts, has."""
    for name in names:
        if (value := getattr(config, name, None)) is not None:
            return value
    parts = [getattr(config, name, None) for name in config.sub_configs]
    found = (setting(part, *names) for part in parts if hasattr(part, "sub_configs"))
    return next((value for value in found if value is not None), default)


def parameters(function):
    return inspect.signature(function).parameters


def ids(batch, length):
    return torch.randint(TEXT_IDS.start, TEXT_IDS.stop, (batch, length))


def padded(batch, length):
    """The last row ends two places early."""
    return (torch.arange(length) < torch.tensor([length] * (batch - 1) + [length - 2])[:, None]).long()


def text(model, size, placeholders=()):
    takes, (batch, length, _) = parameters(model.forward), size
    made = {}
    if "input_ids" in takes:
        start, rest = ids(batch, length).split([3, length - 3], dim=1)
        tokens = torch.cat(
            [start, torch.tensor(placeholders, dtype=torch.long).expand(batch, -1), rest], dim=1
        )
        made = {"input_ids": tokens, "attention_mask": padded(*tokens.shape)}
        if placeholders and "mm_token_type_ids" in takes:
            made["mm_token_type_ids"] = (tokens == max(placeholders, key=placeholders.count)).int()
        if "bbox" in takes:
            made["bbox"] = torch.randint(0, 60, (*tokens.shape, 4)).sort().values
    made["decoder_input_ids"] = ids(batch, length - 7)
    return {name: each for name, each in made.items() if name in takes}


def images(model, size):
    """The forms of one image for each row of the batch."""
    takes, batch = parameters(model.forward), size.batch
    config = getattr(model.config, "vision_config", None) or model.config
    patch, channels = (
        _first(setting(config, "patch_size", default=16)),
        setting(config, "num_channels", default=3),
    )
    grid = next((name for name in ("image_grid_thw", "grid_thw") if name in takes), None)
    if grid:
        name, frames = (
            "pixel_values" if "pixel_values" in takes else "hidden_states",
            setting(config, "temporal_patch_size", "patch_temporal", default=1),
        )
        rows, columns = 4, 4 + 2 * size.stretch
        rest = {grid: torch.tensor([[1, rows, columns]] * batch)}
        rest |= {
            each: torch.tensor([2] * batch) for each in ("merge_sizes", "image_merge_sizes") if each in takes
        }
        for shape in ([channels * frames * patch**2], [channels * patch**2], [channels, patch, patch]):
            yield {name: torch.randn(batch * rows * columns, *shape)} | rest
        return
    if "spatial_shapes" in takes:
        yield {
            "pixel_values": torch.randn(batch, 16, channels * patch**2),
            "pixel_attention_mask": torch.ones(batch, 16, dtype=torch.long),
            "spatial_shapes": torch.tensor([[4, 4]] * batch),
        }
        return
    if name := next((name for name in ("image_position_ids", "pixel_position_ids") if name in takes), None):
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).flip(1).repeat(batch, 1, 1)
        for side in (patch, setting(config, "model_patch_size", default=patch)):
            yield {"pixel_values": torch.rand(batch, 36, channels * side**2), name: places}
    side = setting(config, "image_size", "img_size", default=64)
    height, width = side[-2:] if isinstance(side, list | tuple) else (side, side)
    width += 32 * size.stretch
    if "target_sizes" in takes:
        yield {
            "pixel_values": torch.randn(1, channels, patch, batch * 64 * patch),
            "target_sizes": torch.tensor([[8, 8]] * batch, dtype=torch.int32),
        }
        return
    name = "pixel_values" if "pixel_values" in takes else "pixel_values_videos"
    rest = {"image_sizes": torch.tensor([[height, width]] * batch)} if "image_sizes" in takes else {}
    for tiles in dict.fromkeys([(), (setting(config, "num_frames", "frames_per_clip", default=1),), (2,)]):
        pixels = {name: torch.randn(batch, *tiles, channels, height, width)}
        yield pixels | rest
        yield from [pixels] * bool(rest)


def sounds(model, size):
    takes, batch = parameters(model.forward), size.batch
    config = getattr(model.config, "audio_config", None) or model.config
    if "input_features" in takes:
        bins = setting(
            config,
            "num_mel_bins",
            "input_feat_per_channel",
            "feature_projection_input_dim",
            "input_dim",
            "input_feat_size",
            "feature_size",
            default=80,
        )
        bins = next(
            (
                count
                for name, count in _FEATURES.items()
                if name.startswith(config.model_type.removesuffix("_ctc"))
            ),
            bins,
        )
        window = setting(config, "n_window")
        frames = 2 * window * (1 + size.stretch) if window else 64 + 16 * size.stretch
        masks = [name for name in ("input_features_mask", "feature_attention_mask") if name in takes]
        masks += ["attention_mask"] * (not masks and "input_ids" not in takes and "attention_mask" in takes)
        for shape in ((frames, bins), (bins, frames)):
            features = {"input_features": torch.randn(batch, *shape)}
            yield features | dict.fromkeys(masks, torch.ones(batch, frames, dtype=torch.long))
            yield from [features] * bool(masks)
    if "input_values" in takes:
        samples = 1920 * (2 + size.stretch)
        for shape in ((samples,), (1, samples)):
            yield {"input_values": torch.randn(batch, *shape)}


def with_text(model, size, media, kind):
    """The calls that put text around the `media`, with placeholders if the model has them."""
    token = setting(model.config, f"{kind}_token_id", f"{kind}_token_index")
    if token is None or "input_ids" not in parameters(model.forward):
        yield text(model, size) | media
        return
    start = setting(model.config, f"{kind}_start_token_id", *["vision_start_token_id"] * (kind == "image"))
    end = setting(model.config, f"{kind}_end_token_id", *["vision_end_token_id"] * (kind == "image"))
    for count in dict.fromkeys([*_feature_counts(model, media, kind, size.batch), 4, 16]):
        marks = [each for each in (start, *[token] * count, end) if each is not None]
        yield text(model, size, marks) | media


def _feature_counts(model, media, kind, batch):
    name = f"get_{kind}_features"
    for owner in (model, model.base_model):
        try:
            with torch.no_grad():
                features = getattr(owner, name)(**media)
            features = getattr(features, "pooler_output", features)
            features = [features] if isinstance(features, torch.Tensor) else features
            return [sum(each[..., 0].numel() for each in features) // batch]
        except Exception:
            continue
    return []


def calls(model, size):
    """Each with the name of the image or sound in it. A model that takes both gets an image."""
    takes = parameters(model.forward).keys()
    sees = takes & {"pixel_values", "pixel_values_videos", "grid_thw"}
    hears = takes & {"input_features", "input_values"}
    for media in images(model, size) if sees else sounds(model, size):
        for call in with_text(model, size, media, "image" if sees else "audio"):
            yield call, next(iter(media))
    if not (sees or hears):
        yield text(model, size), None


def _first(size):
    return size[-1] if isinstance(size, list | tuple) else size
