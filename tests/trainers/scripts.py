"""Training scripts as people write them. Each runs in one process with the plain class, or split with ours.

Both run on the ranks of a shared job, which have the libraries imported already.
"""

import contextlib
import os
import random
import warnings
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from tokenizers import Tokenizer, models, pre_tokenizers

import meshwright as mw
from meshwright.weights.shard import shard_in
from tests.hf.tiny import VOCABULARY, save_tiny

UNTIMED = ("runtime", "per_second", "preparation_time", "mfu", "step_time")
_OF_THE_JOB = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def save_model(folder, model_type="llama", **changes):
    """With a tokenizer, whose words are w2 to w100."""
    save_tiny(folder, model_type, **{"num_hidden_layers": 2} | changes)
    words = {"<pad>": 0, "</s>": 1} | {f"w{index}": index for index in range(2, VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(words, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>"
    )
    fast.save_pretrained(folder)


def token_lists(count, seed):
    """Of unequal lengths."""
    draw = random.Random(seed)
    return [[draw.randrange(2, VOCABULARY) for _ in range(draw.randint(3, 12))] for _ in range(count)]


def texts(count, seed):
    return ["".join(f" w{each}" for each in ids) for ids in token_lists(count, seed)]


def lora():
    return peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)


@contextlib.contextmanager
def alone():
    """Accelerate sees no other process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    with mock.patch.dict(os.environ), mock.patch("transformers.training_args.logger"):
        for name in _OF_THE_JOB:
            os.environ.pop(name, None)
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


def on_rank_zero(work):
    """Every rank gets the result."""
    with alone():
        result = [work() if mw.rank() == 0 else None]
    torch.distributed.broadcast_object_list(result)
    return result[0]


@contextlib.contextmanager
def without_fallbacks():
    """No shard is taken for a whole weight, and no model is captured again and again."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(this rank's shard|keeps changing|runs whole on every rank)")
        yield


def arguments(kind, folder, batch, **changes):
    settings = {
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": batch,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "learning_rate": 3e-3,
        "adam_epsilon": 1e-4,  # or Adam would make steps of the rounding errors in gradients that are zero
        "weight_decay": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }
    return kind(str(folder), **settings | changes)


def outcome(trainer):
    logs = [
        {name: value for name, value in each.items() if not any(word in name for word in UNTIMED)}
        for each in trainer.state.log_history
    ]
    return {"logs": logs, "weights": whole_weights(trainer.model)}


def whole_weights(model):
    return {name: mw.whole(each).detach().clone() for name, each in model.named_parameters()}


def assert_same(got, expected, tolerance=2e-4):
    assert [sorted(each) for each in got["logs"]] == [sorted(each) for each in expected["logs"]]
    assert len(got["logs"]) > 1
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def held_share(model):
    """Of the parameters, on this rank."""
    whole = sum(torch.Size((shard_in(each) or each).shape).numel() for each in model.parameters())
    return sum(each.numel() for each in model.parameters()) / whole


def batch_for(strategy):
    """The one on each device that makes a step's batch 6."""
    return 6 if strategy in ("tensor", "pipeline") else 6 // mw.world_size()


JOBS = pytest.mark.parametrize("job", ["2 shm", "3 shm"], indirect=True)
ONE_JOB = pytest.mark.parametrize("job", ["3 shm"], indirect=True)
STRATEGIES = pytest.mark.parametrize("strategy", ["data", "fsdp", "tensor"])
