"""Downloading by name, from a hub of the test's own."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from muster_text.hub import fetch

SHARDED = {
    "config.json": "{}",
    "chat_template.jinja": "{{ messages }}",
    "model.safetensors.index.json": json.dumps({"weight_map": {"weight": "model-1.safetensors"}}),
    "model-1.safetensors": "weights",
}
ADAPTER = {"adapter_config.json": "{}", "adapter_model.safetensors": "weights"}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        data = hub.files.get(name, "").encode()
        self.send_response(403 if name in hub.refused else 200 if data else 404)
        if name not in hub.refused and (data or not hub.is_mirror):
            self.send_header("X-Repo-Commit", "c" * 40)
            if not data:
                self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", len(data))
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture(params=["hub", "mirror"])
def hub(request, tmp_path, monkeypatch):
    """A mirror does not say whether a 404 is for the file or for the repository."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.refused, server.is_mirror = {}, set(), request.param == "mirror"
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def fetched():
    folder = fetch("some/model", with_weights=True)
    return {file.name: file.read_text() for file in folder.iterdir()}


@pytest.mark.parametrize("files", [SHARDED, ADAPTER], ids=["sharded", "adapter"])
def test_takes_what_the_model_needs_and_keeps_it(hub, files, monkeypatch):
    hub.files = files | {"modeling.py": "code", "pytorch_model.bin": "the same weights"}
    assert fetched() == files
    hub.files = {}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched() == files


def test_a_refused_file_does_not_pass_for_one_that_is_not_there(hub):
    hub.files, hub.refused = SHARDED, {"chat_template.jinja"}
    with pytest.raises(ValueError, match=r"did not give chat_template\.jinja"):
        fetched()


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("config.json", "no config.json"),
        ("model.safetensors.index.json", "no weights"),
        ("model-1.safetensors", "lacks a file"),
    ],
)
def test_says_what_is_missing(hub, missing, message):
    hub.files = {name: text for name, text in SHARDED.items() if name != missing}
    with pytest.raises(ValueError, match=message):
        fetched()
