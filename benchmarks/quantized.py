"""`quantize=` and GGUF files on 2 ranks, against llama.cpp: speed, perplexity and memory.

    python benchmarks/quantized.py MODEL [speed] [perplexity] [memory]

MODEL is a Llama in bfloat16 with a tokenizer. `make bench` builds llama.cpp, whose quantizer makes the files.
"""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import inference
import race
import torch
import torch.distributed as dist
from transformers import AutoTokenizer
from transformers.utils import cached_file

import meshwright as mw
from meshwright.runtime import split

PEERS = {"int8": "Q8_0", "int4": "Q4_0"}
TYPES = ("Q8_0", "Q4_0", "Q4_K_M")
WINDOW, WINDOWS = 512, 24


def load(name, **options):
    return mw.from_pretrained(name, progress=False, **options)


def say(text):
    if mw.rank() == 0:
        print(text, flush=True)


def speed(name, files):
    """Two roundings to 4 bits differ widely, so only the file itself gives llama.cpp's logits."""
    for quantize, kind in PEERS.items():
        say(f"quantize={quantize}")
        inference.against_llama_cpp(name, kind, load(name, quantize=quantize), tolerance=1)
    for kind, file in files.items():
        say(f"The {kind} file")
        inference.against_llama_cpp(name, kind, load(file), tolerance=0.15)


@torch.no_grad()
def perplexity(name, files):
    """On evenly spaced windows of Python's language reference, which comes with Python."""
    ids = torch.tensor(
        AutoTokenizer.from_pretrained(name)("\n".join(map(topics.get, sorted(topics)))).input_ids
    )
    windows = ids[: len(ids) // WINDOW * WINDOW].view(-1, 1, WINDOW)
    windows = windows[:: len(windows) // WINDOWS][:WINDOWS]
    models = {"float32": (name, None)} | {each: (name, each) for each in PEERS}
    found = {}
    for label, (source, quantize) in (models | {kind: (file, None) for kind, file in files.items()}).items():
        model = load(source, quantize=quantize, dtype="float32")
        losses = [model(each, labels=each, use_cache=False).loss for each in windows]
        found[label] = float(torch.stack(losses).mean().exp())
        say(f"Perplexity of {label:8} {found[label]:7.3f}  {found[label] / found['float32'] - 1:+.2%}")


def resident(field):
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def memory(name, files):
    """The peak is taken from when the first weight is read, and counts all but the pages of libraries."""
    load_shards, seen = split.load_shards, {}

    def measured(*args, **kwargs):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
        before = resident("VmRSS") - resident("RssFile")
        _, seen["seconds"] = race.timed(lambda: load_shards(*args, **kwargs))
        seen["peak"] = resident("VmHWM") - resident("RssFile") - before

    split.load_shards = measured
    layer = sum(each.nbytes for each in race.plain(name, "bfloat16").model.layers[0].parameters())
    say(f"A dense layer has {layer / 1e6:.1f} MB")
    cases = {kind: (file, None, file) for kind, file in files.items()}
    cases |= {quantize: (name, quantize, files[kind]) for quantize, kind in PEERS.items()}
    for label, (source, quantize, file) in cases.items():
        held = sum(each.nbytes for each in load(source, quantize=quantize).parameters())
        total, above = torch.tensor(held), torch.tensor(seen["peak"] - held)
        dist.all_reduce(total)
        dist.all_reduce(above, dist.ReduceOp.MAX)
        size = os.path.getsize(file)
        say(f"{label:8} of {Path(file).name}, rank 0 holds {held / size:.3f} and both {total / size:.3f}")
        say(f"{'':8} loading takes {seen['seconds']:.2f} s, and {above / 1e6:.1f} MB beside the weights")
    split.load_shards = load_shards


def worker(name, *parts):
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        files = {kind: f"{folder[0]}/{kind}.gguf" for kind in TYPES}
        for kind, file in files.items() if mw.rank() == 0 else ():
            source = Path(cached_file(name, "model.safetensors")).parent
            subprocess.run(
                [inference.PEERS_PYTHON, inference.PEER.with_name("convert.py"), source, kind, file],
                check=True,
            )
        dist.barrier()
        for part in (memory, speed, perplexity):
            if not parts or part.__name__ in parts:
                part(name, files)
        dist.barrier()


if __name__ == "__main__":
    race.main(__file__, worker)
