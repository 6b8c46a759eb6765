"""Run by the launcher, once for each rank: sum and gather across the job, the way that a model does."""

import torch
import torch.distributed as dist

from meshwright.distributed.init import current_job
from meshwright.distributed.shm_group import SharedGroup
from meshwright.doctor.protocol import require, say
from meshwright.sharding.mesh import Mesh

_ELEMENTS = 1 << 19


def _main() -> None:
    world = current_job()
    [group] = world.groups(Mesh(ranks=world.size))
    pattern = (torch.arange(_ELEMENTS) % 251).float()
    own, total = (pattern + world.rank).to(world.device), pattern * world.size + sum(range(world.size))

    summed = own.clone()
    dist.all_reduce(summed)
    require(torch.equal(summed.cpu(), total), f"the sum through {dist.get_backend()} is wrong")
    require(torch.equal(group.all_reduce(own).cpu(), total), "the sum is wrong")
    sizes = [rank + 1 for rank in range(world.size)]
    for rank, part in enumerate(group.all_gather(own[: sizes[world.rank]], 0, sizes)):
        require(torch.equal(part.cpu(), pattern[: rank + 1] + rank), f"rank {rank}'s part arrived wrong")
    say(result=dist.get_backend() + (" and shared memory" if isinstance(group, SharedGroup) else ""))


if __name__ == "__main__":
    _main()
