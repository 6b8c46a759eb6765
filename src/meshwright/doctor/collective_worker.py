"""Run by the launcher, once for each rank: each collective across the job, the way that a model does."""

import torch
import torch.distributed as dist

from meshwright.distributed.host_group import HostGroup
from meshwright.distributed.init import current_job
from meshwright.distributed.shm_group import SharedGroup
from meshwright.doctor.protocol import require, say
from meshwright.lowering.group import Group, part
from meshwright.sharding.mesh import Mesh
from meshwright.sharding.op import name_of

_ROW = 1 << 15


def _check(group: Group, device: torch.device, dtype: torch.dtype) -> None:
    # Whole numbers whose sums stay within 256, and so are exact even in bfloat16.
    size, index, limit = group.size, group.index, max(2, 256 // group.size)

    def same(found: torch.Tensor, expected: torch.Tensor, what: str) -> None:
        require(torch.equal(found.cpu(), expected), f"the {what} in {name_of(dtype)} is wrong")

    for shares in ([2] * size, [2] + [1] * (size - 1)):
        pattern, partition = torch.arange(sum(shares) * _ROW).view(-1, _ROW) % 251, (0, 1, [1], shares)
        first, own = (((pattern + rank) % limit).to(dtype) for rank in (0, index))
        total = sum(((pattern + rank) % limit for rank in range(size)), torch.tensor(0)).to(dtype)
        same(group.all_reduce(own.to(device)), total, "all-reduce")
        same(group.reduce_scatter(own.to(device), partition), part(total, partition, index), "reduce-scatter")
        same(group.gather(part(first, partition, index).to(device), partition), first, "all-gather")
    same(group.broadcast(group.keep(own.to(device), 0), 0, own.shape), first, "broadcast")


def _main() -> None:
    world = current_job()
    [group] = world.groups(Mesh(ranks=world.size))
    inner, home = (group.inner, "cpu") if isinstance(group, HostGroup) else (group, world.device)
    ones = torch.ones(_ROW, device=home)
    dist.all_reduce(ones)
    require(bool((ones.cpu() == world.size).all()), f"the sum through {world.library} is wrong")
    dtypes = [torch.float32, *[torch.bfloat16] * world.supports_bfloat16()]
    for dtype in dtypes:
        _check(group, world.device, dtype)
    say(
        result=world.library + (" and shared memory" if isinstance(inner, SharedGroup) else ""),
        dtypes=" and ".join(map(name_of, dtypes)),
        slow=world.collectives.warning,
    )


if __name__ == "__main__":
    _main()
