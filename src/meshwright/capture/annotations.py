"""Annotations inside model code. Outside capture they change nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch

from meshwright.capture.recorder import Recorder, current_recorder
from meshwright.errors import ShardingError
from meshwright.sharding.annotation import Annotation, Spec
from meshwright.sharding.mesh import Mesh
from meshwright.sharding.submesh import place_of

T = TypeVar("T")


def shard_tensor(x: T, mesh: Mesh, spec: Spec) -> T:
    """Asks for `x` to be split as `spec` from here on, and returns it."""
    if recorder := current_recorder():
        if not isinstance(x, torch.Tensor):
            raise ShardingError(f"{recorder.line()}: shard_tensor takes a tensor, not a {type(x).__name__}.")
        _mark(recorder, x, mesh, spec, in_place=True)
    return x


def shard_op(
    fn: Callable[..., T],
    mesh: Mesh,
    in_specs: Sequence[Spec | None] | Mapping[str, Spec | None] | None = None,
    out_specs: Sequence[Spec | None] | Mapping[str, Spec | None] | None = None,
    chunk_id: int = 0,
) -> Callable[..., T]:
    """`fn`, with its arguments and results split as the specs say. None leaves one free.

    `in_specs` has one spec per argument: the positional ones, then the keyword ones as they are passed, or
    else it names keyword arguments. `out_specs` has one per result, or names the keys of a dict.
    """

    @functools.wraps(fn, updated=())
    def annotated(*args: Any, **kwargs: Any) -> T:
        recorder = current_recorder()
        if recorder is None:
            return fn(*args, **kwargs)
        owners = place_of(mesh, recorder.mesh, recorder.line()).owners
        given = _marked(recorder, mesh, {**dict(enumerate(args)), **kwargs}, in_specs, "in_specs")
        before = recorder.chunk, recorder.owners
        recorder.chunk, recorder.owners = chunk_id, owners
        try:
            result: Any = fn(
                *(given[index] for index in range(len(args))), **{name: given[name] for name in kwargs}
            )
        finally:
            recorder.chunk, recorder.owners = before
        if not isinstance(result, torch.Tensor | tuple | list | dict):
            raise ShardingError(
                f"{recorder.line()}: the function given to shard_op returns a {type(result).__name__}. It "
                "must return a tensor, or a tuple, list or dict of tensors."
            )
        items = [result] if isinstance(result, torch.Tensor) else result
        results = dict(items if isinstance(items, dict) else enumerate(items))
        _marked(recorder, mesh, results, out_specs, "out_specs", in_place=True)
        return cast(T, result)

    return annotated


def _marked(
    recorder: Recorder, mesh: Mesh, items: dict[Any, Any], specs: Any, what: str, in_place: bool = False
) -> dict[Any, Any]:
    if specs is None:
        return items
    if not isinstance(specs, Mapping):
        if len(specs) != len(items):
            raise ShardingError(
                f"{recorder.line()}: {what} has {len(specs)} specs for {len(items)} values. Give a list with "
                "one for each, and None to leave one free."
            )
        specs = dict(zip(items, specs, strict=True))
    if unknown := specs.keys() - items.keys():
        raise ShardingError(
            f"{recorder.line()}: {what} names {min(map(str, unknown))!r}, which is not among {list(items)}."
        )

    def annotated(item: Any, spec: Spec) -> Any:
        if isinstance(item, torch.Tensor):
            return _mark(recorder, item, mesh, spec, in_place)
        if type(item) in (list, tuple):
            return type(item)(annotated(each, spec) for each in item)
        if in_place or not isinstance(item, int | float | torch.SymInt | None):  # a number broadcasts
            kind = type(item).__name__
            raise ShardingError(
                f"{recorder.line()}: {what} has a spec for a {kind}. Give None for what is no tensor."
            )
        return item

    return items | {key: annotated(items[key], spec) for key, spec in specs.items() if spec is not None}


def _mark(recorder: Recorder, tensor: torch.Tensor, mesh: Mesh, spec: Spec, in_place: bool) -> torch.Tensor:
    where = recorder.line()
    place_of(mesh, recorder.mesh, where)
    annotation = Annotation.of(spec, tensor.shape, mesh, where).within(mesh, recorder.mesh, where)
    return recorder.annotate(tensor, annotation, in_place)
