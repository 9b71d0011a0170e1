"""The playground, in a real browser. The model is a toy, so its replies are scripted by a regex."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests import checkpoints as ck
from tests.browser import chromium, needs_chromium
from tests.processes import eventually, serving

pytestmark = [pytest.mark.slow, needs_chromium]
HOSTILE = "<script>document.title='run'</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    template = ck.TEMPLATE + "<think>{# </think> #}"
    folder = tmp_path_factory.mktemp("reasoner")
    ck.edited_copy(tiny, folder, "tokenizer_config.json", chat_template=template)
    flags = ["--api_key=sesame", "--served_model_name=<b>toy</b>", "--max_cache_length=8192"]
    with serving(folder, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, server):
    """On a phone's width, with the key typed in by keyboard."""
    page = browser.new_page(viewport={"width": 360, "height": 700})
    faults = []
    page.on("pageerror", faults.append)
    page.on("request", lambda each: each.url.startswith(server.url) or faults.append(each.url))
    page.goto(server.url)
    for key, shown in (("wrong", "That key was refused"), ("sesame", "<b>toy</b>")):
        expect(page.locator("#key")).to_be_focused()
        page.keyboard.press("Control+A")
        page.keyboard.type(key)
        page.keyboard.press("Enter")
        expect(page.get_by_text(shown)).to_be_visible()
    yield page
    page.close()
    assert not faults


def send(page, text, **extra):
    """Types a message. `extra` is added to its request on the way to the server."""
    bodies = []

    def add(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[0] | extra))

    page.route("**/chat/completions", add, times=1)
    expect(page.locator("#message")).to_be_focused()
    page.keyboard.type(text)
    page.keyboard.press("Enter")
    return bodies


def test_a_reply_with_a_script_is_shown_as_text_and_reasoning_is_folded(page):
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.locator("#message").focus()
    bodies = send(
        page, "<i>Hi</i>", continue_final_message=True, regex=re.sub(r"[().]", r"\\\g<0>", HOSTILE)
    )
    expect(page.locator(".figures")).to_have_text(
        re.compile(r"first token \d+ ms.*\d+ prompt tokens cached")
    )
    expect(page.locator(".assistant .text")).to_have_text(HOSTILE)
    expect(page.locator(".user")).to_have_text("<i>Hi</i>")
    assert (
        page.title() == "jetllama playground"
        and not page.locator("#turns :is(script, img, i)").count()
    )
    assert (bodies[0]["messages"][0]["content"], bodies[0]["temperature"]) == ("Be brief.", 0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    bodies = send(page, "More", max_tokens=30, ignore_eos=True)
    expect(page.locator(".figures").last).to_contain_text("cut at the limit")
    assert bodies[0]["messages"][2] == {"role": "assistant", "content": HOSTILE}
    expect(page.locator(".reasoning").last).to_be_hidden()
    page.get_by_text("Reasoning").last.press("Enter")
    expect(page.locator(".reasoning").last).to_be_visible()


def test_escape_stops_an_answer_and_the_plots_follow_the_server(page, server):
    send(page, "Go on", max_tokens=8000, ignore_eos=True)
    expect(page.locator("figure").first).to_contain_text(re.compile(r"[1-9]\d* tokens/s"))
    page.keyboard.press("Escape")
    expect(page.locator(".figures")).to_contain_text("stopped")
    eventually(lambda: "outcome=cancelled" in server.log)


def test_a_refusal_is_shown_and_the_message_is_kept(page):
    send(page, "Hi", top_p=7)
    expect(page.get_by_role("alert")).to_contain_text("`top_p`")
    expect(page.locator("#message")).to_have_value("Hi")
