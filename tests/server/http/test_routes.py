"""Routes that need no model."""

from types import SimpleNamespace

import anthropic
import pytest
from starlette.testclient import TestClient

from jetllama.server.http.routes import build_app
from jetllama.server.metrics import Metrics
from jetllama.server.service import Service
from jetllama.server.tenants import Tenants, unnamed_keys
from tests.chat.chat_templates import processor_for

BEARER = {"authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def client():
    engine = SimpleNamespace(input_processor=processor_for("reasoning"))
    service = Service(engine, Metrics(None), Tenants(unnamed_keys(["secret"])))
    with TestClient(build_app(service, "tiny", False)) as connected:
        yield connected


@pytest.mark.parametrize("path", ["/v1/models", "/v1/models/tiny"])
def test_anthropics_client_may_ask_for_models_with_its_own_header(client, path):
    for key, status in (("secret", 200), ("wrong", 401)):
        sent = anthropic.Anthropic(api_key=key).default_headers
        headers = {name: value for name, value in sent.items() if isinstance(value, str)}
        assert client.get(path, headers=headers).status_code == status
    assert client.get(path, headers=BEARER | {"x-api-key": "a gateway's"}).status_code == 200


def test_counting_a_response_names_its_fields_as_generating_one_does(client):
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    body = {"input": [{"role": "user", "content": [image]}]}
    counted, generated = (
        client.post(path, json=body, headers=BEARER).json()["error"]
        for path in ("/v1/responses/input_tokens", "/v1/responses")
    )
    assert counted == generated and counted["param"] == "input"
