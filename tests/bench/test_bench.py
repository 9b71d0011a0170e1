"""The load generator against scripted servers, which also advance a fake clock."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
import pytest

from jetllama import ConfigError
from jetllama.bench import clients, load
from jetllama.bench.config import BenchConfig
from jetllama.bench.datasets import Entry, make_samples, read_entries
from jetllama.cli import bench
from jetllama.server.grpc import protocol
from jetllama.tokenization.tokenizer import ByteTokenizer
from jetllama.util.options import parse_flags
from tests.processes import assert_refused, jetllama, serving

TOKENIZER = ByteTokenizer(256)


class Script:
    """A prompt says how many spaces to send: the first after 1 s, and then one every 10 ms."""

    def __init__(self):
        self.now, self.clock_was_read = 0.0, threading.Event()

    def perf_counter(self):
        self.clock_was_read.set()
        return self.now

    def tokens(self, prompt):
        for index in range(int(prompt)):
            self.clock_was_read.clear()
            self.now += 0.01 if index else 1
            yield " "
            assert self.clock_was_read.wait(30)


@contextmanager
def grpc_server(script):
    def decode(request, context):
        if request.text_content.text == "fail":
            context.abort(grpc.StatusCode.INTERNAL, "scripted")
        yield protocol.DecodeResponse(initial_content={})
        for text in script.tokens(request.text_content.text):
            yield protocol.DecodeResponse(
                stream_content={"samples": [{"text": text, "token_ids": [32]}]}
            )
        yield protocol.DecodeResponse(stream_content={"samples": [{}]})

    server = grpc.server(ThreadPoolExecutor(2))
    handler = grpc.unary_stream_rpc_method_handler(
        decode, protocol.DecodeRequest.FromString, protocol.DecodeResponse.SerializeToString
    )
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(protocol.SERVICE, {"Decode": handler})]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(0)


@contextmanager
def openai_server(script):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["content-length"])))["prompt"]
            self.send_response(200)
            self.end_headers()
            if prompt == "fail":  # Cut off, with no finish reason.
                return
            for text in script.tokens(prompt):
                self.event(choices=[{"text": text}])
            self.event(choices=[{"text": "", "finish_reason": "length"}])
            self.event(
                choices=[], usage={"prompt_tokens": len(prompt), "completion_tokens": int(prompt)}
            )

        def event(self, **chunk):
            self.wfile.write(f"data: {json.dumps(chunk)}\r\n\r\n".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


@pytest.mark.parametrize("scripted_server", [grpc_server, openai_server])
def test_the_figures_of_a_scripted_server(scripted_server, tmp_path, monkeypatch):
    script, prompts = Script(), tmp_path / "prompts.txt"
    for module in (clients, load):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=script.perf_counter))
    prompts.write_text("100\n0\n1\nfail\n")
    with scripted_server(script) as address:
        config = BenchConfig(
            address, model="m", dataset_path=str(prompts), num_prompts=4, concurrency=1, warmup=0
        )
        (report,) = asyncio.run(load.run_benchmark(config, TOKENIZER))
    counts = (
        report.successful_requests,
        report.failed_requests,
        report.empty_replies,
        report.single_token_replies,
    )
    assert counts == (3, 1, 1, 1) and (report.input_tokens, report.output_tokens) == (5, 101)
    assert report.output_throughput == pytest.approx(101 / 2.99)
    expected = {
        "ttft_ms": 1000,
        "tpot_ms": 10,
        "itl_ms": 10,
        "e2e_ms": 1990,
        "jetstream_tpot_ms": 19.9,
    }
    for name, milliseconds in expected.items():
        assert list(getattr(report, name).values()) == pytest.approx([milliseconds] * 4)


def test_jetstreams_spelling_of_the_flags_is_accepted():
    line = "--server 0.0.0.0 --port 9001 --tokenizer T --dataset sharegpt --dataset-path D --num-prompts 7 "
    config, _ = parse_flags(bench.GROUPS, f"{line} --request-rate 2.5 --save-result".split())
    assert (config.dataset_path, config.num_prompts, config.request_rate, config.save_result) == (
        "D",
        7,
        2.5,
        True,
    )


CONVERSATION = {
    "conversations": [
        {"from": "system", "value": "s"},
        {"from": "human", "value": "é?"},
        {"from": "gpt", "value": "a"},
    ]
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "entries"),
    [
        (json.dumps([CONVERSATION, {"conversations": []}], indent=1), [Entry("é?", "a")]),
        (json.dumps(CONVERSATION) + "\r\n", [Entry("é?", "a")]),
        (
            '{"prompt": "a\u2028b", "max_tokens": 3}\r\n\r\n{"text": "c"}',
            [Entry("a\u2028b", "", 3), Entry("c")],
        ),
        ('{"prompt": "a", "max_tokens": 3.0}', [Entry("a", "", 3)]),
        ('{"messages": [{"role": "User ", "content": "a"}]}', [Entry("a")]),
        ("one\r\n\r\ntwo é\r\n", [Entry("one"), Entry("two é")]),
    ],
)
def test_files_are_read_as_people_save_them(tmp_path, text, entries, encoding):
    (tmp_path / "data").write_bytes(text.encode(encoding))
    assert read_entries(tmp_path / "data", None) == entries


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no prompts"),
        (b'[{"a": 1', "not valid JSON"),
        (b'{"prompt": "a"}\n{"a": 1}', "record 2"),
        (b"caf\xe9", "UTF-8"),
    ],
)
def test_an_unreadable_file_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        read_entries(tmp_path / "data", None)


def test_text_that_looks_like_json_is_read_under_the_name_that_the_refusal_advises(tmp_path):
    (tmp_path / "notes").write_text("[1] A footnote")
    with pytest.raises(ConfigError, match=r"end its name with \.txt"):
        read_entries(tmp_path / "notes", None)
    renamed = (tmp_path / "notes").rename(tmp_path / "notes.txt")
    assert read_entries(renamed, None) == [Entry("[1] A footnote")]


def test_records_with_no_prompt_are_counted_in_a_warning(tmp_path, caplog):
    (tmp_path / "data").write_text(json.dumps([CONVERSATION, {"conversations": []}, {"text": ""}]))
    assert len(read_entries(tmp_path / "data", None)) == 1
    assert "2 of the 3 records" in caplog.text


def test_synthetic_prompts_follow_the_seed_and_share_only_their_prefix():
    config = BenchConfig(dataset="shared_prefix", prefix_length=10, input_length=40)
    samples = make_samples(config, TOKENIZER)
    assert samples == make_samples(config, TOKENIZER) != make_samples(config, TOKENIZER, 1)
    assert [len({tuple(s.prompt[:n]) for s in samples}) for n in (10, 20)] == [1, 100]
    assert (
        30
        <= min(s.input_tokens for s in samples)
        < 35
        < 65
        < max(s.input_tokens for s in samples)
        <= 70
    )


@pytest.mark.slow
def test_a_sweep_of_the_real_server_on_both_protocols(tiny, tmp_path):
    common = [
        f"--tokenizer={tiny}",
        "--num-prompts=6",
        "--input_length=20",
        "--output_length=8",
        "--length_spread=0",
        "--json",
    ]
    with serving(tiny) as server:
        done = jetllama(
            "bench", f"--server={server.url}", *common, "--ignore_eos", "--request-rate=50"
        )
        assert (
            json.loads(done.stdout)["input_tokens"],
            json.loads(done.stdout)["output_tokens"],
        ) == (120, 48)
        done = jetllama(
            "bench",
            f"--server={server.address}",
            *common,
            "--sweep=1,3",
            f"--output_dir={tmp_path}",
        )
    assert [
        (r["concurrency"], r["successful_requests"]) for r in json.loads(done.stdout)["sweep"]
    ] == [(1, 6), (3, 6)]
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".md", ".png"]
    assert_refused(jetllama("bench", f"--server={server.address}", *common), server.address)
