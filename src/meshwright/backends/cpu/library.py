"""Compiles the code in c/ for this processor, once, and loads it."""

from __future__ import annotations

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from meshwright.backends.cpu import abi
from meshwright.support import cache

_SOURCES = sorted(Path(__file__).with_name("c").glob("*.[ch]"))
_ROUNDING = ("-fno-fast-math", "-ffp-contract=off")
_FLAGS = ("-O2", "-ftree-vectorize", *_ROUNDING, "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")
_COMPILE_SECONDS = 120


def library() -> ctypes.CDLL | None:
    """None where it is switched off, or there is no compiler. torch's operators then do the work."""
    if sys.platform != "linux" or os.environ.get("MESHWRIGHT_NATIVE") == "0":
        return None
    return _library(os.environ.get("CC") or "cc")


@functools.cache
def _library(compiler: str) -> ctypes.CDLL | None:
    try:
        command = shlex.split(compiler) or ["cc"]
        if not any(word.startswith(("-march=", "-mcpu=")) for word in command):
            command.append("-march=native")
        return _load([*command, *_FLAGS]) if shutil.which(command[0]) else None
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or "").strip().partition("\n")[0] or error
        warnings.warn(
            f"{compiler} cannot build the CPU kernels ({said}), so decoding is slower. Set CC to a C "
            "compiler with OpenMP, or MESHWRIGHT_NATIVE=0 to do without.",
            stacklevel=1,
        )
        return None


def _load(command: list[str]) -> ctypes.CDLL:
    # The macros name the compiler's version and the processor's extensions: hosts may share a cache.
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c", os.devnull]).splitlines())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "native.so")
        with cache.entry(
            "native", repr((command, macros, [each.read_bytes() for each in _SOURCES]))
        ) as entry:
            if stored := entry.read():
                path.write_bytes(stored)
            else:
                _run(
                    [
                        *command,
                        *(str(each) for each in _SOURCES if each.suffix == ".c"),
                        "-o",
                        str(path),
                        "-lm",
                    ]
                )
                entry.write(path.read_bytes())
        loaded = ctypes.CDLL(str(path))
    abi.declare(loaded)
    return loaded


def _run(command: list[str]) -> str:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=True,
        timeout=_COMPILE_SECONDS,
    ).stdout
