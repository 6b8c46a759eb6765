"""The `shard=` option: annotations by name, from outside the model."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from meshwright.capture.recorder import Recorder
from meshwright.errors import ShardingError
from meshwright.sharding.annotation import Annotation, Spec


def bound_arguments(
    forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    names: list[str] = []
    with contextlib.suppress(ValueError, TypeError):  # a built-in without a signature
        for parameter in inspect.signature(forward).parameters.values():
            is_rest = parameter.kind is parameter.VAR_POSITIONAL
            names += (
                [f"{parameter.name}.{index}" for index in range(len(args))] if is_rest else [parameter.name]
            )
    return {**dict(zip(names, args, strict=False)), **kwargs}


def pin(
    recorder: Recorder,
    tensors: Mapping[str, torch.Tensor],
    buffers: Mapping[str, torch.Tensor],
    pins: Mapping[str, Spec],
    strict: bool,
) -> None:
    """Of several globs that match a tensor, the last counts. With `strict`, each must match something."""
    by_tensor, tensors = {}, {**buffers, **tensors}
    for glob, spec in pins.items():
        names = [name for name in tensors if fnmatchcase(name, glob)]
        # A glob for all of a layer's tensors is not meant for its counters.
        ndim = len(spec) if isinstance(spec, Sequence) else None
        names = [name for name in names if name not in buffers or buffers[name].ndim == ndim] or names
        if strict and not names:
            examples = ", ".join(sorted(tensors, key=buffers.__contains__)[:4])
            raise ShardingError(
                f"shard={glob!r} matches no parameter and no argument, nor any buffer. The names begin: "
                f"{examples}."
            )
        for name in names:
            given = recorder.mesh._given
            annotation = Annotation.of(spec, tensors[name].shape, given, name).within(
                given, recorder.mesh, name
            )
            by_tensor[id(tensors[name])] = (tensors[name], annotation)
    for tensor, annotation in by_tensor.values():
        recorder.annotate(tensor, annotation, in_place=True)
