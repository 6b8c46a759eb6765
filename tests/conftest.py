import os
import sys

import pytest

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """No test reads or fills the user's cache, or another test's."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def seeded():
    """What a test draws does not depend on the tests before it."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture
def typical_machine(monkeypatch):
    """For tests of what the search chooses, which must not depend on this machine's speed."""
    from meshwright.planning.cost import CPU_CORE

    for module in ("planning.plan", "runtime.parallelize"):
        monkeypatch.setattr(f"meshwright.{module}.this_machine", lambda: CPU_CORE)
