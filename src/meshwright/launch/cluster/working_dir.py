"""Carry the script, and the Python files beside and below it, to nodes that do not have them."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshwright.errors import LaunchError
from meshwright.launch.command import runs_python

_MOST_BYTES = 32 << 20
_MOST_FOLDERS = 2000


@dataclass(frozen=True)
class WorkingDir:
    command: list[str]
    launchers_python: str
    cwd: str
    folder: str
    files: dict[str, bytes]
    script_at: int | None
    """The script's position in the command. `None` for a module, which is found through the folder."""


def _python_files(folder: Path) -> Iterator[Path]:
    for visited, (parent, folders, names) in enumerate(os.walk(folder)):
        if visited == _MOST_FOLDERS:
            raise OverflowError
        folders[:] = [
            name
            for name in folders
            # Python can import nothing else, and an environment is the node's own affair.
            if name.isidentifier()
            and not any(os.path.exists(f"{parent}/{name}/{mark}") for mark in ("pyvenv.cfg", "conda-meta"))
        ]
        yield from (Path(parent, name) for name in names if name.endswith(".py"))


def _read(paths: Iterator[Path], folder: Path) -> dict[str, bytes]:
    files, size = {}, 0
    for path in paths:
        with contextlib.suppress(OSError):  # a dangling link, or someone else's file
            if path.is_file():
                size += path.stat().st_size
                if size > _MOST_BYTES:
                    raise OverflowError
                files[str(path.relative_to(folder))] = path.read_bytes()
    return files


def pack(command: Sequence[str], say: Callable[[str], None]) -> WorkingDir:
    at = 1 if runs_python(command) else 0
    folder, script, files = Path.cwd(), None, dict[str, bytes]()
    if (at == 1 or "/" in command[0]) and os.path.isfile(command[at]):
        script = Path(command[at]).resolve()
        folder = script.parent
    elif at == 1 and command[1] == "-m" and command[2:]:
        top = command[2].partition(".")[0]
        script = folder / f"{top}.py" if not (folder / top).is_dir() else folder / top
    if script is not None and script.exists():
        try:
            files = _read(_python_files(folder), folder)
        except OverflowError:
            say(f"{folder} is too large to ship, so only {script.name} goes. Give it a folder of its own.")
        try:
            files |= _read(_python_files(script) if script.is_dir() else iter([script]), folder)
        except OverflowError:
            raise LaunchError(f"{script} is too large to ship. Install it on the nodes.") from None
    names_script = script is not None and command[at] != "-m"
    words = [str(script) if names_script and place == at else word for place, word in enumerate(command)]
    return WorkingDir(words, sys.executable, os.getcwd(), str(folder), files, at if names_script else None)


def _has(folder: str, name: str, content: bytes) -> bool:
    try:
        return Path(folder, name).read_bytes() == content
    except OSError:
        return False


@contextlib.contextmanager
def unpacked(files: WorkingDir) -> Iterator[tuple[list[str], str | None]]:
    """On a node: the command to run there, and the folder to run it in."""
    command = list(files.command)
    if command[0] == files.launchers_python:
        command[0] = sys.executable
    cwd = files.cwd if os.path.isdir(files.cwd) else None
    # On a shared file system the script runs where it is, with its data files beside it.
    if all(_has(files.folder, name, content) for name, content in files.files.items()):
        yield command, cwd
        return

    folder = Path(tempfile.mkdtemp(prefix="meshwright-script-"))
    for name, content in files.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    if files.script_at is not None:
        script = folder / Path(command[files.script_at]).name
        script.chmod(0o700)
        command[files.script_at] = str(script)
    try:
        yield command, cwd if cwd and files.script_at is not None else str(folder)
    finally:
        # What the job wrote here is the user's, so only what was shipped is removed.
        for name in files.files:
            (folder / name).unlink(missing_ok=True)
        for parent, _, _ in os.walk(folder, topdown=False):
            shutil.rmtree(Path(parent, "__pycache__"), ignore_errors=True)
            with contextlib.suppress(OSError):
                os.rmdir(parent)
