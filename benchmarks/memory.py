"""Peak memory of training the race model, above a bare worker's: 2 ranks against one process."""

import re
import sys
from pathlib import Path

import race
import torch

import meshwright as mw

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


def peak_mib(name, way, ranks):
    output = race.launch(__file__, ranks, name, way, capture_output=True, text=True).stdout
    return max(map(int, re.findall(r"peak (\d+)", output))) / 1024


if __name__ == "__main__":
    if sys.argv[1:]:
        worker(*sys.argv[1:])
    else:
        with race.race_model() as folder:
            bare = peak_mib(folder, "bare", 2)
            one = peak_mib(folder, "one", 1) - bare
            print(f"A bare worker: {bare:.0f} MiB. One process: {one:.0f} MiB more.")
            for way in ("tensor", "fsdp"):
                peak = peak_mib(folder, way, 2) - bare
                print(f"  {way:8} {peak:6.0f} MiB  {peak / one:.0%}", flush=True)
