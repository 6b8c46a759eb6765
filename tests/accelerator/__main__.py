"""Tries Meshwright on this machine's accelerators, and writes a report. It needs no network."""

import argparse
import fnmatch
import json
import math
import os
import re
import sys
import tempfile
import time
import tomllib
from importlib import metadata
from pathlib import Path

from tests.accelerator.case import PLACEMENTS

ROOT = Path(__file__).parents[2]
_BENCHMARK_SHARE = 0.25
"""Of the time, kept for the benchmark however long the cases take."""


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.accelerator", description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "build/accelerator", help="the report's folder")
    parser.add_argument("--device", help="a kind of device, as in `meshwright launch`")
    parser.add_argument(
        "--seconds", type=float, default=570, help="when to stop (default: 570; inf for never)"
    )
    parser.add_argument(
        "--cases", type=Path, default=Path(__file__).with_name("cases"), help="a folder of cases"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=["*"],
        metavar="GLOB",
        help="as doctor, benchmark, 'each:*' or '*:training.*'",
    )
    return parser.parse_args()


def missing_packages():
    missing = []
    for requirement in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        name = re.match(r"[\w.-]+", requirement)[0]
        try:
            metadata.version(name)
        except metadata.PackageNotFoundError:
            missing.append(name)
    return missing


def main():
    options, start = parse_arguments(), time.monotonic()
    if missing := " ".join(missing_packages()):
        sys.exit(
            f"{sys.executable} lacks these packages: {missing}\nRun `pip install {missing}`. "
            f"Without a network, run `pip download -d wheels {missing}` elsewhere, and install them here "
            "with `pip install --no-index wheels/*`. For another interpreter, run "
            "`make test-accelerator PYTHON=...`."
        )
    # These need the packages.
    from meshwright import devices
    from meshwright.errors import MeshwrightError
    from tests.accelerator import jobs, standin
    from tests.accelerator.report import Report

    try:
        visible = [card for listing in devices.survey(options.device) for card in listing.visible]
    except MeshwrightError as error:
        sys.exit(str(error))
    usable = [card for card in visible if card.kind != "cpu" and devices.vendor(card.kind).collectives]
    if not usable:
        sys.exit(
            "No accelerator is visible, so nothing was tested. `meshwright devices` shows what was found."
        )
    cards = [card for card in usable if card.kind == usable[0].kind]
    report, deadline = Report(options.report), start + options.seconds
    note = ", a stand-in on the CPU" if standin.guise() else ""
    report.facts["devices"] = [
        f"{card}: {card.name}, {(card.memory_bytes or 0) >> 20} MiB{note}" for card in cards
    ]

    def is_wanted(name):
        return any(fnmatch.fnmatch(name, pattern) for pattern in options.only)

    def command(name, arguments, until, figures=None):
        began = time.monotonic()
        code, printed, errors = jobs.run(arguments, until)
        ending = (
            ""
            if code == 0
            else f"{errors}\n" + ("It ran out of time." if code is None else f"It ended with code {code}.")
        )
        outcome = {"result": "passed" if code == 0 else "failed", "detail": printed + ending}
        outcome["figures"] = json.loads(figures.read_text()) if figures and figures.exists() else {}
        report.add("command", name, outcome | {"seconds": round(time.monotonic() - began, 1)})
        return printed

    with tempfile.TemporaryDirectory(prefix="meshwright-accelerator-") as scratch:
        paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])
        os.environ.update(PYTHONPATH=os.pathsep.join(paths), MESHWRIGHT_CACHE=scratch, HF_HUB_OFFLINE="1")
        os.environ.update(
            TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1", USE_HUB_KERNELS="0"
        )
        kept = (
            options.seconds * _BENCHMARK_SHARE if is_wanted("benchmark") and not math.isinf(deadline) else 0
        )
        for name, flags in (("devices", []), ("doctor", ["--device", cards[0].kind])):
            if is_wanted(name):
                command(name, [*jobs.MESHWRIGHT, name, *flags], start + options.seconds / 4)
        for placement, where in PLACEMENTS.items():
            if not any(fnmatch.fnmatch(placement, pattern.partition(":")[0]) for pattern in options.only):
                continue
            if placement == "each" and len(cards) == 1:
                report.add(where, "every case", {"result": "skipped", "detail": "There is only one card."})
                continue
            for name, outcome in jobs.run_cases(
                placement, cards, options.cases.resolve(), options.only, deadline - kept
            ):
                report.add(where, name, outcome)
        if is_wanted("benchmark"):
            figures, left = Path(scratch, "benchmark.json"), deadline - time.monotonic()
            flags = ["--json", str(figures), "--seconds", str(left - 10)]
            # A benchmark that is stopped leaves its weights behind, so they go where they will be removed.
            os.environ.update(MESHWRIGHT_DEVICE=f"{cards[0].kind}:0", TMPDIR=scratch)
            print(
                command("benchmark", [sys.executable, "benchmarks/accelerator.py", *flags], deadline, figures)
            )
    return 0 if report.finish() else 1


if __name__ == "__main__":
    sys.exit(main())
