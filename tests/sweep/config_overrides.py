"""What single architectures of transformers need besides the general shrinking.

Most entries fill a field that the default config leaves empty, or keep two sizes in the ratio that they need.
"""


def _for_each(names, fields):
    return dict.fromkeys(names.split(), fields)


_EXPERTS = {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
_SERIES = {"prediction_length": 4, "context_length": 8, "lags_sequence": [1, 2], "num_time_features": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_VISUAL_TOKENS = range(100, 164)
_LETTERS = str.maketrans("0123456789", "ABCDEFGHIJ")

ARGUMENTS = {
    **_for_each("autoformer informer time_series_transformer", _SERIES | {"moving_average": 3}),
    **_for_each("gemma4 embedding_gemma2 gemma4_unified", {"vision_config": {}}),
    "hrm_text": {"num_hidden_layers": 1, "H_cycles": 1, "L_cycles": 1},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "lw_detr": {"projector_scale_factors": [1.0]},
    "timm_backbone": {"backbone": "resnet10t"},
    "timm_wrapper": {"architecture": "resnet10t"},
}
"""For the config's constructor, by architecture."""

OVERRIDES = {
    **_for_each("hunyuan_v1_dense hunyuan_v1_moe ministral", {"head_dim": 16}),
    **_for_each("codegen gptj", {"rotary_dim": 8}),
    **_for_each("esmc fastspeech2_conformer speecht5 vits", {"vocab_size": 256}),
    **_for_each(
        "blip-2 instructblip instructblipvideo",
        {"image_token_index": 200, "video_token_index": 201, "num_query_tokens": 4},
    ),
    **_for_each(
        "minicpm_ocr minicpmv4_6 minicpmv4_7",
        {
            "image_token_id": 200,
            "video_token_id": 201,
            "insert_layer_id": 0,
            "vision_config.insert_layer_id": 0,
        },
    ),
    **_for_each("qwen2_5_omni_thinker qwen3_omni_moe_thinker", {"vision_start_token_id": 200}),
    **_for_each("muse_glimmer muse_spark", {"out_hidden_size": 256}),
    **_for_each("sam_vision_model sam_hq_vision_model", {"num_pos_feats": 32, "window_size": 2}),
    **_for_each(
        "lw_detr_vit rf_detr_dinov2",
        {
            "_out_features": ["stage1"],
            "_out_indices": [1],
            "stage_names": ["stem", "stage1"],
            "num_windows": 1,
            "num_windows_side": 1,
        },
    ),
    **_for_each(
        "efficientnet align_vision_model",
        {"width_coefficient": 0.25, "depth_coefficient": 0.1, "hidden_dim": 320, "num_hidden_layers": 7},
    ),
    **_for_each("mobilenet_v1 mobilenet_v2", {"depth_multiplier": 0.25}),
    **_for_each(
        "dac dac_encoder",
        {"encoder_hidden_size": 4, "decoder_hidden_size": 32, "hidden_size": 64, "n_codebooks": 2},
    ),
    **_for_each("neucodec xcodec2", {"encoder_hidden_size": 2}),
    "apertus1p5": {
        "image_token_offset": 100,
        "audio_token_offset": 170,
        "vision_config.codebook_size": 64,
        "audio_config.codebook_size": 16,
    },
    "apertus1p5_vision_tokenizer": {
        "base_channels": 32,
        "channel_multiplier": (1, 1),
        "num_res_blocks": 1,
        "spatial_scale_factor": 2,
    },
    "aria": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "audio-spectrogram-transformer": {"num_mel_bins": 36, "max_length": 46},
    "bamba": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "bit": {"num_groups": 2},
    "blt": {
        "num_hidden_layers": 1,
        "global_config.hidden_size": 128,
        "global_config.head_dim": 32,
        "encoder_config.hidden_size_global": 128,
        "decoder_config.hidden_size_global": 128,
        "encoder_hash_byte_group_size": [3],
    },
    "bros": {"dim_bbox_sinusoid_emb_2d": 16, "dim_bbox_sinusoid_emb_1d": 2, "dim_bbox_projection": 16},
    "chameleon": {
        "vocabulary_map": {"<image>": 200}
        | {f"IMGIMG{str(code).translate(_LETTERS)}Z": token for code, token in enumerate(_VISUAL_TOKENS)},
        "image_token_id": 200,
    },
    "chameleon_vqgan": {
        "num_embeddings": 64,
        "base_channels": 32,
        "channel_multiplier": [1, 1],
        "num_res_blocks": 1,
        "resolution": 8,
        "image_size": 8,
    },
    "clap_audio_model": {
        "spec_size": 64,
        "num_mel_bins": 16,
        "patch_embeds_hidden_size": 16,
        "hidden_size": 32,
        "depths": (1, 1),
        "num_attention_heads": (2, 4),
    },
    "clvp_encoder": {"hidden_size": 128},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [4, 2, 2]}}},
    "align": {"projection_dim": 80},
    "autoformer": {"label_length": 2},
    "esm": {"vocab_size": 256, "pad_token_id": 1, "position_embedding_type": "rotary"},
    "voxtral": {"audio_token_id": 200},
    **_for_each(
        "swin maskformer-swin donut-swin", {"embed_dim": 12, "hidden_size": 96, "depths": (2, 1, 1, 1)}
    ),
    "oneformer": {"decoder_layers": 2},
    "cvt": {"depth": (1, 2, 3), "embed_dim": (16, 24, 48)},
    "dbrx": {"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0, "ffn_config.hidden_size": 64},
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [32, 64], "window_size": 2},
    "deepseek_ocr2_text": _EXPERTS | {"mlp_layer_types": ["sparse"]},
    "deepseek_v2": _EXPERTS,
    "depth_pro": {
        "patch_size": 56,
        "intermediate_hook_ids": (0,),
        "intermediate_feature_dims": (32,),
        "scaled_images_ratios": (0.5, 1),
        "scaled_images_overlap_ratios": (0.0, 0.25),
        "scaled_images_feature_dims": (32, 32),
        "image_size": 112,
    },
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96},
    "diffusion_gemma": {"canvas_length": 4},
    "dory": {
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    },
    "dots1": _EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 1},
    "emu3": {
        "vocabulary_map": {"<image>": 200, "<|extra_200|>": 201}
        | {f"<|visual token {code:06}|>": token for code, token in enumerate(_VISUAL_TOKENS)},
        "image_token_id": 200,
    },
    "emu3_vqgan": {
        "codebook_size": 64,
        "base_channels": 32,
        "channel_multiplier": [1, 1],
        "num_res_blocks": 1,
        "attn_resolutions": [1],
        "hidden_size": 32,
        "image_size": 8,
    },
    "ernie4_5_vl_moe_text": {"rope_parameters.mrope_section": [3, 3, 2]},
    "fastspeech2_conformer_hifigan": {
        "upsample_initial_channel": 32,
        "resblock_kernel_sizes": [3],
        "resblock_dilation_sizes": [[1]],
        "model_in_dim": 80,
    },
    "gemma4_audio": {"subsampling_conv_channels": [128, 8]},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "hiera": {"embed_dim": 16, "hidden_size": 128},
    "hrm_text": {"num_hidden_layers": 2},
    "hunyuan_vl_text": {"head_dim": 16, "rope_parameters.mrope_section": [2, 2, 2, 2]},
    "jamba": {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1},
    "janus_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1},
    "kolibri1_1": {
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "mlp_only_layers": [0],
        "index_pool_size": 8,
        "index_compression": 2,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
    },
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8, "input_size": 64},
    "led": {"attention_window": [4], "max_encoder_position_embeddings": 128},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": 256},
    "llama4_text": {"moe_layers": [1]},
    "longformer": {"num_hidden_layers": 2, "attention_window": [4, 4]},
    "mamba2": {"head_dim": 32},
    "mgp-str": {"image_size": (16, 32), "num_bpe_labels": 64, "num_wordpiece_labels": 64},
    "mistral4": {"head_dim": 32},
    "mllama_text_model": {"num_hidden_layers": 2, "cross_attention_layers": [1]},
    "mllama_vision_model": {
        "num_global_layers": 1,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 128,
    },
    "mobilevit": {"hidden_sizes": (16, 24, 32)},
    "mobilevitv2": {"width_multiplier": 0.25},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"num_hidden_layers": 2, "block_types": ["recurrent", "attention"]},
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local", "lsh"],
        "num_hidden_layers": 2,
        "hash_seed": 0,
        "feed_forward_size": 96,
    },
    "sam2_hiera_det_model": {"hidden_size": 12, "window_size_per_stage": [8, 4, 2, 2]},
    "sam2_vision_model": {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]},
    "sam3_vision_model": {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]},
    "rwkv": {"num_hidden_layers": 2},
    "seggpt": {
        "num_hidden_layers": 2,
        "image_size": (64, 32),
        "intermediate_hidden_state_indices": (1,),
        "merge_index": 0,
        "pretrain_image_size": 32,
    },
    "step3p5": {"sliding_window": 8},
    "swin2sr": {"depths": (2,), "num_heads": (4,), "num_layers": 1, "image_size": 8},
    "t5gemma2_encoder": {"text_config.dropout_rate": 0.0},
    "tvp": {"max_img_size": 128, "visual_prompt_size": 8, "num_frames": 2},
    "univnet": {
        "resblock_kernel_sizes": [3],
        "resblock_stride_sizes": [4],
        "resblock_dilation_sizes": [[1, 3]],
        "model_hidden_channels": 8,
        "kernel_predictor_num_blocks": 1,
    },
    "vits": {
        "vocab_size": 256,
        "resblock_kernel_sizes": [3],
        "resblock_dilation_sizes": [[1]],
        "upsample_rates": [4],
        "upsample_kernel_sizes": [8],
        "flow_size": 16,
        "prior_encoder_num_flows": 1,
        "duration_predictor_num_flows": 2,
        "posterior_encoder_num_wavenet_layers": 1,
    },
    "videoprism_vision_model": {"num_spatial_layers": 1, "num_temporal_layers": 1, "num_auxiliary_layers": 1},
    "voxtral_encoder": {"intermediate_size": 256},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {"hybrid_layer_ids": [1], "attention_hidden_size": 128, "attention_head_dim": 32},
}
"""For a shrunk config or one of its parts, by its `model_type`."""

WIDTHS_OF = {"align": "kept", "efficientnet": "kept", "bit": "scaled", "focalnet": "scaled", "hiera": "kept"}
"""Where another way to narrow the model than the first that runs is needed."""

CLASSES = {
    "speecht5": "SpeechT5ForSpeechToText",
    "reformer": "ReformerModel",
    "musicgen": "MusicgenForConditionalGeneration",
    "musicgen_melody": "MusicgenMelodyForConditionalGeneration",
}

NEED_DECODER_PROMPT = {"cohere_asr_v2"}

GENERATE_OPTIONS = {
    "voxtral_realtime": {"do_sample": False},
    "higgs_audio_v2": {"max_new_tokens": 3, "do_sample": False},
}
"""In place of the usual ones."""
