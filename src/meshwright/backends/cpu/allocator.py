"""Tells the C library when to keep freed memory, as an accelerator's allocator does, and when not to."""

from __future__ import annotations

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT = 32 << 20
"""glibc's own limit. Larger tensors still go back to the system, and so leave no holes."""


def keep_freed_memory() -> None:
    """Otherwise each step has Linux clear the pages of its activations and gradients again.

    This holds for the whole process. Settings of the user's own are left as they are.
    """
    is_tuned = "malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_THRESHOLD_" in os.environ for name in ("TRIM", "MMAP")
    )
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """glibc would keep the pages of temporaries between the tensors that stay, and seldom use them again."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
