"""A Hugging Face model with an example call, made from its config: to plan it, or to verify its split."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import DynamicCache
from transformers.models.auto import modeling_auto

from meshwright.errors import LoadError
from meshwright.hf import meta_model, weight_mapping
from meshwright.hf.compat import cache_argument
from meshwright.hf.context_length import context_length
from meshwright.hf.repository import Repository
from meshwright.weights.names import named_weights

_PLANNED_TOKENS, _VERIFIED_TOKENS = 256, 16
_IMAGE_SIDE = 224
"""For a convolutional model, whose config names none."""
_AUDIO_SAMPLES = 16_000
_MOST_TOKENS, _MOST_VALUES = 1 << 27, 1 << 32
"""In one call. Its inputs are real tensors, even where only a plan is made."""
_SMALLER = "Use a smaller --batch or --seq (batch= or seq=)."
_USUAL_HEADS: dict[str, Container[str]] = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSpeechSeq2Seq": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
_OWN_CALL = "Write a function that returns (model, args, kwargs), and give it as file.py:function."


@dataclass(frozen=True)
class Example:
    model: Any
    kwargs: dict[str, Any]
    description: str
    """Such as "bfloat16, batch 16 x 8192 tokens"."""


def to_plan(repository: Repository, batch: int, seq: int | None, dtype: str | None, train: bool) -> Example:
    """Reads only config.json; the parameters have no values. A causal model fills a KV cache."""
    config = repository.config()
    chosen = meta_model.choose_dtype(dtype, config, {}, has_bfloat16=True)
    model = meta_model.build(repository, config, chosen, _model_class(config, repository)).train(train)
    example = _Inputs(model, batch, chosen, None).example(seq, _PLANNED_TOKENS, train)
    if not train and model.can_generate() and not config.is_encoder_decoder:
        example.kwargs.update(_first_step(model))
    return example


def training_inputs(model: Any, batch: int, seq: int | None) -> dict[str, Any]:
    """Of the right shapes, with labels."""
    return _Inputs(model, batch, model.dtype, None).example(seq, _PLANNED_TOKENS, train=True).kwargs


def to_verify(repository: Repository, batch: int, seq: int | None, dtype: str | None, train: bool) -> Example:
    """Real weights and seeded inputs. The model is in eval mode, since dropout would differ between runs."""
    config, stored = repository.config(), repository.tensors()
    chosen = meta_model.choose_dtype(dtype or "float32", config, stored, has_bfloat16=True)
    model = meta_model.build(repository, config, chosen, _model_class(config, repository))
    inputs = _Inputs(model, batch, chosen, torch.Generator().manual_seed(0))
    example = inputs.example(seq, _VERIFIED_TOKENS, train)
    sources = weight_mapping.match(model, stored, repository.name)
    for name, tensor in named_weights(model).items():
        if name in sources:
            values = sources[name].read({}).to(tensor.dtype)
            if isinstance(tensor, torch.nn.Parameter):
                values = torch.nn.Parameter(values, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, values)  # in place, so tied weights stay tied
    return example


def require_bounded(*shape: int, most: int = _MOST_TOKENS, unit: str = "tokens") -> None:
    if math.prod(shape) > most:
        sizes = " x ".join(f"{size:,}" for size in shape)
        raise LoadError(f"A batch of {sizes} {unit} is over the limit of {most:,} in one call. {_SMALLER}")


def _model_class(config: Any, repository: Repository) -> Any:
    name = next(iter(config.architectures or ()), None)
    remote = {
        auto: code for auto, code in (getattr(config, "auto_map", None) or {}).items() if "Model" in auto
    }
    with repository.explained("model code"):
        own = getattr(transformers, str(name), None)
        is_own = isinstance(own, type) and issubclass(own, transformers.PreTrainedModel)
        if is_own and not (remote and repository.trust_remote_code):
            return own
        if remote and not repository.trust_remote_code:
            raise LoadError(
                f"{repository.name} is a {name}, which is in its own code. If you have read that and trust "
                "it, pass --trust-remote-code."
            )
        named = [auto for auto, code in remote.items() if str(code).endswith(f".{name}")]
        usual = [auto for auto, types in _USUAL_HEADS.items() if config.model_type in types]
        return getattr(transformers, [*named, *usual, *remote, "AutoModel"][0])


def _first_step(model: Any) -> dict[str, Any]:
    """As `generate` reads a prompt: it keeps the keys and values, and only the last token's logits."""
    parameters = inspect.signature(model.forward).parameters
    kwargs: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
    name = cache_argument(model.forward)
    if name and model._supports_default_dynamic_cache():
        kwargs |= {name: DynamicCache(config=model.config.get_text_config(decoder=True)), "use_cache": True}
    return kwargs


@dataclass(frozen=True)
class _Inputs:
    model: Any
    batch: int
    dtype: torch.dtype
    random: torch.Generator | None
    """None where only the shapes matter."""

    def example(self, seq: int | None, default_tokens: int, train: bool) -> Example:
        config, main = self.model.config, self.model.main_input_name
        tokens = self._length(seq, default_tokens)
        kwargs: dict[str, Any] = {main: self._main(main, seq, tokens)}
        if main == "input_ids" and hasattr(config, "vision_config") and not self.model.can_generate():
            kwargs["pixel_values"] = self._images()
        parameters = inspect.signature(self.model.forward).parameters
        if config.is_encoder_decoder and "decoder_input_ids" in parameters:
            kwargs["decoder_input_ids"] = self._ids(tokens)
        has_tokens = any(name.endswith("input_ids") for name in kwargs)
        if seq is not None and not has_tokens and main != "input_values":
            raise LoadError(f"{type(self.model).__name__} takes no sequence of tokens. Leave out --seq.")
        sizes = f"{tokens} tokens" if has_tokens else " x ".join(map(str, kwargs[main].shape[1:]))
        if "use_cache" in parameters or (has_tokens and self.model.can_generate()):
            kwargs["use_cache"] = False
        if train:
            kwargs |= self._labels(tokens)
        dtype = str(self.dtype).removeprefix("torch.")
        return Example(self.model, kwargs, f"{dtype}, batch {self.batch} x {sizes}")

    def _length(self, seq: int | None, default: int) -> int:
        config = self.model.config
        limit = getattr(config, "max_target_positions", None) or context_length(config)
        if seq is not None and limit is not None and seq > limit:
            raise LoadError(f"--seq {seq} is longer than this model's context. Use {limit} or less.")
        return seq or min(default, limit or default)

    def _main(self, name: str, seq: int | None, tokens: int) -> torch.Tensor:
        config = self.model.config
        if name == "input_ids":
            return self._ids(tokens)
        if name == "pixel_values":
            return self._images()
        if name == "input_values":
            return self._floats(seq or _AUDIO_SAMPLES)
        if (
            name == "input_features"
            and hasattr(config, "num_mel_bins")
            and hasattr(config, "max_source_positions")
        ):
            return self._floats(config.num_mel_bins, 2 * config.max_source_positions)
        raise LoadError(
            f"{type(self.model).__name__} takes {name}, whose shape its config does not give. {_OWN_CALL}"
        )

    def _images(self) -> torch.Tensor:
        config = self.model.config
        config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        side = getattr(config, "image_size", None) or _IMAGE_SIDE
        return self._floats(
            getattr(config, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side)
        )

    def _labels(self, tokens: int) -> dict[str, torch.Tensor]:
        config, name = self.model.config, type(self.model).__name__
        if self.model.can_generate() or name.endswith("ForMaskedLM"):
            return {"labels": self._ids(tokens)}
        if name.endswith("ForTokenClassification"):
            return {"labels": self._integers(config.num_labels, tokens)}
        if name.endswith("ForQuestionAnswering"):
            return {"start_positions": self._integers(tokens), "end_positions": self._integers(tokens)}
        if name.endswith("Classification"):
            # Left unset, this is written to the config in the middle of the first call.
            config.problem_type = config.problem_type or (
                "regression" if config.num_labels == 1 else "single_label_classification"
            )
            if config.problem_type == "single_label_classification":
                return {"labels": self._integers(config.num_labels)}
            return {"labels": self._integers(2, config.num_labels).to(self.dtype)}
        raise LoadError(f"--train needs a loss, and the labels of {name} are not known. {_OWN_CALL}")

    def _ids(self, tokens: int) -> torch.Tensor:
        return self._integers(self.model.config.get_text_config(decoder=True).vocab_size, tokens)

    def _integers(self, limit: int, *shape: int) -> torch.Tensor:
        require_bounded(self.batch, *shape)
        with self._allocating():
            if self.random is None:
                return torch.zeros(self.batch, *shape, dtype=torch.long)
            return torch.randint(limit, (self.batch, *shape), generator=self.random)

    def _floats(self, *shape: int) -> torch.Tensor:
        require_bounded(self.batch, *shape, most=_MOST_VALUES, unit="input values")
        with self._allocating():
            if self.random is None:
                return torch.empty(self.batch, *shape, dtype=self.dtype)  # never touched, so never resident
            return torch.randn(self.batch, *shape, dtype=self.dtype, generator=self.random)

    @contextlib.contextmanager
    def _allocating(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if "allocate memory" not in str(error):
                raise
            raise LoadError(
                f"An example batch of {self.batch:,} does not fit in this host's memory. {_SMALLER}"
            ) from None
