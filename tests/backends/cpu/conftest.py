import contextlib
import functools
import platform
import shutil

import pytest
import torch

from meshwright.backends.cpu import interpreter, library
from meshwright.sharding.op import name_of
from tests.backends.cpu import emulated

HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
# Tuned for Zen 2, GCC fuses a multiplication and an addition in some loops only.
OLDER = ["x86-64", *["haswell -mtune=znver2"] * HAS_AVX2] if platform.machine() == "x86_64" else []


@pytest.fixture(autouse=True)
def needs_a_compiler(monkeypatch):
    for name in ("CC", "MESHWRIGHT_NATIVE"):
        monkeypatch.delenv(name, raising=False)
    if platform.system() != "Linux" or not shutil.which("cc"):
        pytest.skip("the C interpreter needs Linux and a C compiler")


@pytest.fixture(scope="session")
def emulators(tmp_path_factory):
    """Gives the library for an Arm processor, which it builds and starts on first use."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda arm: stack.enter_context(emulated.library(arm, tmp_path_factory.mktemp("arm")))
        )


@pytest.fixture(params=["native", *OLDER, *emulated.PROCESSORS])
def each_processor(request, monkeypatch, needs_a_compiler, emulators):
    if request.param in emulated.PROCESSORS:
        found = emulators(request.param)
        monkeypatch.setattr(library, "_library", lambda *_: found)
    elif request.param != "native":
        monkeypatch.setenv("CC", f"cc -march={request.param}")
    dtype = request.node.callspec.params.get("dtype")
    if dtype and not library.has_kernels_for([name_of(dtype)]):
        pytest.skip("this processor cannot convert that dtype")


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
