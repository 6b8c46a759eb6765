"""How a child tells the doctor what it is doing, so that a hang or a crash can be put down to a step."""

import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

_MARK = "meshwright-doctor "


class WrongResult(Exception):
    """The device raised no error, and gave another result than it must."""


def say(**fields: str) -> None:
    # On a line of its own, since runtimes log to stdout too.
    os.write(1, f"\n{_MARK}{json.dumps(fields)}\n".encode())


def heard(stdout: str) -> dict[str, str]:
    """The latest of each field."""
    fields: dict[str, str] = {}
    for line in stdout.splitlines():
        _, marked, text = line.partition(_MARK)
        if marked and text.endswith("}"):
            fields |= json.loads(text)
    return fields


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise WrongResult(otherwise)


def run_and_exit(work: Callable[[], str], seconds: float) -> NoReturn:
    signal.alarm(min(int(seconds) + 5, 1 << 30))  # in case the doctor is killed before it can end this
    try:
        say(result=work())
    except Exception as error:
        traceback.print_exc()
        say(error=str(error).strip() or type(error).__name__, kind=type(error).__name__)
    sys.stderr.flush()
    os._exit(0)  # a runtime that has failed may hang in its exit handlers
