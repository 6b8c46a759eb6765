"""Whether torch, the vendor's package and its toolkit belong together. Nothing of theirs is imported."""

import importlib.metadata
import importlib.util
import platform
import re
from pathlib import Path

from meshwright.devices import Vendor, host
from meshwright.devices.ascend.abi import find_library, library_folders
from meshwright.doctor.result import Check

# From torch_npu's COMPATIBILITY.en.md. Post releases move on to later versions of CANN.
_CANN_FOR = {
    "2.5.1": "8.1.RC1",
    "2.6.0": "8.2.RC1",
    "2.7.1": "8.3.RC1",
    "2.8.0": "8.3.RC1",
    "2.9.0": "8.5.0",
    "2.10.0": "9.0.0",
    "2.11.0": "9.1.0",
    "2.12.0": "9.1.0",
}
_CPU_BUILD = "pip install torch=={} --index-url https://download.pytorch.org/whl/cpu"


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _numbers(version: str, count: int) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version)[:count]))


def _release(version: str) -> str:
    return ".".join(map(str, _numbers(version, 3)))


def _torch_build() -> dict[str, str]:
    """The accelerators that torch was built for, such as `{"cuda": "12.8"}`, from the text of version.py."""
    spec = importlib.util.find_spec("torch")
    text = host.read_text(Path(spec.origin).with_name("version.py")) if spec and spec.origin else ""
    return dict(re.findall(r"""(?m)^(cuda|hip|xpu)\b[^=\n]*= *['"]([^'"]+)""", text))


def torch_check() -> Check:
    if (version := _installed("torch")) is None:
        return Check("torch", "failed", "It is not installed.", "Run pip install torch.")
    build = ", ".join(f"{name.upper()} {number}" for name, number in _torch_build().items()) or "the CPU"
    return Check("torch", "ok", f"{version}, built for {build}, on Python {platform.python_version()}")


def package_check(vendor: Vendor) -> Check | None:
    """Whether torch can reach this vendor's devices at all."""
    torch = _installed("torch")
    if torch is None:
        return None
    if vendor.kind == "ascend":
        return _torch_npu(torch)
    needed = {"cuda": "cuda", "amd": "hip", "intel": "xpu"}.get(vendor.kind)
    if needed and needed not in _torch_build():
        return Check(
            f"torch for {vendor.kind}",
            "failed",
            f"torch {torch} was built without {needed.upper()}, so it cannot use these devices.",
            f"Install a {needed.upper()} build of torch (see pytorch.org), or run with --device cpu.",
        )
    package = (vendor.torch_module or "torch").partition(".")[0]
    if importlib.util.find_spec(package) is None:
        return Check(package, "failed", "It is not installed.", f"Install {package} for torch {torch}.")
    return None


def has_torch_npu() -> bool:
    return _installed("torch_npu") is not None


def _torch_npu(torch: str) -> Check:
    version, wanted = _installed("torch_npu"), _release(torch)
    install = f"pip install 'torch-npu=={wanted}.*'"
    if version is None:
        return Check(
            "torch_npu", "failed", "It is not installed, so torch cannot use an NPU.", f"Run {install}."
        )
    if _release(version) != wanted:
        detail = f"torch_npu {version} is for torch {_release(version)}, but torch is {torch}."
        return Check("torch_npu", "failed", detail, f"They pair by number. Run {install}.")
    if build := _torch_build():
        detail = f"torch_npu refuses to load beside a {next(iter(build)).upper()} build of torch."
        return Check("torch_npu", "failed", detail, f"Install the CPU build: {_CPU_BUILD.format(wanted)}")
    return Check("torch_npu", "ok", f"{version}, which pairs with torch {torch}")


def _version_in(*paths: Path) -> str | None:
    found = (re.search(r"(?im)^version=\W*([0-9][\w.]*)", host.read_text(path)) for path in paths)
    return next((match[1] for match in found if match), None)


def cann_check() -> Check:
    if (library := find_library()) is None:
        return Check(
            "CANN",
            "failed",
            f"libascendcl.so is not in {', '.join(map(str, library_folders()))}.",
            "Install CANN, and run `source /usr/local/Ascend/cann/set_env.sh` "
            "(CANN 8: /usr/local/Ascend/ascend-toolkit/set_env.sh).",
        )
    root = library.parent.parent
    version = _version_in(*sorted(root.glob("*-linux/ascend_toolkit_install.info")))
    driver = _version_in(host.system_path("/usr/local/Ascend/driver/version.info"))
    detail = f"{version or 'unknown version'} in {root}" + (f", driver {driver}" if driver else "")
    package = _installed("torch_npu") or ""
    oldest = _CANN_FOR.get(_release(package))
    if version and oldest and _numbers(version, 2) < _numbers(oldest, 2):
        remedy = f"torch_npu {package} is documented for CANN {oldest} or later. Upgrade CANN."
        return Check("CANN", "warning", detail, remedy)
    return Check("CANN", "ok", detail)
