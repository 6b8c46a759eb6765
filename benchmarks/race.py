"""What the speed benchmarks share: the race model, taking turns, and this machine's limits."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.distributed import DistributedConfig

import meshwright as mw
from meshwright.backends.cpu.products import multiply_in_c

BOTH_CORES = "2 threads"
"""How the label of a contender ends that rank 0 runs alone."""
OURS, ONE_PROCESS, THEIR_TP = "Meshwright", f"one process, {BOTH_CORES}", "transformers' tensor parallelism"
THEIR_COMPILED = f"{THEIR_TP}, compiled"
RACE = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "vocab_size": 32_000}
RACE |= {"num_attention_heads": 16, "num_key_value_heads": 4}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@contextlib.contextmanager
def race_model(dtype=torch.float32, **changes):
    """The folder of a Llama with random weights, which every peer can run."""
    with tempfile.TemporaryDirectory(prefix="race-") as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(LlamaConfig(**RACE | changes)).to(dtype).save_pretrained(folder)
        yield folder


def is_race(name):
    return os.path.basename(name).startswith("race-")


def launch(script, ranks, *arguments, **options):
    command = [sys.executable, "-m", "meshwright", "launch", "-n", ranks, "--device", "cpu", script]
    return subprocess.run([*map(str, command), *map(str, arguments)], check=True, **options)


def main(script, worker, dtype=torch.float32):
    """Runs `worker(model)` on 2 ranks, for the model on the command line or else the race model."""
    if "RANK" in os.environ:
        mw.init()
        worker(*sys.argv[1:])
        return
    with contextlib.nullcontext(sys.argv[1]) if sys.argv[1:] else race_model(dtype) as name:
        launch(script, 2, name, *sys.argv[2:])


def plain(name, dtype="float32", **options):
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options)


def their_tensor_parallel(name, dtype="float32"):
    return plain(name, dtype, distributed_config=DistributedConfig(tp_size=2, tp_plan="auto"))


def compiled(model):
    model.forward = torch.compile(model.forward)
    return model


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def take_turns(contenders, rounds):
    """Each contender gives a result and its seconds. The first round warms up, and has no time."""
    results, seconds = {label: [] for label in contenders}, {label: [] for label in contenders}
    for turn in range(rounds + 1):
        for label, work in contenders.items():
            torch.set_num_threads(2 if label.endswith(BOTH_CORES) else 1)
            dist.barrier()  # rank 1 sleeps here while rank 0 has both cores
            if not label.endswith(BOTH_CORES) or mw.rank() == 0:
                result, taken = work()
                results[label].append(result)
                seconds[label] += [taken] * (turn > 0)
    torch.set_num_threads(1)
    dist.barrier()
    return {label: each for label, each in results.items() if each}, seconds


def report(title, seconds, least=None):
    """`least` is the time that the machine's limit allows."""
    if mw.rank() == 0:
        share = f"; {least / statistics.median(seconds[OURS]):.0%} of the machine's limit" if least else ""
        print(f"{title}{share}")
        for label, times in seconds.items():
            ratio = statistics.median(
                theirs / ours for theirs, ours in zip(times, seconds[OURS], strict=True)
            )
            median, low, high = (1000 * pick(times) for pick in (statistics.median, min, max))
            print(f"  {label:44} {median:8.1f} ms ({low:.1f} to {high:.1f})  {ratio:.2f}x", flush=True)


def limits():
    """Bytes read and float32 operations per second, of both ranks at once."""
    large, square = torch.ones(65536, 1024), torch.ones(1536, 1536)

    def best(work, amount):
        _, seconds = take_turns({OURS: lambda: timed(work)}, 9)
        rate = torch.tensor(amount / min(seconds[OURS]))
        dist.all_reduce(rate)
        return float(rate)

    readers = (
        large.sum,
        lambda: large @ large[0],
        lambda: multiply_in_c(large[:1], large, None, torch.empty(1, len(large))),
    )
    bandwidth = max(best(each, large.nbytes) for each in readers)
    libraries = (
        torch.nn.functional.linear,
        lambda x, weight: multiply_in_c(x, weight, None, torch.empty_like(x)),
    )
    flops = max(
        best(lambda each=each: each(square, square).shape, 2 * len(square) ** 3) for each in libraries
    )
    if mw.rank() == 0:
        print(f"This machine: {bandwidth / 1e9:.1f} GB/s of reads, {flops / 1e9:.0f} GFLOP/s")
    return bandwidth, flops


def multiplied_weights(name):
    """The weights that every token is multiplied by: all but an embedding that is only looked up."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name))
    parts = (each for each in model.modules() if not isinstance(each, torch.nn.Embedding))
    return sum(weight.numel() for part in parts for weight in part.parameters(recurse=False))
