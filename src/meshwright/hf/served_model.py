"""What a model can be served for, and what turns requests into its inputs. No weight is read for this."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import transformers

from meshwright.distributed.world import World
from meshwright.errors import LoadError
from meshwright.hf.context_length import context_length
from meshwright.hf.model_classes import known_class, likely_classes, saved_class
from meshwright.hf.pooling import MODULES, Pooling
from meshwright.hf.repository import Repository


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    config: Any
    tokenizer: Any
    model_class: Any = None
    """None for the usual one."""
    pooling: Pooling | None = None
    """For a model that gives embeddings, and no text."""
    processor: Any = None
    """For a model that takes images in a chat."""
    why_no_images: str = "it reads only text"

    @classmethod
    def of(cls, repository: Repository, world: World) -> ServedModel:
        if world.rank != 0:
            transformers.logging.disable_progress_bar()
        base, config, tokenizer = repository.base_config_and_tokenizer()
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:  # this also ends any saved truncation
            raise LoadError(f"The tokenizer of {base.name} knows no token. Are its files missing?")
        kind = known_class(likely_classes(config, base)[0], config, base)
        if getattr(kind, "main_input_name", "input_ids") != "input_ids":
            raise LoadError(
                f"{base.name} starts from more than text, so it cannot be served. Use `meshwright generate` "
                "with --image or --audio, or meshwright.from_pretrained."
            )
        if base.optional_file(MODULES) or (kind and not kind.can_generate()):
            is_bare = kind and kind.__name__.endswith("EncoderModel")
            own = kind if is_bare else transformers.AutoModel
            return cls(
                config=config, tokenizer=tokenizer, model_class=own, pooling=Pooling.of(base, world.device)
            )
        if getattr(config, "vision_config", None) is None:
            return cls(config=config, tokenizer=tokenizer)
        try:
            processor = _image_processor(base)
        except LoadError as error:
            return cls(config=config, tokenizer=tokenizer, why_no_images=str(error).rstrip("."))
        return cls(
            config=config, tokenizer=tokenizer, model_class=saved_class(config, base), processor=processor
        )

    @property
    def context(self) -> int | None:
        """The tokens that it was made for."""
        limits = [context_length(self.config)]
        if self.pooling:  # RoBERTa has two more positions than it can use
            limits += [self.pooling.max_tokens, self.tokenizer.model_max_length]
        return min((each for each in limits if each and each < 1 << 40), default=None)

    @property
    def vocabulary(self) -> int:
        size = getattr(self.config.get_text_config(decoder=True), "vocab_size", None)
        return int(size or len(self.tokenizer))


def _image_processor(repository: Repository) -> Any:
    from meshwright.hf.media_inputs import MediaProcessor  # plain text need not wait for this import

    processor = MediaProcessor.of(repository)
    if not (processor.takes_images and processor.has_template):
        raise LoadError("it has no processor with a chat template for them")
    return processor.whole
