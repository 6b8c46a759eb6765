"""`meshwright plan`: will it fit, how is it split, and how fast is it?"""

import contextlib
import json
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from meshwright.cli import options as shared
from meshwright.errors import MeshwrightError

if TYPE_CHECKING:
    from meshwright.cli.models import Subject
    from meshwright.planning.plan import Plan
    from meshwright.planning.summary import Summary


def plan(
    model: shared.Model,
    mesh: Annotated[str, Option(help="The devices as named axes, as in dp=8,tp=8.")],
    hardware: shared.Hardware = None,
    memory: shared.Memory = None,
    train: Annotated[bool, Option("--train", help="Count the backward pass and AdamW's state.")] = False,
    batch: Annotated[
        int | None,
        Option(
            min=1,
            help="For all ranks together. Default: 1, or with --train one per rank.",
            rich_help_panel=shared.SIZES,
        ),
    ] = None,
    seq: Annotated[
        int | None, Option(min=1, help="Tokens per sequence. Default: 256.", rich_help_panel=shared.SIZES)
    ] = None,
    dtype: Annotated[str | None, Option(help="Default: the config's.", rich_help_panel=shared.SIZES)] = None,
    quantize: shared.Quantize = None,
    gguf_file: shared.GgufFile = None,
    strategy: shared.Strategy = "auto",
    shard: shared.Shard = None,
    no_search: shared.NoSearch = False,
    precision: shared.Precision = None,
    recompute: shared.Recompute = False,
    microbatches: shared.Microbatches = None,
    chunks: shared.Chunks = None,
    inputs: Annotated[
        str,
        Option(help="whole, or local: --batch is then each rank's part.", rich_help_panel=shared.TRAINING),
    ] = "whole",
    adapter: Annotated[
        str | None,
        Option(
            metavar="FOLDER", help="A LoRA adapter; its config is enough.", rich_help_panel=shared.TRAINING
        ),
    ] = None,
    format_mode: Annotated[
        str | None,
        Option(help="For Ascend: plain, or private for NZ weights.", rich_help_panel=shared.SPLITTING),
    ] = None,
    output: Annotated[
        Path | None, Option("-o", metavar="FILE", help="Save the plan, for parallelize(plan=...).")
    ] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the report as one HTML page.")] = None,
    as_json: shared.AsJson = False,
    trust_remote_code: shared.TrustRemoteCode = False,
) -> None:
    """Say whether a model fits, how to split it and how fast it will be. Needs no device and no weights."""
    from meshwright.cli import models
    from meshwright.support.progress import Progress

    axes = shared.parse_axes(mesh)
    options = shared.planning_options(
        train=train,
        hardware=hardware,
        memory=memory,
        strategy=strategy,
        shard=shard,
        no_search=no_search,
        precision=precision,
        quantize=quantize,
        recompute=recompute,
        microbatches=microbatches,
        chunks=chunks,
        inputs=inputs,
        adapter=adapter,
        format_mode=format_mode,
    )
    _check_destinations(output, html)
    progress = Progress(shown=True)
    # What the model's code prints is not part of the result.
    with contextlib.redirect_stdout(sys.stderr):
        with progress.stage("Building the model"):
            subject = models.load(
                model,
                batch=batch,
                default_batch=math.prod(axes.values()) if train and inputs != "local" else 1,
                seq=seq,
                dtype=dtype,
                default_dtype="float32" if precision else None,
                train=train,
                with_weights=False,
                trust_remote_code=trust_remote_code,
                gguf_file=gguf_file,
                device_type=shared.device_type_of(options),
            )
        with progress.stage("Planning"):
            found = _search(subject, axes, options)

    from meshwright.report import page, terminal

    summary = found.summary()
    _write(output, found.save)
    _write(html, lambda path: page.write(summary, subject.title, path))
    if as_json:
        print(json.dumps(_document(summary)))
    else:
        terminal.show(summary, subject.title)


def _check_destinations(output: Path | None, html: Path | None) -> None:
    """Before the search, whose result would be lost."""
    for flag, path in (("-o", output), ("--html", html)):
        if path is not None and os.path.exists(path) and not os.path.isfile(path):
            raise MeshwrightError(f"{flag} {path} is a folder or a device. Name an ordinary file.")
        if path is not None and not os.path.isdir(path.parent):
            raise MeshwrightError(f"{flag} {path}: there is no folder {path.parent}. Create it first.")
    if output is not None and html is not None and output.resolve() == html.resolve():
        raise MeshwrightError(f"-o and --html both name {output}. Give each its own file.")


def _write(path: Path | None, write: Callable[[Path], object]) -> None:
    try:
        if path is not None:
            write(path)
    except OSError as error:
        raise MeshwrightError(f"Cannot write {path} ({error.strerror}). Name another file.") from None


def _search(subject: "Subject", axes: dict[str, int], options: dict[str, Any]) -> "Plan":
    from meshwright.planning.plan import plan, plan_with_state
    from meshwright.sharding.mesh import Mesh

    call = (subject.model, subject.args, subject.kwargs)
    if subject.state is None:
        return plan(*call, mesh=Mesh(**axes), **options)
    return plan_with_state(subject.state, *call, Mesh(**axes), options, subject.search)


def _document(summary: "Summary") -> dict[str, Any]:
    from meshwright.report.wording import fits

    keys = ("peak_bytes", "param_bytes", "limit_bytes", "step_seconds", "communication_seconds", "notes")
    return {"fits": fits(summary), "device_type": summary.device_type} | {
        key: getattr(summary, key) for key in keys
    }
