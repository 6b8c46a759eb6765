"""The collectives on the device: values, memory, launches, and recording in a graph."""

import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.distributed.init import current_job
from meshwright.distributed.process_group import C10dGroup
from tests.accelerator import standin
from tests.accelerator.case import Skip, case
from tests.distributed import cases


def group_of(order=1):
    """A single rank goes through the library too, so that one card is enough to try its calls."""
    world = current_job()
    if world.size == 1:
        return C10dGroup(dist.group.WORLD, [0], world.collectives.dtypes)
    return world.groups(mw.Mesh.of(list(range(world.size))[::order], ["x"]))[0]


@case()
def values(folder):
    world = current_job()
    assert dist.get_backend() == world.library
    assert bool(world.collectives.warning) == (world.library == "gloo")
    cases.check_layouts(group_of(), mw.device())
    if world.size > 1:
        cases.check_layouts(group_of(-1), mw.device(), 6)
        cases.check_exchange(group_of(), mw.device())
    return {"library": world.library}


def decoding_steps(group, device):
    """For each, its operand, the collective, and the most launches that it may take."""
    size = group.size
    even, odd = (2, 1, [1], [50] * size), (2, 1, [1], [51] + [50] * (size - 1))
    return [
        (torch.empty(2, 1, 64, device=device), lambda x: group.all_reduce(x, True), 1),
        (torch.empty(1, 1, 50, device=device), lambda x: group.gather(x, even), 1),
        (torch.empty(4, 1, 50, device=device), lambda x: group.gather(x, even), 2),
        (torch.empty(4, 1, odd[3][group.index], device=device), lambda x: group.gather(x, odd), 3),
    ]


@case(on=("one", "each"))
def in_a_graph(folder):
    group, device = group_of(), mw.device()
    if not group.is_capturable:
        raise Skip(f"The collectives go through {current_job().library}.")
    module, index = torch.get_device_module(device), group.index
    rows, columns = (0, 1, [1], [2] * group.size), (1, 1, [1], [3] * group.size)
    whole = torch.empty(2 * group.size, 3 * group.size, device=device)
    steps = [
        *decoding_steps(group, device),
        (whole, lambda x: group.reduce_scatter(x, rows), None),
        (whole, lambda x: group.reduce_scatter(x, columns), None),
        (whole, lambda x: group.all_to_all(group.take(x, rows), rows, columns), None),
        (whole, lambda x: group.broadcast(group.keep(x, 0), 0, x.shape), None),
        (whole, lambda x: group.start_gather(group.take(x, rows), rows)(), None),
    ]

    def fill(seed):
        for operand, _, _ in steps:
            operand.copy_(cases.numbers(operand.shape, seed + index, torch.float32))

    fill(10)
    expected = [work(operand).cpu() for operand, work, _ in steps]
    graph = getattr(module, f"{device.type.upper()}Graph")()
    with module.graph(graph, capture_error_mode="thread_local"):
        results = [work(operand) for operand, work, _ in steps]
    for seed in (20, 10):
        fill(seed)
        graph.replay()
    for result, each in zip(results, expected, strict=True):
        cases.same(result, each)
    graph.reset()

    for operand, work, most in steps[:4] if standin.guise() else ():
        with standin.counting() as counts:
            work(operand)
        assert 0 < len(counts.launches) <= most and not counts.waits and not counts.copies, counts


@case(on=("shared", "each"))
def memory(folder):
    return {"largest peak, in results": cases.check_memory(group_of(), mw.device())}


@case(on=("shared", "each"))
def fsdp_gathers_ahead(folder):
    cases.check_fsdp(mw.device(), is_prefetched=group_of().overlaps)
