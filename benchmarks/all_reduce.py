"""An all-reduce through shared memory against gloo's.

meshwright launch -n 2 --device cpu benchmarks/all_reduce.py
"""

import statistics
import time

import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.distributed.init import current_job

ROUNDS = 9


def seconds_per_call(function, tensor, calls):
    dist.barrier()
    function(tensor)
    start = time.perf_counter()
    for _ in range(calls):
        function(tensor)
    return (time.perf_counter() - start) / calls


def main():
    (group,) = current_job().groups(mw.init())
    for size, calls in ((4 << 10, 500), (1 << 20, 50)):
        own = torch.arange(size // 4.0) + mw.rank()
        expected = own.clone()
        dist.all_reduce(expected)
        assert torch.equal(group.all_reduce(own), expected)
        zeros = torch.zeros_like(own)  # gloo sums in place, so other values would overflow
        rounds = [
            [seconds_per_call(f, zeros, calls) for f in (group.all_reduce, dist.all_reduce)]
            for _ in range(ROUNDS)
        ]
        ours, gloo = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
        if mw.rank() == 0:
            print(
                f"{size >> 10:5} KiB: shared memory {ours:6.1f} µs, gloo {gloo:6.1f} µs, {gloo / ours:.1f}x"
            )


if __name__ == "__main__":
    main()
