"""The real storage client, against a loopback server that answers as Cloud Storage does."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import fsspec
import pytest
from gcsfs.core import GCSFileSystem

from jetllama import ConfigError
from jetllama.checkpoint_convert.formats import open_checkpoint
from jetllama.util.files import open_folder

CONTENT = {"eos_token": "</s>"}


class Storage(BaseHTTPRequestHandler):
    """Its one object is model/tokenizer_config.json."""

    def do_GET(self):
        url = urlparse(self.path)
        name = unquote(url.path.partition("/o/")[2])
        if self.server.forbidden:
            status, body = 403, {"error": {"code": 403, "message": "Permission denied"}}
        elif not name:
            status, body = 200, {"kind": "storage#objects"}
        elif name != "model/tokenizer_config.json":
            status, body = 404, {"error": {"code": 404, "message": "No such object"}}
        elif "alt=media" in url.query:
            status, body = 200, self.server.content
        else:
            size = len(json.dumps(self.server.content))
            status, body = 200, {"name": name, "size": size, "generation": self.server.generation}
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def storage(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with ThreadingHTTPServer(("127.0.0.1", 0), Storage) as server:
        server.forbidden = False
        server.content = CONTENT
        server.generation = "1"
        client = GCSFileSystem(token="anon", endpoint_url=f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (client, url.removeprefix("gs://")))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_file_is_read_and_a_missing_one_is_none(storage):
    folder = open_folder("gs://bucket/model")
    assert folder.json("tokenizer_config.json") == CONTENT
    assert folder.find("generation_config.json") is None


def test_a_replaced_file_is_fetched_again_and_the_copy_in_use_is_left_alone(storage):
    in_use = open_folder("gs://bucket/model").require("tokenizer_config.json")
    storage.content = {"eos_token": "<e/>"}
    storage.generation = "2"
    assert open_folder("gs://bucket/model").json("tokenizer_config.json") == storage.content
    assert json.loads(in_use.read_text()) == CONTENT


def test_a_403_is_not_a_missing_file_or_a_missing_checkpoint(storage):
    storage.forbidden = True
    folder = open_folder("gs://bucket/model")
    with pytest.raises(ConfigError, match=r"tokenizer_config\.json: Forbidden.*needs permission"):
        folder.json("tokenizer_config.json")
    with pytest.raises(ConfigError, match="Forbidden"):
        open_checkpoint(folder)
