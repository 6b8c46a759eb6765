"""`make bench` stops a benchmark before it takes the machine's memory."""

from pathlib import Path

from benchmarks import run_all

HOLDS_200_MB = "import time; held = b'x' * 200_000_000; time.sleep({})"


def through_a_child(code):
    return ["-c", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {code!r}])"]


def test_the_memory_of_descendants_counts():
    code, peak = run_all.run(through_a_child(HOLDS_200_MB.format(1)))
    assert code == 0 and peak > 200_000_000


def test_a_benchmark_over_the_limit_is_stopped():
    code, peak = run_all.run(through_a_child(HOLDS_200_MB.format(600)), limit_bytes=150_000_000)
    assert code == -9 and peak > 150_000_000


def test_every_benchmark_for_cpus_is_run():
    scripts = {path.stem for path in Path(run_all.__file__).parent.glob("*.py")}
    assert {name for name, _ in run_all.commands()} == scripts - {"accelerator", "race", "run_all"}
