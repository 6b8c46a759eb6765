"""The hub's real client against a server on loopback that fails in the ways that the hub does."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import meshwright as mw
from meshwright.hf.repository import Repository
from meshwright.hf.snapshots import sparing_the_hub
from tests.hf.tiny import save_tiny

COMMIT = "0" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder`. A request whose path holds `server.failing` gets `server.fault`."""

    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        server.asked.append(path)
        file = server.folder / path.rpartition("/")[2]
        if server.failing and server.failing in path:
            return self.answer(*server.fault) if server.fault else None
        if "/resolve/" not in path:
            return self.answer(503)
        return (
            self.answer(200, body=file.read_bytes()) if file.exists() else self.answer(404, "EntryNotFound")
        )

    do_HEAD = do_GET

    def answer(self, status, code="", body=b""):
        self.send_response(status)
        headers = {
            "X-Error-Code": code,
            "X-Repo-Commit": self.server.commit,
            "ETag": hashlib.sha1(body).hexdigest(),
        }
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.failing, server.fault = tmp_path / "model", None, None
        server.asked, server.commit = [], COMMIT
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def repository(hub, **options):
    return Repository("lab/tiny", {"cache_dir": hub.folder.parent / "cache", "token": False} | options, False)


@pytest.mark.parametrize(
    ("shard_size", "failing", "fault", "message"),
    [
        ("1GB", "safetensors", None, "weights of lab/tiny .* the hub cannot be reached"),
        ("1GB", "safetensors", (503,), "the hub cannot be reached .*status 503"),
        ("1GB", "safetensors", (403, "GatedRepo"), "hf auth login"),
        ("1GB", "safetensors", (404, "EntryNotFound"), "has no model.safetensors and no"),
        ("1GB", "config.json", None, "config.json of lab/tiny .* the hub cannot be reached"),
        ("1GB", "config.json", (404, "RepoNotFound"), "neither a folder nor a model"),
        ("100KB", "index.json", None, "the hub cannot be reached"),
        ("100KB", "00002-of", None, "the hub cannot be reached"),
        ("100KB", "00002-of", (404, "EntryNotFound"), "has no model-00002-of.* lists it"),
    ],
)
def test_a_failure_of_the_hub_is_told_from_a_missing_file(hub, shard_size, failing, fault, message):
    save_tiny(hub.folder, "llama", max_shard_size=shard_size, num_hidden_layers=1)
    hub.failing, hub.fault = failing, fault
    with pytest.raises(mw.MeshwrightError, match=message):
        repository(hub).config()
        repository(hub).tensors()


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_a_model_in_the_cache_needs_no_hub(hub, shard_size):
    model = save_tiny(hub.folder, "llama", max_shard_size=shard_size, num_hidden_layers=1)
    repository(hub).config()
    with pytest.raises(mw.MeshwrightError, match="not asked in offline mode"):
        repository(hub, local_files_only=True).tensors()
    assert repository(hub).tensors().keys() == model.state_dict().keys()
    hub.failing = "/"
    assert repository(hub).tensors().keys() == model.state_dict().keys()
    assert repository(hub).config().model_type == "llama"
    assert repository(hub).generation_config().bos_token_id == 1


def test_a_later_run_asks_the_hub_one_question_unless_something_has_changed(hub):
    save_tiny(hub.folder, "llama", num_hidden_layers=1)

    def run(use="text"):
        hub.asked.clear()
        with sparing_the_hub(repository(hub), use) as found:
            assert found.tensors(found.config())
            return found.generation_config().pad_token_id, len(hub.asked) == 1

    assert [run(), run(), run("images"), run()] == [(0, False), (0, True), (0, False), (0, True)]
    repository(hub).optional_file("generation_config.json").unlink()
    assert [run(), run()] == [(0, False), (0, True)]
    (hub.folder / "generation_config.json").write_text('{"pad_token_id": 7}')
    hub.commit = "1" * 40
    assert [run(), run()] == [(7, False), (7, True)]
