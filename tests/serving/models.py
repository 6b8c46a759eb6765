"""Tiny models with a tokenizer, and what the unsplit ones answer."""

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers

from tests.hf.tiny import save_tiny

TEMPLATE = (
    "{% for each in messages %}<|turn|>{{ each.role }}\n{{ each.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
END = 256


def byte_tokenizer(template=TEMPLATE, special=()):
    """A token for each byte, so that a random model cuts characters and stop strings in every way."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>", "<|turn|>", *special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=template
    )


def save_with_tokenizer(folder, model_type="llama", tokenizer=None, **changes):
    tokenizer = tokenizer or byte_tokenizer()
    tokenizer.save_pretrained(folder)
    changes = {"vocab_size": len(tokenizer), "num_hidden_layers": 2} | changes
    model = save_tiny(folder, model_type, **changes)
    model.generation_config.eos_token_id = END
    model.generation_config.save_pretrained(folder)
    return model, tokenizer


@torch.no_grad()
def greedy(model, prompt, tokens, **options):
    """The new tokens, and the logprobs at each."""
    ids = torch.tensor([prompt], device=model.device)
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **options
    )
    logprobs = torch.cat(output.logits).log_softmax(1).cpu()
    return output.sequences[0, -len(logprobs) :].tolist(), logprobs
