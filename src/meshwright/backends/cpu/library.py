"""Compiles the code in c/ for this processor, once, and loads it."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from meshwright.backends.cpu import abi
from meshwright.devices import host
from meshwright.support import cache

_SOURCES = sorted(Path(__file__).with_name("c").glob("*.[ch]"))
_FOR_QUANTIZED = ("quantized_product", "nibble_product", "integer_product")
"""They double the time to compile, so a model without quantized weights gets a library without them."""
_ROUNDING = ("-fno-fast-math", "-ffp-contract=off")
FLAGS = (
    "-O2",
    "-ftree-vectorize",
    *_ROUNDING,
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fopenmp",
    "-fPIC",
)
_COMPILE_SECONDS = 120
_PROCESSOR_FACTS = ("vendor_id", "model", "flags", "features", "cpu part", "isa", "cpu\t")


def library(quantized: bool = False) -> ctypes.CDLL | None:
    """None where it is switched off, or there is no compiler. torch's operators then do the work."""
    if sys.platform != "linux" or os.environ.get("MESHWRIGHT_NATIVE") == "0":
        return None
    return _library(os.environ.get("CC") or "cc", quantized)


@functools.cache
def processor() -> frozenset[str]:
    """The words in which Linux names its maker, its model and its extensions."""
    lines = host.read_text(Path("/proc/cpuinfo")).partition("\n\n")[0].splitlines()
    facts = (line.partition(":")[2] for line in lines if line.lower().startswith(_PROCESSOR_FACTS))
    return frozenset(" ".join(facts).split())


def has_kernels_for(dtypes: Collection[str]) -> bool:
    """Some old processors have no instructions to convert float16."""
    found = library()
    return found is not None and ("float16" not in dtypes or bool(found.mw_has_float16()))


@functools.cache
def _library(compiler: str, quantized: bool) -> ctypes.CDLL | None:
    try:
        command = shlex.split(compiler) or ["cc"]
        if not any(word.startswith(("-march=", "-mcpu=")) for word in command):
            command.append("-march=native")
        sources = [each for each in _SOURCES if quantized or each.stem not in _FOR_QUANTIZED]
        return _load([*command, *FLAGS], sources) if shutil.which(command[0]) else None
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or "").strip().partition("\n")[0] or error
        warnings.warn(
            f"{compiler} cannot build the CPU kernels ({said}), so models run more slowly. Set CC to a C "
            "compiler with OpenMP, or MESHWRIGHT_NATIVE=0 to do without.",
            stacklevel=1,
        )
        return None


def _load(command: list[str], sources: Sequence[Path]) -> ctypes.CDLL:
    compiler = os.stat(shutil.which(command[0]) or command[0])
    where = (
        compiler.st_size,
        compiler.st_mtime_ns,
        platform.libc_ver(),
        sorted(processor()),
    )  # hosts may share a cache
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "native.so")
        with cache.entry("native", repr((command, where, [each.read_bytes() for each in sources]))) as entry:
            if stored := entry.read():
                path.write_bytes(stored)
            else:
                objects = compiled(command, path.parent, sources)
                _run([*command, "-shared", "-Wl,-Bsymbolic", *objects, "-o", str(path), "-lm"])
                entry.write(path.read_bytes())
        loaded = ctypes.CDLL(str(path))
    abi.declare(loaded)
    return loaded


def compiled(command: list[str], folder: Path, files: Sequence[Path] = _SOURCES) -> list[str]:
    """The object files. They are made side by side, the largest first."""
    sources = sorted((each for each in files if each.suffix == ".c"), key=lambda each: -each.stat().st_size)
    objects = [str(folder / f"{each.stem}.o") for each in sources]
    commands = [[*command, "-c", str(each), "-o", to] for each, to in zip(sources, objects, strict=True)]
    with ThreadPoolExecutor(len(host.allowed_cpus())) as pool:
        list(pool.map(_run, commands))
    return objects


def _run(command: list[str]) -> str:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=True,
        timeout=_COMPILE_SECONDS,
    ).stdout
