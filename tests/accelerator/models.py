"""What the cases share: tiny models with random weights, and the unsplit model's verdict on tokens."""

import torch
from transformers import AutoModelForCausalLM

import meshwright as mw
from meshwright.distributed.init import current_job
from tests.accelerator.case import Skip
from tests.hf.tiny import VOCABULARY, save_tiny


def saved(folder, model_type="llama", **changes):
    """The folder of a tiny model with two layers, which rank 0 writes. Every rank calls this."""
    changes = {"num_hidden_layers": 2} | changes
    path = folder / "-".join([model_type, *map(str, changes.values())])
    if mw.rank() == 0 and not path.exists():
        save_tiny(path, model_type, **changes)
    current_job().numbers(0)
    torch.manual_seed(0)
    return str(path)


def plain(path, dtype=torch.float32, **options):
    """The unsplit model, on this rank's device. torch_npu lacks what transformers' own experts would take."""
    options.setdefault("experts_implementation", "eager")
    return AutoModelForCausalLM.from_pretrained(path, dtype=dtype, **options).to(mw.device())


def require_bfloat16():
    if not current_job().supports_bfloat16():
        raise Skip("These devices have no bfloat16.")


def prompt(rows, length):
    """On the device. Rows after the first are padded on the left."""
    ids = torch.randint(2, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = (torch.arange(length) >= torch.arange(rows).mul(2).clamp(max=length - 1).unsqueeze(1)).long()
    return {"input_ids": (ids * mask).to(mw.device()), "attention_mask": mask.to(mw.device())}


@torch.no_grad()
def logits_along(model, inputs, tokens):
    """What `model` gives at each step, if it is fed the `tokens` that some model generated from `inputs`."""
    length = inputs["input_ids"].shape[1]
    mask = torch.cat([inputs["attention_mask"], torch.ones_like(tokens[:, length:])], 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    output = model(input_ids=tokens, attention_mask=mask, position_ids=positions)
    return output.logits[:, length - 1 : -1].float()


def shortfall(logits, tokens):
    """How far below the largest logit the worst of the generated tokens is."""
    chosen = logits.gather(-1, tokens[:, -logits.shape[1] :].unsqueeze(-1)).squeeze(-1)
    return (logits.amax(-1) - chosen).max().item()
