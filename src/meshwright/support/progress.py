"""Shows on stderr what is taking time: a live line on a terminal, plain lines in a log."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from meshwright.support.units import format_bytes


@dataclass
class Progress:
    shown: bool = False

    @contextlib.contextmanager
    def stage(
        self, name: str, total_bytes: int | None = None, total_items: int | None = None
    ) -> Iterator[Callable[[int], None]]:
        """Yields a function that counts finished bytes or items."""
        if not self.shown:
            yield lambda size: None
            return
        name += "" if total_bytes is None else f" ({format_bytes(total_bytes)})"
        start = time.perf_counter()
        is_terminal = os.environ.get("MESHWRIGHT_TTY") == "1" or sys.stderr.isatty()
        with (_live if is_terminal else _logged)(name, total_bytes or total_items) as advance:
            yield advance
        if is_terminal:
            print(f"{name}: {time.perf_counter() - start:.1f} s", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _live(name: str, total: int | None) -> Iterator[Callable[[int], None]]:
    from rich import progress
    from rich.console import Console

    columns = [progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False)]
    columns += [progress.BarColumn(), progress.TaskProgressColumn()] if total else []
    console = Console(stderr=True, force_terminal=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        task = display.add_task(name, total=total)
        yield lambda size: display.advance(task, size)


@contextlib.contextmanager
def _logged(name: str, total: int | None) -> Iterator[Callable[[int], None]]:
    print(f"{name} ...", file=sys.stderr, flush=True)
    done, last_line = 0, time.monotonic()

    def advance(size: int) -> None:
        nonlocal done, last_line
        done += size
        if total and time.monotonic() - last_line > 5:
            last_line = time.monotonic()
            print(f"{name} ... {done / total:.0%}", file=sys.stderr, flush=True)

    yield advance


SILENT = Progress()
