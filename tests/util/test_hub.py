"""The real Hub client, against a loopback Hub that answers as the real one does."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.processes import assert_refused, jetllama

OLD, NEW = "a" * 40, "b" * 40
COMMITS = {
    OLD: {"config.json": b"old config", "weights": b"old weights"},
    NEW: {"config.json": b"new config", "weights": b"new weights", "template": b"new template"},
}
READ = """
import os, sys
from jetllama.errors import ConfigError
from jetllama.util.files import open_folder
folder = open_folder("some/model", os.environ.get("REVISION"))
for name in sys.argv[1:]:
    try:
        print((path := folder.find(name)) and path.read_text())
    except ConfigError as error:
        print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def reply(self):
        hub, (revision, name) = self.server, self.path.split("/")[4:]
        hub.asked.append(name)
        commit = {"main": hub.main, "next": NEW}.get(revision, revision)
        data = COMMITS.get(commit, {}).get(name, b"")
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}
        missing = "EntryNotFound" if commit in COMMITS else "RevisionNotFound"
        status, extra = (200, {}) if data else (404, {"X-Error-Code": missing})
        status, headers = hub.refusal or (status, headers | extra)
        self.send_response(status)
        for header in {**headers, "Content-Length": len(data)}.items():
            self.send_header(*header)
        self.end_headers()
        return data

    do_HEAD = reply

    def do_GET(self):
        self.wfile.write(self.reply())
        self.server.main = self.server.pushed or self.server.main

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    def read(*names, offline="0"):
        env = server.env | {"HF_HUB_OFFLINE": offline}
        output = subprocess.check_output([sys.executable, "-c", READ, *names], env=env, text=True)
        return output.splitlines()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(main=OLD, pushed=None, refusal=None, asked=[], read=read)
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        server.env = {**os.environ, **env, "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_push_during_a_download_mixes_no_commits_and_is_seen_next_time(hub):
    hub.pushed, names = NEW, ("config.json", "weights", "template")
    assert hub.read(*names) == ["old config", "old weights", "None"]
    assert hub.read(*names) == ["new config", "new weights", "new template"]


@pytest.mark.parametrize("refusal", [(503, {}), (401, {"X-Error-Code": "GatedRepo"})])
def test_a_cached_model_opens_at_once_in_an_outage_or_without_its_token(hub, refusal):
    assert hub.read("template", "weights") == ["None", "old weights"]
    hub.refusal, hub.asked = refusal, []
    assert hub.read("template", "weights") == ["None", "old weights"]
    assert hub.asked == ["config.json"]


def test_offline_nothing_is_asked(hub):
    hub.read("weights")
    hub.asked = []
    assert (hub.read("weights", "template", offline="1"), hub.asked) == (
        ["old weights", "None"],
        [],
    )


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        ((403, {"X-Error-Message": "Enable access in your token settings"}), "your token settings"),
        ((507, {}), "cannot download template"),
        ((403, {}), "None"),
        ((404, {}), "None"),
    ],
)
def test_a_mirrors_bare_status_means_no_such_file_and_a_refusal_does_not(hub, refusal, words):
    hub.read("weights")
    hub.refusal = refusal
    assert words in hub.read("template")[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("GatedRepo", ["is gated", "HF_TOKEN"]),
        ("RepoNotFound", ["spelling"]),
        ("Outage", ["cannot download"]),
    ],
)
def test_a_gated_model_an_unknown_one_or_an_outage_is_one_line(hub, code, words):
    hub.refusal = 507 if code == "Outage" else 401, {"X-Error-Code": code}
    done = jetllama("chat", "--checkpoint_path=meta-llama/Meta-Llama-3-8B", env=hub.env)
    assert_refused(done, *words)


def test_a_revision_is_a_branch_or_a_commit(hub, tiny):
    for revision, expected in (("next", "new weights"), (OLD, "old weights"), (NEW, "new weights")):
        hub.env["REVISION"] = revision
        assert hub.read("weights") == [expected]
    assert_refused(
        jetllama("chat", "some/model", "--revision=v9", env=hub.env), "'v9'", "--revision"
    )
    assert_refused(jetllama("chat", tiny, "--revision=next"), "--revision", "is a folder")
