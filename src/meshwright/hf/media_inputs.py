"""A model's inputs for text with images or sound, made by its own processor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import BaseImageProcessor, ProcessorMixin, SequenceFeatureExtractor

from meshwright.errors import LoadError, MeshwrightError
from meshwright.hf.repository import Repository

_OF_TEXT = frozenset({"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"})


@dataclass(frozen=True)
class MediaProcessor:
    name: str
    whole: Any
    """transformers' processor. Some models have only one of its parts."""

    @classmethod
    def of(cls, repository: Repository) -> MediaProcessor:
        return cls(repository.name, repository.processor())

    @property
    def takes_images(self) -> bool:
        return self._part(BaseImageProcessor) is not None

    @property
    def sampling_rate(self) -> int | None:
        """None if it takes no sound."""
        return getattr(self._part(SequenceFeatureExtractor), "sampling_rate", None)

    @property
    def has_template(self) -> bool:
        return bool(getattr(self.whole, "chat_template", None))

    def chat(
        self, prompt: str | None, system: str | None, images: Sequence[Any], sounds: Sequence[Any]
    ) -> Any:
        content = [{"type": "image", "image": each} for each in images]
        content += [{"type": "audio", "audio": each} for each in sounds]
        content += [{"type": "text", "text": prompt}] * (prompt is not None)
        chat = [{"role": "system", "content": [{"type": "text", "text": system}]}] * (system is not None)
        try:
            inputs = self.whole.apply_chat_template(
                [*chat, {"role": "user", "content": content}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        except Exception as error:
            raise LoadError(f"The chat template of {self.name} failed: {error}. Try --raw.") from None
        return self._with_media(inputs)

    def plain(self, prompt: str | None, images: Sequence[Any], sounds: Sequence[Any], **options: Any) -> Any:
        """The prompt must hold the model's own tokens for the images and the sounds, if it has such."""
        named = {"text": prompt, "images": list(images), "audio": list(sounds)}
        named = {name: each for name, each in named.items() if each}
        options |= {"sampling_rate": self.sampling_rate} if sounds else {}
        is_whole = isinstance(self.whole, ProcessorMixin)
        if prompt and not is_whole:
            raise MeshwrightError(f"{self.name} takes no text with its input. Leave out --prompt.")
        try:
            if is_whole:
                return self._with_media(self.whole(**named, return_tensors="pt", **options))
            return self.whole(list(images or sounds), return_tensors="pt", **options)
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            raise LoadError(
                f"The processor of {self.name} refuses this input: {' '.join(str(error).split())} The "
                "model's page says what its prompt must hold."
            ) from None

    def whole_recording(self, samples: Any) -> Any:
        """For a model that transcribes window by window. Its processor would keep only the first."""
        is_long = len(samples) > getattr(self._part(SequenceFeatureExtractor), "n_samples", len(samples))
        options = {"truncation": False, "padding": "longest"} if is_long else {}
        return self.plain(None, (), [samples], return_attention_mask=True, **options)

    def seconds_kept(self) -> float | None:
        """How much of a recording fits in one window, if the model has windows."""
        samples = getattr(self._part(SequenceFeatureExtractor), "n_samples", None)
        return samples / self.sampling_rate if samples and self.sampling_rate else None

    def _with_media(self, inputs: Any) -> Any:
        if _OF_TEXT.issuperset(inputs):
            raise LoadError(f"The processor of {self.name} has left out the image or the sound. Try --raw.")
        return inputs

    def _part(self, kind: type) -> Any:
        parts = vars(self.whole).values() if isinstance(self.whole, ProcessorMixin) else [self.whole]
        return next((each for each in parts if isinstance(each, kind)), None)
