"""NCCL and HCCL over gloo, and gloo's own way with CUDA tensors.

The methods of `ProcessGroup` are wrapped, so every function of `torch.distributed` passes through here. C++
callers, such as `DistributedDataParallel`, do not.
"""

import functools
import sys
import weakref

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.accelerator.standin import installation, timeline
from tests.accelerator.standin.memory import TYPE, mapped, on_host, shim, tensors_in, unobserved

LIBRARY = "nccl" if TYPE == "cuda" else "hccl"

# Each writes its first argument, but for `send`. Some have another name in older versions of torch.
_METHODS = {
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "allgather": "all_gather",
    "_allgather_base": "all_gather",
    "all_gather_single": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "_reduce_scatter_base": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "alltoall_base": "all_to_all",
    "all_to_all_single": "all_to_all",
    "send": "send",
    "recv": "recv",
}
_FLAT = ("_allgather_base", "all_gather_single", "_reduce_scatter_base", "reduce_scatter_single")
_HCCL_SUMS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)
_twins = weakref.WeakKeyDictionary()


class _Nccl(type):
    def __call__(cls, store, rank, size, options):
        return dist.ProcessGroupGloo(store, rank, size, timeout=options._timeout)

    def __instancecheck__(cls, instance):
        return cls.is_being_made()


class ProcessGroupNCCL(metaclass=_Nccl):
    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.is_high_priority_stream, self._timeout = is_high_priority_stream, dist.default_pg_timeout

    @staticmethod
    def is_being_made():
        """Only then must gloo pass for NCCL. Later, torch would call methods that gloo lacks."""
        return sys._getframe(2).f_code.co_name == "_new_process_group_helper"


def register():
    if TYPE == "cuda":
        c10d._NCCL_AVAILABLE = True
        c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
        c10d.default_pg_nccl_timeout = dist.constants.default_pg_nccl_timeout = dist.default_pg_timeout
        torch.cuda.nccl.version = lambda: (2, 28, 9)
    else:
        dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu"])
        dist.is_hccl_available = lambda: True
        dist.batch_isend_irecv = _one_send_to_each(dist.batch_isend_irecv)
    for method in _METHODS:
        if hasattr(dist.ProcessGroup, method):
            setattr(dist.ProcessGroup, method, _wrapped(method, getattr(dist.ProcessGroup, method)))
    dist.ProcessGroup.barrier = _barrier(dist.ProcessGroup.barrier)


def _library(group):
    libraries = dict(each.split(":") for each in dist.get_backend_config(group).split(","))
    if TYPE not in libraries:
        raise RuntimeError(f"No backend type associated with device type {TYPE}")
    return libraries[TYPE]


class _Twin:
    """The same ranks and connections, for CPU tensors."""

    def __init__(self, group):
        self._store = dist.PrefixStore("standin", c10d._get_process_group_store(group))
        self.group = dist.ProcessGroup(self._store, group.rank(), group.size())
        kind = dist.ProcessGroup.BackendType.GLOO
        self.group._set_default_backend(kind)
        self.group._register_backend(torch.device("cpu"), kind, group._get_backend(torch.device(TYPE)))
        self._met = set()

    def connect(self, index, peers):
        """The libraries connect at the first use, which a capture cannot include."""
        own, card = self.group.rank(), installation.visible_cards()[index]
        if peers := set(peers) - self._met:
            timeline.refuse_in_capture(f"the first use of a {LIBRARY} communicator")
            self._store.set(str(own), str(card))
        for peer in peers:
            if peer != own and int(self._store.get(str(peer))) == card:
                raise dist.DistBackendError(
                    f"{LIBRARY.upper()} error: invalid usage. Duplicate GPU detected : rank {own} and rank "
                    f"{peer} both on CUDA device {card}"
                )
        self._met |= peers


def _twin(group):
    if group not in _twins:
        _twins[group] = _Twin(group)
    return _twins[group]


class Work(dist.Work):
    def __init__(self, finish):
        super().__init__()
        self._finish = finish

    def wait(self, timeout=None):
        finish, self._finish = self._finish, None
        if finish:
            with unobserved():
                finish()
        return True

    def is_completed(self):
        return self._finish is None


def _wrapped(method, real):
    label = _METHODS[method]

    def start(twin, rest, *operands):
        """The library works on copies, so that the results arrive only when they are waited for."""
        copies = mapped(lambda each: each.clone(), operands)
        flat = mapped(lambda each: each.view(-1), copies) if method in _FLAT else copies
        is_uneven = len({each.numel() for each in _parts(method, copies)}) > 1
        works = (
            _one_by_one(twin.group, method, copies, rest) if is_uneven else [real(twin.group, *flat, *rest)]
        )
        read = tensors_in(operands[0] if len(operands) == 1 and label != "recv" else operands[1:])
        before = [_bytes(each) for each in read]

        def finish():
            for work in works:
                work.wait()
            if not all(torch.equal(_bytes(each), bits) for each, bits in zip(read, before, strict=True)):
                raise RuntimeError(f"The input of an asynchronous {label} was written before its wait().")
            for place, result in zip(tensors_in(operands[0]), tensors_in(copies[0]), strict=True):
                place.copy_(result)

        return finish

    @functools.wraps(real)
    def call(group, *args, **kwargs):
        tensors = tensors_in(args)
        if all(each.device.type != TYPE for each in tensors):
            return real(group, *args, **kwargs)
        library, twin, args = _library(group), _twin(group), (*args, *kwargs.values())
        count = 2 if len(args) > 1 and (tensors_in(args[1]) or label in ("gather", "scatter")) else 1
        operands, rest = args[:count], args[count:]
        if len({each.device for each in tensors}) > 1:
            raise ValueError("Tensors must be on the same device")
        with unobserved():
            if library == "gloo":
                _require_even("gloo", method, operands)
                if label in ("send", "recv"):
                    raise RuntimeError("gloo cannot send or receive a device's memory: Bad address")
                timeline.wait(f"gloo:{label}")
                timeline.enqueue("copies", "to_host")
                timeline.enqueue("copies", "to_device")
            else:
                _check(method, operands)
                twin.connect(
                    tensors[0].device.index, rest[:1] if label in ("send", "recv") else range(group.size())
                )
                if recording := timeline.recording():
                    return _recorded(recording, label, functools.partial(start, twin, rest), operands)
                timeline.enqueue("launches", f"{library}:{label}")
            return Work(start(twin, rest, *mapped(on_host, operands)))

    return call


def _parts(method, operands):
    return {"allgather": operands[0], "reduce_scatter": operands[-1]}.get(method, [[]])[0]


def _require_even(library, method, operands):
    if len({each.shape for each in _parts(method, operands)}) > 1:
        raise RuntimeError(f"{library} needs tensors of one size in {method}")


def _check(method, operands):
    if not all(each.is_contiguous() for each in tensors_in(operands)):
        raise ValueError("Tensors must be contiguous")
    dtype = tensors_in(operands)[0].dtype
    if LIBRARY == "hccl":
        _require_even(LIBRARY, method, operands)
        if "reduce" in method and dtype not in _HCCL_SUMS:
            raise RuntimeError(f"HCCL {method}: Unsupported data type {dtype}")
    elif dtype == torch.int16:
        raise TypeError("Input tensor data type is not supported for NCCL process group: Short")


def _one_by_one(group, method, operands, rest):
    """NCCL takes parts of unequal size as a broadcast or a sum for each."""
    parts = _parts(method, operands)
    if method == "allgather":
        parts[group.rank()].copy_(operands[1][0])
        return [group.broadcast(part, root) for root, part in enumerate(parts) if part.numel()]
    operands[0][0] = parts[group.rank()]
    return [group.allreduce(part, rest[0].reduceOp) for part in parts if part.numel()]


def _one_send_to_each(real):
    @functools.wraps(real)
    def batch(operations):
        peers = [each.peer for each in operations if each.op is dist.isend and not each.tensor.is_cpu]
        if len(set(peers)) < len(peers):
            raise RuntimeError("HCCL takes one send to each peer in a batch")
        return real(operations)

    return batch


def _recorded(recording, label, start, operands):
    started = []
    recording.add(f"{LIBRARY}:{label}", lambda *aliases: started.append(start(*aliases)), operands)
    token = object()
    recording.unjoined.add(token)

    def join():
        recording.unjoined.discard(token)
        recording.steps.append((None, lambda: started.pop()(), ()))

    return Work(join)


def _bytes(tensor):
    return (
        tensor.clone(memory_format=torch.contiguous_format)
        .as_strided((tensor.numel(),), (1,))
        .view(torch.uint8)
    )


def _barrier(real):
    def barrier(group, opts=None):
        if any(each.type == "cpu" for each in group._device_types):
            return real(group, opts=opts or c10d.BarrierOptions())
        twin = _twin(group)
        twin.connect(shim.current_device(), range(group.size()))
        timeline.enqueue("launches", f"{LIBRARY}:barrier")
        timeline.wait(f"{LIBRARY}:barrier")
        return real(twin.group)

    return barrier
