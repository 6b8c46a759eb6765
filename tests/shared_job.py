"""A job of real CPU ranks that several tests use in turn, since starting one takes longer than most checks.

A test hands it a function, which every rank imports and calls. Orders and answers are files in one folder.
"""

import importlib
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from meshwright.support.cache import write_atomically

ROOT = Path(__file__).parents[1]
_POLL_SECONDS = 0.02


class SharedJob:
    def __init__(self, folder, ranks, shares_memory):
        self._folder, self._ranks, self._numbers = folder, ranks, itertools.count()
        env = os.environ | {"MESHWRIGHT_SHARED_MEMORY": str(int(shares_memory))}
        launch = [sys.executable, "-m", "meshwright", "launch", "-n", str(ranks), "--device", "cpu"]
        with (folder / "output").open("w") as output:
            self._launcher = subprocess.Popen(
                [*launch, "-m", __spec__.name, folder], cwd=ROOT, env=env, stdout=output, stderr=output
            )

    @property
    def is_running(self):
        return self._launcher.poll() is None

    def run(self, function, *arguments, is_last=False):
        """What `function` returns on each rank. After one that `is_last`, each rank leaves at once."""
        number = self._order([function.__module__, function.__name__, list(map(str, arguments)), is_last])
        paths = [self._folder / f"answer-{number}-{rank}" for rank in range(self._ranks)]
        try:
            while self.is_running and not all(path.exists() for path in paths):
                time.sleep(_POLL_SECONDS)
            assert all(path.exists() for path in paths), self._output()
        except BaseException:  # also the test's timeout: the ranks are out of step, and of no use to the next
            self._stop()
            raise
        if is_last:
            self.close()
        return [json.loads(path.read_text()) for path in paths]

    def close(self):
        """The ranks end as a script does, and that has to go well too."""
        self._order(None)
        try:
            assert self._launcher.wait(120) == 0, self._output()
        finally:
            self._stop()

    def _order(self, order):
        number = next(self._numbers)
        write_atomically(self._folder / f"order-{number}", json.dumps(order).encode())
        return number

    def _stop(self):
        self._launcher.terminate()
        self._launcher.wait()

    def _output(self):
        return (self._folder / "output").read_text()


def _serve(folder):
    import meshwright as mw
    from meshwright.distributed import desync

    desync.LOOK_SECONDS = 0.2
    mw.init()
    for number in itertools.count():
        while not (path := folder / f"order-{number}").exists():
            time.sleep(_POLL_SECONDS)
        if (order := json.loads(path.read_text())) is None:
            return
        module, name, arguments, is_last = order
        result = getattr(importlib.import_module(module), name)(*arguments)
        write_atomically(folder / f"answer-{number}-{mw.rank()}", json.dumps(result).encode())
        if is_last:
            os._exit(0)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
