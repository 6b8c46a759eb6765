"""Builds kernels with the operator library: each in a process of its own, through the cache."""

from __future__ import annotations

import hashlib
import json
import math
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from meshwright.devices.probe import last_line
from meshwright.kernels.ascend.op_library import Binding
from meshwright.kernels.ascend.tbe_request import read_request, write_request
from meshwright.kernels.build_result import Outcome
from meshwright.support import cache
from meshwright.support.child_processes import ChildProcesses, Command, side_by_side

_CHILD = Path(__file__).with_name("tbe_worker.py")
_GRACE_SECONDS = 30


class _Failure(Exception):
    pass


def request_of(binding: Binding, soc: str) -> dict[str, Any]:
    return write_request(binding.kernel, soc, binding.function, binding.module, str(binding.root))


def build_all(
    bindings: Sequence[Binding],
    soc: str,
    folder: Path,
    jobs: int,
    seconds: float,
    report: Callable[[Outcome], None],
) -> list[Outcome]:
    """Each kernel's files go to `folder`/kernel_meta, and what a failed build printed to `folder`/logs."""

    def build(children: ChildProcesses, binding: Binding) -> Outcome:
        name = binding.kernel.name
        log = folder / "logs" / f"{name}.log"
        try:
            files, status = _cached(binding, soc, lambda order: _build(order, children, log, seconds))
            for file, data in files.items():
                cache.write_atomically(folder / "kernel_meta" / file, data)
            log.unlink(missing_ok=True)
            outcome = Outcome(name, status)
        except (_Failure, OSError) as failure:
            outcome = Outcome(name, "failed", f"{failure} (see {log})")
        report(outcome)
        return outcome

    return side_by_side(build, bindings, jobs)


def attempt(children: ChildProcesses, command: Command, seconds: float) -> str:
    """Runs a compiler. Gives what went wrong, or ""."""
    try:
        ended = children.run(command, seconds)
    except OSError as error:
        return f"it cannot be started ({error.strerror})"
    if ended.code is None:
        return f"it took over {seconds:g} s; raise --timeout"
    if ended.code < 0:
        return f"it crashed ({signal.strsignal(-ended.code) or f'signal {-ended.code}'})"
    return f"it exited with {ended.code}: {last_line(ended.stdout)}" if ended.code else ""


def _cached(
    binding: Binding, soc: str, build: Callable[[dict[str, Any]], dict[str, bytes]]
) -> tuple[dict[str, bytes], str]:
    call = read_request(request_of(binding, soc)).call
    order = vars(call) | {"module": binding.module, "root": str(binding.root), "soc": soc}
    order |= {"operator": binding.kernel.operator, "needed_attributes": binding.needed_attributes}
    # The module's helpers and the compiler change with the release, which version.info names.
    root = binding.root.resolve()
    versions = [file for above in root.parents[:6] if (file := above / "version.info").is_file()]
    sources = [hashlib.sha256(file.read_bytes()).hexdigest() for file in (_CHILD, binding.file, *versions)]
    with cache.entry("ascend-kernels", json.dumps([order, str(root), sources])) as entry:
        if stored := entry.read():
            return msgspec.msgpack.decode(stored, type=dict[str, bytes]), "cached"
        files = build(order)
        entry.write(msgspec.msgpack.encode(files))
        return files, "built"


def _build(order: dict[str, Any], children: ChildProcesses, log: Path, seconds: float) -> dict[str, bytes]:
    name = order["kernel_name"]
    stdin = json.dumps(order | {"seconds": math.ceil(seconds) + _GRACE_SECONDS}).encode()
    with tempfile.TemporaryDirectory(prefix="meshwright-", ignore_cleanup_errors=True) as scratch:
        # -P keeps the script's neighbours from standing in for libraries.
        command = Command([sys.executable, "-P", str(_CHILD)], folder=Path(scratch), stdin=stdin, log=log)
        if fault := attempt(children, command, seconds):
            raise _Failure(fault)
        made = (path for path in Path(scratch).glob(f"kernel_meta/{name}*") if path.suffix in (".o", ".json"))
        files = {path.name: path.read_bytes() for path in made}
    _check(files, name)
    return files


def _check(files: dict[str, bytes], name: str) -> None:
    """As the runtime does when it loads a kernel."""
    try:
        result = dict(json.loads(files[f"{name}.json"]))
    except (KeyError, ValueError, TypeError):
        raise _Failure(f"it left no readable kernel_meta/{name}.json") from None
    binary = f"{result.get('binFileName', name)}{result.get('binFileSuffix', '.o')}"
    if not files.get(binary):
        raise _Failure(f"it left no kernel_meta/{binary}")
    digest = hashlib.sha256(files[binary]).hexdigest()
    if result.get("sha256", digest) != digest:
        raise _Failure(f"{binary} does not match the checksum in {name}.json")
