"""The folder that a build for Ascend fills: requests, kernels, and the work of CANN's two compilers."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshwright.errors import MeshwrightError
from meshwright.kernels.ascend import singleop
from meshwright.kernels.ascend.build import attempt, build_all, request_of
from meshwright.kernels.ascend.op_library import Binding, Library, Unsupported, module_name
from meshwright.kernels.ascend.tbe_request import write_request
from meshwright.kernels.build_result import Outcome
from meshwright.kernels.descriptor import Kernel
from meshwright.support import cache
from meshwright.support.child_processes import ChildProcesses, Command

_OURS = re.compile(r"(\w+?_[0-9a-f]{20})\w*\.(json|o|om|log)")
_FOLDERS = ("requests", "op_compiler", "kernel_meta", "om", "static_kernel", "logs")


def default_folder(kernels: Sequence[Kernel], soc: str) -> Path:
    digest = hashlib.sha256(" ".join(sorted(kernel.name for kernel in kernels)).encode()).hexdigest()
    return cache.folder() / "ascend" / f"{soc}-{digest[:12]}"


@dataclass(frozen=True)
class Package:
    folder: Path
    soc: str
    jobs: int
    seconds: float
    """For each kernel."""
    report: Callable[[Outcome], None]

    def write_inputs(self, kernels: Sequence[Kernel]) -> list[Outcome]:
        """Without a library, so with the attributes that the kernels have and in their order."""
        self._write(kernels, [write_request(each, self.soc, module_name(each.operator)) for each in kernels])
        return [Outcome(kernel.name, "written") for kernel in kernels]

    def build(self, kernels: Sequence[Kernel], library: Library) -> tuple[list[Outcome], list[Outcome]]:
        """What became of each kernel, and of each compiler."""
        bindings: dict[str, Binding] = {}
        refused = []
        for kernel in kernels:
            try:
                binding = library.bind(kernel)
                bindings[binding.kernel.name] = binding
            except Unsupported as reason:
                refused.append(Outcome(kernel.name, "unsupported", str(reason)))
        bound = [binding.kernel for binding in bindings.values()]
        self._write(bound, [request_of(binding, self.soc) for binding in bindings.values()])
        built = build_all(
            list(bindings.values()), self.soc, self.folder, self.jobs, self.seconds, self.report
        )
        return built + refused, [self._op_compiler(bound), self._atc(bound)]

    def _write(self, kernels: Sequence[Kernel], requests: Sequence[object]) -> None:
        documents: dict[str, object] = {"singleop.json": [singleop.to_atc(kernel) for kernel in kernels]}
        for kernel, request in zip(kernels, requests, strict=True):
            documents[f"requests/{kernel.name}.json"] = request
            documents[f"op_compiler/{kernel.name}.json"] = singleop.to_op_compiler(kernel)
        names = {kernel.name for kernel in kernels}
        try:
            for part in _FOLDERS:
                (self.folder / part).mkdir(parents=True, exist_ok=True)
                for path in (self.folder / part).iterdir():  # op_compiler would take an earlier plan's too
                    if (ours := _OURS.fullmatch(path.name)) and ours[1] not in names:
                        path.unlink(missing_ok=True)
            for name, document in documents.items():
                cache.write_atomically(self.folder / name, json.dumps(document, indent=1).encode() + b"\n")
        except OSError as error:
            raise MeshwrightError(
                f"Cannot write to {self.folder} ({error.strerror}). Name another folder with -o."
            ) from None

    def _op_compiler(self, kernels: Sequence[Kernel]) -> Outcome:
        output = self.folder / "static_kernel"
        arguments = ["-p", str(self.folder / "op_compiler"), "-v", self.soc, "-o", str(output)]
        return self._run("op_compiler", arguments, ["-j", str(self.jobs)], kernels, output, ["*.run"])

    def _atc(self, kernels: Sequence[Kernel]) -> Outcome:
        output = self.folder / "om"
        arguments = [f"--singleop={self.folder / 'singleop.json'}", f"--output={output}"]
        expected = [f"{kernel.name}.om" for kernel in kernels]
        return self._run("atc", [*arguments, f"--soc_version={self.soc}"], [], kernels, output, expected)

    def _run(
        self,
        tool: str,
        arguments: list[str],
        tuning: list[str],
        kernels: Sequence[Kernel],
        output: Path,
        expected: list[str],
    ) -> Outcome:
        """These take minutes, so one whose inputs and results are unchanged is not run again."""
        program = shutil.which(tool)
        if program is None or not kernels:
            return Outcome(tool, "skipped", "there is no kernel" if program else "it is not on PATH")
        log, names = self.folder / "logs" / f"{tool}.log", sorted(kernel.name for kernel in kernels)
        key = repr((os.path.realpath(program), os.path.getmtime(program), arguments, names))
        with cache.entry("ascend-tools", key) as entry:
            before = _files(output)
            if before and entry.read() == _digest(output):
                return Outcome(tool, "cached", str(output))
            command = Command([os.path.abspath(program), *arguments, *tuning], folder=log.parent, log=log)
            fault = attempt(ChildProcesses(), command, self.seconds * len(kernels))
            # A kernel that fails is only logged, and the exit code may not tell.
            fresh = [path for path, stamp in _files(output).items() if before.get(path) != stamp]
            if not fault and (absent := [e for e in expected if not any(path.match(e) for path in fresh)]):
                fault = f"it left no {absent[0]}" + f" and {len(absent) - 1} more" * (len(absent) > 1)
            if not fault:
                for earlier in set(output.glob("static_kernel_*.run")) - set(fresh):
                    earlier.unlink()
                entry.write(_digest(output))
        outcome = (
            Outcome(tool, "failed", f"{fault} (see {log})") if fault else Outcome(tool, "built", str(output))
        )
        self.report(outcome)
        return outcome


def _files(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in sorted(folder.rglob("*")) if path.is_file()}


def _digest(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for path in _files(folder):
        digest.update(os.fsencode(path.name) + hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()
