"""What the dialects make of bodies that clients' own types allow, with no model."""

import json

import pytest

from jetllama.chat.content import IMAGE_MARK
from jetllama.errors import UnsupportedError
from jetllama.server.dialects.dialect import ServedModel
from jetllama.server.dialects.registry import HTTP_DIALECTS
from jetllama.tokenization.tokenizer import ByteTokenizer

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
TEXT = {"type": "text", "text": "Cats purr."}


def prompts_of(path, **body):
    _, query = HTTP_DIALECTS[path].read(json.dumps(body), ServedModel("m", ByteTokenizer(256)))
    return query.prompts


def said_by(*blocks):
    """The content of an Anthropic user's turn, with `<image>` for each image."""
    turn = {"role": "user", "content": blocks}
    ((message,),) = prompts_of("/v1/messages", max_tokens=1, messages=[turn])
    return IMAGE_MARK.sub("<image>", message["content"])


def document(source, **fields):
    return {"type": "document", "source": source, **fields}


def result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "a", "content": content, **fields}


def test_a_documents_title_and_context_are_shown_before_it():
    source = {"type": "text", "media_type": "text/plain", "data": "Cats purr."}
    assert said_by(document(source, title=None)) == "Cats purr."
    assert said_by(document(source, title="Pets", context="Old")) == "Pets\nOld\nCats purr."


@pytest.mark.parametrize(
    ("content", "shown"), [("Cats purr.", "Cats purr."), ([TEXT, IMAGE], "Cats purr.<image>")]
)
def test_a_document_may_have_blocks_of_its_own(content, shown):
    block = document({"type": "content", "content": content})
    assert said_by(block) == said_by(result([block])) == shown


@pytest.mark.parametrize("failure", [{"is_error": True}, {"status": "failed"}])
def test_a_failed_call_is_shown_as_one(failure):
    assert said_by(result("No file.", **failure)) == "Error: No file."
    assert said_by(result([document({"type": "content", "content": []})], **failure)) == "Error: "


def test_a_file_that_cannot_be_read_is_refused_with_what_to_send():
    pdf = document({"type": "base64", "media_type": "application/pdf", "data": "AAAA"})
    with pytest.raises(UnsupportedError, match="send its text"):
        said_by(pdf)
    assert "left out" in said_by(result([pdf]))
    with pytest.raises(UnsupportedError, match="by its file id"):
        said_by({"type": "image", "source": {"type": "file", "file_id": "file_1"}})
    part = {"type": "input_image", "file_id": "file_1", "detail": "auto"}
    with pytest.raises(UnsupportedError, match="`input` has an image by its file id"):
        prompts_of("/v1/responses", input=[{"role": "user", "content": [part]}])


def test_max_tokens_per_doc_cuts_documents_and_not_the_query():
    body = {"query": "Who purrs?", "documents": ["Cats purr.", "Ox"]}
    cut = prompts_of("/v2/rerank", **body, max_tokens_per_doc=4)
    assert [each[:3] for each in cut] == [("Who purrs?", "Cats", True), ("Who purrs?", "Ox", True)]
    assert prompts_of("/v2/rerank", **body)[0][:3] == ("Who purrs?", "Cats purr.", False)
