"""Ends the process groups when Python exits, without letting that hold the process."""

from __future__ import annotations

import atexit
import sys
import threading
import time

import torch
import torch.distributed as dist

SECONDS, SECONDS_AFTER_FAILURE = 20.0, 2.0


def leave_at_exit(device: torch.device, size: int, may_hang: bool) -> None:
    """The launcher cannot report a failure until the rank has ended.

    NCCL and HCCL `may_hang`: they wait for peers that are in a collective which this rank will never join,
    and for graphs that recorded their calls.
    """
    asked = threading.Event()

    def destroy() -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    def destroy_when_asked() -> None:
        asked.wait()
        if device.index is not None:  # each thread has a current device of its own
            torch.get_device_module(device).set_device(device.index)
        destroy()

    def leave() -> None:
        if may_hang:
            asked.set()
            thread.join(SECONDS_AFTER_FAILURE if hasattr(sys, "last_value") else SECONDS)
        else:
            destroy()
        if size > 1:
            # A thread of gloo's may still have the last collective's tensors to free. That takes the GIL, and
            # asking for it once Python is shutting down aborts the process. Nothing can wait for that thread.
            time.sleep(0.05)

    thread = threading.Thread(target=destroy_when_asked, name="meshwright-leave", daemon=True)
    if may_hang:
        thread.start()  # from Python 3.12 on, none can be started at exit
    atexit.register(leave)
