"""The files and variables by which a process finds stand-in devices. Nothing here imports torch."""

import fcntl
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

GUISE, CARDS, FOLDER = "STANDIN_GUISE", "STANDIN_CARDS", "STANDIN_FOLDER"
MASKS = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
NAMES = {"cuda": "NVIDIA H100 (stand-in)", "npu": "Ascend910B3"}
MEMORY_BYTES = 4 << 30

_HERE = Path(__file__).parent
_ROOT = _HERE.parents[2]
_TORCH = Path(importlib.metadata.distribution("torch").locate_file("torch"))
_COMPILER, _REAL_PATH = shutil.which("c++"), os.environ["PATH"]
# `doctor` reads the version.py of the torch that it would import. This package has its own, and steps aside.
_FORWARD_TO_TORCH = f"""import importlib.machinery, importlib.util, sys
spec = importlib.machinery.PathFinder.find_spec("torch", [{str(_TORCH.parent)!r}])
sys.modules["torch"] = importlib.util.module_from_spec(spec)
spec._initializing = True
spec.loader.exec_module(sys.modules["torch"])
spec._initializing = False
"""


def uuid(card):
    return f"GPU-{card:x}0aa11bb-2222-3333-4444-555555555555"


def unavailable(guise):
    """Why this machine cannot have the stand-in, or None."""
    if _COMPILER is None:
        return "the stand-in accelerator needs a C++ compiler"
    if guise == "cuda" and any((_TORCH / "lib" / f"libtorch_{each}.so").exists() for each in ("cuda", "hip")):
        return "this build of torch has a cuda device of its own, so the stand-in cannot take its place"
    return None


def environment(guise, devices=2):
    """All the variables of a process that has `devices` stand-in devices, as "cuda" or as "npu"."""
    if reason := unavailable(guise):
        import pytest

        pytest.skip(reason)
    folder = _built(f"{guise}-{devices}", lambda path: _write_machine(path, guise, devices))
    _built("shim.so", _compile)
    inherited = {name: value for name, value in os.environ.items() if "_VISIBLE_DEVICES" not in name}
    inherited.pop("MESHWRIGHT_DEVICE", None)

    def before(name, *paths):
        return {name: os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))}

    packages = [_HERE / "packages"] if guise == "npu" else []
    return {
        **inherited,
        **before("PATH", folder / "bin"),
        **before("LD_LIBRARY_PATH", folder / "lib"),
        **before("PYTHONPATH", folder / "site", *packages, _ROOT),
        **({"CUDA_VISIBLE_DEVICES": ""} if guise == "npu" else {}),
        GUISE: guise,
        CARDS: str(devices),
        FOLDER: str(folder.parent),
        "MESHWRIGHT_SYSROOT": str(folder / "root"),
        "TRITON_INTERPRET": "1",
        "USE_HUB_KERNELS": "0",  # or transformers would download binaries for a real device
    }


def visible_cards():
    """The cards that this process's mask leaves, in the order of their indices."""
    cards = range(int(os.environ[CARDS]))
    mask = os.environ.get(MASKS[os.environ[GUISE]])
    if mask is None:
        return list(cards)
    known = {name: card for card in cards for name in (str(card), uuid(card))}
    entries = [*mask.split(","), ""]
    return [known[entry] for entry in entries[: [each in known for each in entries].index(False)]]


def _built(name, build):
    """One process builds it, and every later one with the same sources and torch finds it."""
    sources = [_HERE / "shim.cpp", _TORCH / "version.py"]
    key = hashlib.sha256(b"".join(each.read_bytes() for each in sources)).hexdigest()[:16]
    if name != "shim.so":
        name += "-" + hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    home = Path(tempfile.gettempdir(), f"meshwright-standin-{os.getuid()}")
    home.mkdir(mode=0o700, exist_ok=True)
    if home.stat().st_uid != os.getuid():
        raise PermissionError(f"{home} belongs to another user. Set TMPDIR to a folder of your own.")
    path = home / key / name
    path.parent.mkdir(exist_ok=True)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                build(Path(scratch, name))
                Path(scratch, name).rename(path)
    return path


def _compile(path):
    command = [_COMPILER, "-std=c++20", "-shared", "-fPIC", "-w", f"-I{_TORCH}/include", _HERE / "shim.cpp"]
    command += [f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu", "-o", path]
    subprocess.run(command, check=True, env={"PATH": _REAL_PATH})


def _write_machine(folder, guise, devices):
    def write(name, text=""):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)

    cards = range(devices)
    write("lib/libnvidia-ml.so.1")  # the loader gives up on an empty file, and so finds no real NVML
    for card in cards:
        write(f"root/dev/{'nvidia' if guise == 'cuda' else 'davinci'}{card}")
    for name in ("proc", "sys", "dev/shm"):
        (folder / "root" / name).symlink_to(f"/{name}")

    package, version = "standin", "0"
    if guise == "cuda":
        tree = "".join(f"GPU {n}: {NAMES[guise]} (UUID: {uuid(n)})\n" for n in cards)
        rows = "".join(f"{n}, {uuid(n)}, {NAMES[guise]}, {MEMORY_BYTES >> 20}\n" for n in cards)
        write("bin/nvidia-smi", _tool({"-L": tree, "--query-gpu=index,uuid,name,memory.total*": rows}))
    else:
        package, version = "torch_npu", importlib.metadata.version("torch").partition("+")[0]
        table = "".join(
            f"| {n} 910B3 | OK | 90.0 40 0 / 0 |\n| 0 | 0000:C{n}:00.0 | 0 0 / 0 0 / {MEMORY_BYTES >> 20} |\n"
            for n in cards
        )
        write("bin/npu-smi", _tool({"info": table}))
        for name in ("davinci_manager", "devmm_svm", "hisi_hdc"):
            write(f"root/dev/{name}")
        if devices == 2:  # as many as the stand-in for AscendCL has, which `doctor` asks for
            command = [
                _COMPILER,
                "-x",
                "c",
                "-shared",
                "-fPIC",
                "-pthread",
                _ROOT / "tests/devices/ascendcl.c",
            ]
            subprocess.run(
                [*command, "-o", folder / "lib/libascendcl.so"], check=True, env={"PATH": _REAL_PATH}
            )
        if shutil.which("nvidia-smi"):
            write("bin/nvidia-smi", _tool({}))
    write("site/torch/__init__.py", _FORWARD_TO_TORCH)
    write("site/torch/version.py", f"cuda = {'13.0' if guise == 'cuda' else None!r}\n")
    # torch calls this entry point at the end of its import, as it does a vendor's.
    info = f"site/{package}-{version}.dist-info"
    write(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
    write(f"{info}/entry_points.txt", f"[torch.backends]\n{package} = {__package__}.activation:activate\n")


def _tool(answers):
    cases = "".join(f"{pattern}) printf %s '{text}';;\n" for pattern, text in answers.items())
    return f'#!/bin/sh\ncase "$*" in\n{cases}*) echo "unknown option" >&2; exit 2;;\nesac\n'
