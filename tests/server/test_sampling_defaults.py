"""Whose sampling options apply: the request's, then the flags', then the checkpoint's."""

import json

import pytest
from fastapi.testclient import TestClient

from jetllama.batch.run import run_batch
from jetllama.cli import chat
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.server.http.routes import build_app
from jetllama.server.metrics import Metrics
from jetllama.server.service import Service
from jetllama.server.settings import Settings
from tests import checkpoints as ck
from tests.cli.test_arguments import parse
from tests.converting import convert
from tests.processes import SMALL

SUGGESTED = {"temperature": 0.6, "top_k": 1, "top_p": 0.9, "repetition_penalty": 5.0}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    target = tmp_path_factory.mktemp("suggesting")
    return ck.edited_copy(
        tiny, target, "generation_config.json", do_sample=True, min_p=7, **SUGGESTED
    )


def defaults(folder, *flags):
    """For HTTP, and the temperature and top_k for gRPC."""
    engine, server, sampling = parse(str(folder), *flags)
    settings = Settings(engine, server, server.tenants(), sampling.given())
    tokenizer = ModelLoader.open(engine).tokenizer()
    for_grpc = settings.grpc_params(tokenizer)
    return settings.http_defaults(tokenizer), (for_grpc.temperature, for_grpc.top_k)


def test_flags_win_and_grpc_stays_greedy_unless_it_is_asked(folder, tmp_path):
    assert defaults(folder) == defaults(convert(folder, tmp_path)) == (SUGGESTED, (0, 0))
    assert defaults(folder, "--generation_config=false") == ({}, (0, 0))
    assert defaults(folder, "--generation_config", "--top_k=0", "--top_p=1") == (
        SUGGESTED | {"top_k": 0, "top_p": 1},
        (0.6, 0),
    )


def test_each_way_to_chat_samples_as_the_checkpoint_suggests(folder, tmp_path, capsys):
    body = {"messages": HI, "max_tokens": 16}
    with ck.small_llm(folder) as llm:
        expected = llm.chat(HI, ck.SamplingParams(**SUGGESTED))[0].text
        assert expected != llm.chat(HI, ck.SamplingParams(temperature=0))[0].text
        assert llm.chat(HI)[0].text == "".join(delta.text for delta in llm.stream(HI)) == expected
        app = build_app(
            Service(llm.client, Metrics(None)), "m", False, defaults=defaults(folder)[0]
        )
        with TestClient(app, "http://localhost") as client:
            reply = client.post("/v1/chat/completions", json=body).json()
            assert reply["choices"][0]["message"]["content"] == expected
            assert client.post("/v1/chat/completions", json=body | {"num_beams": 2}).is_success

    chat.run(
        *parse(
            str(folder),
            *SMALL,
            "--tensor_parallel=1",
            "--prompt=Hi",
            "--max_tokens=16",
            command=chat,
        )
    )
    assert capsys.readouterr().out == expected + "\n"

    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    run_batch(ck.small_config(folder), source, target)
    assert json.loads(target.read_text())["response"]["body"]["choices"] == reply["choices"]
