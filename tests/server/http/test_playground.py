"""The playground, in a real browser. The model is a toy, so its replies are scripted by a regex."""

import hashlib
import json
import os
import re
import subprocess
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect

from tests import checkpoints as ck
from tests.browser import chromium, needs_chromium
from tests.chat.toolbox import tool
from tests.processes import ROOT, eventually, free_port, serving

pytestmark = [pytest.mark.slow, needs_chromium]
SIZES = {"desktop": {"width": 1200, "height": 800}, "phone": {"width": 360, "height": 700}}
CODE = "print('a very long line of code, which is much wider than the screen of any phone')\n"
MARKDOWN = f"Do **this**:\n\n1. one\n2. two\n\n```python\n{CODE}```\n\nSee [the manual](https://a.example/)."
HOSTILE = (
    "<script>document.title='run'</script>\n\n<img src=x onerror=\"document.title='run'\">\n\n"
    "[one](javascript:document.title='run') [two](JaVa&#x09;script:alert(1)) [three](data:text/html,x) "
    "![four](https://a.example/x.png) ![five](/health) <style>*{display:none}</style>"
)
LONG = {"max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny, adapters):
    flags = [
        "--served_model_name=<b>toy</b>",
        "--max_cache_length=8192",
        f"--lora=sql={adapters['all']}",
    ]
    with serving(tiny, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def locked(tiny, tmp_path_factory):
    """It has a key, a short context, and a model that reasons."""
    template = ck.TEMPLATE + "<think>{# </think> #}"
    folder = tmp_path_factory.mktemp("reasoner")
    ck.edited_copy(tiny, folder, "tokenizer_config.json", chat_template=template)
    with serving(folder, "--api_key=sesame", "--served_model_name=reasoner") as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@contextmanager
def opened(browser, url, size):
    """The page must raise nothing, ask nothing of another host, and never be wider than the screen."""
    context = browser.new_context(
        viewport=SIZES[size], permissions=["clipboard-read", "clipboard-write"]
    )
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda each: each.url.startswith(url) or faults.append(each.url))
    page.bodies, page.extra = [], {}

    def script(route):
        page.bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(page.bodies[-1] | page.extra))

    page.route("**/chat/completions", script)
    page.goto(url)
    try:
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") == SIZES[size]["width"]
        assert not faults
    finally:
        context.close()


@pytest.fixture(params=SIZES)
def page(browser, server, request):
    with opened(browser, server.url, request.param) as page:
        expect(page.locator("#model")).to_have_text("<b>toy</b>")
        yield page


@pytest.fixture(params=SIZES)
def locked_page(browser, locked, request):
    with opened(browser, locked.url, request.param) as page:
        expect(page.locator("#key")).to_be_focused()
        yield page


def type_key(page, key):
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def saying(text):
    return {"regex": re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)}


def send(page, text, **extra):
    """`extra` is added to this request and later ones, on their way to the server."""
    page.extra = extra
    page.locator("#message").fill(text)
    page.keyboard.press("Enter")


def ask(page, text, answer="OK"):
    send(page, text, **saying(answer))
    finish(page)


def finish(page):
    expect(page.locator("#stop")).to_be_disabled()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def sent(page):
    return [each["content"] for each in page.bodies[-1]["messages"]]


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def test_images_are_attached_in_the_order_that_they_were_chosen(page):
    sizes = {"large": 4 << 20, "small": 1}
    page.locator("#images").set_input_files(
        [{"name": name, "mimeType": "image/png", "buffer": bytes(n)} for name, n in sizes.items()]
    )
    images = page.locator("#attachments img")
    expect(images).to_have_count(2)
    assert [each.get_attribute("alt") for each in images.all()] == ["Remove large", "Remove small"]


def test_markdown_is_rendered_and_tab_reaches_the_copy_buttons(page):
    ask(page, "<i>How?</i>", MARKDOWN)
    expect(page.locator(".user .text")).to_have_text("<i>How?</i>")
    expect(page.locator(".assistant li")).to_have_text(["one", "two"])
    expect(page.locator(".figures")).to_have_text(
        re.compile(r"first token \d+ ms.*prompt tokens cached")
    )
    button(page, "Edit").focus()
    copied = {}
    for _ in range(5):
        page.keyboard.press("Tab")
        if (name := page.evaluate("document.activeElement.textContent")).startswith("Copy"):
            page.keyboard.press("Enter")
            expect(page.locator(":focus")).to_have_text("Copied")
            copied[name] = clipboard(page)
    assert copied == {"Copy code": CODE, "Copy": MARKDOWN}


def test_a_hostile_answer_stays_inert(page):
    ask(page, "Hi", HOSTILE)
    answer = page.locator(".assistant .text")
    expect(answer).to_contain_text("<script>document.title='run'</script>")
    assert not answer.locator("script, img, style, [onerror]").count()
    assert answer.locator("[href]").evaluate_all("links => links.map(each => each.href)") == [
        "https://a.example/x.png"
    ]
    answer.get_by_text("one", exact=True).click()
    assert page.title() == "jetllama playground"


def test_a_wrong_key_is_selected_another_script_is_named_and_reasoning_folds(locked_page):
    page = locked_page
    for key, shown in (
        ("wrong", "That key was refused"),
        ("пароль", "only ASCII"),
        ("sesame", "reasoner"),
    ):
        type_key(page, key)
        expect(page.get_by_text(shown)).to_be_visible()
    expect(page.locator("#message")).to_be_focused()
    send(page, "Think", max_tokens=30, ignore_eos=True)
    expect(page.locator(".figures")).to_contain_text("cut")
    expect(page.locator(".reasoning")).to_be_hidden()
    page.get_by_text("Reasoning").press("Enter")
    expect(page.locator(".reasoning")).to_be_visible()
    curl = page.locator("#curl").text_content()
    assert "$JETLLAMA_API_KEY" in curl and "sesame" not in curl


def test_a_conversation_that_outgrows_the_context_can_go_on(locked_page):
    page = locked_page
    type_key(page, "sesame")
    expect(page.locator("#message")).to_be_focused()
    for letter in "xyz":
        send(page, letter * 90, max_tokens=3, ignore_eos=True)
        finish(page)
    expect(page.get_by_role("alert")).to_have_text(
        "The conversation has outgrown the model's context."
    )
    button(page, "Leave out the oldest turns").click()
    expect(page.locator(".figures").last).to_contain_text("first token")
    assert sent(page)[::2] == ["y" * 90, "z" * 90]
    send(page, "q" * 90, max_tokens=3, ignore_eos=True)
    finish(page)
    expect(page.get_by_text("left out, to make room")).to_have_count(2)
    assert sent(page)[::2] == ["z" * 90, "q" * 90]


def test_a_server_that_stops_and_comes_back_with_another_model(browser, tiny):
    port = f"--http_port={free_port()}"
    url = f"http://127.0.0.1:{port.partition('=')[2]}"
    with (
        serving(tiny, port, "--served_model_name=first") as first,
        opened(browser, url, "desktop") as desktop,
        opened(browser, url, "phone") as phone,
    ):
        for page in (desktop, phone):
            expect(page.locator("figure").nth(1)).to_contain_text("0 waiting")
        first.process.terminate()
        first.process.wait()
        for page in (desktop, phone):
            expect(page.get_by_role("status")).to_have_text("The server is not answering.")
            expect(page.locator(".now")).to_have_text(["no data"] * 3)
            ask(page, "Hi")
            expect(page.get_by_role("alert")).to_have_text("The server is not answering.")
        with serving(tiny, port, "--served_model_name=second"):
            for page in (desktop, phone):
                expect(page.locator("#model")).to_have_text("second")
                expect(page.get_by_role("status")).to_be_hidden()
                expect(page.locator("path").nth(1)).to_have_attribute("d", re.compile("M.*M"))
                button(page, "Retry").click()
                expect(page.locator(".assistant .text")).to_have_text("OK")


def test_a_queued_message_says_so_a_double_click_sends_once_and_focus_stays(page, server):
    body = {"prompt": "Go", "n": 64, "stream": True, **LONG, "max_tokens": 4000}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body):
        page.extra = saying("OK")
        page.locator("#message").fill("Hi")
        button(page, "Send").dblclick()
        expect(page.locator(".figures")).to_have_text("waiting for the server…")
        expect(page.locator("figure").first).to_contain_text(re.compile(r"[1-9]\d* tokens/s"))
        page.get_by_label("System prompt").press_sequentially("Be ")
    expect(page.locator(".assistant .text")).to_have_text("OK")
    finish(page)
    page.keyboard.type("brief.")
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    assert len(page.bodies) == 1


def test_a_reload_keeps_the_chats_and_settings_and_the_view_follows_a_send(page, server):
    page.get_by_label("Temperature").fill("0.3")
    page.get_by_label("Adapter").select_option("sql")
    ask(page, "An earlier chat")
    button(page, "New chat").click()
    ask(page, "Lines", "line\n" * 60)
    page.wait_for_timeout(200)  # For the browser to have stored it.
    page.reload()
    expect(page.locator(".user .text")).to_have_text("Lines")
    expect(page.get_by_label("Adapter")).to_have_value("sql")
    page.locator("#exchanges").evaluate("list => list.scrollTop = 0")
    cancelled = server.log.count("outcome=cancelled")
    send(page, "More", regex="(ab){3000}", max_tokens=7000, n=8)
    expect(page.locator(".assistant").last).to_be_in_viewport()
    expect(page.locator(".assistant .text").last).to_contain_text("a")
    page.keyboard.press("Escape")
    expect(page.locator(".figures").last).to_contain_text("stopped")
    eventually(lambda: server.log.count("outcome=cancelled") > cancelled)
    assert (page.bodies[-1]["temperature"], page.bodies[-1]["model"], len(sent(page))) == (
        0.3,
        "sql",
        3,
    )
    page.locator("#chats").select_option(label="An earlier chat")
    expect(page.locator(".user .text")).to_have_text("An earlier chat")
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    expect(page.locator("#chats option")).to_have_text(["A new chat", "Lines"])


def test_settings_are_checked_and_a_failed_message_is_shown_once(page):
    for wrong in ("0", "-1"):
        page.get_by_label("Max tokens").fill(wrong)
        send(page, "Hi")
        expect(page.get_by_label("Max tokens")).to_be_focused()
    assert not page.bodies
    page.get_by_label("Max tokens").fill("9")
    page.get_by_label("Temperature").fill("0,2")
    for _ in range(2):
        send(page, "Hi", top_p=7)
        finish(page)
        button(page, "Retry").click()
        finish(page)
    expect(page.get_by_role("alert")).to_contain_text("`top_p`")
    expect(page.locator(".mark")).to_have_text(["not answered"])
    assert (page.bodies[-1]["temperature"], sent(page)) == (0.2, ["Hi"])


def test_editing_an_earlier_message_keeps_the_old_chat_and_curl_repeats_the_request(page):
    typed = "it's $(echo run) `echo run`\nJSON\nend"
    ask(page, "First")
    ask(page, "Second")
    button(page, "Edit").first.click()
    page.get_by_label("Your message").first.fill(typed)
    page.keyboard.press("Enter")
    finish(page)
    expect(page.locator("#message")).to_be_focused()
    expect(page.locator("#chats option")).to_have_count(2)
    assert sent(page) == [typed]
    page.get_by_text("The last request").click()
    button(page, "Copy the command").click()
    command = clipboard(page)
    echoed = subprocess.check_output(["bash", "-c", f"curl() {{ cat; }}\n{command}"])
    assert json.loads(echoed) == page.bodies[-1]
    streamed = subprocess.check_output(["bash", "-c", command], env={"PATH": os.environ["PATH"]})
    assert streamed.endswith(b"data: [DONE]\n\n")


def test_a_tool_call_is_shown_and_takes_its_result(page):
    page.get_by_text("Tools", exact=True).click()
    page.get_by_label("A JSON list").fill(
        json.dumps([tool("look", "Looks.", side={"enum": ["left"]})])
    )
    send(page, "Look", tool_choice="required", parallel_tool_calls=False)
    expect(page.locator(".call")).to_contain_text(re.compile(r'look.*"side": ?"left"'))
    finish(page)
    page.extra = {"max_tokens": 2}
    page.get_by_label("Its result").fill("A cat.")
    page.keyboard.press("Enter")
    expect(page.locator(".figures").nth(1)).to_contain_text("first token")
    _, call, result = page.bodies[-1]["messages"]
    assert result == {
        "role": "tool",
        "tool_call_id": call["tool_calls"][0]["id"],
        "content": "A cat.",
    }


def test_the_libraries_are_the_pinned_ones_and_no_other_file_is_served(server):
    pins = (ROOT / "jetllama/server/http/playground/vendor/README.md").read_text()
    rows = re.findall(r"\| (\S+\.js) \|.*\| (\w{64}) \|", pins)
    assert len(rows) == 2
    for name, digest in rows:
        assert (
            hashlib.sha256(httpx.get(f"{server.url}/playground/vendor/{name}").content).hexdigest()
            == digest
        )
    for path in ("__init__.py", "%2e%2e/routes.py"):
        assert httpx.get(f"{server.url}/playground/{path}").status_code == 404
