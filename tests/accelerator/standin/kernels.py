"""The device's kernel for each of torch's operators: the CPU's, with a GPU's checks and waits.

Operators that torch composes of others on every device are left to torch, and count as their parts.
"""

import functools
import re
from numbers import Number

import torch

from tests.accelerator.standin import timeline
from tests.accelerator.standin.copies import copy
from tests.accelerator.standin.launching import drawing_from, generators, launch
from tests.accelerator.standin.memory import (
    KEY,
    TYPE,
    index_of,
    mapped,
    on_device,
    on_host,
    poison,
    tensors_in,
    unobserved,
    wrapped,
)

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")

_NO_VALUES = re.compile(
    r"(view|view_as_(real|complex)|as_strided|_reshape_alias|unfold|resize_|is_set_to)$|set_\."
)
_ONE_KERNEL_ON_GPUS = re.compile(r"_foreach_(?!mm)[^.]*(?!.*out$)|convolution(_backward)?$|_safe_softmax$")
_NO_HOST_SCALARS = re.compile(r"cat|index_select|gather|scatter|index_(add|copy)|.*mm$|.*loss")
_SPECIAL = ("empty.memory_format", "empty_strided", "_local_scalar_dense", "_efficientzerotensor")

_WIDER_THAN_CPU = {"histc": lambda tensor, *args: torch.histc(tensor.double(), *args).to(tensor.dtype)}
"""Operators whose CPU kernel lacks dtypes that CUDA's has."""


def register():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "aten" or name in _SPECIAL:
            continue
        if _NO_VALUES.match(name) and has_kernel(qualified, "CPU"):
            library.impl(name, functools.partial(_without_values, name), KEY)
        elif has_kernel(qualified, "CPU") or _ONE_KERNEL_ON_GPUS.match(name):
            library.impl(name, functools.partial(_compute, name), KEY)
    library.impl("empty.memory_format", functools.partial(_allocate, aten.empty.memory_format), KEY)
    library.impl("empty_strided", functools.partial(_allocate, aten.empty_strided.default), KEY)
    library.impl("copy_", copy, KEY)
    library.impl("_local_scalar_dense", _item, KEY)
    library.impl("record_stream", lambda tensor, stream: None, KEY)


@functools.cache
def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _without_values(name, *args, **kwargs):
    return _operator(name)._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)


def _allocate(operator, *args, device=None, pin_memory=None, **options):
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if (index := index_of(device)) >= len(generators):
        raise RuntimeError("CUDA error: invalid device ordinal")
    with unobserved():
        tensor = on_device(poison(operator(*args, device="cpu", **options)), index)
        if recording := timeline.recording():
            recording.allocated(tensor)
        return tensor


def _item(tensor):
    timeline.wait("item")
    with unobserved():
        return on_host(tensor).item()


@functools.cache
def _facts(name):
    operator = _operator(name)
    arguments = operator._schema.arguments
    written = [
        (at, each.name) for at, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write
    ]
    waits = not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.isdisjoint(operator.tags)
    label = "attention:math" if name == "_safe_softmax" else name.partition(".")[0]
    operands = {at for at, each in enumerate(arguments) if str(each.type) in ("Tensor", "Optional[Tensor]")}

    def compute(*args, **kwargs):
        # A kernel in Python is given a plain number where torch had wrapped one in a tensor.
        args = [
            wrapped(each) if at in operands and isinstance(each, Number) else each
            for at, each in enumerate(args)
        ]
        return _WIDER_THAN_CPU.get(name, operator)(*args, **kwargs)

    compute._schema = operator._schema
    return compute, label, written, waits, torch.Tag.nondeterministic_seeded in operator.tags


def _compute(name, *args, **kwargs):
    operator, label, written, waits, is_random = _facts(name)
    if label in ("index", "_index_put_impl_"):
        args, waits = _indexing(label, *args)
    elif label == "repeat_interleave":
        waits = kwargs.get("output_size") is None
    elif label in ("masked_fill_", "index_fill_"):
        waits = isinstance(args[-1], torch.Tensor) and not args[-1].is_cpu
    if waits:
        timeline.refuse_in_capture(label)

    device = kwargs.get("device")
    if device is not None:
        kwargs["device"] = torch.device("cpu")
    if is_random:
        operator = _seeded(operator, args, kwargs, device)
    written = tensors_in([args[at] if at < len(args) else kwargs.get(key) for at, key in written])
    takes_scalars = not _NO_HOST_SCALARS.match(label)
    result = launch(
        label, operator, args, kwargs, written=written, takes_scalars=takes_scalars, device=device
    )
    if waits:
        timeline.wait(label)
    return result


def _indexing(label, tensor, indices, *rest):
    """Indices from the host are copied over, and a mask is turned into positions. Either is a wait."""
    has_mask = any(each.dtype in (torch.bool, torch.uint8) for each in tensors_in(indices))
    if rest and isinstance(rest[0], Number):
        rest = (wrapped(rest[0]), *rest[1:])
    if rest and rest[0].is_cpu and rest[0].numel() == 1 and has_mask and len(tensors_in(indices)) == 1:
        has_mask = len(rest) > 1 and rest[1]  # unless it accumulates, this is a masked_fill_
    elif rest and rest[0].is_cpu and not rest[0].ndim:
        rest = (rest[0].to(tensor.device), *rest[1:])
    if tensor.is_cpu:
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    indices = mapped(lambda each: each.to(tensor.device) if each.is_cpu else each, indices)
    return (tensor, indices, *rest), has_mask


def _seeded(operator, args, kwargs, device):
    given = kwargs.pop("generator", None)
    if given is not None and given.device.type != TYPE:
        raise RuntimeError(f"Expected a '{TYPE}' device type for generator but found '{given.device.type}'")
    devices = [each.device for each in tensors_in((args, kwargs)) if not each.is_cpu]
    generator = given or generators[index_of(devices[0] if devices else device)]
    takes_one = any(each.name == "generator" and each.kwarg_only for each in operator._schema.arguments)

    def draw(*args, **kwargs):
        with drawing_from(generator):
            return operator(*args, **kwargs, **({"generator": None} if takes_one else {}))

    return draw
