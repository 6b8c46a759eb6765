"""Starts the commands and the jobs of `make test-accelerator`, and reads what became of them."""

import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MESHWRIGHT = [sys.executable, "-m", "meshwright"]
ROOT = Path(__file__).parents[2]
_KEPT_CHARACTERS = 12_000


def run(command, deadline):
    """Its exit code, or None if it was stopped at the deadline; then what it printed and its errors."""
    # A process that hangs in a driver may outlive the kill, and would keep a pipe open.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=out, stderr=errors)
        try:
            code = process.wait(None if math.isinf(deadline) else max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            code = None
        finally:
            _stop(process)
        texts = [(file.seek(0), file.read().decode(errors="replace"))[1] for file in (out, errors)]
    return code, texts[0], texts[1][-_KEPT_CHARACTERS:]


def ending(code):
    return "It ran out of time." if code is None else f"It ended with code {code}."


def _stop(process):
    process.terminate()
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        process.kill()


def _launch_flags(placement, cards):
    if placement != "shared":
        return ["-n", str(1 if placement == "one" else len(cards)), "--device", cards[0].kind]
    return ["-n", "2", "--device", cards[0].kind, "--devices", cards[0].label, "--share-devices"]


def run_cases(placement, cards, cases, only, deadline):
    """Yields each case's name and outcome. One that fails or hangs ends its job, and the rest get another."""
    order = {"placement": placement, "cases": str(cases), "only": only, "done": []}
    order["is_sliced"] = any(card.slice_of for card in cards)
    while True:
        with tempfile.TemporaryDirectory(prefix="meshwright-cases-") as folder:
            Path(folder, "order.json").write_text(json.dumps(order))
            command = [*MESHWRIGHT, "launch", *_launch_flags(placement, cards), "--log-dir", f"{folder}/logs"]
            code, _, errors = run([*command, "-m", f"{__package__}.worker", folder], deadline)
            files = sorted(Path(folder).glob("rank-*.jsonl"))
            ranks = [[json.loads(line) for line in file.read_text().splitlines()] for file in files]
        planned = ranks[0][0]["planned"] if ranks else []
        broken = {"result": "failed", "detail": f"{errors}\n{ending(code)}"}
        joined = [news["joined"] for rank in ranks for news in rank if "joined" in news]
        if joined and not order["done"]:
            yield "joining the job", _worst(joined)

        started = [name for name in planned if any({"started": name} in rank for rank in ranks)]
        is_explained = code == 0
        for name in started:
            outcomes = [news["outcome"] for rank in ranks for news in rank if news.get("finished") == name]
            if any(each["raised"] for each in outcomes):
                is_explained = True
            elif len(outcomes) < len(ranks):
                outcomes, is_explained = [broken, *outcomes], True
            yield name, _worst(outcomes)
        order["done"] += started
        if not is_explained:
            yield "the job", broken
        if code is None or not started:
            yield from (
                (name, {"result": "not run", "detail": ending(code)}) for name in planned[len(started) :]
            )
        if code is None or not started or started == planned:
            return


def _worst(outcomes):
    """Rank 0's figures, every rank's warnings, and the failures of all, since one may only follow another."""
    merged = {key: value for key, value in outcomes[0].items() if key != "raised"}
    merged["warnings"] = list(dict.fromkeys(text for each in outcomes for text in each.get("warnings", ())))
    if failures := dict.fromkeys(each["detail"] for each in outcomes if each["result"] == "failed"):
        merged |= {"result": "failed", "detail": "\n".join(failures)}
    return merged
