"""Why a request gets no answer, in the terms of OpenAI's errors."""

from __future__ import annotations

import logging
import traceback
from typing import Any

from meshwright.errors import MeshwrightError

_log = logging.getLogger(__name__)


class RequestError(MeshwrightError):
    """Its message goes to the client alone, and into no log."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    def as_json(self) -> dict[str, Any]:
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(
            self.status, "invalid_request_error"
        )
        kind = "server_error" if self.status >= 500 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def for_client(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error.with_traceback(None)
    # Its message may quote the prompt.
    _log.error(
        "A request raised %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    return RequestError("The server failed on this request. Its log says where.", status=500)


def quoted(text: object) -> str:
    """A client's text, short enough for a message."""
    return repr(text)[:100]
