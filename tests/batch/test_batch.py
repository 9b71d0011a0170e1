"""`jetllama batch`."""

import fcntl
import gzip
import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from jetllama import ConfigError
from jetllama.batch.run import run_batch
from jetllama.engine.runner import Runner
from tests import checkpoints as ck
from tests.processes import SMALL, eventually, jetllama, launched

MESSAGES = [{"role": "user", "content": "Why, é?"}]


def line(custom_id, url="/v1/completions", **body):
    body = {"model": "m", "max_tokens": 5, "temperature": 0, **body}
    entry = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(entry, ensure_ascii=False)


def replies(path):
    """In the order of the input's lines."""
    found = map(json.loads, path.read_bytes().splitlines())
    return sorted(found, key=lambda reply: int(reply["id"].split("_")[2]))


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def test_each_line_gets_its_answer_or_its_own_error(tiny, files):
    source, target = files
    lines = [
        line("text", prompt="Why?"),
        line("chat", "/v1/chat/completions", messages=MESSAGES),
        line("guided", prompt="Why?", regex="yes"),
        "",
        line("bad option", prompt="Why?", top_p=7),
        line("streamed", prompt="Why?", stream=True),
        line("text", prompt="Again?"),
        line("elsewhere", "/v1/moderations", input="x"),
        line("long", prompt="x" * (65 << 20)),
        '{"custom_id": "cut", "url',
        "[" * 100_000,
    ]
    not_utf8 = line("latin", prompt="é").encode("latin-1")
    source.write_bytes(
        b"\n".join([*map(str.encode, lines), not_utf8, lines[0].replace("text", "last").encode()])
    )
    assert run_batch(ck.small_config(tiny), source, target) == (12, 8, 0)

    text, chat, guided, bad_option, streamed, *not_requests, last = replies(target)
    llm = ck.small_llm(tiny)
    params = ck.SamplingParams(max_tokens=5, temperature=0)
    for reply in (text, last):
        (choice,) = Completion.model_validate(reply["response"]["body"]).choices
        assert choice.text == llm.generate("Why?", params)[0].text
    (choice,) = ChatCompletion.model_validate(chat["response"]["body"]).choices
    assert choice.message.content == llm.chat(MESSAGES, params)[0].text
    assert guided["response"]["body"]["choices"][0]["text"] == "yes"
    for reply, field in ((bad_option, "top_p"), (streamed, "stream")):
        response = reply["response"]
        assert (response["status_code"], response["body"]["error"]["param"]) == (400, field)
    causes = ["7: `custom_id` repeats", "8: `url`", "9: the line is over", "10: ", "11: ", "12: "]
    for reply, cause in zip(not_requests, causes, strict=True):
        assert reply["response"] is None and reply["error"]["message"].startswith(f"line {cause}")
    assert not_requests[1]["custom_id"] == "elsewhere"


def test_a_run_carries_on_from_any_cut_and_however_the_input_is_saved(tiny, files, monkeypatch):
    source, target = files
    text = "".join(line(f"é{number}", prompt=[5, number]) + "\n" for number in range(4))
    source.write_text(text)
    run_batch(ck.small_config(tiny), source, target)
    whole, expected = target.read_bytes(), replies(target)
    one = whole.index(b"\n") + 1
    for cut, kept, encoding in (
        (5, 0, "utf-8-sig"),
        (one, 1, "utf-16"),
        (len(whole) - 1, 3, "utf-8"),
    ):
        source.write_text(text, encoding, newline="\r\n")
        target.write_bytes(whole[:cut])
        assert run_batch(ck.small_config(tiny), source, target) == (4, 0, kept)
        for reply, before in zip(replies(target), expected, strict=True):
            assert reply["custom_id"] == before["custom_id"]
            assert reply["response"]["body"]["choices"] == before["response"]["body"]["choices"]

    finished = target.read_bytes()
    monkeypatch.delattr("jetllama.batch.run.start_engine")  # No model is loaded.
    assert run_batch(ck.small_config(tiny), source, target) == (4, 0, 4)
    source.write_text(text.replace("é1", "other"))
    with pytest.raises(ConfigError, match="the input has changed"):
        run_batch(ck.small_config(tiny), source, target)
    assert target.read_bytes() == finished


@pytest.mark.parametrize(
    "data",
    [b"", b"prompt,n\nWhy?,1\n", f"[{line('a')}]".encode(), gzip.compress(b"{}", mtime=0)],
    ids=["empty", "CSV", "an array", "gzip"],
)
def test_a_file_with_no_request_is_refused_before_the_model_loads(files, data):
    files[0].write_bytes(data)
    with pytest.raises(ConfigError, match="has no request"):
        run_batch(ck.small_config("no model is loaded"), *files)


def test_no_other_file_is_written_over(files):
    source, target = files
    source.write_text(line("a", prompt="Why?"))
    target.write_text("my notes")
    for other in (source, target):
        with pytest.raises(ConfigError, match="choose another --output"):
            run_batch(ck.small_config("no model is loaded"), source, other)
    with target.open() as held, pytest.raises(ConfigError, match="another `jetllama batch`"):
        fcntl.flock(held, fcntl.LOCK_EX)
        run_batch(ck.small_config("no model is loaded"), source, target)
    assert (source.read_text(), target.read_text()) == (line("a", prompt="Why?"), "my notes")


@pytest.mark.slow
def test_killed_twice_it_answers_each_line_once(tiny, files):
    source, target = files
    names = [f"n{number}" for number in range(1500)]
    source.write_text("\n".join(line(name, prompt=name) for name in names))
    arguments = ["batch", tiny, f"--input={source}", f"--output={target}", *SMALL]
    for enough in (100, 400):
        with launched("-m", "jetllama", *arguments):
            eventually(
                lambda n=enough: target.exists() and target.read_bytes().count(b"\n") > n, 200
            )
    done = jetllama(*arguments)
    assert "1500 replies" in done.stdout and "earlier run" in done.stdout, done.stderr
    assert [reply["custom_id"] for reply in replies(target)] == names


def test_lines_of_a_failed_step_are_tried_again(tiny, files, monkeypatch):
    run = Runner.run

    def fail_once(*_):
        monkeypatch.setattr(Runner, "run", run)
        raise RuntimeError("device lost")

    monkeypatch.setattr(Runner, "run", fail_once)
    files[0].write_text("\n".join(line(name, prompt=name) for name in "abc"))
    assert run_batch(ck.small_config(tiny), *files) == (3, 0, 0)


def test_a_run_is_taken_up_only_by_the_model_that_began_it(tiny, files, tmp_path):
    source, target = files
    source.write_text(line("a", prompt="Why?") + "\n")
    run_batch(ck.small_config(tiny), source, target)
    first = target.read_bytes()
    source.write_text(source.read_text() + line("b", prompt="How?"))
    other = ck.write_tiny(tmp_path / "other", initializer_range=0.2)
    for config in (ck.small_config(other), ck.small_config(tiny, quantize_weights=True)):
        with pytest.raises(ConfigError, match="another model"):
            run_batch(config, source, target)
    assert target.read_bytes() == first
    moved = ck.edited_copy(tiny, tmp_path / "moved")
    assert run_batch(ck.small_config(moved, batch_size=2), source, target) == (2, 0, 1)
