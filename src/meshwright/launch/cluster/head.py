"""Run as a child process: a private Ray cluster, which prints its address and lives until it is stopped.

It runs under a reaper, like a worker. Started by the launcher itself, Ray's servers would share the signals
sent to its process group, and some of them would outlive it.
"""

import json
import logging
import os
import shutil
import signal
import sys

import ray


def _leave(*_: object) -> None:
    """The launcher was killed, or it would have killed us and removed the folder itself."""
    shutil.rmtree(os.environ["RAY_TMPDIR"], ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    ray.init("local", log_to_driver=False, logging_level=logging.CRITICAL, **json.loads(sys.argv[1]))
    signal.signal(signal.SIGTERM, _leave)
    print(f"\naddress {ray.get_runtime_context().gcs_address}", flush=True)
    while True:
        signal.pause()
