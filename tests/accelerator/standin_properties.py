"""Run on two ranks with stand-in devices. Each function breaks one rule of a real device, or keeps to it."""

import copy
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import meshwright as mw
from tests.accelerator import standin

TYPE = standin.guise()
LIBRARY = {"cuda": "nccl", "npu": "hccl"}.get(TYPE)
module = getattr(torch, TYPE) if TYPE else None


def ones(*shape, **options):
    return torch.ones(*shape, device=TYPE, **options)


def new_graph():
    return module.CUDAGraph() if TYPE == "cuda" else module.NPUGraph()


def check_values_and_gradients_are_the_cpus():
    model = torch.nn.Sequential(
        *(torch.nn.Conv1d(3, 4, 2), torch.nn.RMSNorm(4), torch.nn.Linear(4, 8), torch.nn.LayerNorm(8))
    )
    twin, x = copy.deepcopy(copy.deepcopy(model).to(TYPE)), torch.randn(2, 3, 5)
    for each, given in ((model, x), (twin, x.to(TYPE))):
        each(given).sin().sum().backward()
    assert all(
        type(each.grad) is torch.Tensor and each.grad.device.type == TYPE for each in twin.parameters()
    )
    assert_close([each.grad.cpu() for each in twin.parameters()], [each.grad for each in model.parameters()])


def check_numbers_promote_as_on_the_cpu():
    for dtype in (torch.int32, torch.bfloat16):
        for work in (lambda x: x % 3, lambda x: 2.5 - x, lambda x: x.fmod(2.0) // 2, lambda x: x[1].xlogy(2)):
            x = torch.arange(4, dtype=dtype)
            assert_close(work(x.to(TYPE)).cpu(), work(x))
    assert torch.arange(4, device=TYPE).histc(2, 0, 3).tolist() == [2, 2]


def check_attention_takes_the_kernel_that_cuda_would():
    mask = torch.rand(5, 5) > 0.3
    for dtype, groups, options, kernel in [
        (torch.bfloat16, 2, {"is_causal": True}, "flash"),
        (torch.bfloat16, 4, {"attn_mask": mask}, "efficient"),
        (torch.bfloat16, 2, {"attn_mask": mask}, "math"),
        (torch.float32, 4, {"is_causal": True}, "efficient"),
        (torch.float32, 2, {}, "math"),
    ]:
        inputs, found = [torch.randn(2, heads, 5, 8, dtype=dtype) for heads in (4, groups, groups)], []
        for device in ("cpu", TYPE):
            own = [each.to(device, copy=True).requires_grad_() for each in inputs]
            given = {name: each.to(device) if each is mask else each for name, each in options.items()}
            with standin.counting() as counts:
                output = F.scaled_dot_product_attention(*own, enable_gqa=groups < 4, **given)
            found.append([each.cpu() for each in (output, *torch.autograd.grad(output.sin().sum(), own))])
        assert f"attention:{kernel if TYPE == 'cuda' else 'fused'}" in counts.launches
        assert_close(*found, atol=0.05 if dtype == torch.bfloat16 else 1e-5, rtol=0)


def check_mixed_devices_are_refused():
    x, other = ones(3), torch.device(TYPE, 1 - module.current_device())
    for mistake in (
        lambda: x + torch.ones(3),
        lambda: x + x.to(other),
        lambda: torch.tensor(1.0).add_(x[0]),
        lambda: torch.cat([x, torch.ones(3)]),
        lambda: F.embedding(torch.tensor([0]), ones(2, 2)),
        lambda: torch.ones(3)[x.long()],
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mistake()
    with pytest.raises(RuntimeError, match="for generator"):
        torch.rand(2, device=TYPE, generator=torch.Generator())
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    assert (x * torch.tensor(2.0))[torch.tensor([0, 2])].tolist() == [2, 2]


def check_autocast_has_cudas_rules():
    x = ones(2, 2)
    with torch.autocast(TYPE, torch.bfloat16):
        half = x @ x
        # On the CPU, all three would stay in bfloat16.
        assert [each.dtype for each in (half.softmax(-1), half.sum(), half.exp())] == [torch.float32] * 3
    assert half.dtype == torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16):
        assert (x @ x).dtype == torch.float32


def check_launches_are_counted():
    x, weight, bias = ones(2, 4), ones(4, 4), ones(4)
    with standin.counting() as counts:
        x.view(4, 2).t()[1:].unsqueeze(0), torch.empty_like(x)
        F.layer_norm(F.rms_norm(F.linear(x, weight, bias), [4], bias), [4])
        torch._foreach_add_([x, bias], 1)
        x.t().contiguous()
    assert counts.launches == ["addmm", "rms_norm", "native_layer_norm", "_foreach_add_", "copy_"]
    assert counts.copies == counts.waits == []


def check_waits_are_counted_and_can_be_forbidden():
    x = ones(3)
    for wait in (
        *(x[0].item, x.cpu, x.tolist, x.nonzero, module.synchronize, module.current_stream().synchronize),
        *(lambda: x[x > 0], lambda: torch.ones(3).to(TYPE), lambda: x[[0, 1]], lambda: torch.equal(x, x)),
    ):
        with standin.counting() as counts:
            wait()
        assert len(counts.waits) == 1 and "standin_properties.py" in counts.waits[0], counts
        module.set_sync_debug_mode("error")
        with pytest.raises(RuntimeError, match="synchronizing"):
            wait()
        module.set_sync_debug_mode("default")


def check_a_queued_copy_arrives_with_the_wait():
    x, event = ones(3), module.Event()
    for later, kind in ((x.neg, "late_waits"), (x.t, "waits")):
        with standin.counting() as counts:
            host = x.to("cpu", non_blocking=True)
            event.record()
            later()
            assert host.isnan().all()
            event.synchronize()
        assert host.tolist() == [1, 1, 1] and counts.copies == ["to_host"]
        assert len(getattr(counts, kind)) == len(counts.waits + counts.late_waits) == 1
    x.copy_(host, non_blocking=True)
    host.zero_()
    with pytest.raises(RuntimeError, match="still queued"):
        module.synchronize()


def check_a_graph_freezes_addresses_and_scalars():
    x, factor, graph = ones(3), torch.tensor(2.0), new_graph()
    with module.graph(graph):
        y = x.add_(1) * factor
    assert y.isnan().all() and x.tolist() == [1, 1, 1]
    factor.fill_(100)
    with standin.counting() as counts:
        graph.replay()
        graph.replay()
    assert y.tolist() == [6, 6, 6]
    assert (counts.launches, counts.replayed) == (["graph:replay"] * 2, ["add_", "mul"] * 2)
    x = x + 1
    with pytest.raises(RuntimeError, match="freed after the capture"):
        graph.replay()


def check_a_replay_draws_new_numbers_and_spoils_later_graphs_of_its_pool():
    first, second, before = new_graph(), new_graph(), torch.get_rng_state()
    with module.graph(first):
        x = torch.rand(4, device=TYPE)
    with module.graph(second, pool=first.pool()):
        y = x + 1
    first.replay()
    second.replay()
    drawn = x.cpu()
    assert_close(y.cpu(), drawn + 1)
    first.replay()
    assert not torch.equal(x.cpu(), drawn) and y.isnan().all() and torch.equal(before, torch.get_rng_state())


def check_a_capture_cannot_wait():
    x = ones(3)
    with pytest.raises(RuntimeError, match="non-default stream"):
        new_graph().capture_begin()
    for wait in (x[0].item, x.nonzero, module.synchronize, lambda: torch.ones(3).to(TYPE, non_blocking=True)):
        graph = new_graph()
        with module.stream(module.Stream()):
            graph.capture_begin()
            with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
                wait()
            with pytest.raises(RuntimeError, match="previous error during capture"):
                graph.capture_end()


def check_a_triton_kernel_is_one_launch():
    pytest.importorskip("triton")
    from tests.accelerator.scaling_kernel import scale

    x, graph = torch.randn(64, device=TYPE).bfloat16(), new_graph()
    y = torch.empty_like(x)
    with standin.counting() as counts:
        scale[(2,)](x, y, 1.7, BLOCK=32)
        with module.graph(graph):
            scale[lambda given: (64 // given["BLOCK"],)](y, y, 0.3, BLOCK=32)
        graph.replay()
    assert (counts.launches, counts.replayed) == (["triton:scale", "graph:replay"], ["triton:scale"])
    assert torch.equal(y, (x * 1.7 + x) * 0.3 + (x * 1.7 + x))
    with pytest.raises(ValueError, match="cpu tensor"):
        scale[(2,)](x.cpu(), y, 1.0, BLOCK=32)


def check_memory_is_tracked():
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    ones(1000) + 1
    assert (module.memory_allocated(), module.max_memory_allocated()) == (before, before + 8000)


def check_collectives():
    rank, own, both, one = mw.rank(), ones(2) * (mw.rank() + 1), ones(4), ones(1)
    with standin.counting() as counts:
        dist.all_gather_into_tensor(both, own)
        work = dist.all_reduce(own, async_op=True)
    assert (counts.launches, counts.waits) == ([f"{LIBRARY}:all_gather", f"{LIBRARY}:all_reduce"], [])
    assert own.tolist() == [rank + 1] * 2
    work.wait()
    assert (own.tolist(), both.tolist()) == ([3, 3], [1, 1, 2, 2])
    dist.reduce_scatter_tensor(own, both)
    assert own.tolist() == [2 * rank + 2] * 2
    dist.all_to_all_single(both[:2], own)
    dist.broadcast(own, 1)
    swap = [dist.P2POp(dist.isend, ones(1) * rank, 1 - rank), dist.P2POp(dist.irecv, one, 1 - rank)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    dist.barrier()
    assert (both[:2].tolist(), own.tolist(), one.item()) == ([2, 4], [4, 4], 1 - rank)
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(1))


def check_only_nccl_takes_unequal_parts():
    own, parts = ones(mw.rank() + 1) * (mw.rank() + 2), [ones(1), ones(2)]
    if TYPE == "npu":
        with pytest.raises(RuntimeError, match="of one size"):
            dist.all_gather(parts, own)
        return
    dist.all_gather(parts, own)
    dist.reduce_scatter(own, parts)
    assert (torch.cat(parts).tolist(), own.tolist()) == ([2, 3, 3], [[4], [6, 6]][mw.rank()])


def check_collectives_are_replayed():
    x, graph = ones(2), new_graph()
    dist.all_reduce(ones(1))
    with module.graph(graph):
        dist.all_reduce(x)
    graph.replay()
    graph.replay()
    assert x.tolist() == [4, 4]


def check_gloo_goes_through_the_host():
    x, group = ones(2), dist.new_group(backend="gloo")
    if TYPE == "npu":
        with pytest.raises(RuntimeError, match="device type npu"):
            dist.all_reduce(x, group=group)
        return
    with standin.counting() as counts:
        dist.all_reduce(x, group=group)
    assert len(counts.waits) == 1 and x.tolist() == [2, 2]


def check_two_ranks_on_one_card_are_refused():
    with pytest.raises(RuntimeError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(1, device=f"{TYPE}:0"), group=dist.new_group(backend=LIBRARY))


CHECKS = [name for name in list(globals()) if name.startswith("check_")]

if __name__ == "__main__":
    mw.init()
    assert mw.device() == torch.device(TYPE, mw.rank())
    outcomes = {}
    for name in CHECKS:
        torch.manual_seed(0)
        try:
            outcomes[name] = globals()[name]() or "passed"
        except pytest.skip.Exception:
            outcomes[name] = "skipped"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    Path(sys.argv[1], f"{mw.rank()}.json").write_text(json.dumps(outcomes))
