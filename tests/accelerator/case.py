"""A case is a function in a file under `cases/`, which every rank of a job calls with a folder they share.

    @case(on=("one", "each"))
    def sums_are_right(folder):
        assert ...
        return {"largest error": 1e-7}  # figures for the report, if it has any

It fails if it raises, if it hangs, or if Meshwright warns of something that the case does not expect.
"""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass

PLACEMENTS = {"one": "one rank", "shared": "two ranks on one card", "each": "one rank on each card"}


class Skip(Exception):
    """The case does not apply to this machine. The message says why."""


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    on: tuple[str, ...]
    seconds: float
    warns: str | dict[str, str] | None

    def expected_warnings(self, placement):
        return self.warns.get(placement) if isinstance(self.warns, dict) else self.warns


_cases = []


def case(on=tuple(PLACEMENTS), seconds=90, warns=None):
    """`warns` is a regular expression for the warnings that are in order, or a dict of them by placement."""
    assert set(on) <= set(PLACEMENTS), f"on= takes some of {list(PLACEMENTS)}"

    def register(function):
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        _cases.append(Case(name, function, tuple(on), seconds, warns))
        return function

    return register


def all_cases(folder):
    """A file that cannot be imported becomes a case that fails."""
    for path in sorted(folder.glob("[!_]*.py")):
        try:
            _import(path)
        except Exception as error:
            _cases.append(Case(path.stem, _raising(error), ("one",), 10, None))
    return _cases


def _import(path):
    name = f"{__package__}.cases.{path.stem}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _raising(error):
    def fail(folder):
        raise error

    return fail
