"""Shrinks a transformers config by the names of its fields, and keeps each kind of layer that it has."""

import copy
import re

from transformers import PreTrainedConfig

from tests.sweep.config_overrides import OVERRIDES

VOCABULARY, TEXT_IDS = 256, range(40, 100)
"""Special tokens have ids outside `TEXT_IDS`."""

WIDTHS = ("uniform", "scaled", "kept")
"""The ways to narrow a model: all widths alike, each an eighth of itself, or not at all."""

_FEEDFORWARD = re.compile(
    r"intermediate_(size|dim)|ffn_(dim|hidden)|feed_?forward|mlp_dim|linear_units|^(d_?ff|dim_ff|[nd]_inner)$|moe_hidden|expert_dim"
)
_HEAD = re.compile(r"head_?dim|dim_head|^d_(kv|head)$|_d_head|head_size|kv_channels|query_pre_attn")
_WIDTH = re.compile(
    r"hidden_size|_dims?$|^dim$|d_model|n_embd|emb(edding)?_size|channel|_rank$|lowrank|_width$|(proj|projection|output|state)_size|d_state|d_latents|dimension$|dim_per_stage"
)
_INPUT = re.compile(r"^(num|in|input|audio)_channels$|max_action_dim|mel|feature_projection_input|patch_dim")
_DEPTH = re.compile(
    r"(^|_)(num_hidden_layers|num_layers|n_layers?|depth)$|(en|de)coder_layers$|^(layers|num_blocks|[lrx]_layers)$"
)
_STAGE_DEPTHS = re.compile(
    r"^depths?$|blocks_per_stage|block_repeats|stage_num_blocks|stage_numb_of_layers|block_sizes|n_attn_blocks"
)
_HEADS = re.compile(r"(^|_)n?_?heads?$")
_KV_HEADS = re.compile(r"key_value|kv_heads|key_heads|query_groups")
_TOKEN = re.compile(r"token(_ids?|_index)?$|(pad|bos|eos|unk|mask)_index$|^im_\w+_id$|_patch_id$")
_PERIOD = re.compile(r"period|interval|first_k|sparse_step|layer_step|every_n|layer_freq|dense_layers")
_STATE_SPACE_HEADS = (("mamba_n_heads", "mamba_d_head"), ("n_mamba_heads", "mamba_headdim"))
_LIMITS = {
    r"vocab(_size)?(_per_layer_input|_base)?$|codebook_size|^num_embeddings$|hash_buckets": VOCABULARY,
    r"max_(\w+_)?position_embeddings|^n_positions$|^n_ctx$|max_seq_len|max_target_positions": 128,
    r"max_source_positions": 32,
    r"^(mamba_d_ssm|upsample_groups)$": 64,
    r"^num_filters$": 4,
    r"^sliding_window(_size)?$|^local_attention$|attention_chunk_size|^(mamba_)?chunk_size$|^index_topk$": 8,
    r"^num_queries$|^num_denoising$|latent_query_num|two_stage_num_proposals|num_conv_pos_embeddings$": 8,
    r"(num|n)_(local_|routed_)?experts$|num_conv_pos_embedding_groups|zero_expert_num": 4,
    r"num_codebooks|num_quantizers": 4,
    r"experts_per_tok|^moe_(top_?)?k$|^top_k_experts$": 2,
    r"^n_groups?$|topk_group|first_k_dense_replace|num_expert_group|num_dense_layers": 1,
}


def shrink(config, widths):
    _shrink(config, widths, {})
    return config


def _parts(config):
    return [each for each in vars(config).values() if isinstance(each, PreTrainedConfig)]


def _shrink(config, widths, tokens):
    for part in _parts(config):
        _shrink(part, widths, tokens)
    fields = vars(config)
    before = dict(fields)
    _fewer_layers(fields)
    for name, value in list(fields.items()):
        if _TOKEN.search(name) and not re.search("^(num|max|n)_|_per_", name):
            fields[name] = _each(value, lambda old: _token(old, tokens))
        elif limit := next((most for pattern, most in _LIMITS.items() if re.search(pattern, name)), None):
            fields[name] = _each(value, lambda old, limit=limit: min(old, limit))
        elif _STAGE_DEPTHS.search(name) and isinstance(value, list | tuple):
            fields[name] = _each(value, lambda old: min(old, 1))
        elif widths != "kept" and not _INPUT.search(name):
            fields[name] = _narrowed(name, value, before, widths)
    _smaller_images(fields)
    _settle(fields)
    for path, value in OVERRIDES.get(config.model_type, {}).items():
        *parents, name = path.split(".")
        owner = config
        for parent in parents:
            owner = getattr(owner, parent)
        (owner if isinstance(owner, dict) else vars(owner))[name] = copy.deepcopy(value)


def _each(value, change):
    if isinstance(value, list | tuple):
        return type(value)(_each(item, change) for item in value)
    return change(value) if type(value) is int else value


def _token(old, tokens):
    return old if old < TEXT_IDS.start else tokens.setdefault(old, VOCABULARY - 1 - len(tokens))


def _fewer_layers(fields):
    """Lists with an entry for each layer keep the first layer of each kind."""
    depths = {name: value for name, value in fields.items() if _DEPTH.search(name) and type(value) is int}
    if "depths" in fields or "block_sizes" in fields or "num_encoder_blocks" in fields:
        depths.pop("num_layers", None)  # it counts the stages
    lists = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list | tuple) and len(value) in depths.values() and len(value) > 4
    }
    lists |= {
        name: value
        for name, value in fields.items()
        if name.endswith(("layer_types", "block_type")) and value and not name.startswith("mtp")
    }
    kinds = [value for value in lists.values() if isinstance(value[0], str)]
    layers = 2 if any(_PERIOD.search(name) and value for name, value in fields.items()) else 1
    firsts = {each.index(kind) for each in kinds for kind in each}
    picked = sorted(
        firsts
        | set([index for index in range(layers) if index not in firsts][: max(layers - len(firsts), 0)])
    )
    fields |= {name: min(value, len(picked)) for name, value in depths.items()}
    fields |= {name: type(value)(value[i] for i in picked if i < len(value)) for name, value in lists.items()}


def _narrowed(name, value, before, widths):
    if _HEADS.search(name) or _KV_HEADS.search(name):
        if type(value) is not int:
            return _each(value, lambda old: min(old, 4)) if "per_layer" in name else value
        is_grouped = _KV_HEADS.search(name) and value != before.get("num_attention_heads")
        return min(value, 2) if is_grouped else 4 if value > 2 else value
    most = (
        16 if _HEAD.search(name) else 96 if _FEEDFORWARD.search(name) else 64 if _WIDTH.search(name) else None
    )
    if not most:
        return value
    if widths == "scaled" and most != 16:
        return _each(value, lambda old: old // 8 if old % 8 == 0 and old > 16 else old)
    if isinstance(value, list | tuple) and len(set(map(str, value))) > 1 and most == 64:
        return _each(value, lambda old: max(old // 8, 8) if old % 8 == 0 and old > 16 else old)
    return _each(value, lambda old: min(old, most))


def _smaller_images(fields):
    """Four patches a side, or enough pixels for a pyramid of stages."""
    patch = fields.get("patch_size")
    side = 4 * patch if type(patch) is int and patch >= 8 else 64
    for name in ("image_size", "img_size"):
        if name in fields:
            fields[name] = _each(fields[name], lambda old: min(old, side))


def _settle(fields):
    """The fields that depend on others."""
    layers = fields.get("num_hidden_layers", fields.get("depth"))
    if "qk_rope_head_dim" in fields and fields["qk_rope_head_dim"] is not None:
        if "qk_head_dim" in fields:
            fields["qk_head_dim"] = fields["qk_rope_head_dim"] + fields["qk_nope_head_dim"]
        if fields.get("index_head_dim"):
            fields["index_head_dim"] = 32
    for name in ("vision_feature_layer", "vision_feature_layers"):
        if name in fields:
            fields[name] = _each(fields[name], lambda _: -1)
    for name in ("deepstack_visual_indexes", "fullatt_block_indexes", "global_attn_indexes"):
        if fields.get(name) and type(layers) is int:
            fields[name] = [layers - 1]
    for heads, width in _STATE_SPACE_HEADS:
        if heads in fields and width in fields:
            inner = fields.get("mamba_d_ssm") or 2 * fields["hidden_size"]
            fields[width] = inner // fields[heads]
    if "depths" in fields and type(fields.get("window_size")) is int:
        fields["window_size"] = 2
    if "image_embedding_size" in fields:
        fields["image_embedding_size"] = fields["image_size"] // fields["patch_size"]
    if "mm_tokens_per_image" in fields:
        fields["mm_tokens_per_image"] = 4
    if "image_grid_pinpoints" in fields:
        fields["image_grid_pinpoints"] = [[fields["vision_config"].image_size] * 2]
    if fields.get("num_kv_shared_layers"):
        fields["num_kv_shared_layers"] = 0


def fit_rotary_sections(model):
    """Multimodal RoPE deals its frequencies out to time, height and width, by counts meant for full size."""
    for module in model.modules():
        sections, frequencies = getattr(module, "mrope_section", None), getattr(module, "inv_freq", None)
        if (
            isinstance(sections, list | tuple)
            and frequencies is not None
            and sum(sections) != len(frequencies)
        ):
            share, parts = len(frequencies) // len(sections), len(sections)
            return [share] * (parts - 1) + [len(frequencies) - share * (parts - 1)]
    return None
