"""`meshwright explain`: from a vendor's error to its cause and remedy."""

import contextlib
import io
import json
import os
import re
import sys
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from meshwright.cli.options import AsJson
from meshwright.errors import MeshwrightError
from meshwright.support.text import printable

if TYPE_CHECKING:
    from meshwright.diagnose.scan import Scan

# How our launcher, Paddle's and MindSpore's name one rank's log.
_RANK_FILE = re.compile(r"(?:^|[\W_])(?:rank|worker|workerlog)[-_.]?([0-9]{1,6})(?![0-9])")
_USAGE = "Give a code such as 507033 or EL0004, a log file, a folder of logs, or - for stdin."


def explain(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="CODE_OR_LOG",
            help="Codes or message ids; a message; log files or folders; or - for stdin (the default).",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn an error code or a log into a cause and a remedy."""
    from meshwright.diagnose import formatting
    from meshwright.diagnose.codes import Code, look_up, look_up_all
    from meshwright.diagnose.scan import Scan

    if not words and (sys.stdin is None or sys.stdin.isatty()):
        raise MeshwrightError(f"There is nothing to explain. {_USAGE}")
    words = words or ["-"]
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    is_log = [word == "-" or os.path.exists(word) for word in words]
    codes: list[Code] = []
    scan = Scan()
    if words == ["-"]:
        _read(scan, "-")
        if codes := look_up_all(scan.short_text or ""):  # as in `echo 507033 | meshwright explain`
            scan = Scan()
    elif all(is_log):
        for word in words:
            _read(scan, word)
    elif not any(is_log) and all(map(look_up, words)):
        codes = [code for word in words for code in look_up(word)]
    elif any(is_log) or not (codes := look_up_all(" ".join(words))):
        _read_message(scan, words, is_log)
        if not scan.findings():  # a person need not put a code in the words that a runtime would
            numbers = re.findall(r"\b[0-9]{6}\b", " ".join(words))
            codes = [code for number in numbers for code in look_up(number)]

    if as_json:
        document = {
            "codes": [formatting.code_data(code) for code in codes],
            "findings": [formatting.finding_data(finding) for finding in scan.findings()],
            "lines": scan.lines,
            "omitted": scan.omitted,
        }
        print(json.dumps(document, indent=2))
    elif codes:
        print("\n\n".join(map(formatting.describe_code, codes)))
    else:
        print(formatting.describe_findings(scan.findings(), scan.lines, scan.omitted))


def _stdin() -> io.BufferedReader:
    if sys.stdin is None:
        raise MeshwrightError(f"stdin is closed. {_USAGE}")
    return cast(io.BufferedReader, sys.stdin.buffer)


def _read_message(scan: "Scan", words: list[str], is_log: list[bool]) -> None:
    """Words that tell of no failure may well be a mistyped path or option."""
    message = " ".join(words)
    if not any(is_log):
        scan.read(io.BufferedReader(io.BytesIO(os.fsencode(message))), "")
    strays = [word for word, found in zip(words, is_log, strict=True) if not found]
    is_sentence = len(message.split()) > 1 and not any(re.fullmatch(r"--\S+|\S*[/.]\w+", w) for w in words)
    if any(is_log) or not (scan.findings() or is_sentence):
        stray = next((word for word in strays if word.startswith("--")), strays[0])
        what = "an option of explain" if stray.startswith("--") else "a file, and is unknown as a code"
        if any(is_log) and not stray.startswith("--"):
            what = "a file"
        raise MeshwrightError(f"'{printable(stray[:200])}' is not {what}. {_USAGE}")


def _read(scan: "Scan", word: str) -> None:
    paths = [Path(word)]
    if word != "-" and paths[0].is_dir():
        paths = [path for path in paths[0].rglob("*") if path.is_file()]
        paths.sort(key=lambda path: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), str(path)))
        if not paths:
            raise MeshwrightError(f"The folder {printable(word)} has no files. {_USAGE}")
    for path in paths:
        rank = _RANK_FILE.search(path.name)
        try:
            with contextlib.nullcontext(_stdin()) if word == "-" else path.open("rb") as file:
                scan.read(file, "" if word == "-" else str(path), int(rank[1]) if rank else None)
        except (EOFError, zlib.error) as error:
            print(f"meshwright: only the start of {printable(str(path))} was read: {error}.", file=sys.stderr)
        except OSError as error:
            raise MeshwrightError(
                f"Cannot read {printable(str(path))}: {error.strerror or error}. "
                "Check the file and its permissions."
            ) from None
