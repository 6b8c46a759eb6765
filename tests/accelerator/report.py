"""The report of `make test-accelerator`: a page to send, and its JSON. Each result rewrites both."""

import contextlib
import json
import platform
import subprocess
import threading
import time
from importlib import metadata
from pathlib import Path

import meshwright

_PACKAGES = (
    "torch",
    "torch_npu",
    "triton",
    "transformers",
    "numpy",
    "huggingface-hub",
    "safetensors",
    "highspy",
)


class Report:
    def __init__(self, folder):
        self.path, self._start = Path(folder, "report.md"), time.monotonic()
        self._lock = threading.Lock()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.facts = {"ok": False, "is_complete": False, "versions": _versions(), "devices": [], "cases": []}

    def add(self, where, name, outcome):
        with self._lock:
            self._add(where, name, outcome)

    def _add(self, where, name, outcome):
        entry = {"where": where, "name": name, "detail": "", "warnings": [], "figures": {}} | outcome
        self.facts["cases"].append(entry)
        reason = entry["detail"].strip().splitlines()[-1:] if entry["result"] != "passed" else []
        print(
            f"{entry['result']:8} {where}: {name}",
            *(f"\n         {line[:200]}" for line in reason),
            flush=True,
        )
        self._write()

    def finish(self):
        failed = sum(each["result"] in ("failed", "not run") for each in self.facts["cases"])
        self.facts |= {"ok": not failed, "is_complete": True}
        self._write()
        print(f"\n{self._verdict()}\nThe report is {self.path}")
        return not failed

    def _verdict(self):
        results = [each["result"] for each in self.facts["cases"]]
        counts = ", ".join(f"{results.count(each)} {each}" for each in dict.fromkeys(results))
        ending = "" if self.facts["is_complete"] else " The run was cut short."
        return f"{counts}, in {time.monotonic() - self._start:.0f} s.{ending}"

    def _write(self):
        lines = ["# Meshwright on accelerators", "", self._verdict(), ""]
        lines += [f"- {name}: {version}" for name, version in self.facts["versions"].items()]
        lines += [f"- {device}" for device in self.facts["devices"]]
        lines += ["", "| Where | Case | Result | Seconds | Figures |", "|---|---|---|---|---|"]
        for each in self.facts["cases"]:
            figures = each["figures"] if each["name"] != "benchmark" else {}
            text = "; ".join(f"{name}: {_short(value)}" for name, value in figures.items())
            cells = [each["where"], each["name"], each["result"], str(each.get("seconds", "")), text]
            lines.append(f"| {' | '.join(cells)} |")
        for each in self.facts["cases"]:
            if each["detail"] or each["warnings"]:
                text = "\n".join([each["detail"].strip(), *(f"Warning: {text}" for text in each["warnings"])])
                lines += ["", f"## {each['where']}: {each['name']}", "", "```text", text.strip(), "```"]
        self.path.write_text("\n".join(lines) + "\n")
        self.path.with_suffix(".json").write_text(json.dumps(self.facts, indent=1))


def _short(value):
    return f"{value:.3g}" if isinstance(value, float) else value


def _versions():
    found = {
        "meshwright": meshwright.__version__,
        "Python": platform.python_version(),
        "system": platform.platform(),
    }
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    questions = {
        "commit": ["git", "describe", "--always", "--dirty"],
        "NVIDIA driver": ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"],
    }
    for name, command in questions.items():
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            options = {
                "stderr": subprocess.DEVNULL,
                "cwd": Path(__file__).parent,
                "text": True,
                "timeout": 10,
            }
            found[name] = subprocess.check_output(command, **options).partition("\n")[0]
    return found
