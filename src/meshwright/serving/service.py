"""Turns checked requests into tasks for the engine. The server and the commands share it."""

from __future__ import annotations

import functools
import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from meshwright.hf.detokenizer import Detokenizer
from meshwright.hf.request import COLDEST
from meshwright.serving.chat_template import ChatTemplate, has_images
from meshwright.serving.engine import Engine
from meshwright.serving.errors import RequestError
from meshwright.serving.generation import Generation, SamplingParams, Task
from meshwright.serving.grammar import ANY_OBJECT, Grammars, Matcher, json_rule
from meshwright.serving.loading import Loaded
from meshwright.serving.protocol import ChatBody, CompletionBody, EmbeddingBody, Generating
from meshwright.serving.step import Media
from meshwright.serving.tokens import Tokens
from meshwright.serving.tool_calls import PlainText
from meshwright.serving.tool_use import ToolFormat

_log = logging.getLogger(__name__)

MOST_LOGPROBS = 1 << 22
_MOST_UNPAGED_LOGITS = 1 << 29
"""Without pages, all of a prompt's logits are held at once."""
_COMPLETION_TOKENS = 16
"""OpenAI's default."""
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_NOT_APPLIED = (
    "no_repeat_ngram_size",
    "bad_words_ids",
    "forced_bos_token_id",
    "min_length",
    "begin_suppress_tokens",
)
_SUPPRESSED = -1e30


@dataclass(frozen=True)
class Chat:
    generations: list[Generation]
    readers: list[PlainText]


class Service:
    """Any thread may call it. Whatever is wrong with a request raises `RequestError`."""

    def __init__(self, loaded: Loaded, engine: Engine) -> None:
        self.loaded, self.engine, served = loaded, engine, loaded.served
        own: Any = getattr(loaded.model, "generation_config", None)
        ends = getattr(own, "eos_token_id", None)
        ends = served.tokenizer.eos_token_id if ends is None else ends
        self._end_tokens = frozenset([ends] if isinstance(ends, int) else ends or ())
        self._suppressed = dict.fromkeys(getattr(own, "suppress_tokens", None) or (), _SUPPRESSED)
        self._grammars = Grammars(served.tokenizer, loaded.width, self._end_tokens)
        self.tokens = Tokens(served.tokenizer, served.vocabulary, loaded.context, self._grammars)
        self.template = ChatTemplate(served)
        self._tools = ToolFormat(self.template, self._grammars)
        names = _NEUTRAL if getattr(own, "do_sample", False) else ["repetition_penalty"]
        self.defaults = {
            name: value for name in names if (value := getattr(own, name, None)) not in (None, _NEUTRAL[name])
        }
        """The model's own settings, for what a request leaves out."""
        if ignored := [name for name in _NOT_APPLIED if getattr(own, name, None)]:
            _log.warning(
                "These settings of the model's generation_config.json are not applied: %s.",
                ", ".join(ignored),
            )

    def complete(self, body: CompletionBody, shortens: bool = False) -> list[Generation]:
        """With `shortens`, `max_tokens` is lowered to what the context has room for."""
        self._require_text()
        top = None if body.logprobs is False else int(body.logprobs)
        scores_prompt = body.echo and top is not None
        if body.max_tokens == 0 and not body.echo:
            raise RequestError("max_tokens must be 1 or more, unless echo is set.", "max_tokens")
        rule = _answer_rule(body)
        matcher = self._grammars.matcher(f"start: {rule}", "response_format") if rule else None
        generations: list[Generation] = []
        logprobs = 0
        for where, prompt in self._prompts(body.prompt, "prompt", body.n, body.add_special_tokens):
            if scores_prompt:
                self._require_scoring(prompt)
            asked = _COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens
            room = self._room(prompt, asked, where, shortens or body.max_tokens is None)
            params = self._params(body, room, top, scores_prompt)
            context = () if self.loaded.model.config.is_encoder_decoder or shortens else prompt
            detokenizer = functools.partial(Detokenizer, self.tokens.tokenizer, context)
            generations += self._generations(body, prompt, params, detokenizer, matcher)
            logprobs += body.n * _logprobs_of(generations[-1])
            _limit_logprobs(logprobs)
        return generations

    def chat(self, body: ChatBody, shortens: bool = False) -> Chat:
        self._require_text()
        self.engine.require_room(body.n)
        asked = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        if asked == 0:
            raise RequestError("max_tokens must be 1 or more.", "max_tokens")
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        use = self._tools.use(body, self.template.messages(body.messages), _answer_rule(body))
        effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
        variables = self.template.variables(body.chat_template_kwargs | effort)
        text, media = self.template.text(use.messages, use.tools, **variables), None
        if has_images(use.messages):
            self.tokens.require_short(text, "messages")
            prompt, media = self.template.with_images(use.messages, use.tools, **variables)
        else:
            prompt = self.tokens.of_chat(text, adds_special=bool(self.loaded.served.processor))
        room = self._room(
            prompt, asked or self.loaded.context, "messages", shortens or asked is None, bool(media)
        )
        params = self._params(body, room, body.top_logprobs if body.logprobs else None)
        params = replace(params, stop=()) if use.is_forced else params  # or a call could end in mid-argument
        param = "tools" if body.tools and body.tool_choice != "none" else "response_format"
        matcher = self._grammars.matcher(use.grammar, param) if use.grammar else None
        detokenizer = functools.partial(Detokenizer, self.tokens.tokenizer, (), use.hidden)
        generations = self._generations(body, prompt, params, detokenizer, matcher, media)
        _limit_logprobs(body.n * _logprobs_of(generations[0]))
        return Chat(generations, [use.reader(prompt) for _ in generations])

    def embed(self, body: EmbeddingBody) -> list[Task]:
        if not (pooling := self.loaded.served.pooling):
            raise RequestError(
                "This model generates text, and gives no embeddings. Serve an encoder.", "model"
            )
        if body.dimensions not in (None, self.loaded.width):
            raise RequestError(
                f"This model gives {self.loaded.width} dimensions, and no other number.", "dimensions"
            )
        tasks = []
        for where, ids in self._prompts(body.input, "input", lowers=pooling.lowers_case):
            self._room(ids, 0, where)
            tasks.append(Task(tokens=ids, max_length=len(ids) + 1, first_logit=len(ids) - 1, is_paged=False))
        return tasks

    def _require_text(self) -> None:
        if self.loaded.served.pooling:
            raise RequestError("This model gives embeddings, and no text. Use /v1/embeddings.", "model")

    def _require_scoring(self, prompt: list[int]) -> None:
        if self.loaded.model.config.is_encoder_decoder:
            raise RequestError("An encoder-decoder gives no logprobs for its prompt. Leave out echo.", "echo")
        if self.loaded.why_unpaged and len(prompt) > (most := _MOST_UNPAGED_LOGITS // self.loaded.width):
            raise RequestError(
                f"This model gives logprobs for a prompt of up to {most} tokens. Shorten it.", "prompt"
            )

    def _prompts(
        self,
        given: str | list[Any],
        param: str,
        copies: int = 1,
        adds_special: bool = True,
        lowers: bool = False,
    ) -> Iterator[tuple[str, list[int]]]:
        """From a text, texts, tokens, or lists of tokens. Each comes with its name, for errors."""
        prompts = [given] if isinstance(given, str) or all(isinstance(each, int) for each in given) else given
        self.engine.require_room(len(prompts) * copies)
        for index, each in enumerate(prompts):
            where = f"{param}[{index}]" if len(prompts) > 1 else param
            if isinstance(each, int):
                raise RequestError(f"{param} mixes tokens with texts or lists. Give one kind.", param)
            ids: Any = each
            if isinstance(each, str):
                ids = self.tokens.of(each.lower() if lowers else each, where, adds_special)
            if each == "" and param == "prompt" and (first := self.tokens.tokenizer.bos_token_id) is not None:
                ids = ids or [first]  # the start of a document
            elif not (ids and each):
                raise RequestError(f"{where} is empty. Give some text.", where)
            yield where, self.tokens.checked(ids, where)

    def _room(
        self, prompt: Sequence[int], asked: int, param: str, shortens: bool = False, has_images: bool = False
    ) -> int:
        context = self.loaded.context_with_images if has_images else self.loaded.context
        room = context - len(prompt)
        if room < (1 if shortens else asked):
            more = f", and {asked} more were asked for" if room > 0 else ""
            subject = param if param.endswith("]") else "The prompt"
            remedy = "Shorten it, or lower max_tokens" if more else "Shorten it"
            raise RequestError(
                f"The maximum context length is {context} tokens. {subject} has "
                f"{len(prompt)}{more}. {remedy}.",
                param,
                "context_length_exceeded",
            )
        return min(room, asked)

    def _params(
        self, body: Generating, max_tokens: int, logprobs: int | None, scores_prompt: bool = False
    ) -> SamplingParams:
        if max(body.logit_bias, default=0) >= self.loaded.width:
            raise RequestError(f"The tokens in logit_bias must be below {self.loaded.width}.", "logit_bias")
        if body.min_tokens > max_tokens or (body.min_tokens and _answer_rule(body)):
            raise RequestError(
                "min_tokens must be within max_tokens, and cannot go with a schema.", "min_tokens"
            )
        given = {name: value for name in _NEUTRAL if (value := getattr(body, name)) is not None}
        settings: dict[str, Any] = _NEUTRAL | self.defaults | given
        settings["top_k"] = max(0, settings["top_k"])
        settings["temperature"] *= settings["temperature"] >= COLDEST
        return SamplingParams(
            **settings,
            max_tokens=max_tokens,
            min_tokens=body.min_tokens,
            seed=body.seed,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=body.logit_bias | self._suppressed,
            end_tokens=frozenset(body.stop_token_ids).union(() if body.ignore_eos else self._end_tokens),
            stop=tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)),
            keeps_stop=body.include_stop_str_in_output,
            penalizes_prompt=not self.loaded.model.config.is_encoder_decoder,
            logprobs=logprobs,
            scores_prompt=scores_prompt,
        )

    def _generations(
        self,
        body: Generating,
        prompt: list[int],
        params: SamplingParams,
        detokenizer: Any,
        matcher: Matcher | None,
        media: Media | None = None,
    ) -> list[Generation]:
        options = {
            "is_paged": not (media or self.loaded.why_unpaged),
            "runs_alone": bool(media),  # some models keep an image's offsets in an attribute
            "salt": hashlib.blake2s(body.cache_salt.encode()).digest(),
            "media": media,
            "streams": body.stream,
        }
        return [
            Generation(prompt, params, detokenizer(), choice, matcher and matcher.copy(), **options)
            for choice in range(body.n)
        ]


def _answer_rule(body: Generating) -> str | None:
    if (wanted := body.response_format) is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return ANY_OBJECT
    if not wanted.json_schema or wanted.json_schema.schema is None:
        raise RequestError(
            "response_format needs json_schema.schema. Give it, or ask for json_object.", "response_format"
        )
    return json_rule(wanted.json_schema.schema)


def _logprobs_of(generation: Generation) -> int:
    params = generation.params
    tokens = params.max_tokens + generation.prompt_length * params.scores_prompt
    return 0 if params.logprobs is None else tokens * (params.logprobs + 1)


def _limit_logprobs(count: int) -> None:
    if count > MOST_LOGPROBS:
        raise RequestError(
            f"A request may ask for {MOST_LOGPROBS:,} logprobs. Lower max_tokens or n, or split it.",
            "logprobs",
        )
