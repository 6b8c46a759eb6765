"""`make test-oldest` proves the floors only if it installs exactly those."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

HERE = Path(__file__).parent


def versions(lines, operator):
    found = {}
    for requirement in map(Requirement, lines):
        (version,) = (each.version for each in requirement.specifier if each.operator == operator)
        found[canonicalize_name(requirement.name)] = Version(version)
    return found


def test_the_oldest_environment_pins_every_floor():
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    extras = [each for own in project["optional-dependencies"].values() for each in own]
    floors = versions([*project["dependencies"], *extras], ">=")
    lines = (HERE / "requirements.txt").read_text().splitlines()
    pins = versions([line for line in lines if line and not line.startswith("#")], "==")
    assert {name: pins.get(name) for name in floors} == floors
