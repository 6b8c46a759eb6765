"""What `meshwright generate` passes to a model's `generate`, for the text, images and sound of a request."""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch

from meshwright.errors import LoadError, MeshwrightError
from meshwright.hf.context_length import check_length, context_length
from meshwright.hf.media_files import read_audio, read_image
from meshwright.hf.repository import Repository
from meshwright.hf.request import Request

_TASK_TOKENS = 4
"""A transcription starts with tokens for the start, the language, the task and the timestamps."""
_NO_TEMPLATE = "--system needs a chat template, and none is in use. Put the text in --prompt."
_FLAGS = {"pixel_values": "--image", "input_features": "--audio", "input_values": "--audio"}


@dataclass(frozen=True)
class Prompt:
    inputs: dict[str, Any]
    new_tokens: int
    """As many as were asked for, or as the context has room for."""

    @property
    def ids(self) -> list[int]:
        return self.inputs["input_ids"][0].tolist() if "input_ids" in self.inputs else []


def prompt_for(request: Request, repository: Repository, config: Any, kind: Any, tokenizer: Any) -> Prompt:
    """`kind` is the model's class, or None if that comes with the model."""
    if kind is not None:
        require_generating(request, kind)
    if request.images or request.audio:
        inputs = _media_inputs(request, repository, kind)
    elif (flag := _FLAGS.get(str(getattr(kind, "main_input_name", None)))) and config.is_encoder_decoder:
        raise MeshwrightError(f"{request.model} starts from more than text. Give it a file with {flag}.")
    else:
        ids = torch.tensor([_prompt_ids(request, config, tokenizer)])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return Prompt(inputs, _new_tokens(request, config, inputs))


def require_generating(request: Request, kind: Any) -> None:
    if not kind.can_generate():
        raise LoadError(
            f"{request.model} is a {kind.__name__}, which does not generate text. Load it with "
            "meshwright.from_pretrained, and call it or give it to transformers.pipeline."
        )


def _media_inputs(request: Request, repository: Repository, kind: Any) -> dict[str, Any]:
    from meshwright.hf.media_inputs import MediaProcessor  # plain text need not wait for this import

    images = [read_image(path) for path in request.images]
    processor = MediaProcessor.of(repository)
    rate = processor.sampling_rate or 0
    for flag, files, is_taken in (
        ("--image", request.images, processor.takes_images),
        ("--audio", request.audio, rate),
    ):
        if files and not is_taken:
            raise MeshwrightError(f"{request.model} takes no {flag}. Leave it out, or use a model that does.")
    sounds = [read_audio(path, rate) for path in request.audio]
    if processor.has_template and not request.raw:
        return dict(processor.chat(request.prompt, request.system, images, sounds))
    if request.system is not None:
        raise MeshwrightError(_NO_TEMPLATE)
    if kind is not None and len(sounds) == 1 and not images and "return_timestamps" in _options_of(kind):
        inputs = dict(processor.whole_recording(sounds[0]))
        if len(sounds[0]) / rate > (processor.seconds_kept() or float("inf")):
            inputs["return_timestamps"] = True  # they say where the next window starts
        if request.prompt:
            inputs["prompt_ids"] = processor.whole.get_prompt_ids(request.prompt, return_tensors="pt")
        return inputs
    if (kept := processor.seconds_kept()) and any(len(each) / rate > kept for each in sounds):
        raise MeshwrightError(f"{request.model} hears only {kept:g} seconds. Give it a shorter --audio.")
    inputs = dict(processor.plain(request.prompt, images, sounds))
    if "labels" in inputs and "input_ids" not in inputs:  # such a processor takes text for what to learn
        raise MeshwrightError(f"{request.model} takes no text with its input. Leave out --prompt.")
    inputs.pop("labels", None)
    if len(images) + len(sounds) > 1 and len(inputs.get("input_ids", ())) != 1:
        raise MeshwrightError(f"{request.model} takes one file at a time. Run the command for each.")
    return inputs


def _options_of(kind: Any) -> set[str]:
    return set(inspect.signature(kind.generate).parameters)


def _new_tokens(request: Request, config: Any, inputs: dict[str, Any]) -> int:
    """The last new token is never fed back, so it needs no place in the context."""
    taken = inputs["input_ids"].shape[1] if "input_ids" in inputs else 1
    check_length(config, taken)
    limit = context_length(config)
    if config.is_encoder_decoder:
        taken = 1
    if hasattr(config, "max_target_positions"):
        limit, taken = config.max_target_positions, _TASK_TOKENS + len(inputs.get("prompt_ids", ())) + 1
    if limit is None or taken + request.max_new_tokens <= limit + 1:
        return request.max_new_tokens
    if (room := limit + 1 - taken) < 1:
        raise MeshwrightError(f"The prompt fills this model's context of {limit} tokens. Shorten it.")
    if not request.quiet:
        print(f"The model's context of {limit} tokens leaves room for {room} new ones.", file=sys.stderr)
    return int(room)


def _prompt_ids(request: Request, config: Any, tokenizer: Any) -> list[int]:
    if tokenizer.chat_template and not request.raw:
        roles = {"system": request.system, "user": request.prompt}
        chat = [{"role": role, "content": text} for role, text in roles.items() if text is not None]
        try:
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)[
                "input_ids"
            ]
        except Exception as error:
            raise LoadError(f"The chat template of {request.model} failed: {error}. Try --raw.") from None
    elif request.system is not None:
        raise MeshwrightError(_NO_TEMPLATE)
    else:
        ids = tokenizer(request.prompt)["input_ids"]
    if not ids and request.prompt:
        raise LoadError(
            f"The tokenizer of {request.model} knows no token of the prompt. Are its files missing?"
        )
    if not ids:
        raise MeshwrightError("The prompt is empty. Give some text with --prompt.")
    vocabulary = getattr(config.get_text_config(decoder=True), "vocab_size", None)
    if vocabulary and max(ids) >= vocabulary:
        raise LoadError(
            f"The tokenizer of {request.model} gives the token {max(ids)}, and the model has only "
            f"{vocabulary}. Use the files of one model."
        )
    return list(ids)
