"""`meshwright generate`: split a model over the devices, and answer one prompt or a file of them."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from meshwright.cli.model_flags import ModelFlags, SamplingFlags, utf8, with_flag_groups
from meshwright.errors import MeshwrightError
from meshwright.support.text import printable


@with_flag_groups
def generate(
    model: Annotated[str, Argument(help="A model that generates text: its hub name or its folder.")],
    prompt: Annotated[
        str | None, Option(help="The text to answer or continue; - reads it from stdin.")
    ] = None,
    input: Annotated[
        str | None, Option(metavar="FILE", help="JSON Lines with a prompt in each; - reads stdin.")
    ] = None,
    image: Annotated[
        list[str] | None, Option(metavar="FILE", help="An image to look at. May be repeated.")
    ] = None,
    audio: Annotated[
        list[str] | None, Option(metavar="FILE", help="A recording to listen to. May be repeated.")
    ] = None,
    system: Annotated[str | None, Option(help="A system message for the chat template.")] = None,
    raw: Annotated[bool, Option("--raw", help="Skip the chat template.")] = False,
    max_new_tokens: Annotated[int, Option(min=1, help="Stop after this many tokens.")] = 128,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object at the end.")] = False,
    *,
    sampling: SamplingFlags,
    flags: ModelFlags,
) -> None:
    """Split a model over the devices here and stream its answer."""
    from meshwright.hf.request import Request

    fields, system = flags.fields(model), system and utf8(system, "--system")
    if input is not None:
        if prompt is not None or image or audio:
            raise MeshwrightError("--input has the prompts. Leave out --prompt, --image and --audio.")
        options = {"system": system, "raw": raw, "defaults": sampling.as_body(max_new_tokens)}
        raise typer.Exit(_answer_file(input, options, fields, flags))
    fields |= sampling.fields()
    if prompt is None and not (image or audio):
        raise MeshwrightError("There is nothing to answer. Give --prompt, --input, --image or --audio.")
    request = Request(
        prompt=prompt and utf8(_read_stdin() if prompt == "-" else prompt, "The prompt"),
        images=[_file(path, "--image") for path in image or ()],
        audio=[_file(path, "--audio") for path in audio or ()],
        system=system,
        raw=raw,
        max_new_tokens=max_new_tokens,
        as_json=as_json,
        **fields,
    )
    raise typer.Exit(flags.launch("meshwright.hf", request))


def _answer_file(name: str, options: dict[str, Any], fields: dict[str, Any], flags: ModelFlags) -> int:
    """The whole file is checked before the model loads."""
    from meshwright.serving.batch_file import lines_of
    from meshwright.serving.settings import Batch, Settings

    path = Path(os.path.realpath(os.path.expanduser(utf8(name, "The path of --input"))))
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
    except OSError as error:
        raise MeshwrightError(
            f"--input {name} cannot be read: {error.strerror}. Give a file of JSON Lines."
        ) from None
    with tempfile.TemporaryDirectory() as folder:
        if name == "-" or not path.is_file():  # a pipe can be read only once
            (path := Path(folder, "input.jsonl")).write_bytes(data)
        batch = Batch(path=str(path), name="stdin" if name == "-" else name, **options)
        unused = [line.unused for line in lines_of(data, batch)]
        if not unused:
            raise MeshwrightError(f'{batch.name} is empty. Give lines such as {{"prompt": "Hello"}}.')
        if keys := sorted(set().union(*unused)):
            print(
                f"These keys of {batch.name} are not used: {printable(', '.join(keys))[:200]}.",
                file=sys.stderr,
            )
        return flags.launch("meshwright.serving", Settings(front=batch, **fields))


def _file(path: str, flag: str) -> str:
    """Every rank reads it, so a pipe will not do."""
    if not os.path.isfile(whole := os.path.realpath(os.path.expanduser(path))):
        raise MeshwrightError(f"{flag} {path}: there is no such file. Give the path of an ordinary file.")
    return utf8(whole, f"The path of {flag}")


def _read_stdin() -> str:
    return sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
