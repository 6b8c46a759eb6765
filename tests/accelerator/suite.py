"""The order of `make test-accelerator`: the commands, the cases of each placement, then the benchmark."""

import fnmatch
import json
import math
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from meshwright import devices
from meshwright.devices import host
from meshwright.errors import MeshwrightError
from tests.accelerator import jobs, standin
from tests.accelerator.case import PLACEMENTS
from tests.accelerator.report import Report

_BENCHMARK_SHARE = 0.3
"""Of the time, kept for the benchmark however long the cases take."""
_OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def _find_cards(kind):
    try:
        visible = [card for listing in devices.survey(kind) for card in listing.visible]
    except MeshwrightError as error:
        sys.exit(str(error))
    usable = [card for card in visible if card.kind != "cpu" and devices.vendor(card.kind).collectives]
    if not usable:
        sys.exit("No accelerator is visible, so nothing was tested. See `meshwright devices`.")
    return [card for card in usable if card.kind == usable[0].kind]


def _takes_one_process(card):
    if card.kind != "cuda" or not shutil.which("nvidia-smi"):
        return False
    query = ["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"]
    return "Exclusive" in jobs.run(query, time.monotonic() + 10)[1]


class Suite:
    def __init__(self, options, scratch):
        self._options, self._scratch = options, scratch
        self._deadline = time.monotonic() + options.seconds
        self._cards = _find_cards(options.device)
        self._is_exclusive = _takes_one_process(self._cards[0])
        self._report, note = Report(options.report), ", a stand-in on the CPU" if standin.guise() else ""
        self._report.facts["devices"] = [
            f"{card}: {card.name}, {(card.memory_bytes or 0) >> 20} MiB{note}" for card in self._cards
        ]

    def run(self):
        """Whether all went well."""
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(jobs.ROOT)]))
        os.environ.update(_OFFLINE | _QUIET, PYTHONPATH=paths, MESHWRIGHT_CACHE=str(self._scratch))
        kind, until = self._cards[0].kind, time.monotonic() + self._options.seconds / 4
        self._command("devices", [*jobs.MESHWRIGHT, "devices"], until)
        self._command("doctor", [*jobs.MESHWRIGHT, "doctor", "--device", kind], until)
        # The cases spend their time on the host, capturing and compiling, so jobs can share the cards.
        has_room = host.cpu_budget() >= 2 * (len(self._cards) + 3) and not self._is_exclusive
        with ThreadPoolExecutor(len(PLACEMENTS) if has_room else 1) as pool:
            list(pool.map(self._cases, PLACEMENTS))

        figures, left = self._scratch / "benchmark.json", self._deadline - time.monotonic()
        # A benchmark that is stopped leaves its weights behind, so they go where they will be removed.
        os.environ.update(MESHWRIGHT_DEVICE=f"{kind}:0", TMPDIR=str(self._scratch))
        script = [sys.executable, "benchmarks/accelerator.py", f"--json={figures}", f"--seconds={left - 20}"]
        print(self._command("benchmark", script, self._deadline, figures), end="")
        if not self._report.facts["cases"]:
            sys.exit(f"--only {' '.join(self._options.only)} matches nothing. See --help.")
        return self._report.finish()

    def _is_wanted(self, name):
        return any(fnmatch.fnmatch(name, pattern.partition(":")[0]) for pattern in self._options.only)

    def _command(self, name, arguments, until, figures=None):
        if name not in self._options.only and "*" not in self._options.only:
            return ""
        start = time.monotonic()
        code, printed, errors = jobs.run(arguments, until)
        outcome = {"result": "passed", "detail": printed, "seconds": round(time.monotonic() - start, 1)}
        if code != 0:
            outcome |= {"result": "failed", "detail": f"{printed}{errors}\n{jobs.ending(code)}"}
        if figures and figures.exists():
            outcome["figures"] = json.loads(figures.read_text())
        self._report.add("command", name, outcome)
        return printed

    def _cases(self, placement):
        if not self._is_wanted(placement):
            return
        options, where = self._options, PLACEMENTS[placement]
        obstacles = {
            "each": len(self._cards) == 1 and "There is only one card.",
            "shared": self._is_exclusive and "The card's compute mode admits one process at a time.",
        }
        if reason := obstacles.get(placement):
            self._report.add(where, "every case", {"result": "skipped", "detail": reason})
            return
        keeps_time = not math.isinf(options.seconds) and {"*", "benchmark"} & set(options.only)
        until = self._deadline - (options.seconds * _BENCHMARK_SHARE if keeps_time else 0)
        for name, outcome in jobs.run_cases(
            placement, self._cards, options.cases.resolve(), options.only, until
        ):
            self._report.add(where, name, outcome)
