"""Servers for the tests: the real command, or its routes in this process, which start sooner."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from meshwright.serving.listener import Listener
from meshwright.serving.server import HttpServer
from meshwright.serving.settings import Server
from tests.helpers import COMMAND
from tests.launch.helpers import eventually
from tests.serving.engines import serve_on

KEY, MODEL = "sk-a-secret-key", "tiny"


class Served:
    def __init__(self, port, process=None, log=None):
        self.port, self.process, self._log = port, process, log
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0)

    @property
    def log(self):
        return self._log.read_text()

    def send(self, path, body=None, key=KEY, **headers):
        """The connection, with the request under way."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, **options):
        with contextlib.closing(self.send(path, body, **options)) as connection:
            response = connection.getresponse()
            is_json = response.getheader("content-type") == "application/json"
            return response.status, json.loads(response.read()) if is_json else response.read().decode()

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return {
            " ".join([each.name.removeprefix("meshwright_"), *each.labels.values()]): each.value
            for family in families
            for each in family.samples
        }

    def await_idle(self):
        names = ("requests_running", "requests_waiting", "kv_pages_used")
        eventually(lambda: not any(map(self.metrics().get, names)), "every page to be returned")

    def ranks(self):
        family = psutil.Process(self.process.pid).children(recursive=True)
        workers = [each for each in family if each.cmdline()[-1:] == ["meshwright.serving"]]
        return sorted(workers, key=lambda each: each.environ()["RANK"])


@contextlib.contextmanager
def command(model, *flags, prefix=()):
    arguments = ["serve", model, "--port", 0, "--device", "cpu", "--served-model-name", MODEL, *flags]
    with tempfile.NamedTemporaryFile() as file:
        options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        options["env"] = os.environ | {"MESHWRIGHT_API_KEY": KEY}
        process, log = subprocess.Popen([*prefix, *COMMAND, *map(str, arguments)], **options), Path(file.name)
        try:
            eventually(lambda: "Serving" in log.read_text() or process.poll() is not None, "the server")
            found = re.search(r"http://127.0.0.1:(\d+)/v1", log.read_text())
            assert found, log.read_text()
            yield Served(int(found[1]), process, log)
        finally:
            for _ in range(2):  # the second does not wait for open requests
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)


@contextlib.contextmanager
def in_process(folder, ranks=1, **settings):
    listener, started = Listener("127.0.0.1", 0), []
    listener.listen()

    def work(service):
        server = HttpServer(service, Server(host="", port=0, api_key=KEY, names=[MODEL]), listener)
        (front := threading.Thread(target=server.run)).start()
        started.append(server)
        while front.is_alive():
            service.engine.step()

    thread = threading.Thread(target=serve_on, args=(ranks, folder, work), kwargs=settings)
    thread.start()
    eventually(lambda: started or not thread.is_alive(), "the server")
    try:
        yield Served(listener.socket.getsockname()[1])
    finally:
        started[0].stop()
        thread.join()
