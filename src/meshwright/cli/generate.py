"""`meshwright generate`: split a model over the devices and stream its answer."""

import math
import os
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from meshwright.cli.options import parse_axes
from meshwright.errors import MeshwrightError

_SAMPLING, _SPLITTING, _LOADING = "Sampling (greedy unless one is given)", "Devices and splitting", "Loading"


def generate(
    model: Annotated[str, Argument(help="A model that generates text: its hub name or its folder.")],
    prompt: Annotated[
        str | None, Option(help="The text to answer or continue; - reads it from stdin.")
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
    stop: Annotated[list[str] | None, Option(help="Stop after this text. May be repeated.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object at the end.")] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
    sample: Annotated[
        bool, Option("--sample", help="With the model's settings.", rich_help_panel=_SAMPLING)
    ] = False,
    temperature: Annotated[
        float | None, Option(min=0, help="0 is greedy.", rich_help_panel=_SAMPLING)
    ] = None,
    top_k: Annotated[int | None, Option(min=0, help="0 keeps all.", rich_help_panel=_SAMPLING)] = None,
    top_p: Annotated[float | None, Option(min=0, max=1, rich_help_panel=_SAMPLING)] = None,
    seed: Annotated[int | None, Option(min=0, max=2**63 - 1, help="Makes sampled text repeatable.")] = None,
    workers: Annotated[
        int | None,
        Option("-n", min=1, help="Ranks. Default: one per accelerator.", rich_help_panel=_SPLITTING),
    ] = None,
    device: Annotated[str | None, Option(help="cpu, cuda, ascend, ...", rich_help_panel=_SPLITTING)] = None,
    devices: Annotated[str | None, Option(help="Which ones, as in 5,7.", rich_help_panel=_SPLITTING)] = None,
    mesh: Annotated[str | None, Option(help="Axes, as in a=2,b=2.", rich_help_panel=_SPLITTING)] = None,
    strategy: Annotated[str, Option(help="auto, tensor or pipeline.", rich_help_panel=_SPLITTING)] = "auto",
    memory: Annotated[
        str | None, Option(help="The limit per rank, as in 20GiB.", rich_help_panel=_SPLITTING)
    ] = None,
    compile: Annotated[
        bool, Option("--compile", help="Compile each rank's program.", rich_help_panel=_SPLITTING)
    ] = False,
    ray: Annotated[
        str | None, Option(help="A Ray cluster's address, or local.", rich_help_panel=_SPLITTING)
    ] = None,
    dtype: Annotated[str | None, Option(help="Default: the checkpoint's.", rich_help_panel=_LOADING)] = None,
    adapter: Annotated[
        str | None, Option(metavar="FOLDER", help="A LoRA adapter that PEFT saved.", rich_help_panel=_LOADING)
    ] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit.", rich_help_panel=_LOADING)] = None,
    offline: Annotated[
        bool, Option("--offline", help="Never ask the hub.", rich_help_panel=_LOADING)
    ] = False,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the model's own code.", rich_help_panel=_LOADING)
    ] = False,
) -> None:
    """Split a model over the devices here and stream its answer."""
    from meshwright import launch
    from meshwright.hf.request import Request
    from meshwright.support.units import parse_bytes

    axes = parse_axes(mesh, workers) if mesh else None
    if any(math.isnan(number) for number in (temperature or 0, top_p or 0)) or "" in (stop or ()):
        raise MeshwrightError(
            "--temperature and --top-p take numbers, and --stop takes text that is not empty."
        )
    if prompt is None and not (image or audio):
        raise MeshwrightError("There is nothing to answer. Give --prompt, --image or --audio.")
    request = Request(
        model=os.path.abspath(model) if os.path.exists(model) else _text(model, "The model's name"),
        prompt=prompt and _text(_read_stdin() if prompt == "-" else prompt, "The prompt"),
        images=[_file(path, "--image") for path in image or ()],
        audio=[_file(path, "--audio") for path in audio or ()],
        system=system and _text(system, "--system"),
        raw=raw,
        max_new_tokens=max_new_tokens,
        stop=[_text(each, "--stop") for each in stop or ()],
        sample=sample,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        dtype=dtype,
        mesh=axes,
        strategy=strategy,
        memory=None if memory is None else parse_bytes(memory),
        compile=compile,
        adapter=adapter and _text(os.path.abspath(os.path.expanduser(adapter)), "--adapter"),
        revision=revision,
        offline=offline,
        trust_remote_code=trust_remote_code,
        as_json=as_json,
        quiet=quiet,
    )
    job = launch.Job(
        # -P keeps files of the working directory from standing in for libraries.
        command=[sys.executable, "-P", "-m", "meshwright.hf"],
        workers=math.prod(axes.values()) if axes else workers,
        kind=device,
        devices=None if devices is None else [label.strip() for label in devices.split(",")],
        share_devices=ray is None,
        env={"TRANSFORMERS_VERBOSITY": os.environ.get("TRANSFORMERS_VERBOSITY", "error")}
        | request.to_environment(),
        passthrough=True,
        ray=ray,
    )
    raise typer.Exit(launch.run(job))


def _file(path: str, flag: str) -> str:
    """Every rank reads it, so a pipe will not do."""
    if not os.path.isfile(whole := os.path.realpath(os.path.expanduser(path))):
        raise MeshwrightError(f"{flag} {path}: there is no such file. Give the path of an ordinary file.")
    return _text(whole, f"The path of {flag}")


def _read_stdin() -> str:
    return sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")


def _text(text: str, what: str) -> str:
    try:
        return text.encode().decode()
    except UnicodeError:
        raise MeshwrightError(
            f"{what} is not UTF-8 text. Convert it first, for example with iconv."
        ) from None
