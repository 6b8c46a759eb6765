"""Time and peak memory of `meshwright explain` on large logs: python benchmarks/explain.py

Each log ends with the one failure that must be found.
"""

import argparse
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

RNG = random.Random(0)
WORDS = ["".join(RNG.choices(string.ascii_lowercase, k=RNG.randint(2, 9))) for _ in range(5000)]
CAUSE = "\n[rank5]: EL0004: [PID: 42] 2025-11-18-09:33:13.673.064 Failed to allocate memory.\n"


def step(n: int) -> str:
    return f"[rank{n % 8}]: 2025-11-18 09:33:{n % 60:02} INFO step {n} loss {RNG.random():.4f} error_rate 0.1"


LOGS: dict[str, tuple[Callable[[int], str], str]] = {
    "Training steps": (lambda n: f"{step(n)}\n", "utf-8"),
    "The same in colour, CRLF and UTF-16": (lambda n: f"\x1b[32m{step(n)}\x1b[0m\r\n", "utf-16"),
    "Prose, every line different": (lambda n: " ".join(RNG.choices(WORDS, k=14)) + "\n", "utf-8"),
    "One line": (lambda n: f"{step(n)} ", "utf-8"),
    "An error on every line": (
        lambda n: f"{step(n)[:29]} RuntimeError: Connection closed by peer {n}\n",
        "utf-8",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--folder", help="where to put the log (default: the temporary folder)")
    flags = parser.parse_args()
    print(f"| Log of {flags.megabytes} MB | Time | Peak memory |\n|---|---|---|")
    for name, (line, encoding) in LOGS.items():
        with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
            path, text = Path(folder, "job.log"), "".join(map(line, range(30_000)))
            with path.open("w", encoding=encoding, newline="") as file:
                while file.tell() < flags.megabytes * 10**6:
                    file.write(text)
                file.write(CAUSE)
            start = time.perf_counter()
            command = [sys.executable, "-m", "meshwright", "explain", "--json", str(path)]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
                assert child.stdout
                report, usage = json.load(child.stdout), os.wait4(child.pid, 0)[2]
            assert report["findings"][0]["rank"] == 5
            print(
                f"| {name} | {time.perf_counter() - start:.1f} s | {usage.ru_maxrss / 1024:.0f} MiB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
