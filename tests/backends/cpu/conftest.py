import platform
import shutil

import pytest
import torch

from meshwright.backends.cpu import interpreter

HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
# Tuned for Zen 2, GCC fuses a multiplication and an addition in some loops only.
OLDER = ["x86-64", *["haswell -mtune=znver2"] * HAS_AVX2] if platform.machine() == "x86_64" else []


@pytest.fixture(autouse=True)
def needs_a_compiler(monkeypatch):
    for name in ("CC", "MESHWRIGHT_NATIVE"):
        monkeypatch.delenv(name, raising=False)
    if platform.system() != "Linux" or not shutil.which("cc"):
        pytest.skip("the C interpreter needs Linux and a C compiler")


@pytest.fixture(params=["native", *OLDER])
def each_processor(request, monkeypatch, needs_a_compiler):
    if request.param != "native":
        monkeypatch.setenv("CC", f"cc -march={request.param}")


@pytest.fixture
def interpreted(monkeypatch):
    """The targets of the operators that the C interpreter has really run, once for each time."""
    targets, make, interpret = [], interpreter._Bytecode.__init__, interpreter._Bytecode.run

    def making(self, run, *args):
        make(self, run, *args)
        self.targets = [op.target for op in run.ops]

    def running(self, *args):
        results = interpret(self, *args)
        targets.extend(self.targets if results is not None else ())
        return results

    monkeypatch.setattr(interpreter._Bytecode, "__init__", making)
    monkeypatch.setattr(interpreter._Bytecode, "run", running)
    return targets
