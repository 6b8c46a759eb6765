"""`python -m tests.accelerator.standin cuda 2 python script.py` runs a command with stand-in devices."""

import os
import sys

from tests.accelerator.standin import environment, unavailable

if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[1] not in ("cuda", "npu") or not sys.argv[2].isdecimal():
        sys.exit("Usage: python -m tests.accelerator.standin cuda|npu DEVICES COMMAND...")
    guise, devices, program, *arguments = sys.argv[1:]
    if reason := unavailable(guise):
        sys.exit(f"No stand-in here: {reason}.")
    program = sys.executable if program == "python" else program
    os.execvpe(program, [program, *arguments], environment(guise, int(devices)))
