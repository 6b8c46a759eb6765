"""One core's rate for a product with a weight that comes from memory, from 1 to 512 rows.

python benchmarks/products.py [PLOT.png]
"""

import itertools
import sys
import time

import torch
from matplotlib.figure import Figure

from meshwright.backends.cpu.products import multiply_in_c

OUTPUTS, INPUTS, WEIGHTS, ROUNDS = 1408, 1024, 48, 5
"""A rank's part of an MLP matrix of the race model, and so many of them that no cache holds them."""
ROWS = [
    *range(1, 19),
    20,
    24,
    25,
    31,
    32,
    33,
    48,
    63,
    64,
    65,
    96,
    127,
    128,
    129,
    192,
    255,
    256,
    257,
    384,
    511,
    512,
]
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
WAYS = {
    "Meshwright": lambda x, weight, out: multiply_in_c(x, weight, None, out),
    "torch": lambda x, weight, out: torch.mm(x, weight.T, out=out),
}
SECONDS = 0.015


def seconds(way, weights, rows, dtype):
    x, out = torch.randn(rows, INPUTS).to(dtype), torch.empty(rows, OUTPUTS, dtype=dtype)
    start = time.perf_counter()
    for count, weight in enumerate(weights, 1):
        WAYS[way](x, weight, out)
        if (taken := time.perf_counter() - start) > SECONDS:
            return taken / count
    raise AssertionError("the weights go round without end")


def measure():
    """The least time of each, in turns."""
    weights = {dtype: itertools.cycle(torch.randn(WEIGHTS, OUTPUTS, INPUTS).to(dtype)) for dtype in DTYPES}
    times = {case: dict.fromkeys(ROWS, float("inf")) for case in itertools.product(WAYS, DTYPES)}
    for _, rows, (way, dtype) in itertools.product(range(ROUNDS), ROWS, times):
        own = times[way, dtype]
        own[rows] = min(own[rows], seconds(way, weights[dtype], rows, dtype))
    return times


def plot(times, path):
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for (way, dtype), own in times.items():
        rates = [2e-9 * rows * OUTPUTS * INPUTS / own[rows] for rows in ROWS]
        style = f"C{DTYPES.index(dtype)}{':' if way == 'torch' else '-'}"
        axes.plot(ROWS, rates, style, label=f"{way}, {str(dtype).removeprefix('torch.')}")
    axes.set_xscale("log", base=2)
    axes.set(xlabel="Rows", ylabel="GFLOP/s of one core", ylim=0)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.legend()
    figure.savefig(path)


if __name__ == "__main__":
    torch.set_num_threads(1)
    found = measure()
    for (label, kind), each in found.items():
        slower = max(each[rows] / found[label, torch.float32][rows] for rows in ROWS)
        step = max(
            each[more] / more / (each[fewer] / fewer) for fewer, more in itertools.combinations(ROWS, 2)
        )
        print(
            f"{label:10} {kind!s:14} at most {slower:.2f} times as long as float32; "
            f"a row takes at most {step:.2f} times as long as among fewer"
        )
    if sys.argv[1:]:
        plot(found, sys.argv[1])
