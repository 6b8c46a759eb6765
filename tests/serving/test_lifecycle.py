"""How the real server starts, stops and fails."""

import http.client
import json
import signal
import socket
import time

import psutil
import pytest

from meshwright.serving import __main__ as rank
from meshwright.serving.settings import Server
from tests.helpers import meshwright
from tests.launch.helpers import alive, eventually
from tests.serving import servers

LONG = {"prompt": "a", "max_tokens": 16_000, "ignore_eos": True}


def under_way(server, **fields):
    """A streamed response that has begun, and the connection of one that is not streamed."""
    whole = server.send("/v1/completions", LONG | fields)
    streamed = server.send("/v1/completions", LONG | fields | {"stream": True}).getresponse()
    eventually(lambda: server.metrics()["requests_running"] == 2, "both to run")
    return streamed, whole


def family_of(server):
    return psutil.Process(server.process.pid).children(recursive=True)


@pytest.mark.grid(keep="local")
@pytest.mark.parametrize("flags", [(), ("--ray", "local")], ids=["local", "ray"])
def test_sigterm_finishes_what_is_running_and_leaves_no_process(tiny, flags):
    with servers.command(tiny[0], "-n", 2, *flags) as server:
        family, (streamed, whole) = family_of(server), under_way(server, max_tokens=2000)
        assert not flags or any("raylet" in each.name() for each in family)
        server.process.terminate()
        assert streamed.read().endswith(b"data: [DONE]\n\n")
        assert json.loads(whole.getresponse().read())["usage"]["completion_tokens"] == 2000
        assert server.process.wait(60) == 143
        eventually(lambda: not any(map(alive, family)), "every process to end")
        assert "Traceback" not in server.log


@pytest.mark.grid(keep="^1-busy|stuck")
@pytest.mark.parametrize(("dead", "state"), [(1, "busy"), (1, "idle"), (0, "busy"), (2, "stuck")])
def test_a_dead_rank_fails_the_open_requests_and_is_named(tiny, dead, state):
    """A suspended rank keeps rank 0 in a collective, as NCCL would."""
    with servers.command(tiny[0], "-n", max(2, dead + 1)) as server:
        family, ranks = family_of(server), server.ranks()
        streamed, whole = under_way(server) if state != "idle" else (None, None)
        if state == "stuck":
            ranks[1].suspend()
            time.sleep(0.2)
        ranks[dead].kill()
        if dead == 0:
            with pytest.raises(http.client.IncompleteRead):
                streamed.read()
        elif streamed:
            assert json.loads(streamed.read().split(b"data: ")[-1])["error"]["code"] == "engine_failed"
            assert whole.getresponse().status == 503
        assert server.process.wait(60) == 128 + signal.SIGKILL
        assert f"rank {dead} " in server.log and "SIGKILL" in server.log and not any(map(alive, family))
        with pytest.raises(ConnectionError):
            server.ask("/health")


def test_a_port_in_use_is_refused_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = meshwright("serve", "no/model", "--device", "cpu", "--port", taken.getsockname()[1])
    assert done.returncode == 2 and "Give another --port" in done.stderr and "Reading" not in done.stderr


def test_an_empty_key_is_not_taken_for_none():
    done = meshwright("serve", "no/model", "--api-key", "")
    assert done.returncode == 2 and "key is empty" in done.stderr


@pytest.mark.parametrize(
    ("host", "key", "warns"), [("0.0.0.0", None, 1), ("0.0.0.0", "k", 0), ("localhost", None, 0)]
)
def test_an_open_server_warns(monkeypatch, host, key, warns):
    """The socket is bound, and never listens."""
    warnings = []
    monkeypatch.setattr(rank._log, "warning", lambda message, *_: warnings.append(message))
    rank._listener(Server(host=host, port=0, api_key=key, names=["a"])).socket.close()
    assert sum("no API key" in each for each in warnings) == warns
