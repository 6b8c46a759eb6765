"""Holds a plan's estimates against real runs: peak memory, and the order of candidate plans by time.

meshwright launch -n 2 --device cpu benchmarks/estimates.py [inference|training]
"""

import itertools
import statistics
import sys
import time

import torch
import torch.distributed as dist
import transformers
from torch.profiler import ProfilerActivity, profile

import meshwright as mw
from meshwright.backends.cpu import arena

ROUNDS = 5
SIZES = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_hidden_layers": 4}
CANDIDATES = {
    "replicated": {"search": False},
    **{name: {"strategy": name} for name in ("tensor", "data", "fsdp")},
}
TRAINING_CANDIDATES = {
    **{name: {"strategy": name} for name in ("tensor", "data", "fsdp", "pipeline")},
    "recompute": {"strategy": "data", "recompute": True},
}


def models():
    llama = transformers.LlamaConfig(**SIZES, vocab_size=8000, use_cache=False)
    yield "Llama, 2 x 4", transformers.LlamaForCausalLM(llama), {"input_ids": torch.randint(8000, (2, 4))}
    bert = transformers.BertConfig(**SIZES, vocab_size=8000)
    yield "BERT, 8 x 128", transformers.BertModel(bert), {"input_ids": torch.randint(8000, (8, 128))}
    vit = transformers.ViTConfig(**SIZES, image_size=128)
    yield "ViT, 4 images", transformers.ViTModel(vit), {"pixel_values": torch.randn(4, 3, 128, 128)}


def models_with_losses():
    ids = torch.randint(8000, (8, 64))
    llama = transformers.LlamaConfig(**SIZES, vocab_size=8000, use_cache=False)
    yield "Llama, 8 x 64", transformers.LlamaForCausalLM(llama), {"input_ids": ids, "labels": ids}
    bert = transformers.BertConfig(**SIZES, vocab_size=8000)
    yield "BERT, 8 x 64", transformers.BertForMaskedLM(bert), {"input_ids": ids, "labels": ids}
    vit = transformers.ViTConfig(
        **SIZES, image_size=128, num_labels=9, problem_type="single_label_classification"
    )
    images = {"pixel_values": torch.randn(8, 3, 128, 128), "labels": torch.arange(8)}
    yield "ViT, 8 images", transformers.ViTForImageClassification(vit), images


class Run:
    def __init__(self, model, inputs, plan, trains):
        self.inputs, self.split = inputs, mw.parallelize(model, (), inputs, plan=plan)
        self.optimizer = torch.optim.AdamW(self.split.parameters()) if trains else None

    def step(self):
        if self.optimizer is None:
            self.split(**self.inputs)
            return
        mw.forward_backward(self.split, **self.inputs)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def seconds(self):
        dist.barrier()
        start = time.perf_counter()
        self.step()
        return time.perf_counter() - start

    def peak_bytes(self):
        """What stays between steps, and the most that torch's allocator holds beyond that during one."""
        vars(arena._kept).clear()  # or the interpreter's memory would be there already, and go uncounted
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
            self.step()
        events = [each for each in run.profiler.kineto_results.events() if each.name() == "[memory]"]
        changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
        states = self.optimizer.state.values() if self.optimizer else ()
        held = [*self.inputs.values(), *self.split.parameters(), *self.split.buffers()]
        held += [tensor for state in states for tensor in state.values()]
        return max(itertools.accumulate(changes)) + sum(each.nbytes for each in held)


def compare(title, model, inputs, candidates, trains):
    mesh = mw.init()
    plans = {
        name: mw.plan(model, (), inputs, mesh=mesh, train=trains, **each) for name, each in candidates.items()
    }
    runs = {name: Run(model, inputs, plan, trains) for name, plan in plans.items()}
    rounds = [[run.seconds() for run in runs.values()] for _ in range(ROUNDS + 1)]
    for (name, plan), times in zip(plans.items(), zip(*rounds[1:], strict=True), strict=True):
        peak = runs[name].peak_bytes()
        if mw.rank() == 0:
            print(
                f"{title:14} {name:10} peak {peak / 2**20:6.1f} MiB, estimate "
                f"{plan.peak_bytes[0] / peak - 1:+6.1%}; step {statistics.median(times) * 1e3:6.1f} ms, "
                f"estimate {plan.step_seconds * 1e3:6.1f} ms",
                flush=True,
            )


if __name__ == "__main__":
    torch.manual_seed(0)
    for title, model, inputs in models() if "training" not in sys.argv else ():
        compare(title, model.eval(), inputs, CANDIDATES, trains=False)
    for title, model, inputs in models_with_losses() if "inference" not in sys.argv else ():
        compare(title, model.train(), inputs, TRAINING_CANDIDATES, trains=True)
