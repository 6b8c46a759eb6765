"""Peak memory of training the race model, above a bare worker's: 2 ranks against one process.

Also whether memory stays flat in long runs of a small model.
"""

import re
import sys
from pathlib import Path

import psutil
import race
import torch

import meshwright as mw
from meshwright.hf.compat import CACHE

BATCH, TOKENS, STEPS = 4, 128, 3


def worker(name, way):
    mw.init()
    if way == "one":
        model = race.plain(name).train()
    elif way != "bare":
        model = mw.from_pretrained(name, train=True, strategy=way, batch=BATCH, seq=TOKENS, progress=False)
    optimizer = None if way == "bare" else torch.optim.AdamW(model.parameters())
    for step in range(STEPS if optimizer else 0):
        ids = torch.randint(30_000, (BATCH, TOKENS), generator=torch.Generator().manual_seed(step))
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print("peak", re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def long_runs(name):
    """Resident memory, less the KV cache, after a tenth of each run and at its end."""
    mw.init()
    model, marks = mw.from_pretrained(name, progress=False), []

    def mark(step, steps, cache_bytes=0):
        if step in (steps // 10, steps):
            marks.append(f"{(psutil.Process().memory_info().rss - cache_bytes) / 2**20:.1f}")

    cache = None
    for step in range(1, 1001):
        cache = model(torch.tensor([[step]]), **{CACHE: cache})[CACHE]
        mark(step, 1000, sum(2 * layer.keys.nbytes for layer in cache.layers))
    for strategy in ("tensor", "fsdp", "pipeline"):
        model = mw.from_pretrained(name, train=True, strategy=strategy, batch=4, progress=False)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(1, 201):
            ids = torch.randint(2000, (4, 32 - step % 8), generator=torch.Generator().manual_seed(step))
            mw.forward_backward(model, input_ids=ids, labels=ids)
            optimizer.step()
            optimizer.zero_grad()
            mark(step, 200)
    for label, *pair in zip(
        ("1,000 tokens", "tensor", "fsdp", "pipeline"), marks[::2], marks[1::2], strict=True
    ):
        if mw.rank() == 0:
            print(f"  {label:12} {' to '.join(pair)} MiB")


def peak_mib(name, way, ranks):
    output = race.launch(__file__, ranks, name, way, capture_output=True, text=True).stdout
    return max(map(int, re.findall(r"peak (\d+)", output))) / 1024


if __name__ == "__main__":
    if sys.argv[2:] == ["long"]:
        long_runs(sys.argv[1])
    elif sys.argv[1:]:
        worker(*sys.argv[1:])
    else:
        with race.race_model() as folder:
            bare = peak_mib(folder, "bare", 2)
            one = peak_mib(folder, "one", 1) - bare
            print(f"A bare worker: {bare:.0f} MiB. One process: {one:.0f} MiB more.")
            for way in ("tensor", "fsdp"):
                peak = peak_mib(folder, way, 2) - bare
                print(f"  {way:8} {peak:6.0f} MiB  {peak / one:.0%}", flush=True)
        with race.race_model(
            hidden_size=128, head_dim=8, intermediate_size=256, num_hidden_layers=2, vocab_size=2000
        ) as folder:
            print("Long runs, of 1,000 decoding steps and of 200 training steps:", flush=True)
            race.launch(__file__, 2, folder, "long")
