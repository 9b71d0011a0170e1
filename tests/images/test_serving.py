"""Images in each API, through its real client."""

import base64
import json
import resource

import anthropic
import httpx
import openai
import psutil
import pytest
from playwright.sync_api import expect

from tests.browser import chromium, needs_chromium
from tests.images import pictures
from tests.images.pictures import claiming_size, data_url, noise, saved
from tests.processes import serving

pytestmark = pytest.mark.slow
QUESTION = "What is this?"
PHOTO = saved(noise())
SHORT = {"model": "m", "temperature": 0, "max_tokens": 5}


@pytest.fixture(scope="module")
def server(idefics3):
    with serving(idefics3) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


def ask(client, data):
    parts = [{"type": "image_url", "image_url": {"url": data_url(data), "detail": "auto"}}]
    parts.append({"type": "text", "text": QUESTION})
    return client.chat.completions.create(messages=[{"role": "user", "content": parts}], **SHORT)


def anthropic_image(data):
    encoded = base64.b64encode(data).decode()
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": encoded},
    }


def test_each_api_gives_the_answer_of_transformers(client, claude, idefics3):
    import transformers

    prompt, tokens, _ = pictures.oracle_answer(idefics3, pictures.asking(noise()), 5)
    expected = transformers.AutoTokenizer.from_pretrained(idefics3).decode(tokens), len(prompt)
    chat = ask(client, PHOTO)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == expected

    parts = [{"type": "input_image", "image_url": data_url(PHOTO), "detail": "auto"}]
    parts.append({"type": "input_text", "text": QUESTION})
    response = client.responses.create(
        model="m", input=[{"role": "user", "content": parts}], temperature=0, max_output_tokens=5
    )
    assert (response.output_text, response.usage.input_tokens) == expected

    turns = [{"role": "user", "content": [anthropic_image(PHOTO), parts[1] | {"type": "text"}]}]
    message = claude.messages.create(
        model="m", max_tokens=5, messages=turns, extra_body={"temperature": 0}
    )
    counted = claude.messages.count_tokens(model="m", messages=turns)
    assert (message.content[0].text, counted.input_tokens) == expected


def result_by_messages(data):
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [anthropic_image(data)]}
    turns = [("user", "Look."), ("assistant", [call]), ("user", [result])]
    messages = [{"role": role, "content": content} for role, content in turns]
    return "messages", {"messages": messages, "max_tokens": 5}


def result_by_chat(data):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    image = {"type": "image_url", "image_url": {"url": data_url(data)}}
    messages = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [image]},
    ]
    return "chat/completions", {"messages": messages, "max_tokens": 5}


def result_by_responses(data):
    image = {"type": "input_image", "image_url": data_url(data)}
    items = [
        {"role": "user", "content": "Look."},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [image]},
    ]
    return "responses", {"input": items, "max_output_tokens": 5}


@pytest.mark.parametrize(
    ("request_for", "seed"),
    [(result_by_messages, 11), (result_by_chat, 111), (result_by_responses, 112)],
)
def test_an_image_in_a_tools_result_is_read_and_a_bad_one_ends_no_conversation(
    server, client, request_for, seed
):
    def tiles_encoded_for(data):
        before = server.metric("jetllama_tiles_encoded_total")
        route, body = request_for(data)
        client.post(route, body=body, cast_to=object)
        return server.metric("jetllama_tiles_encoded_total") - before

    assert tiles_encoded_for(saved(noise(seed=seed))) == 5
    assert tiles_encoded_for(PHOTO[:100]) == 0


def test_a_phones_photo_passes(client):
    photo = saved(noise(8064, 6048), "JPEG", quality=100, subsampling=0)
    assert len(photo) > 8_000_000 and ask(client, photo).usage.completion_tokens == 5


def test_bad_files_get_a_400_under_a_cap_on_memory(server, client):
    (frontend,) = (
        each
        for each in psutil.Process(server.process.pid).children()
        if "frontend" in " ".join(each.cmdline())
    )
    usual = frontend.rlimit(resource.RLIMIT_DATA)
    frontend.rlimit(resource.RLIMIT_DATA, (frontend.memory_info().data + (200 << 20), usual[1]))
    try:
        for data, cause in (
            (PHOTO[:-500], "cut short"),
            (b"Dear reader", "one of these kinds"),
            (claiming_size(40_000, 25_000), "too many pixels"),
        ):
            with pytest.raises(openai.BadRequestError, match=f"image 1 of .*{cause}"):
                ask(client, data)
        assert ask(client, PHOTO).usage.completion_tokens == 5
    finally:
        frontend.rlimit(resource.RLIMIT_DATA, usual)


def test_the_larger_limit_on_bodies_is_for_images_alone(server):
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "junk": [[]] * (3 << 20)})
    assert httpx.post(f"{server.url}/v1/chat/completions", content=body).status_code == 413


@needs_chromium
def test_the_playground_sends_an_attached_image(server, tmp_path):
    (tmp_path / "photo.png").write_bytes(saved(noise(seed=12)))
    before = server.metric("jetllama_tiles_encoded_total")
    with chromium() as browser:
        page = browser.new_page()
        page.goto(server.url)
        with page.expect_file_chooser() as choosing:
            page.get_by_role("button", name="Attach").click()
        choosing.value.set_files(tmp_path / "photo.png")
        expect(page.get_by_alt_text("Remove photo.png")).to_be_visible()
        page.locator("#message").fill(QUESTION)
        page.keyboard.press("Enter")
        expect(page.locator(".figures")).to_contain_text("prompt tokens cached")
        expect(page.locator(".user img")).to_be_visible()
    assert server.metric("jetllama_tiles_encoded_total") == before + 5


def test_the_list_of_models_says_that_it_reads_images(client):
    assert client.models.list().data[0].input_modalities == ["text", "image"]
