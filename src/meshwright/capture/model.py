"""Gets a model's graph from one trace or several, or else a sketch of it. The model is left as it was."""

from __future__ import annotations

import contextlib
import random
import threading
import warnings
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np
import torch

from meshwright.capture.call import Arguments
from meshwright.capture.graph import Graph
from meshwright.capture.graph_breaks import ModelFailure, fault_in_written, side_effect
from meshwright.capture.model_copy import copy_sharing
from meshwright.capture.read_tracer import Reads
from meshwright.capture.snapshot import Snapshot
from meshwright.capture.trace import Setting, Trace
from meshwright.errors import CaptureError, ShardingError
from meshwright.sharding.submesh import NeedsFinerMesh

_one_at_a_time = threading.RLock()


def capture(
    module: torch.nn.Module, arguments: Arguments, setting: Setting, reads: Reads | None = None
) -> Graph:
    """The graph of a call. `reads` gets what it depends on. Unless it is a `ModelFailure`, a `CaptureError`
    says why the module has to run as written."""
    reads = reads or Reads()
    try:
        return _capture(module, arguments, setting, reads)
    except CaptureError as error:
        if setting.device_type == "cpu" or arguments.autocast:
            raise
        # Models often keep plain operators for the CPU beside a hand-written kernel, and those run anywhere.
        try:
            graph = _capture(module, arguments, replace(setting, device_type="cpu"), reads)
        except CaptureError:
            raise error from None
        if any(tensor.requires_grad for tensor, _ in reads.frozen.values()) and arguments.is_grad_enabled:
            raise
        warnings.warn(
            f"What the model does on {setting.device_type} cannot be captured, so it takes the branches that "
            f"it takes on a CPU. {error}",
            stacklevel=1,
        )
        return graph


def sketch(module: torch.nn.Module, arguments: Arguments, setting: Setting, reads: Reads, why: str) -> Graph:
    """For a model that cannot be captured: as much of its work as can be seen with made-up values.

    It runs on a copy, whose iterators and generators may be used up.
    """
    weights = [*module.parameters(), *module.buffers()]
    sketches = []
    for first_guess in (False, True):
        scratch = copy_sharing(module, weights)
        own, shared = (Snapshot({"self": each}, weights).opaque for each in (scratch, module))
        lenient = replace(setting, first_guess=first_guess, expendable=own.keys() - shared.keys())
        with _one_at_a_time, _keeping_generators():
            sketches.append(_sketch(scratch, arguments, lenient, reads, why))
        if not _unused(sketches[-1]):
            break
    return min(sketches, key=_unused)


def require_shapes(module: torch.nn.Module) -> None:
    if lazy := [name for name, each in module.named_parameters() if torch.nn.parameter.is_lazy(each)]:
        raise ModelFailure(f"{lazy[0]} has no shape yet. Call the model once before you split it.")


def _capture(module: torch.nn.Module, arguments: Arguments, setting: Setting, reads: Reads) -> Graph:
    require_shapes(module)
    with _one_at_a_time, contextlib.ExitStack() as undoing:

        def traced() -> tuple[Graph, list[str]]:
            graph = (trace := Trace(module, arguments, setting, reads)).run()
            undoing.callback(trace.undo)
            return graph, [each.path for each in trace.changed]

        try:
            graph, changed = traced()
            if graph.grad_mode in (None, arguments.is_grad_enabled):
                if changed:
                    # Setting something up on first use is harmless if later calls do the same work.
                    try:
                        again, changed_again = traced()
                    except ModelFailure:
                        raise side_effect(changed[0]) from None
                    if changed_again or msgspec.structs.replace(again, sets_up=graph.sets_up) != graph:
                        raise side_effect((changed_again or changed)[0])
                weights = dict(module.named_parameters()) | dict(module.named_buffers())
                if fault := fault_in_written(weights, graph.written):
                    raise CaptureError(fault)
                return graph
            setting = replace(setting, shows_gradients=True)
        except NeedsFinerMesh as error:
            setting = _with_finer_mesh(setting, error)
        except CaptureError as error:
            if setting.fixed_sizes or error.__cause__ is None:
                raise
            # Some operators and some Python code cannot take symbolic sizes. Each new size then needs a
            # capture.
            setting = replace(setting, fixed_sizes=True)
    return _capture(module, arguments, setting, reads)


def _sketch(module: torch.nn.Module, arguments: Arguments, setting: Setting, reads: Reads, why: str) -> Graph:
    trace = Trace(module, arguments, setting, own := Reads())
    try:
        graph = trace.run()
    except NeedsFinerMesh as error:
        return _sketch(module, arguments, _with_finer_mesh(setting, error), reads, why)
    except ModelFailure:
        if setting.fixed_sizes:
            raise
        return _sketch(module, arguments, replace(setting, fixed_sizes=True), reads, why)
    trace.undo()
    if not setting.fixed_sizes and any(
        isinstance(each.__cause__, TypeError) for _, each in trace.graph_breaks.found
    ):
        return _sketch(module, arguments, replace(setting, fixed_sizes=True), reads, why)
    reads.names |= own.names
    reads.assigned |= own.assigned
    reasons: dict[str, str] = {}
    for path, refusal in trace.graph_breaks.found:
        reasons.setdefault(path, str(refusal))
    return msgspec.structs.replace(graph, as_written=tuple((reasons or {"": why}).items()), grad_mode=None)


def _with_finer_mesh(setting: Setting, error: NeedsFinerMesh) -> Setting:
    if setting.whole_shapes is not None:
        raise ShardingError(str(error)) from None
    return replace(setting, mesh=error.finer)


def _unused(graph: Graph) -> int:
    return len(graph.unused_parameters)


@contextlib.contextmanager
def _keeping_generators() -> Iterator[None]:
    """A sketch lets the model seed the global generators, and draw from Python's and NumPy's."""
    states = random.getstate(), np.random.get_state()
    accelerator = torch.accelerator.current_accelerator()
    module = accelerator and torch.get_device_module(accelerator)
    devices = [module.current_device()] if module and getattr(module, "is_initialized", bool)() else []
    try:
        with torch.random.fork_rng(
            devices, device_type=accelerator.type if accelerator and devices else "cpu"
        ):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
