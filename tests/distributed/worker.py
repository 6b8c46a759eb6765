"""Runs on each rank of a real job, and fails if anything differs from one process."""

import contextlib
import os
import sys
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import meshwright as mw
from meshwright.distributed import c10d
from meshwright.distributed.host_group import HostGroup
from meshwright.distributed.init import current_job
from meshwright.distributed.process_group import C10dGroup
from tests.distributed import cases


def check_collectives(group):
    def tensor(index, shape, dtype):
        return (torch.randn(shape, generator=torch.Generator().manual_seed(index)) * 9).round().to(dtype)

    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        for rows in (0, 1, 7, 100_001):  # the last takes several rounds
            terms = [tensor(index, (3, rows), dtype).t() for index in range(group.size)]
            assert_close(group.all_reduce(terms[group.index]), sum(terms), atol=0, rtol=0)
            sizes = [rows * index for index in range(group.size)]
            pieces = [tensor(index, (3, size, 2), dtype) for index, size in enumerate(sizes)]
            assert_close(group.all_gather(pieces[group.index], 1, sizes), pieces, atol=0, rtol=0)
    whole, shares = (
        tensor(0, (2 * sum(range(group.size)), 3 * group.size), torch.float32),
        list(range(group.size)),
    )
    rows, columns = (0, 2, [1], shares), (1, 1, [1, 2], [1] * group.size)
    assert_close(group.all_to_all(group.take(whole, rows), rows, columns), group.take(whole, columns))
    assert_close(group.reduce_scatter(whole, rows), group.take(whole, rows) * group.size)
    assert_close(group.broadcast(group.keep(whole, group.size - 1), group.size - 1, whole.shape), whole)
    for shape, dim in [((2, 300, 900), 2), ((2, 6, 100_000), 1), ((6, 100_000), 0)]:  # in several rounds
        large, units = tensor(0, shape, torch.float32), sum(shares) or 1
        partition = (dim, 1, [shape[dim] // units], shares if group.size > 1 else [1])
        assert_close(group.gather(group.take(large, partition), partition), large, atol=0, rtol=0)
        assert_close(group.reduce_scatter(large, partition), group.take(large, partition) * group.size)
    for step in range(2000):
        total = group.all_reduce(torch.full((64,), float(step + group.index)))
        assert total.tolist() == [step * group.size + sum(range(group.size))] * 64
        if type(group).__name__ != "SharedGroup":
            break


@contextlib.contextmanager
def as_hccl(ranks):
    """A group on gloo that makes HCCL's calls, and fails on what the oldest chips' HCCL refuses."""
    real = {name: getattr(dist, name) for name in ("all_reduce", "batch_isend_irecv", c10d._REDUCE_SCATTER)}

    def summing(name):
        def checked(tensor, *args, **options):
            assert tensor.dtype == torch.float32
            return real[name](tensor, *args, **options)

        return checked

    def batch(operations):
        assert len({(each.op, each.peer) for each in operations}) == len(operations)
        return real["batch_isend_irecv"](operations)

    with mock.patch.object(dist, "get_backend", lambda group: "hccl"):
        group = C10dGroup(dist.group.WORLD, ranks, {"float32"})
    calls = {name: summing(name) for name in real} | {"batch_isend_irecv": batch}
    with mock.patch.multiple(dist, **calls, all_gather=None, reduce_scatter=None):
        yield group


def check_model(mesh):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(6, 11), nn.GELU(), nn.Linear(11, 5), nn.Tanh(), nn.Linear(5, 7))

    x = torch.arange(12.0).view(2, 6)
    split = mw.parallelize(build(mw.rank()), (x,), mesh=mesh, strategy="tensor")
    assert_close((split(x), split(x[:1])), (build(0)(x), build(0)(x[:1])))
    assert_close(mw.full_state_dict(split), build(0).state_dict())


def check_everything():
    mesh = mw.init()
    assert (mesh.size, mw.rank(), mw.device().type) == (mw.world_size(), dist.get_rank(), "cpu")
    (group,) = current_job().groups(mesh)
    if sys.argv[1:] == ["leave"] and mw.rank() == 1:
        os._exit(0)
    check_collectives(group)
    if mesh.size == 3:
        cases.check_layouts(group, "cpu")
        cases.check_exchange(group, "cpu")
        cases.check_memory(group, "cpu")
    if mesh.size == 3 and isinstance(group, C10dGroup):
        for ranks in (mesh.ranks, (*mesh.ranks[1:], 0)):
            with as_hccl(ranks) as strict:
                cases.check_layouts(strict, "cpu", 12)
                cases.check_exchange(strict, "cpu")
        cases.check_layouts(HostGroup(group), "cpu", 2)
        cases.check_fsdp("cpu")
    own = torch.full((2, 3), mw.rank() + 1).t()
    assert torch.equal(current_job().from_first_rank(own), torch.ones(3, 2, dtype=torch.long))
    check_model(mesh)
    if mesh.size == 4:
        check_model(mw.Mesh.of([[3, 1], [0, 2]], ("a", "b")))
    listening = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
    assert listening <= {"127.0.0.1"} and (listening or mesh.size == 1), listening
    return type(group).__name__


if __name__ == "__main__":
    print("passed with", check_everything())
