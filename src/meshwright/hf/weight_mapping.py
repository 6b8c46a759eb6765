"""Which stored tensors make up each weight of a model, by transformers' own renamings and conversions."""

from __future__ import annotations

import contextlib
import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from meshwright import torch_compat
from meshwright.errors import LoadError
from meshwright.quantization.layers import is_conv1d
from meshwright.weights.names import named_weights
from meshwright.weights.quantized.source import QuantizedSource
from meshwright.weights.safetensors_file import holds_codes, quantized
from meshwright.weights.sources import Computed, Source

_COMPARED_ROWS = 1024
_ON_SOURCES: set[type] = {loading.MergeModulelist, loading.Concatenate}
"""These work on sources, part by part."""
_ON_QUANTIZED_SOURCES: set[type] = {loading.Transpose, loading.Chunk}


class _Part(NamedTuple):
    key: str
    pattern: str
    source: Source


class Leeway(NamedTuple):
    """In what a checkpoint may differ from the model, because the user has asked for that."""

    new_head: bool = False
    new_pooler: bool = False
    other_shapes: bool = False
    fewer_layers: bool = False


def match(
    model: Any,
    stored: Mapping[str, Source],
    name: str,
    leeway: Leeway = Leeway(),  # noqa: B008
    key_mapping: dict[str, str] | None = None,
) -> dict[str, Source]:
    """A source for each parameter that may not start anew, and for each buffer that the checkpoint holds."""
    found, unexpected = convert(model, stored, key_mapping)
    _untie_what_differs(model, found)
    expected = model.state_dict(keep_vars=True)
    by_tensor = {id(expected[key]): (key, source) for key, source in found.items() if key in expected}
    sources, body = {}, set(map(id, model.base_model.parameters()))
    for own_name, tensor in named_weights(model).items():
        if id(tensor) not in by_tensor:
            if isinstance(tensor, torch.nn.Parameter):
                _require_no_codes(own_name, stored)
                _require_optional(model, own_name, id(tensor) in body, leeway, name)
            continue
        key, source = by_tensor[id(tensor)]
        if source.dtype.is_complex and not tensor.is_complex():
            raise _mismatch(name, f"{key} is stored as {source.dtype}, and the model's is {tensor.dtype}")
        if tensor.is_floating_point() and holds_codes(source) and tensor.is_meta:
            raise quantized(f"{key} is stored as {source.dtype}")
        if isinstance(source, QuantizedSource) and is_conv1d(model.get_submodule(key.rpartition(".")[0])):
            source = source if source.is_transposed else source.mT  # it was quantized as a linear layer
        if source.shape != tuple(tensor.shape):
            if leeway.other_shapes:
                continue
            raise _mismatch(
                name, f"{key} has shape {list(source.shape)}, and the config needs {list(tensor.shape)}"
            )
        sources[own_name] = source
    unexpected = [key for key in unexpected if not _is_spare_bias(key, stored)]
    if surplus := _surplus(model, unexpected):
        if not leeway.fewer_layers:
            raise _mismatch(name, f"it holds {surplus}, which the config leaves out")
        warnings.warn(f"{name} holds {surplus}, which the given config leaves out.", stacklevel=1)
    return sources


def _require_no_codes(missing: str, stored: Mapping[str, Source]) -> None:
    for key in (f"{missing.removesuffix('.weight')}.qweight", f"{missing}_packed", f"{missing}_blocks"):
        if key in stored:
            raise quantized(f"it holds {key}")


def _is_spare_bias(key: str, stored: Mapping[str, Source]) -> bool:
    """AutoGPTQ saved a bias of zeros for each layer that has none."""
    weight = stored.get(f"{key.removesuffix('.bias')}.weight")
    return isinstance(weight, QuantizedSource) and key in stored and not stored[key].read({}).any()


def _require_optional(model: Any, missing: str, is_in_body: bool, leeway: Leeway, name: str) -> None:
    """Published checkpoints lack the tables that a model computes, and the vector for masked positions."""
    is_computed = missing in (model._keys_to_ignore_on_save or ()) or (
        not model.get_parameter(missing).requires_grad
        and any(re.search(pattern, missing) for pattern in model._keys_to_ignore_on_load_missing or ())
    )
    is_for_masking = missing.rpartition(".")[2].startswith("mask")
    is_new = (leeway.new_head and not is_in_body) or (leeway.new_pooler and ".pooler." in f".{missing}")
    if is_computed or is_for_masking or is_new:
        return
    if leeway.new_pooler and not is_in_body:
        raise LoadError(
            f"The weights of {name} do not match {type(model).__name__}: it has no {missing}. To train a "
            "new head, pass train=True; otherwise leave out model_class=."
        )
    raise _mismatch(name, f"it has no {missing}")


def _mismatch(name: str, detail: str) -> LoadError:
    return LoadError(f"The weights of {name} do not match its config: {detail}. Use the files of one model.")


def convert(
    model: Any, stored: Mapping[str, Source], key_mapping: dict[str, str] | None = None
) -> tuple[dict[str, Source], list[str]]:
    """Sources under the model's names, and the names that the model does not have."""
    transforms = get_model_conversion_mapping(model, key_mapping)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    expected, prefix = model.state_dict(), model.base_model_prefix
    found: dict[str, Source] = {}
    groups: dict[str, list[_Part]] = defaultdict(list)
    unexpected = []
    for key in sorted(stored, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters, prefix, expected)
        if target not in expected and key in expected:
            target, pattern = key, None
        if target not in expected:
            unexpected.append(target)
        elif pattern is None:
            found[target] = stored[key]
        else:
            groups[target].append(_Part(key, pattern, stored[key]))
    for target, parts in groups.items():
        converter = converter_of[parts[0].pattern]
        run = partial(_run_converter, model, converter, target, parts)
        steps = {type(step) for step in converter.operations}
        is_quantized = all(isinstance(part.source, QuantizedSource) for part in parts)
        if steps <= _ON_SOURCES | (_ON_QUANTIZED_SOURCES if is_quantized else set()):
            with contextlib.suppress(TypeError):  # as when it chunks the columns
                found |= run(lambda source: source)
                continue
        if is_quantized:
            warnings.warn(
                f"The model rearranges {parts[0].key}, so that is held dequantized, which takes more memory.",
                stacklevel=1,
            )
        for key, meta in run(
            lambda source: torch.empty(source.shape, dtype=source.dtype, device="meta")
        ).items():
            found[key] = Computed(tuple(meta.shape), meta.dtype, partial(_converted, run, key))
    return found, unexpected


def _run_converter(
    model: Any, converter: Any, target: str, parts: list[_Part], fetch: Callable[[Source], Any]
) -> dict[str, Any]:
    converter = copy.deepcopy(converter)
    for part in parts:
        converter.add_tensor(target, part.key, part.pattern, partial(fetch, part.source))
    try:
        results = converter.convert(target, model=model, config=model.config)
    except (RuntimeError, ValueError) as error:
        raise _mismatch(
            model.name_or_path, f"{target} cannot be put together from {parts[0].key} ({error})"
        ) from None
    return {key: each[0] if isinstance(each, list) else each for key, each in results.items()}


def _converted(run: Callable[..., dict[str, torch.Tensor]], key: str) -> torch.Tensor:
    return run(lambda source: source.read({}))[key]


def _untie_what_differs(model: Any, found: Mapping[str, Source]) -> None:
    """As in transformers, a tie in the config gives way to two different tensors in the checkpoint."""
    first_names: dict[int, str] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name in found and not _equal(found[first_names.setdefault(id(parameter), name)], found[name]):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(torch.empty_like(parameter)))


def _equal(first: Source, second: Source) -> bool:
    if first is second or first.shape != second.shape or not first.shape:
        return first is second
    rows = first.shape[0]
    blocks = ({0: [(start, min(_COMPARED_ROWS, rows - start))]} for start in range(0, rows, _COMPARED_ROWS))
    return all(torch.equal(first.read(block), second.read(block).to(first.dtype)) for block in blocks)


def _surplus(model: Any, unexpected: list[str]) -> str | None:
    """A stored weight that more layers, or biases, would use. Other extras are harmless."""
    known = {
        re.sub(r"\d+", "#", f"{path}.{name}")
        for path, part in model.named_modules()
        for name in torch_compat.parameter_table(part)
    }
    ignored = list(model._keys_to_ignore_on_load_unexpected or ())
    for key in unexpected:
        forms = {re.sub(r"\d+", "#", each) for each in (key, f"{model.base_model_prefix}.{key}")}
        if forms & known and not any(re.search(pattern, key) for pattern in ignored):
            return key
    return None
