"""Keys as people write them, and who may call a server that has none."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient

from jetllama import ConfigError
from jetllama.errors import AuthenticationError
from jetllama.server.config import ServerConfig
from jetllama.server.http.routes import build_app
from jetllama.server.metrics import Metrics
from jetllama.server.service import Service
from jetllama.server.tenants import Permission, Tenants, unnamed_keys
from tests import checkpoints as ck
from tests.cli.test_arguments import parse
from tests.processes import assert_refused, jetllama


def tenants(*arguments):
    return parse(*arguments)[1].tenants()


def test_every_key_that_is_given_works_and_an_only_one_may_do_all(monkeypatch):
    two = tenants("--api_key=one", "--api_key", "two\n")
    assert [two.authenticate(key) for key in ("one", "two")] == [("key-1", set()), ("key-2", set())]
    monkeypatch.setenv("JETLLAMA_API_KEY", "three\r\n")
    assert tenants().authenticate("three").permissions == set(Permission) - {Permission.WEIGHTS}
    for wrong in ("", "three", "one "):
        with pytest.raises(AuthenticationError):
            tenants("--api_key=one").authenticate(wrong)


@pytest.mark.parametrize("key", ["yes", "0123", "1e3", "2026-01-01"])
def test_a_key_in_yaml_is_the_text_that_was_written(tmp_path, key):
    (tmp_path / "flags.yaml").write_text(f"api_key: {key}")
    (tmp_path / "keys.yaml").write_text(f"ada: {key}", "utf-16")
    assert tenants(f"--config={tmp_path}/flags.yaml").authenticate(key).name == "key-1"
    assert tenants(f"--api_keys_file={tmp_path}/keys.yaml").authenticate(key).name == "ada"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--api_key", "--quantize_weights"], "--api_key has no value"),
        (["--api_key", "-quantize_weights"], "--api_key has no value"),
        (["--api_key", "--", "model"], "--api_key has no value"),
        (["--api_key= \n"], "is empty"),
        (["--api_key=secrét"], "plain ASCII"),
        (["--api_key=secret", "--api_key=secret"], "the same API key"),
        (["--tls_cert=", "--tls_key="], "--tls_cert is empty"),
        (["--api_keys_file="], "--api_keys_file is empty"),
        (["--allowed_hosts=http://a.example"], "no scheme or port"),
    ],
)
def test_a_key_that_is_not_there_opens_no_door(arguments, words):
    with pytest.raises(ConfigError, match=words) as caught:
        tenants(*arguments)
    assert "secr" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no keys"),
        ("secret", "lines such as `NAME: KEY`"),
        ("ada: #secret", "needs quotes"),
        ("ada: secret\nada: other", "line 2 repeats"),
        ("ada: secret\nbob: secret", "ada and bob have the same"),
        ("ada: 'secret", "not valid YAML"),
        ("secret/+: ada", "name of entry 1"),
        ("ada: {key: secret, permission: [adapters]}", "entry 1 must be"),
        ("ada: {key: secret, permissions: [root]}", r"among \[adapters, metrics, weights\]"),
    ],
)
def test_a_bad_keys_file_is_named_and_never_quoted(tmp_path, text, words):
    (tmp_path / "keys.yaml").write_text(text)
    with pytest.raises(ConfigError, match=words) as caught:
        tenants(f"--api_keys_file={tmp_path}/keys.yaml")
    assert "secret" not in str(caught.value)


def test_with_no_key_a_server_stays_on_loopback():
    """The port is bound before the model is looked for, and nothing listens until it has loaded."""
    environment = {k: v for k, v in os.environ.items() if k != "JETLLAMA_API_KEY"}
    flags = ["serve", "/no/such/model", "--host=0.0.0.0", "--port=0", "--http_port=0"]
    assert_refused(jetllama(*flags, env=environment), "--allow_anonymous")
    for more in ("--allow_anonymous", "--api_key=k"):
        assert_refused(jetllama(*flags, more, env=environment), "/no/such/model")


@pytest.fixture(scope="module")
def llm(tiny):
    with ck.small_llm(tiny) as loaded:
        yield loaded


@pytest.fixture
def service(llm):
    return Service(llm.client, Metrics(None))


@pytest.mark.parametrize(
    ("flags", "headers", "status"),
    [
        ({}, {}, 200),
        ({}, {"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({}, {"host": "[::1]:8000"}, 200),
        ({}, {"host": "10.1.2.3"}, 200),
        ({}, {"origin": "https://other.example"}, 403),
        ({}, {"origin": "http://127.0.0.1:3000"}, 403),
        ({}, {"origin": "null"}, 403),
        ({}, {"host": "other.example", "origin": "http://other.example"}, 403),
        ({}, {"host": "localhost.other.example"}, 403),
        ({"allow_anonymous": True}, {"host": "other.example"}, 403),
        ({"allowed_hosts": "llm, *.Svc"}, {"host": "llm.default.svc:8000"}, 200),
        ({"allowed_hosts": "*"}, {"origin": "https://other.example"}, 403),
        ({"cors_origins": "https://app.example"}, {"origin": "https://app.example"}, 200),
    ],
)
def test_with_no_key_no_other_page_is_served(service, flags, headers, status):
    app = build_app(service, "tiny", False, access=ServerConfig(**flags).access)
    client = TestClient(
        app, "http://127.0.0.1:8000", headers={"content-type": "text/plain", **headers}
    )
    assert client.post("/v1/completions", content='{"prompt": "Hi"}').status_code == status
    assert client.get("/metrics").status_code == status


@pytest.mark.parametrize(("allowed", "status"), [(False, 403), (True, 200)])
def test_where_another_program_binds_the_port_the_clients_address_decides(service, allowed, status):
    app = build_app(service, "tiny", False, access=ServerConfig(allow_anonymous=allowed).access)
    client = TestClient(app, "http://127.0.0.1", client=("192.0.2.1", 5000))
    assert client.get("/v1/models").status_code == status


def test_one_key_cannot_hold_every_connection(llm, monkeypatch):
    service = Service(llm.client, Metrics(None), Tenants(unnamed_keys(["one", "two"])))
    service.connections = 2
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(
        service.input_processor, "encode", lambda *_: (entered.set(), released.wait(), [5])[2]
    )
    one, two = ({"authorization": f"Bearer {key}"} for key in ("one", "two"))
    with TestClient(build_app(service, "tiny", False)) as client, ThreadPoolExecutor() as threads:
        slow = threads.submit(client.post, "/tokenize", json={"prompt": "Hi"}, headers=one)
        try:
            assert entered.wait(60)
            statuses = [client.get("/v1/models", headers=key).status_code for key in (one, two)]
        finally:
            released.set()
        assert statuses == [429, 200] and slow.result().is_success
        assert client.get("/v1/models", headers=one).is_success
