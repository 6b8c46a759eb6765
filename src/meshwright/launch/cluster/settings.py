"""The environment variables by which Ray is set up, and by which a private cluster is kept on loopback."""

import os
import secrets
import site
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from meshwright.launch import network

Settings = Mapping[str, str | None]  # `None` unsets

# Otherwise Ray finds its own address by way of 8.8.8.8, and then listens on the LAN.
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
NO_DOWNLOADS = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# Ray appends about 70 characters to its folder to name a Unix socket, whose limit is 107.
_LONGEST_TEMP_FOLDER = 16


def apply(settings: Settings) -> dict[str, str | None]:
    """Change this process's environment. The result undoes it."""
    before = {name: os.environ.get(name) for name in settings}
    for name, value in settings.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return before


def isolate(held: ExitStack) -> Settings:
    """The environment in which a cluster stays on this machine, valid until `held` closes."""
    short = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER else "/tmp"
    home = held.enter_context(
        tempfile.TemporaryDirectory(prefix="mw-", dir=short, ignore_cleanup_errors=True)
    )
    # No switch stops the head from asking cloud metadata addresses where it runs, but this file does.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    # With statistics off Ray may still post that they are off. Nothing listens on this port.
    nowhere = f"http://{network.LOOPBACK}:{network.reserve_port(held, network.LOOPBACK)}/"
    proxies = [name for name in os.environ if name.lower().endswith("_proxy")]
    return {
        **ON_LOOPBACK,
        **NO_DOWNLOADS,
        **dict.fromkeys([*proxies, "RAY_ADDRESS", "RAY_AUTH_TOKEN_PATH"]),
        "HOME": home,
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_TMPDIR": home,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": nowhere,
        # Loopback is open to this machine's other users.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
