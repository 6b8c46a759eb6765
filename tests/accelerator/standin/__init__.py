"""A stand-in accelerator, as torch's "cuda" or as torch_npu's "npu".

`docs/internals/testing-accelerators.md` has more.

Start a process with `environment(guise)`. Its torch then has devices that compute on the host's memory, and
that refuse what real ones refuse. In that process, `counting()` tells what a piece of code asked of them.
"""

import os

from tests.accelerator.standin.counts import Counts, counting
from tests.accelerator.standin.installation import GUISE, environment, unavailable

__all__ = ["Counts", "counting", "environment", "guise", "unavailable"]


def guise():
    """Which device the stand-in is in this process, or None."""
    return os.environ.get(GUISE)
