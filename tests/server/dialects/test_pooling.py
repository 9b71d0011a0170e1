"""Embeddings and reranking of trained models, on default flags, through real clients."""

import json

import httpx
import numpy as np
import openai
import pytest
import torch
import transformers

from tests import checkpoints as ck
from tests.processes import jetllama, launched

pytestmark = pytest.mark.slow
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is known for its museums.",
    "Berlin has 3.5 million inhabitants.",
    "",
    "Cats purr. " * 40,
]


def serve(model):
    folder = ck.download(model)
    with launched("-m", "jetllama", "serve", folder, "--port=0", "--http_port=0") as server:
        yield server.wait().url


@pytest.fixture(scope="module")
def client():
    for url in serve(EMBEDDER):
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def reranker():
    yield from serve(RERANKER)


def oracle(model_class, model, *texts):
    folder = ck.download(model)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        *([each] for each in texts), return_tensors="pt"
    )
    with torch.no_grad():
        return model_class.from_pretrained(folder)(**inputs)[0][0].numpy(), inputs.input_ids[
            0
        ].tolist()


def test_the_openai_client_gets_embeddings_of_text_and_of_ids(client):
    states, ids = zip(*(oracle(transformers.AutoModel, EMBEDDER, text) for text in TEXTS))
    expected = [each.mean(0) / np.linalg.norm(each.mean(0)) for each in states]
    for options in ({"input": TEXTS}, {"input": ids, "encoding_format": "float"}):
        reply = client.embeddings.create(model="any", **options)
        assert np.abs(np.array([each.embedding for each in reply.data]) - expected).max() < 1e-4
        assert reply.usage.prompt_tokens == sum(map(len, ids))


def test_tokenize_gives_the_ids_that_are_embedded(client):
    reply = httpx.post(str(client.base_url.join("/tokenize")), json={"prompt": QUERY}).json()
    assert reply["tokens"] == oracle(transformers.AutoModel, EMBEDDER, QUERY)[1]


def test_a_call_may_have_as_many_texts_as_openai_allows(client):
    reply = client.embeddings.create(model="any", input=["a"] * 2048, dimensions=8)
    assert [(each.index, len(each.embedding)) for each in reply.data] == [
        (n, 8) for n in range(2048)
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input": [[9906, 1917]]}, "another tokenizer's"),
        ({"input": "word " * 300}, "truncate"),
        ({"input": []}, "send 1 to 2048"),
        ({"input": "a" * (2 << 20), "extra_body": {"truncate": True}}, "over the limit"),
    ],
    ids=["ids", "long", "none", "huge"],
)
def test_what_cannot_be_embedded_is_refused(client, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.embeddings.create(model="any", **options)


def test_another_route_says_what_the_model_does(client):
    with pytest.raises(openai.BadRequestError, match="use /v1/embeddings"):
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}])


def test_reranking_gives_the_scores_of_transformers_best_first(reranker):
    model_class = transformers.AutoModelForSequenceClassification
    expected = [oracle(model_class, RERANKER, QUERY, text)[0][0] for text in TEXTS]
    body = {"query": QUERY, "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 3}
    results = httpx.post(f"{reranker}/v1/rerank", json=body).raise_for_status().json()["results"]
    assert [each["index"] for each in results] == np.argsort(expected)[:0:-1].tolist()
    assert results[0]["document"] == {"text": TEXTS[1]}
    for each in results:
        assert each["relevance_score"] == pytest.approx(expected[each["index"]], abs=1e-3)


def test_a_batch_file_may_ask_for_embeddings(client, tmp_path):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": QUERY}}
    (tmp_path / "in").write_text(json.dumps(line) + "\n")
    done = jetllama(
        "batch", ck.download(EMBEDDER), f"--input={tmp_path}/in", f"--output={tmp_path}/out"
    )
    assert done.returncode == 0, done.stderr
    (found,) = json.loads((tmp_path / "out").read_text())["response"]["body"]["data"]
    (served,) = client.embeddings.create(model="any", input=QUERY).data
    assert found["embedding"] == served.embedding
