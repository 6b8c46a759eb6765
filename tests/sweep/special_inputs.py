"""The inputs of transformers' architectures whose `forward` does not say enough about them."""

import torch
from torch import ones, randn

from tests.sweep.example_inputs import ids, images, padded, setting, text, with_text

SPECIAL = {}


def special_call(name, model, size):
    """The arguments, and the name of one that the result has to depend on."""
    call = SPECIAL[name](model, size)
    return call, next(
        (key for key, each in call.items() if torch.is_tensor(each) and each.is_floating_point()), None
    )


def inputs_of(names):
    def register(function):
        SPECIAL.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _image(model, size, *tiles):
    pixels = next(images(model, size))["pixel_values"]
    return randn(size.batch, *tiles, *pixels.shape[1:])


@inputs_of("autoformer informer time_series_transformer")
def _forecast(model, size):
    past, future = (size.batch, 10), (size.batch, 4)
    return {
        "past_values": randn(past),
        "past_time_features": randn(*past, 2),
        "past_observed_mask": ones(past),
        "future_values": randn(future),
        "future_time_features": randn(*future, 2),
    }


@inputs_of("patchtsmixer patchtst")
def _series(model, size):
    return {"past_values": randn(size.batch, model.config.context_length, model.config.num_input_channels)}


@inputs_of("timesfm timesfm2_5")
def _long_series(model, size):
    values = randn(size.batch, 32 * (2 + size.stretch))
    call = {"past_values": values, "past_values_padding": torch.zeros_like(values, dtype=torch.long)}
    return call | ({"freq": ids(size.batch, 1) % 3} if model.config.model_type == "timesfm" else {})


@inputs_of("decision_transformer")
def _trajectory(model, size):
    steps = size.batch, size.tokens
    return {
        "states": randn(*steps, model.config.state_dim),
        "actions": randn(*steps, model.config.act_dim),
        "returns_to_go": randn(*steps, 1),
        "timesteps": ids(*steps),
        "attention_mask": padded(*steps),
    }


@inputs_of("audio-spectrogram-transformer")
def _spectrogram(model, size):
    return {"input_values": randn(size.batch, model.config.max_length, model.config.num_mel_bins)}


@inputs_of("clap")
def _sound_and_text(model, size):
    return {"input_features": randn(size.batch, 1, 64 + 16 * size.stretch, 16)} | text(model, size)


@inputs_of("gemma3n_audio")
def _mel(model, size):
    frames = size.batch, 64 + 16 * size.stretch
    return {"audio_mel": randn(*frames, model.config.input_feat_size), "audio_mel_mask": ones(frames) == 0}


@inputs_of("neucodec xcodec2")
def _waveform_and_features(model, size):
    frames = 8 + 2 * size.stretch
    return {
        "input_values": randn(size.batch, 1, 320 * frames),
        "input_features": randn(size.batch, frames, 160),
    }


@inputs_of("vibevoice_acoustic_tokenizer_encoder")
def _waveform(model, size):
    return {"hidden_states": randn(size.batch, 1, 3200 * (2 + size.stretch))}


@inputs_of("vibevoice_acoustic_tokenizer_decoder mimi_decoder")
def _latents(model, size):
    name = "latents" if model.config.model_type == "mimi_decoder" else "hidden_states"
    return {name: randn(size.batch, model.config.hidden_size, 2 + size.stretch)}


@inputs_of("voxtral_realtime")
def _sound_beside_tokens(model, size):
    return {"input_features": randn(size.batch, 128, 8 * size.tokens)} | text(model, size)


@inputs_of("dia")
def _codebooks(model, size):
    codes = ids(size.batch, 9 * (size.tokens - 7)).view(size.batch, -1, 9)
    return text(model, size) | {"decoder_input_ids": codes}


@inputs_of("blip_2_qformer")
def _queries(model, size):
    width = model.config.encoder_hidden_size
    return {
        "query_embeds": randn(size.batch, 4, model.config.hidden_size),
        "encoder_hidden_states": randn(size.batch, size.tokens, width),
    }


@inputs_of("perceiver")
def _array(model, size):
    return {"inputs": randn(size.batch, size.tokens, model.config.d_model)}


@inputs_of("nemotron3_5_transcribe_word_timestamp")
def _embeddings(model, size):
    return {"inputs_embeds": randn(size.batch, size.tokens, model.config.hidden_size)}


@inputs_of("lxmert")
def _regions(model, size):
    regions = {"visual_feats": randn(size.batch, 5, model.config.visual_feat_dim)}
    return regions | {"visual_pos": torch.rand(size.batch, 5, 4)} | text(model, size)


@inputs_of("visual_bert")
def _visual_embeddings(model, size):
    return {"visual_embeds": randn(size.batch, 5, model.config.visual_embedding_dim)} | text(model, size)


@inputs_of("instructblip instructblipvideo")
def _image_and_instruction(model, size):
    frames = (2,) * model.config.model_type.endswith("video")
    placeholders = [201] * 8 if frames else [200] * 4
    call = {"pixel_values": _image(model, size, *frames), "qformer_input_ids": ids(size.batch, 5)}
    return call | {k: v for k, v in text(model, size, placeholders).items() if k != "decoder_input_ids"}


@inputs_of("fuyu")
def _patches(model, size):
    patches = randn(size.batch, 4, 3 * model.config.patch_size**2)
    return {"image_patches": patches} | text(model, size, [model.config.image_token_id] * 4)


@inputs_of("idefics")
def _attended_image(model, size):
    mask = ones(size.batch, size.tokens, 1, dtype=torch.long)
    return {"pixel_values": _image(model, size, 1), "image_attention_mask": mask} | text(model, size)


@inputs_of("mllama")
def _attended_tiles(model, size):
    return text(model, size) | {
        "pixel_values": _image(model, size, 1, 4),
        "aspect_ratio_ids": torch.full((size.batch, 1), 6),
        "aspect_ratio_mask": ones(size.batch, 1, 4, dtype=torch.long),
        "cross_attention_mask": ones(size.batch, size.tokens, 1, 4, dtype=torch.long),
    }


@inputs_of("kosmos-2 kosmos-2.5")
def _image_at_positions(model, size):
    call = text(model, size, [4] * model.config.latent_query_num)
    call["image_embeds_position_mask"] = (call["input_ids"] == 4).long()
    if model.config.model_type == "kosmos-2":
        return call | {"pixel_values": _image(model, size)}
    places = torch.cartesian_prod(torch.arange(1.0, 4), torch.arange(1.0, 4)).expand(size.batch, -1, -1)
    patches = randn(size.batch, 9, model.config.vision_config.patch_embed_hidden_size)
    return call | {"flattened_patches": torch.cat([places, patches], dim=-1)}


@inputs_of("deepseek_vl_hybrid")
def _two_resolutions(model, size):
    pixels = {"pixel_values": _image(model, size), "high_res_pixel_values": _image(model, size)}
    return pixels | text(model, size, [model.config.image_token_id] * 16)


@inputs_of("phi4_multimodal")
def _crops(model, size):
    side = model.config.vision_config.image_size
    patches = side // model.config.vision_config.patch_size
    tokens = 2 * (patches // 2) * (patches // 2 + 1) + 1
    return text(model, size, [model.config.vision_config.image_token_id] * tokens) | {
        "image_pixel_values": randn(size.batch, 2, 3, side, side),
        "image_sizes": torch.tensor([[side, side]] * size.batch),
        "image_attention_mask": ones(size.batch, 2, patches, patches),
    }


@inputs_of("inkling2 inkling2_loop inkling2_vision")
def _merged_patches(model, size):
    side = 2 * setting(model.config, "patch_size")
    call = {
        "pixel_values": randn(4 * size.batch, side, side, 3),
        "image_grid_thw": torch.tensor([[1, 2, 2]] * size.batch),
    }
    return call | text(model, size, [getattr(model.config, "image_token_id", 0)] * 4)


@inputs_of("oneformer")
def _image_and_task(model, size):
    return {"pixel_values": _image(model, size), "task_inputs": ids(size.batch, model.config.task_seq_len)}


@inputs_of("seggpt")
def _image_and_example(model, size):
    return {
        name: randn(size.batch, 3, 32, 32) for name in ("pixel_values", "prompt_pixel_values", "prompt_masks")
    }


@inputs_of("pp_ocrv5_mobile_rec")
def _line_of_text(model, size):
    return {"pixel_values": randn(size.batch, 3, 96, 96 + 32 * size.stretch)}


@inputs_of("granite4_vision")
def _tiles(model, size):
    pixels = {"pixel_values": _image(model, size, 2), "image_sizes": torch.tensor([[128, 128]] * size.batch)}
    return pixels | text(model, size, [model.config.image_token_id] * 10)


@inputs_of("granite_docling")
def _masked_tiles(model, size):
    pixels = {
        "pixel_values": _image(model, size, 1),
        "pixel_attention_mask": ones(size.batch, 1, dtype=torch.bool),
    }
    return next(with_text(model, size, pixels, "image"))


@inputs_of("kyutai_speech_to_text")
def _text_and_codebooks(model, size):
    return {"input_ids": ids(size.batch, 5 * size.tokens).view(size.batch, -1, 5)}


@inputs_of("musicgen musicgen_melody")
def _text_and_codes(model, size):
    return text(model, size) | {"decoder_input_ids": ids(4 * size.batch, size.tokens - 7)}


@inputs_of("pi0 pi05")
def _observation(model, size):
    config, batch = model.config, size.batch
    actions = (batch, config.chunk_size, config.max_action_dim)
    call = {
        "pixel_values": randn(batch, 1, 3, 56, 56),
        "pixel_attention_mask": ones(batch, 1, dtype=torch.bool),
    }
    call |= {"noise": randn(actions), "actions": randn(actions), "timestep": torch.rand(batch)}
    call |= {"state": randn(batch, config.max_state_dim)} if config.model_type == "pi0" else {}
    return call | text(model, size, [config.vlm_config.image_token_id] * 16)
