import pytest

from tests.cli.conftest import command

__all__ = ["command"]


@pytest.fixture(autouse=True)
def no_cann(monkeypatch, tmp_path):
    """Whatever this machine has installed is out of sight."""
    for name in (
        "TBE_IMPL_PATH",
        "ASCEND_OPP_PATH",
        "ASCEND_HOME_PATH",
        "ASCEND_CUSTOM_OPP_PATH",
        "MS_FORMAT_MODE",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("meshwright.kernels.ascend.op_library.SYSTEM", tmp_path / "system")
    monkeypatch.setattr("pathlib.Path.home", lambda: tmp_path / "home")
