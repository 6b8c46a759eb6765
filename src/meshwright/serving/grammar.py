"""Keeps an answer to a JSON schema, with llguidance."""

from __future__ import annotations

import functools
import json
import sys
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.serving.errors import RequestError
from meshwright.support.child_processes import ChildProcesses, Command

MOST_SCHEMA_BYTES = 1 << 18
_TRIAL_SECONDS = 10
_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
"""Given the choice, a small model may write whitespace until its tokens run out."""


ANY_OBJECT = "%json " + json.dumps({"type": "object", "x-guidance": {"whitespace_pattern": r"[ \n\t]{1,16}"}})
"""A model that has to make up the keys does better if it may indent them, as it has learnt to."""


_REASONS = {"coerce_one_of": "use anyOf in place of oneOf", "NoExtensionBias": "no text satisfies it"}
"""For messages of llguidance that would not help a client."""


def json_rule(schema: dict[str, Any]) -> str:
    """For a grammar in llguidance's form of Lark. The style is ours, so a schema cannot ask to be ignored."""
    return f"%json {json.dumps(schema | {'x-guidance': _STYLE})}"


@functools.lru_cache(maxsize=256)
def _compiles_safely(grammar: str) -> bool:
    """Native code cannot be interrupted, and if it overflows its stack or memory, the process ends."""
    words = [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py"))]
    return ChildProcesses().run(Command(words, stdin=grammar.encode()), _TRIAL_SECONDS).code == 0


class Matcher:
    def __init__(self, matcher: Any, param: str) -> None:
        self._matcher, self._param = matcher, param

    def copy(self) -> Matcher:
        return Matcher(self._matcher.deep_copy(), self._param)

    def allowed(self) -> Any:
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(words, bitorder="little").view(bool)

    def consume(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self.require_sound()
        return bool(self._matcher.is_stopped())

    def require_sound(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0][:300]
            reason = next((plain for name, plain in _REASONS.items() if name in reason), reason)
            raise RequestError(
                f"The schema cannot be followed ({reason}). Simplify it.", self._param, "invalid_schema"
            )


class Grammars:
    def __init__(self, tokenizer: Any, width: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._width, self._end_tokens = tokenizer, max(width, len(tokenizer)), end_tokens
        self._lock = threading.Lock()

    def matcher(self, grammar: str, param: str) -> Matcher:
        """`param` is the field of the request from which the grammar comes."""
        if len(grammar) > MOST_SCHEMA_BYTES:
            raise RequestError(
                f"The schemas take more than {MOST_SCHEMA_BYTES:,} bytes. Shorten them.", param
            )
        vocabulary = self._vocabulary(param)
        if not _compiles_safely(grammar):
            raise RequestError("The schema takes too much time or memory to compile. Simplify it.", param)
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = Matcher(LLMatcher(vocabulary, grammar, log_level=0, limits=limits), param)
        matcher.allowed()
        matcher.require_sound()
        return matcher

    def special(self, text: str) -> str | None:
        """How a grammar names `text`, if that is a special token, which no string matches."""
        token = self._tokenizer.get_added_vocab().get(text)
        return (
            f"<[{token}]>"
            if token is not None and self._vocabulary("tools").is_special_token(token)
            else None
        )

    def bytes_of(self, token: int) -> bytes | None:
        try:
            return bytes(self._vocabulary("").decode_bytes([token]))
        except RequestError:
            return None

    def _vocabulary(self, param: str) -> Any:
        with self._lock:
            if isinstance(self._built, str):
                raise RequestError(
                    f"This server cannot follow a schema: {self._built}", param, "unsupported_parameter"
                )
            return self._built

    @functools.cached_property
    def _built(self) -> Any:
        """It takes about a second. Text says why there is none."""
        try:
            from llguidance.hf import from_tokenizer

            return from_tokenizer(self._tokenizer, self._width, sorted(self._end_tokens) or None)
        except ImportError:
            return "it lacks llguidance. Install it with: pip install 'meshwright[serve]'"
        except ValueError as error:
            return f"llguidance does not know this model's tokenizer ({str(error)[:200]})."
