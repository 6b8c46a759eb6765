"""One launch: a function of CPU tensors, run on the device's memory or recorded in a graph."""

import contextlib
import functools
import threading

import torch

from tests.accelerator.standin import timeline
from tests.accelerator.standin.memory import (
    TYPE,
    index_of,
    mapped,
    on_device,
    on_host,
    poison,
    tensors_in,
    unobserved,
)

generators = []
"""Each device's own."""

_drawing = threading.RLock()


def launch(name, compute, args, kwargs=None, *, written=(), takes_scalars=True, device=None):
    """`compute(*args, **kwargs)`, with its tensors on the device. `written` are those that it changes."""
    with unobserved():
        arguments = (args, kwargs or {})
        index = _common_device(name, tensors_in(arguments), written, takes_scalars, device)
        recording = timeline.recording()
        if recording:
            pairs, result = _rehearse(compute, arguments)
        else:
            pairs, result = _call(compute, arguments, on_host)
        made = []

        def brought(tensor):
            if id(tensor) in pairs:
                return pairs[id(tensor)][1]
            made.append(on_device(tensor, index))
            return poison(made[-1]) if recording else made[-1]

        for alias, original in pairs.values():
            if alias.shape != original.shape:
                original.resize_(alias.shape)
                if not recording:
                    on_host(original).copy_(alias)
        returned = mapped(brought, result)
        if isinstance(returned, torch.Tensor) and not returned.numel():
            return returned
        if recording:
            recording.add(name, functools.partial(_again, compute), (arguments, made), made)
        else:
            timeline.enqueue("launches", name)
        return returned


def _common_device(name, tensors, written, takes_scalars, device):
    devices = dict.fromkeys(
        each.device
        for each in tensors
        if not (each.is_cpu and takes_scalars and not each.ndim and all(each is not out for out in written))
    )
    if len(devices) > 1 or any(each.type != TYPE for each in devices):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{' and '.join(map(str, devices))}! (when checking the arguments of {name})"
        )
    return index_of(next(iter(devices), device))


def _call(compute, arguments, convert):
    aliases, pairs = {}, {}

    def alias(tensor):
        if tensor.is_cpu:
            return tensor
        if id(tensor) not in aliases:
            aliases[id(tensor)] = new = convert(tensor)
            pairs[id(new)] = (new, tensor)
        return aliases[id(tensor)]

    args, kwargs = mapped(alias, arguments)
    return pairs, compute(*args, **kwargs)


def _rehearse(compute, arguments):
    """Finds the results' shapes and strides from other values: a captured operator never sees its own."""

    def filled(value, tensor):
        span = 1 + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        flat = torch.full((max(span, 0),), value, dtype=tensor.dtype, device="cpu")
        return flat.as_strided(tensor.shape, tensor.stride())

    try:
        return _call(compute, arguments, functools.partial(filled, 0))
    except RuntimeError:  # as a divisor or as probabilities, zeros will not do
        return _call(compute, arguments, functools.partial(filled, 1))


def _again(compute, arguments, made):
    args, kwargs = arguments
    given = {id(each) for each in tensors_in(arguments)}
    results = [each for each in tensors_in(compute(*args, **kwargs)) if id(each) not in given]
    for place, result in zip(made, results, strict=True):
        if place.shape != result.shape:
            raise RuntimeError("A captured operator's result changed its shape between capture and replay.")
        place.copy_(result)


@contextlib.contextmanager
def drawing_from(generator):
    """CPU kernels draw from the device's generator inside, and leave the host's as it was."""
    with _drawing:
        host = torch.default_generator
        before = host.get_state()
        host.set_state(generator.get_state())
        try:
            yield
            if not timeline.recording():
                generator.set_state(host.get_state())
        finally:
            host.set_state(before)
