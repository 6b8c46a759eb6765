"""Runs a model once on fake tensors, and refuses what the resulting graph would get wrong."""

from __future__ import annotations

import contextlib
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import torch

from meshwright.capture.assemble import Recording, assemble
from meshwright.capture.branches import distinct_branches
from meshwright.capture.call import Arguments
from meshwright.capture.functions import keeping_backwards
from meshwright.capture.graph import Graph
from meshwright.capture.libraries import adapting_libraries
from meshwright.capture.pins import named_arguments, pin
from meshwright.capture.recorder import Recorder
from meshwright.capture.refusals import (
    check_written,
    explained,
    refuse_backward_hooks,
    side_effect,
    undo_tensor_assignments,
    watching_unrecorded_work,
)
from meshwright.capture.snapshot import Snapshot
from meshwright.capture.sums import cumulative_averages
from meshwright.capture.target import Target
from meshwright.capture.tree import Builder, Flattener, members
from meshwright.errors import CaptureError, ShardingError
from meshwright.sharding.mark import Spec
from meshwright.sharding.mesh import Mesh
from meshwright.sharding.sizes import Shape
from meshwright.sharding.submesh import NeedsFinerMesh

_one_at_a_time = threading.RLock()


@dataclass(frozen=True)
class Setting:
    """What a capture needs to know besides the model and the call."""

    mesh: Mesh
    train: bool = False
    pins: Mapping[str, Spec] = field(default_factory=dict)
    whole_shapes: Mapping[str, Shape] | None = None
    """For a model that is split already: the shapes of weights of which it holds only a shard."""
    fixed_sizes: bool = False
    spreads_batch: bool = False
    """Dropout and batch norm are recorded so that they can be split, as training on several ranks needs."""
    device_type: str = "cpu"
    """Of the device that the graph will run on. It need not be present."""


def capture(
    module: torch.nn.Module, forward: Callable[..., Any], arguments: Arguments, setting: Setting
) -> Graph:
    """The graph of `forward`, which computes with the weights of `module`. The module is left as it was."""
    try:
        return _capture(module, forward, arguments, setting)
    except CaptureError as error:
        if setting.device_type == "cpu" or arguments.autocast:
            raise
        # Models often keep plain operators for the CPU beside a hand-written kernel, and those run anywhere.
        try:
            graph = _capture(module, forward, arguments, replace(setting, device_type="cpu"))
        except CaptureError:
            raise error from None
        warnings.warn(
            f"What the model does on {setting.device_type} cannot be captured, so it takes the branches that "
            f"it takes on a CPU. {error}",
            stacklevel=1,
        )
        return graph


def _capture(
    module: torch.nn.Module, forward: Callable[..., Any], arguments: Arguments, setting: Setting
) -> Graph:
    require_shapes(module)
    if setting.train:
        refuse_backward_hooks(module)
    with _one_at_a_time:
        before = Snapshot(module)
        try:
            graph, changed = _trace(module, forward, arguments, setting)
            if changed:
                # Setting something up on first use is harmless if later calls do the same work.
                again, changed_again = _trace(module, forward, arguments, setting)
                if changed_again or again != graph:
                    raise side_effect((changed_again or changed)[0])
            check_written(dict(module.named_buffers()), graph.written)
            return graph
        except NeedsFinerMesh as error:
            if setting.whole_shapes is not None:
                raise ShardingError(str(error)) from None
            setting = replace(setting, mesh=error.finer)
        except CaptureError as error:
            if setting.fixed_sizes or error.__cause__ is None:
                raise
            # Some operators and some Python code cannot take symbolic sizes. Each new size then needs a
            # capture.
            setting = replace(setting, fixed_sizes=True)
        finally:
            before.restore()
    return _capture(module, forward, arguments, setting)


def module_kinds(module: torch.nn.Module) -> dict[str, str]:
    return {path: type(part).__name__ for path, part in module.named_modules() if path}


def require_shapes(module: torch.nn.Module) -> None:
    if lazy := [name for name, each in module.named_parameters() if torch.nn.parameter.is_lazy(each)]:
        raise CaptureError(f"{lazy[0]} has no shape yet. Call the model once before you split it.")


def _trace(
    module: torch.nn.Module,
    forward: Callable[..., Any],
    arguments: Arguments,
    setting: Setting,
) -> tuple[Graph, list[str]]:
    """The graph, and the attributes that `forward` assigned plain Python values to."""
    recorder = Recorder(
        {id(each): path for path, each in module.named_modules()},
        setting.mesh,
        setting.train,
        setting.fixed_sizes,
        setting.spreads_batch,
    )
    recorder.device_type, target = setting.device_type, Target(setting.device_type, recorder)
    sources = {f"input:{index}": each for index, each in enumerate(arguments.tensors)} | dict(
        module.named_parameters()
    )
    trainable = frozenset(name for name, each in sources.items() if setting.train and each.requires_grad)
    with (
        torch.inference_mode(),
        _fake_weights(module, recorder, setting.whole_shapes or {}) as (parameters, buffers),
    ):
        inputs = [
            recorder.source(f"input:{index}", _symbolic(recorder, shape, layout), tensor.dtype, "input")
            for index, (tensor, shape, layout) in enumerate(
                zip(arguments.tensors, arguments.whole_shapes(), arguments.layouts)
            )
        ]
        counters = [recorder.symbols.of_argument(count, "counter") for count in arguments.counters]
        builder = Builder(inputs, [], target.device, counters, arguments.objects)
        args, kwargs = builder.build(arguments.tree)
        examples = {
            recorder.tensor(fake).name: real
            for fake, real, layout in zip(inputs, arguments.tensors, arguments.layouts)
            if not (real.is_floating_point() or real.is_complex() or real.is_meta or layout)
        }
        recording = Recording(
            recorder,
            [*map(recorder.tensor, inputs)],
            counters,
            parameters,
            buffers,
            examples,
            trainable,
            module_kinds(module),
        )
        for tensor in (*recording.inputs, *parameters):
            tensor.learns = tensor.name in trainable
        recorder.decide, recorder.can_decide = recording.decide, recording.can_decide
        contents = [members(each) for each in builder.objects]
        state = Snapshot(module)
        with (
            explained(),
            watching_unrecorded_work(recorder),
            _like_eager(),
            adapting_libraries(),
            keeping_backwards(),
            cumulative_averages(module, recorder.note_batch_norm),
            recorder.fakes.mode,
            recorder,
            target.shown(arguments.autocast),
            torch.set_grad_enabled(setting.train),
        ):
            named = dict(module.named_parameters(remove_duplicate=False)) | named_arguments(
                forward, args, kwargs
            )
            buffered = dict(module.named_buffers(remove_duplicate=False))
            pin(recorder, named, buffered, setting.pins, strict=setting.whole_shapes is None)
            result = forward(*args, **kwargs)
        changed = undo_tensor_assignments(state, recorder)
        flat = Flattener(for_result=True, is_on_host=target.is_on_host)
        flat.know(builder.objects)
        tree = flat.describe(result)
        altered = [
            index for index, each in enumerate(builder.objects) if not _same(contents[index], members(each))
        ]
        updates = [(i, flat.contents(builder.objects[i])) for i in altered if not arguments.is_state(i)]
        gathered, flat.is_on_host = len(flat.leaves), None  # state stays where the next call needs it
        updates += [(i, flat.contents(builder.objects[i])) for i in altered if arguments.is_state(i)]
        outputs = [recorder.tensor(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in flat.leaves]
        loss = loss_in(result)
        loss_index = next((i for i, leaf in enumerate(flat.leaves) if leaf is loss and setting.train), None)
        graph = assemble(recording, outputs, range(gathered, len(outputs)), tree, updates, loss_index)
        return msgspec.structs.replace(
            graph, device_type=setting.device_type, branches=distinct_branches(graph.branches)
        ), changed


def loss_in(result: Any) -> Any:
    if isinstance(result, Mapping):
        return result.get("loss")
    if type(result) in (tuple, list) and result and getattr(result[0], "ndim", None) == 0:
        return result[0]
    return result if isinstance(result, torch.Tensor) else getattr(result, "loss", None)


def _same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


def _symbolic(recorder: Recorder, shape: Any, layout: Any) -> list[Any]:
    """Dims that are split stay fixed: they are heads or channels."""
    fixed = {placement.dim for placement in layout or () if not isinstance(placement, str)}
    return [
        size if dim in fixed else recorder.symbols.of_argument(size, dim and (dim, len(shape)))
        for dim, size in enumerate(shape)
    ]


@contextlib.contextmanager
def _fake_weights(
    module: torch.nn.Module, recorder: Recorder, whole_shapes: Mapping[str, Shape]
) -> Iterator[Any]:
    fakes: dict[int, torch.Tensor] = {}
    recorded = []
    for kind, named in (("parameter", module.named_parameters()), ("buffer", module.named_buffers())):
        own = {}
        for name, tensor in named:
            own[id(tensor)] = recorder.source(name, whole_shapes.get(name, tensor.shape), tensor.dtype, kind)
            recorder.stand_in(tensor, own[id(tensor)])
        fakes |= own
        recorded.append([recorder.tensor(fake) for fake in own.values()])
    tables: list[Any] = [table for each in module.modules() for table in (each._parameters, each._buffers)]
    originals = [dict(table) for table in tables]
    for table in tables:
        table.update({name: fakes[id(tensor)] for name, tensor in table.items() if tensor is not None})
    try:
        refresh_recurrent_layers(module)
        yield recorded
    finally:
        for table, original in zip(tables, originals):
            table.update(original)
        refresh_recurrent_layers(module)


def refresh_recurrent_layers(module: torch.nn.Module) -> None:
    """They keep a list of their weights, and would otherwise renew it in the middle of `forward`."""
    for part in module.modules():
        if isinstance(part, torch.nn.RNNBase):
            weights = [dict.get(part._parameters, name) for name in part._flat_weights_names]
            refs = [each if each is None else weakref.ref(each) for each in weights]
            vars(part).update(_flat_weights=weights, _flat_weight_refs=refs)


@contextlib.contextmanager
def _like_eager() -> Iterator[None]:
    """Whole-layer kernels would hide what to split."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        # Views of tensors from outside could not be tracked in inference mode, and nothing needs them to be.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
