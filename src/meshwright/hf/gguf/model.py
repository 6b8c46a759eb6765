"""A model in one GGUF file or several. All that can be checked without reading weights is, on opening it."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from meshwright.errors import LoadError
from meshwright.hf.gguf.config import ARCHITECTURES, settings_of
from meshwright.hf.gguf.metadata import Metadata
from meshwright.hf.gguf.tensors import Tensors
from meshwright.hf.gguf.tokenizer import tokenizer_of
from meshwright.hf.gguf.vocabulary import Vocabulary
from meshwright.hf.gguf.weights import weights_of
from meshwright.weights.gguf_file import Entry, Header, damaged, read_header
from meshwright.weights.sources import Source

_opening = threading.Lock()


class GgufModel:
    def __init__(self, paths: Sequence[Path]) -> None:
        headers = [_header(path) for path in paths]
        self.path, self._metadata = paths[0], headers[0].metadata
        self.architecture = _architecture(Metadata(self.path, self._metadata, "general."))
        tensors = Tensors(self.path, _joined(paths, headers))
        keys = Metadata(self.path, self._metadata, f"{self.architecture}.")
        self._settings = settings_of(self.architecture, keys, tensors)
        self._weights = weights_of(self._settings, tensors)
        self._vocabulary = Vocabulary(self.path, self._metadata, self._settings["vocab_size"])
        dtype = tensors.main_dtype()
        # Gemma's activations overflow float16, and its weights were trained in bfloat16.
        overflows = self._settings["model_type"].startswith("gemma") and dtype == torch.float16
        self._settings |= {
            "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[self._settings["model_type"]]],
            "dtype": torch.bfloat16 if overflows else dtype,
            "bos_token_id": self._vocabulary.id_of("bos"),
            "eos_token_id": self._vocabulary.id_of("eos"),
            "pad_token_id": self._vocabulary.id_of("padding"),
        }

    def config_with(self, settings: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Also those of the `settings` that the config does not have."""
        own, given = copy.deepcopy((self._settings, dict(settings)))
        config, unused = CONFIG_MAPPING[own.pop("model_type")].from_dict(
            own, return_unused_kwargs=True, **given
        )
        return config, unused

    def generation_config(self) -> Any:
        stops = self._vocabulary.stop_ids()
        return GenerationConfig(
            bos_token_id=self._settings["bos_token_id"],
            eos_token_id=stops if len(stops) > 1 else next(iter(stops), None),
            pad_token_id=self._settings["pad_token_id"],
        )

    def tokenizer(self) -> Any:
        templates = Metadata(self.path, self._metadata, "tokenizer.chat_template")
        context = self._settings.get("n_positions") or self._settings["max_position_embeddings"]
        return tokenizer_of(self._vocabulary, templates, self.architecture, context)

    def tensors(self) -> dict[str, Source]:
        return dict(self._weights)


def _header(path: Path) -> Header:
    status = path.stat()
    with _opening:
        return _remembered(path.absolute(), (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(maxsize=32)
def _remembered(path: Path, version: object) -> Header:
    return read_header(path)


def _architecture(general: Metadata) -> str:
    name, kind = general.text("architecture"), general.text("type")
    if kind not in (None, "model") or name == "clip":
        raise LoadError(
            f"{general.path} is not a language model: its type is {kind or name!r}. Give the model's own "
            "file. An adapter must be in PEFT's format."
        )
    if name is None:
        raise LoadError(
            f"{general.path} names no architecture. If it is a part of a model, give every part its first "
            "name, as in model-00001-of-00003.gguf."
        )
    if name not in ARCHITECTURES:
        raise LoadError(
            f"{general.path} has the architecture {name!r}, and from GGUF files Meshwright reads only "
            f"{', '.join(ARCHITECTURES)}. Use the model that the file was made from, with --quantize "
            "(quantize=) if it is too large."
        )
    return name


def _joined(paths: Sequence[Path], headers: Sequence[Header]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        split = Metadata(path, header.metadata, "split.")
        part, count = split.optional_size("no") or 0, split.size("count", 1)
        if (part, count) != (index, len(paths)):
            raise LoadError(
                f"{path} is part {part + 1} of {count}, and its name says {index + 1} of {len(paths)}. Keep "
                "the parts in one folder, under names such as model-00001-of-00003.gguf."
            )
        if twice := entries.keys() & header.tensors.keys():
            raise damaged(path, f"it holds {min(twice)}, as an earlier part does")
        entries |= header.tensors
    return entries
