"""`meshwright kernels`: the kernels of a plan, built once for all ranks."""

import contextlib
import json
import math
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer
from typer import Argument, Option

from meshwright.cli import options as shared
from meshwright.errors import MeshwrightError
from meshwright.support.text import printable

if TYPE_CHECKING:
    from meshwright.kernels.build_result import Outcome
    from meshwright.kernels.inventory import Inventory
    from meshwright.kernels.programs import RankProgram
    from meshwright.kernels.targets import Target
    from meshwright.planning.plan import Plan

app = typer.Typer(no_args_is_help=True, help="List, build and check the kernels of a plan.")

_ASCEND, _MODEL = "Ascend", "For a model: as you will give them to `generate --compile`"
_MOST_JOBS = 24

_Target = Annotated[
    str | None,
    Option(
        "--target",
        "--hardware",
        "--device",
        help="cpu, cuda, or a chip such as ascend-910b3. Default: the plan's.",
    ),
]
_FormatMode = Annotated[
    str | None,
    Option(help="plain, or private to keep weights as NZ. Default: the plan's.", rich_help_panel=_ASCEND),
]


@app.command("list")
def list_kernels(
    plan: Annotated[str, Argument(help="A file from `meshwright plan -o` or Plan.save.")],
    target: _Target = None,
    format_mode: _FormatMode = None,
    as_json: shared.AsJson = False,
) -> None:
    """Show the distinct kernels of all ranks, and the operators that have none. Needs no device."""
    from meshwright.report import kernel_listing

    loaded, chosen, programs, mode = _open(plan, target, format_mode, builds=False)
    inventory = _inventory(programs, chosen, mode)
    if as_json:
        print(json.dumps(_about(chosen, mode) | kernel_listing.inventory_json(inventory)))
    else:
        _show(kernel_listing.inventory_lines(inventory, chosen, mode, loaded._placed.graph.train))


@app.command()
def build(
    plan: Annotated[
        str, Argument(help="A plan file; or for `generate --compile`, a model's hub name or folder.")
    ],
    target: _Target = None,
    as_json: shared.AsJson = False,
    format_mode: _FormatMode = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FOLDER", help="Default: in the cache.", rich_help_panel=_ASCEND),
    ] = None,
    jobs: Annotated[
        int | None, Option("-j", "--jobs", min=1, help="Default: one per core.", rich_help_panel=_ASCEND)
    ] = None,
    timeout: Annotated[
        int, Option(min=1, max=86_400, help="Seconds for each kernel.", rich_help_panel=_ASCEND)
    ] = 600,
    inputs_only: Annotated[
        bool,
        Option("--inputs-only", help="Write the compilers' inputs; needs no CANN.", rich_help_panel=_ASCEND),
    ] = False,
    workers: Annotated[int | None, Option("-n", min=1, help="Ranks.", rich_help_panel=_MODEL)] = None,
    mesh: Annotated[str | None, Option(help="Axes, as in a=2,b=2.", rich_help_panel=_MODEL)] = None,
    strategy: Annotated[str | None, Option(help="auto or tensor.", rich_help_panel=_MODEL)] = None,
    dtype: Annotated[str | None, Option(help="Default: the config's.", rich_help_panel=_MODEL)] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit.", rich_help_panel=_MODEL)] = None,
    offline: Annotated[bool, Option("--offline", help="Never ask the hub.", rich_help_panel=_MODEL)] = False,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the model's own code.", rich_help_panel=_MODEL)
    ] = False,
) -> None:
    """Build the kernels into the cache, before a job holds its devices. Needs no weights."""
    from meshwright import devices
    from meshwright.report import kernel_listing
    from meshwright.support import cache

    with contextlib.redirect_stdout(sys.stderr):  # what a model or a compiler prints is no result
        if not os.path.isdir(plan) and (os.path.exists(plan) or plan.lower().endswith(".json")):
            flags = {"-n": workers, "--mesh": mesh, "--strategy": strategy, "--dtype": dtype}
            flags |= {"--revision": revision, "--trust-remote-code": trust_remote_code}
            _refuse(flags, "is for a model: a plan has settled that already")
            _, chosen, programs, mode = _open(plan, target, format_mode, builds=True)
        else:
            _refuse({"--format-mode": format_mode}, "is for a plan for Ascend")
            hub = {"revision": revision, "local_files_only": offline}
            chosen, axes, ranks = _job_of(target, workers, mesh)
            os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
            from meshwright.hf.dry_run import ConfigOnly, programs_of_generate

            model, mode = ConfigOnly(os.path.expanduser(plan), hub, trust_remote_code), "plain"
            programs = programs_of_generate(
                model, chosen.kind, axes, ranks, dtype=dtype, strategy=strategy or "auto"
            )
        inventory, tools = None, list["Outcome"]()
        if chosen.kind == "ascend":
            from meshwright.kernels.ascend import op_library, package

            installed = None if inputs_only else op_library.find_library(chosen.soc, _say)
            inventory = _inventory(programs, chosen, mode)
            kernels = [use.what for use in inventory.kernels]
            folder = (output or package.default_folder(kernels, chosen.soc)).expanduser().absolute()
            jobs = jobs or min(_MOST_JOBS, max(1, int(devices.cpu_budget())))
            work = package.Package(folder, chosen.soc, jobs, timeout, _report)
            outcomes, tools = (
                work.build(kernels, installed) if installed else (work.write_inputs(kernels), [])
            )
        else:
            from meshwright.kernels import prebuild

            _refuse({"-o": output, "--inputs-only": inputs_only}, "is for Ascend: Inductor fills the cache")
            folder = cache.folder()
            outcomes = prebuild.prebuild(programs, prebuild.devices_for(chosen.kind), _report)
    if as_json:
        print(
            json.dumps(_about(chosen, mode) | kernel_listing.build_json(outcomes, tools, inventory, folder))
        )
    else:
        _show(kernel_listing.build_lines(outcomes, tools, inventory, folder, chosen))
    raise typer.Exit(1 if kernel_listing.has_failed([*outcomes, *tools]) else 0)


@app.command()
def check(
    file: Annotated[str, Argument(help="A TBE request, or another JSON file of CANN's; - reads stdin.")],
    as_json: shared.AsJson = False,
) -> None:
    """Validate a kernel request, and show the call that it stands for."""
    from meshwright.kernels.ascend.file_types import recognise
    from meshwright.kernels.ascend.json_validation import InvalidDocument, name_of, read_json
    from meshwright.report import kernel_listing

    try:
        finding = recognise(read_json(file), name_of(file))
    except MeshwrightError as error:
        if as_json:
            faults = error.faults if isinstance(error, InvalidDocument) else [("$", str(error))]
            print(json.dumps({"ok": False, "errors": [{"path": at, "message": what} for at, what in faults]}))
        raise
    if as_json:
        print(json.dumps(kernel_listing.finding_json(finding)))
    else:
        _show(kernel_listing.finding_lines(finding))


def _open(
    path: str, target: str | None, format_mode: str | None, builds: bool
) -> tuple["Plan", "Target", Iterable["RankProgram"], str]:
    from meshwright.devices.ascend.formats import weights_are_nz
    from meshwright.kernels import targets

    asked = None if target is None else targets.parse_target(target)
    weights_are_nz("", format_mode)  # a slip of the keyboard is reported before torch is imported

    from meshwright.kernels.programs import profile_names, programs_of
    from meshwright.planning.plan import Plan

    plan = Plan.load(os.path.expanduser(path))
    profiles = profile_names(plan)
    chosen, positions = targets.choose(asked, profiles)
    # A plan's mode was chosen for its own chip. Under another, that chip's default counts.
    planned = plan.format_mode if targets.serves(chosen, profiles) else None
    if chosen.kind != "ascend":
        _refuse({"--format-mode private": format_mode == "private"}, f"is for Ascend, not {chosen}")
    is_private = chosen.kind == "ascend" and weights_are_nz(chosen.soc, format_mode or planned)
    is_variable_set = chosen.kind == "ascend" and os.environ.get("MS_FORMAT_MODE")
    if is_variable_set and not format_mode and weights_are_nz(chosen.soc) != is_private:
        _say(f"The plan's format mode, {planned}, counts over MS_FORMAT_MODE. --format-mode overrides both.")
    programs = programs_of(plan, positions, every_kind=builds and chosen.kind != "ascend")
    return plan, chosen, programs, "private" if is_private else "plain"


def _inventory(programs: Iterable["RankProgram"], target: "Target", mode: str) -> "Inventory":
    from meshwright.kernels.inventory import take_inventory

    return take_inventory(programs, target, mode == "private")


def _job_of(
    target: str | None, workers: int | None, mesh: str | None
) -> tuple["Target", dict[str, int], int]:
    """The devices, axes and number of ranks that `generate` would take."""
    from meshwright.kernels import targets
    from meshwright.launch.assignment import assign_devices
    from meshwright.launch.job import Job

    axes = shared.parse_axes(mesh, workers) if mesh else {}
    kind = target and targets.parse_target(target).kind
    if kind != "ascend":
        job = Job(command=[sys.executable], workers=math.prod(axes.values()) if axes else workers, kind=kind)
        assigned = assign_devices(job, _say)
        kind = assigned.vendor.kind
    if kind not in ("cpu", "cuda"):
        raise MeshwrightError(
            f"A model's kernels are built for cpu or cuda, not {kind}. For Ascend, fix the sizes with "
            "`meshwright plan MODEL --hardware CHIP -o plan.json`, and build that."
        )
    return targets.Target(kind), axes, len(assigned.devices)


def _refuse(flags: dict[str, Any], reason: str) -> None:
    for flag, value in flags.items():
        if value:
            raise MeshwrightError(f"{flag} {reason}. Leave it out.")


def _about(target: "Target", mode: str) -> dict[str, Any]:
    return {"target": target.kind, "soc": target.soc or None, "format_mode": mode}


def _report(outcome: "Outcome") -> None:
    from meshwright.report.kernel_listing import outcome_line

    if outcome.status != "cached":
        _say(outcome_line(outcome))


def _say(line: str) -> None:
    _show([line], sys.stderr)


def _show(lines: Iterable[str], stream: TextIO | None = None) -> None:
    """Text from a file can neither steer the terminal nor fail to be encoded."""
    stream = stream or sys.stdout
    for line in lines:
        stream.write(
            printable(line).encode(stream.encoding, "backslashreplace").decode(stream.encoding) + "\n"
        )
    stream.flush()
