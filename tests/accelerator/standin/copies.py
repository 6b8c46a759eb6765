"""Copies on the device, and between it and the host."""

import torch

from tests.accelerator.standin import timeline
from tests.accelerator.standin.launching import launch
from tests.accelerator.standin.memory import on_host, unobserved, wrapped


def copy(destination, source, non_blocking=False):
    with unobserved():
        source = source if isinstance(source, torch.Tensor) else wrapped(source)
        if not destination.numel() or destination.is_meta:
            return destination
        if source.is_meta:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        if destination.device == source.device:
            return launch("copy_", torch.Tensor.copy_, (destination, source))
        if not (destination.is_cpu or source.is_cpu):
            on_host(destination).copy_(on_host(source))
            timeline.enqueue("launches", "copy_")
            return destination

        name, move = ("to_host", _to_host) if destination.is_cpu else ("to_device", _to_device)
        host = destination if destination.is_cpu else source
        is_queued = non_blocking and host.is_pinned()
        if not is_queued:
            timeline.refuse_in_capture(f"a blocking or pageable copy {name.replace('_', ' the ')}")
        if recording := timeline.recording():
            recording.add(name, move, (destination, source), live=host)
            return destination
        timeline.enqueue("copies", name)
        # The driver takes a copy of pageable memory before it returns, so that sending needs no wait.
        if not is_queued and (destination.is_cpu or not non_blocking):
            timeline.wait(f"copy {name.replace('_', ' the ')}")
        aliases = [each if each.is_cpu else on_host(each) for each in (destination, source)]
        (move if is_queued else torch.Tensor.copy_)(*aliases)
        return destination


def _to_host(destination, source):
    """The host sees the old bytes until it has waited."""
    values, destination = source.clone(), on_host(destination)
    timeline.when_finished(lambda: destination.copy_(values), destination.untyped_storage().data_ptr())


def _to_device(destination, source):
    """A device reads pinned memory when it gets to the copy, so the host must leave it alone until then."""
    source = on_host(source)
    timeline.hasten(source.untyped_storage().data_ptr())
    destination.copy_(source)
    sent = _bits(source)

    def check():
        if not torch.equal(_bits(source), sent):
            raise RuntimeError(
                "The host wrote to pinned memory while a non_blocking copy from it was still queued."
            )

    timeline.when_finished(check)


def _bits(tensor):
    return (
        tensor.clone(memory_format=torch.contiguous_format)
        .view(-1)
        .as_strided((tensor.numel(),), (1,))
        .view(torch.uint8)
    )
