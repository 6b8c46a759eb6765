"""Tiny random models of real architectures, with sizes that do not divide evenly."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from meshwright.distributed.thread_world import run_ranks
from meshwright.hf.pretrained import load
from meshwright.hf.repository import Repository

VOCABULARY = 101
SIZES = {
    "vocab_size vocab_size_per_layer_input": VOCABULARY,
    "hidden_size d_model n_embd word_embed_proj_dim embedding_size lru_width": 96,
    "intermediate_size ffn_dim n_inner decoder_ffn_dim ffn_hidden_size dff intermediate_size_mlp": 100,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 28,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers": 4,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads": 6,
    "num_key_value_heads num_kv_heads": 3,
    "head_dim v_head_dim kv_lora_rank q_lora_rank attention_head_dim": 16,
    "rotary_dim qk_rope_head_dim qk_nope_head_dim": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_topk moe_k": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "sliding_window attention_chunk_size window_size": 6,
    "max_position_embeddings n_positions": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
}


def tiny_config(model_type, **changes):
    defaults = vars(AutoConfig.for_model(model_type))
    sizes = {name: size for names, size in SIZES.items() for name in names.split()}
    always = ("num_key_value_heads", "pad_token_id")
    settings = {
        name: size
        for name, size in sizes.items()
        if isinstance(defaults.get(name), int) or (name in always and name in defaults)
    }
    if "qk_rope_head_dim" in defaults:
        settings.pop("head_dim", None)
        settings["num_key_value_heads"] = 6
    return AutoConfig.for_model(model_type, **settings | changes)


def save_tiny(folder, model_type, max_shard_size="1GB", **changes):
    """Saves a model, and returns what plain transformers loads from the folder."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(model_type, **changes))
    with torch.no_grad():  # biases of zero and norms of one would hide mistakes
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = None
    model.generation_config.pad_token_id = 0
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return AutoModelForCausalLM.from_pretrained(folder)


def on_ranks(size, folder, work, **options):
    """`work(model)` on each of `size` simulated ranks."""
    return run_ranks(size, lambda world: work(load(world, Repository(str(folder), {}, False), **options)))


def prompts():
    """One prompt, a left-padded batch, and a single token."""
    ids = torch.randint(2, VOCABULARY, (3, 9), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(9) >= torch.tensor([[0], [4], [7]])).long()
    return [
        {"input_ids": ids[:1, :5]},
        {"input_ids": ids * mask, "attention_mask": mask},
        {"input_ids": ids[:1, :1]},
    ]


def greedy(model):
    options = {
        "max_new_tokens": 6,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    outputs = [model.generate(**prompt, **options) for prompt in prompts()]
    return [(output.sequences, torch.stack(output.logits)) for output in outputs]


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())
