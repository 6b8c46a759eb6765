"""Tries Meshwright on this machine's accelerators, and writes a report. It needs no network."""

import argparse
import re
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]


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
    options = parse_arguments()
    if missing := " ".join(missing_packages()):
        sys.exit(
            f"{sys.executable} lacks these packages: {missing}\nRun `pip install {missing}`. "
            f"Without a network, run `pip download -d wheels {missing}` elsewhere, and install them here "
            "with `pip install --no-index wheels/*`. For another interpreter, run "
            "`make test-accelerator PYTHON=...`."
        )
    from tests.accelerator.suite import Suite  # it needs those packages

    with tempfile.TemporaryDirectory(prefix="meshwright-accelerator-") as scratch:
        return 0 if Suite(options, Path(scratch)).run() else 1


if __name__ == "__main__":
    sys.exit(main())
