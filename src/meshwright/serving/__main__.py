"""The process that the launcher starts for each rank of `serve`, `chat` and `generate --input`."""

import importlib.util
import logging

from meshwright.errors import MeshwrightError
from meshwright.hf.rank_process import importing, is_first_rank, refusing
from meshwright.serving.listener import Listener
from meshwright.serving.settings import KEY_VARIABLE, Server, Settings

_log = logging.getLogger("meshwright.serving")


def _listener(server: Server) -> Listener:
    if missing := [
        name for name in ("starlette", "uvicorn", "prometheus_client") if not importlib.util.find_spec(name)
    ]:
        raise MeshwrightError(f"The server needs {', '.join(missing)}. Run: pip install 'meshwright[serve]'")
    listener = Listener(server.host, server.port)
    if not (listener.is_loopback or server.api_key):
        _log.warning(
            "Warning: %s is beyond loopback and there is no API key, so anyone who can reach it can use "
            "the model. Set %s, or give --api-key.",
            listener.url,
            KEY_VARIABLE,
        )
    return listener


def main() -> None:
    settings = Settings.from_environment()
    _log.propagate = False
    _log.addHandler(logging.StreamHandler() if is_first_rank() else logging.NullHandler())
    _log.setLevel(logging.WARNING if settings.quiet else logging.INFO)
    with refusing():
        listener = (
            _listener(settings.front) if isinstance(settings.front, Server) and is_first_rank() else None
        )
        with importing(settings.quiet):
            from meshwright.serving.worker import work
        work(settings, listener)


if __name__ == "__main__":
    main()
