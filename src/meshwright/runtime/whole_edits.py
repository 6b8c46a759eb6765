"""Methods of other libraries that rewrite weights: each gets those that it works on whole, for a while."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from meshwright import torch_compat
from meshwright.capture.object_kinds import IS_INTERNAL
from meshwright.capture.patching import replaced
from meshwright.distributed.world import WAIT_SECONDS
from meshwright.quantization.layers import quantization_of
from meshwright.runtime.dispatch import DispatchedForward, holds_shards
from meshwright.runtime.module import SplitModule, watch_parts
from meshwright.runtime.shard_tensor import mark, unmark
from meshwright.runtime.shared_rng import drawing_as_first_rank
from meshwright.sharding.cut import Cut
from meshwright.sharding.layout import Split
from meshwright.weights.lazy import become
from meshwright.weights.names import named_weights
from meshwright.weights.shard import Shard, shard_in
from meshwright.weights.sources import select
from meshwright.weights.swap import substitute

_MERGING = "merging an adapter"


def enable_edits(module: torch.nn.Module) -> None:
    for part in module.modules():
        if hasattr(type(part), "resize_token_embeddings") and (
            holds_shards(part) or any(map(quantization_of, part.parameters()))
        ):
            vars(part)["resize_token_embeddings"] = ResizesEmbeddings(part)
    if "peft" in sys.modules:
        _wrap_merging()


@contextlib.contextmanager
def made_whole(module: torch.nn.Module, call: str, is_wanted: Callable[[Shard], bool]) -> Iterator[None]:
    """Whatever has the name of a wanted weight afterwards is split as that was. Every rank must call this."""
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    shards = {name: shard for name, each in named if (shard := shard_in(each)) and is_wanted(shard)}
    if not shards:
        yield
        return
    world, before = next(iter(shards.values())).world, {}
    with world.lock:
        world.require_all_ranks(call, WAIT_SECONDS)
        for name, weight in named:
            if name in shards and shard_in(weight):
                unmark(weight)
                before[id(weight)] = _Before(weight, shards[name], weight.data, weight.grad)
                weight.grad, weight.data = None, shards[name].gather(weight.data)
        try:
            with drawing_as_first_rank(world):
                yield
        finally:
            for name, weight in named_weights(module).items():
                if name in shards:
                    before.setdefault(id(weight), _Before(weight, shards[name], None, None))
            for each in before.values():
                _split_again(*each)


def _dequantize(module: torch.nn.Module, weights: Iterable[torch.Tensor]) -> None:
    """Puts the dense values in the place of those that are quantized, so that they can be changed."""
    dense = {}
    for weight in filter(quantization_of, weights):
        with torch_compat.without_subclass_overrides():
            own = dense[id(weight)] = torch.nn.Parameter(weight.to_dense(), requires_grad=False)
        if shard := shard_in(weight):
            mark(own, shard)
    substitute(module, dense)


class _Before(NamedTuple):
    weight: torch.Tensor
    shard: Shard
    memory: torch.Tensor | None
    gradient: torch.Tensor | None


def _split_again(weight: torch.Tensor, shard: Shard, memory: Any, gradient: Any) -> None:
    """In the memory that it had, if that still fits, since programs may have laid it out."""
    shape = tuple(weight.shape)
    layout = tuple(
        Split(each.dim, Cut.plain(shape[each.dim]))
        if isinstance(each, Split) and shape[each.dim] != shard.shape[each.dim]
        else each
        for each in shard.layout
    )
    resized = dataclasses.replace(shard, shape=shape, layout=layout)
    own = select(weight, resized.selection)
    if memory is None or shape != shard.shape or own.dtype != memory.dtype:
        become(weight, own)  # a graph that is still alive would insist on the old shape
    else:
        weight.data, weight.grad = memory, None
        weight.detach().copy_(own)
        weight.grad = gradient
    mark(weight, resized)


def split_alike(part: torch.nn.Module, twins: Mapping[str, str]) -> None:
    """Splits new weights of a split model's part as others are, both by name. Every rank must call this."""
    weights = named_weights(part)
    for new, old in twins.items():
        if (shard := shard_in(weights.get(old))) and shard.shape == weights[new].shape:
            become(weights[new], shard.world.agreed(weights[new].detach()).to(shard.world.device))
            _split_again(weights[new], dataclasses.replace(shard, name=new), None, None)
    _follow(part)


class ResizesEmbeddings:
    """transformers' `resize_token_embeddings`."""

    def __init__(self, part: torch.nn.Module) -> None:
        self._part = part

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        part: Any = self._part
        tables = list(filter(None, (part.get_input_embeddings(), part.get_output_embeddings())))
        _dequantize(part, (each for table in tables for each in table.parameters()))
        own = [shard_in(each) for table in tables for each in table.parameters()]
        tokens = getattr(part.config.get_text_config(), "vocab_size", None)
        with made_whole(part, "resize_token_embeddings", lambda each: each in own or tokens in each.shape):
            embeddings = type(part).resize_token_embeddings(part, *args, **kwargs)
        _follow(part)
        return embeddings


setattr(ResizesEmbeddings, IS_INTERNAL, True)


def _follow(part: torch.nn.Module) -> None:
    """Tells the model that holds `part` of its new weights."""
    if isinstance(part, SplitModule):
        dispatcher = part._meshwright_dispatcher
    elif isinstance(forward := vars(part).get("forward"), DispatchedForward):
        dispatcher = forward.dispatcher()
    else:
        return
    watch_parts(dispatcher.engine.planner.module, dispatcher)
    dispatcher.engine.follow_changes()


def _merge_dequantized(layer: Any, *args: Any, **kwargs: Any) -> None:
    _dequantize(layer, layer.parameters())
    with made_whole(layer, _MERGING, lambda _: True):
        type(layer).merge(layer, *args, **kwargs)


@functools.cache
def _wrap_merging() -> None:
    """PEFT merges and unmerges each layer inside this context, which is meant for offloaded weights."""
    from peft.tuners import tuners_utils

    onload = tuners_utils.onload_layer

    @functools.wraps(onload)
    @contextlib.contextmanager
    def onload_whole(layer: torch.nn.Module) -> Iterator[None]:
        merges = hasattr(type(layer), "merge") or hasattr(type(layer), "unload_and_optionally_merge_module")
        quantized = [shard_in(each) for each in layer.parameters() if quantization_of(each)]
        with contextlib.ExitStack() as stack:
            stack.enter_context(made_whole(layer, _MERGING, lambda each: merges and each not in quantized))
            if quantized and hasattr(type(layer), "merge"):  # unloading alone leaves them as they are
                stack.enter_context(replaced(layer, "merge", functools.partial(_merge_dequantized, layer)))
            stack.enter_context(onload(layer))
            yield

    tuners_utils.onload_layer = onload_whole
