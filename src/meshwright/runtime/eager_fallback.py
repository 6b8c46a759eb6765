"""Runs a module's own Python on whole values, on every rank. The submodules that it calls are split."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.checkpoint import set_checkpoint_early_stop

from meshwright import torch_compat
from meshwright.backends.cpu.topk_head import without_pruning
from meshwright.capture.call import Arguments, State
from meshwright.capture.fast_path import like_fast_path
from meshwright.capture.object_kinds import INTERNAL
from meshwright.capture.own_forward import own_forward
from meshwright.capture.pytree import LAYOUTS, Builder
from meshwright.errors import RankError
from meshwright.runtime.engine import Engine
from meshwright.runtime.gathered_weights import GatheredWeights
from meshwright.runtime.guards.inputs import InputDigest
from meshwright.runtime.guards.rank_consistency import differing_values
from meshwright.runtime.local_inputs.batch import Call
from meshwright.runtime.shared_rng import drawing_as_first_rank
from meshwright.torch_compat import tree_leaves, tree_map_only
from meshwright.weights.shard import gather, shard_in


def run_as_written(
    engine: Engine, module: torch.nn.Module, given: Call, outer: GatheredWeights | None
) -> Any:
    """`outer` is that of the caller, if it runs as written too."""
    if outer:
        return _run(engine, module, given, outer)
    with contextlib.ExitStack() as stack:
        given = stack.enter_context(_on_device(engine, given))
        stack.enter_context(drawing_as_first_rank(engine.world, in_python_too=True))
        stack.enter_context(engine.world.lock.in_pieces())
        stack.enter_context(without_pruning())
        stack.enter_context(set_checkpoint_early_stop(False))  # ranks would stop at different collectives
        result = _run(engine, module, given, GatheredWeights())
    _require_same(engine, result)
    return result


def with_wholes(given: Any, wholes: GatheredWeights) -> Any:
    """With the whole tensor in place of each shard."""
    return tree_map_only(torch.Tensor, wholes.of, given) if any(map(shard_in, tree_leaves(given))) else given


def _run(engine: Engine, module: torch.nn.Module, given: Call, wholes: GatheredWeights) -> Any:
    try:
        with wholes.around(module):
            return with_wholes(like_fast_path(own_forward(module))(*given[0], **given[1]), wholes)
    finally:
        engine.weights.mark_replacements(is_whole=True)


@contextlib.contextmanager
def _on_device(engine: Engine, given: Call) -> Iterator[Call]:
    """Also makes whole the state that earlier calls have left split."""
    call, world = engine.arguments(*given), engine.world
    for tensor, layout, shape in zip(call.tensors, call.layouts, call.whole_shapes(), strict=True):
        if layout:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = gather(tensor.detach(), layout, shape, engine.mesh, world.rank, engine.groups)
            for name in [name for name in vars(tensor) if name.startswith(INTERNAL)]:
                delattr(tensor, name)
    for index in call.holders:
        vars(call.objects[index]).pop(LAYOUTS, None)
    moved = {
        id(each): (each, engine.backend.transfers.to_device(each, world.device))
        for each in call.tensors
        if each.device != world.device
    }
    if not moved:
        yield given
        return
    versions = {key: torch_compat.version_of(copy) for key, (_, copy) in moved.items()}
    yield _with_tensors(call, given, [moved.get(id(each), (each, each))[1] for each in call.tensors])
    for key, (tensor, copy) in moved.items():
        if versions[key] != torch_compat.version_of(copy):
            tensor.copy_(copy)


def _with_tensors(call: Arguments, given: Call, tensors: list[torch.Tensor]) -> Call:
    """Arguments that hold none of the changed tensors stay the caller's own objects."""
    args, kwargs = Builder(tensors, [], tensors[0].device, call.counters, call.objects).build(call.tree)
    changed = {id(old) for old, new in zip(call.tensors, tensors, strict=True) if old is not new}

    def chosen(old: Any, new: Any) -> Any:
        held = Arguments([old], {}, State(), "cpu").tensors
        return new if any(id(each) in changed for each in held) else old

    return list(map(chosen, given[0], args)), {
        name: chosen(old, kwargs[name]) for name, old in given[1].items()
    }


def _require_same(engine: Engine, result: Any) -> None:
    if engine.world.size > 1:
        tensors = [each.to_dense() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        digest = InputDigest(Arguments(tensors, {}, State(), "cpu"), engine.backend.transfers)
        digests = engine.world.numbers(digest.of_all_values())
        if differing := [rank for rank, each in enumerate(digests) if each != digests[0]]:
            raise RankError(differing_values(differing[0]))
