"""Which of transformers' classes a checkpoint is loaded as."""

from __future__ import annotations

import json
from collections.abc import Container
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.models.auto import modeling_auto as auto

from meshwright.errors import LoadError
from meshwright.hf.repository import ADAPTER_CONFIG, Repository

_USUAL_HEADS: dict[str, Container[str]] = {
    "AutoModelForSeq2SeqLM": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSpeechSeq2Seq": auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "AutoModelForMaskedLM": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForImageClassification": auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForCTC": auto.MODEL_FOR_CTC_MAPPING_NAMES,
}
_TASKS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
"""By PEFT's name for the task."""


def likely_classes(config: Any, repository: Repository) -> list[Any]:
    """The first whose weights the checkpoint holds is the one.

    A decoder is a causal language model unless it was saved with another head, or as an encoder.
    """
    remote, named = _remote_code(config), _named_class(config)
    name = _architecture(config)
    kinds: list[Any] = []
    if "AutoModelForCausalLM" in remote:
        if not any(
            code.endswith(f".{name}") for key, code in remote.items() if "For" in key and "Causal" not in key
        ):
            kinds.append(AutoModelForCausalLM)
    elif config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.is_encoder_decoder:
        is_headless = name == auto.MODEL_MAPPING_NAMES.get(config.model_type)
        is_encoder = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        if named is None or named.can_generate() or (is_headless and not is_encoder):
            kinds.append(AutoModelForCausalLM)
    if kinds and (remote or name == auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)):
        return kinds
    kinds.append(saved_class(config, repository))
    if named is None and not remote and config.model_type in auto.MODEL_MAPPING_NAMES:
        kinds.append(transformers.AutoModel)
    return list(dict.fromkeys(kinds))


def saved_class(config: Any, repository: Repository) -> Any:
    """The class that the config names, or else the usual one for its type of model."""
    name, remote = _architecture(config), _remote_code(config)
    with repository.explained("model code"):
        if (own := _named_class(config)) and not (remote and repository.trust_remote_code):
            return own
        if remote and not repository.trust_remote_code:
            raise LoadError(
                f"{repository.name} is a {name}, which is in its own code. If you have read that and trust "
                "it, pass --trust-remote-code (trust_remote_code=True)."
            )
        named = [key for key, code in remote.items() if code.endswith(f".{name}")]
        usual = [key for key, types in _USUAL_HEADS.items() if config.model_type in types]
        return getattr(transformers, [*named, *usual, *remote, "AutoModel"][0])


def adapted_class(folder: Path) -> Any:
    """The class that an adapter was trained on, unless it leaves the choice to the base model."""
    settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    name = _TASKS.get(settings.get("task_type")) or (settings.get("auto_mapping") or {}).get(
        "base_model_class"
    )
    kind = getattr(transformers, str(name), None)
    return (
        kind
        if name in _TASKS.values() or (isinstance(kind, type) and issubclass(kind, PreTrainedModel))
        else None
    )


def concrete_class(kind: Any, config: Any) -> Any:
    """What an Auto class would build. None if that is not one of transformers' own."""
    if not hasattr(kind, "_model_mapping"):
        return kind
    try:
        found = kind._model_mapping.get(type(config), None)
    except ImportError:  # building it will say which package it needs
        return None
    return found[0] if isinstance(found, list | tuple) else found


def known_class(kind: Any, config: Any, repository: Repository) -> Any:
    """As `concrete_class`, but None too where the model may bring its own code."""
    is_remote = repository.trust_remote_code and getattr(config, "auto_map", None)
    return None if is_remote else concrete_class(kind, config)


def _architecture(config: Any) -> str:
    return str(next(iter(config.architectures or ()), None))


def _named_class(config: Any) -> Any:
    """None too for a class of another type of model, which a config that was edited may still name."""
    try:
        named = getattr(transformers, _architecture(config), None)
        is_model = isinstance(named, type) and issubclass(named, PreTrainedModel)
    except ImportError:  # building the usual class then says which package it needs
        return None
    kind = getattr(named, "config_class", None)
    is_related = kind is None or kind.__module__ == type(config).__module__ or isinstance(config, kind)
    return named if is_model and is_related else None


def _remote_code(config: Any) -> dict[str, str]:
    table = getattr(config, "auto_map", None) or {}
    return {key: str(code) for key, code in table.items() if "Model" in key and hasattr(transformers, key)}
