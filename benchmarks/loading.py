"""Loading bfloat16 weights as float32, with and without overlap: python benchmarks/loading.py

With one staging buffer, reading and converting take turns. The cold rows drop the file from the page cache.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from meshwright.weights import staging
from meshwright.weights.safetensors_file import read_header


def seconds(path: Path, buffers: int, cold: bool) -> float:
    if cold:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    staging.BUFFERS = buffers
    start = time.perf_counter()
    with staging.kept_open():
        loaded = [each.load({}, torch.device("cpu"), torch.float32) for each in read_header(path).values()]
    elapsed = time.perf_counter() - start
    assert all(tensor[-1, -1] == 1 for tensor in loaded)
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="where to put the 512 MiB file (default: the temporary folder)")
    flags, usual = parser.parse_args(), staging.BUFFERS
    torch.set_num_threads(1)
    print(f"| 512 MiB, median of {2 * flags.rounds} | In turn | Overlapped | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
        path = Path(folder, "model.safetensors")
        save_file({str(n): torch.ones(4096, 4096, dtype=torch.bfloat16) for n in range(16)}, path)
        for name, cold in (("From the page cache", False), ("Cold", True)):
            samples: dict[int, list[float]] = {1: [], usual: []}
            # Whichever goes first pays more for fresh pages, so they take turns at it.
            for buffers in (1, usual, usual, 1) * flags.rounds:
                samples[buffers].append(seconds(path, buffers, cold))
            serial, overlapped = map(statistics.median, samples.values())
            print(f"| {name} | {serial:.2f} s | {overlapped:.2f} s | {overlapped / serial:.2f} |")


if __name__ == "__main__":
    main()
