"""The command lines that people already type, and `--config`."""

import os
import re

import pytest

from jetllama import ConfigError, EngineConfig
from jetllama.api.vllm import translation
from jetllama.cli import chat, jetstream_pytorch, serve
from jetllama.cli.arguments import parse_arguments
from jetllama.util.options import fill


def parse(*arguments, command=serve):
    parsed = parse_arguments(command.GROUPS, arguments, takes_model=True)
    given = jetstream_pytorch.apply(translation.apply(parsed))
    return [fill(group, given) for group in command.GROUPS]


@pytest.mark.parametrize(
    "line", ["org/name", "--model org/name", "--model_id=org/name", "--quantize_weights org/name"]
)
def test_each_way_to_name_the_model(line):
    engine, _, _ = parse(*line.split(), "--revision=v2")
    assert (engine.checkpoint_path, engine.model, engine.revision) == ("org/name", None, "v2")


def test_a_bare_model_is_a_folder_only_where_it_cannot_be_a_preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama-3").mkdir()
    assert EngineConfig(model="llama-3").checkpoint_path == "llama-3"
    for more in ({"size": "8b"}, {"checkpoint_path": "x"}, {"random_weights": True}):
        assert EngineConfig(model="llama-3", **more).model == "llama-3"


def test_jetstream_pytorchs_command_line(caplog, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    engine, server, sampling = parse(
        *("--model_id", "meta-llama/Meta-Llama-3-8B-Instruct", "--hf_token=hf_secret"),
        *("--override_batch_size=128", "--max_input_length=512", "--max_output_length=256"),
        *("--quantize_weights=1", "--port=9001", "--sampling_algorithm=topk", "--topk=40"),
        *("--enable_model_warmup", "--threads", "64", "--noring_buffer", "--nucleus_topp=0.5"),
    )
    assert engine == EngineConfig(
        "meta-llama/Meta-Llama-3-8B-Instruct",
        batch_size=128,
        context_length=512,
        max_cache_length=768,
        quantize_weights=True,
    )
    assert (server.port, sampling.temperature, sampling.top_k, sampling.top_p) == (
        9001,
        1,
        40,
        None,
    )
    assert os.environ["HF_TOKEN"] == "hf_secret"
    (warning,) = caplog.messages
    ignored = {"enable_model_warmup", "threads", "ring_buffer", "nucleus_topp"}
    assert set(re.findall(r"--(\w+)", warning)) == ignored


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "--bach_size=2 --api-token secret --enable-dbo",
            r"^unknown flags --bach_size \(did you mean --batch_size\?\), --api_token, "
            r"--enable_dbo; see --help$",
        ),
        ("a/b c/d", "unexpected argument 'c/d'"),
        ("--quantize_weights True", "unexpected argument 'True'"),
        ("a/b --model_id=c/d", "named twice"),
        ("a/b --model=c/d", "two checkpoints"),
        ("--batch_size=2 --override_batch_size=3", "are one setting"),
        ("--override_batch_size=0", "--override_batch_size is 0"),
        ("--cors_origins=example.com", "https://example.com"),
    ],
)
@pytest.mark.usefixtures("as_a_command")
def test_a_mistake_is_named(line, message):
    with pytest.raises(ConfigError, match=message):
        parse(*line.split())


def test_the_temperature_flag_is_a_default_for_http_only_if_given():
    assert "temperature" not in parse()[2].given()
    assert parse("--temperature=0")[2].given()["temperature"] == 0


CONFIG = """\
# A comment.
model_id: org/name
batch-size: 4
port: 1
api_key: 0123
served_model_name: 3.10
quantize_kv_cache: yes
cors_origins: [https://a.example, "https://B.example/"]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_and_the_command_line_overrides_it(tmp_path, encoding):
    (path := tmp_path / "flags.yaml").write_text(CONFIG, encoding, newline="\r\n")
    engine, server, _ = parse("other/name", f"--config={path}", "--port=2")
    assert engine == EngineConfig("other/name", batch_size=4, quantize_kv_cache=True)
    assert (server.port, server.api_key, server.served_model_name) == (2, ["0123"], ["3.10"])
    assert server.origins == ["https://a.example", "https://b.example"]


def test_a_list_repeats_a_flag_that_can_be_repeated(tmp_path):
    (path := tmp_path / "flags.yaml").write_text("prompt: ['a, b', c]")
    assert parse(f"--config={path}", command=chat)[1].prompt == ["a, b", "c"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("port: 1\napi_key: secret: x", "not valid YAML at line 2"),
        ("- port", "lines such as"),
        ("port: {a: 1}", "`port` must be"),
        ("5: 1", "`5` must be"),
        ("api_key:", "`api_key` has no value"),
        ("api_key: #9fK2x", "in quotes if it starts with #"),
        ("model_name:", "`model_name` has no value"),
        ("api_key: []", "`api_key` has no value"),
        ("tls_cert:\ntls_key: null", "`tls_cert` has no value"),
        ("api_key: one\napi_key: secret", "line 2 repeats a name"),
        ("api_key: *secret", "not valid YAML at line 1"),
        ("api_key: !secret", "put it in quotes"),
        ("prot: 1\nhots: x", "unknown flags --prot, --hots"),
        ("port: many", "--port=many"),
        ("config: other.yaml", "another"),
        ("port: !!python/object/apply:os.getpid []", "starts with `!`"),
        ("port: \x00", "not valid YAML"),
        ('port: "\\U00110000"', "not valid YAML"),
        ('port: "\\UFFFFFFFF"', "not valid YAML"),
        ('hf_token: "secret\\0"', "line 1 has an escape"),
        ("{api_key:secret}", r"unknown flag --api_key\.\.\."),
        ("api_key=secret: [[1]]", "`api_key` must be"),
        ("no-quantize-weights: maybe", "must be true or false"),
    ],
)
def test_a_bad_config_file_is_named_with_its_fault(tmp_path, text, words):
    (path := tmp_path / "flags.yaml").write_text(text)
    with pytest.raises(ConfigError, match=f"flags.yaml: .*{words}") as caught:
        parse(f"--config={path}")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("key", ["model", "checkpoint_path", "model_id"])
@pytest.mark.parametrize("argument", ["org/b", "--model=org/b"])
def test_the_command_lines_model_replaces_the_files(tmp_path, key, argument):
    (path := tmp_path / "flags.yaml").write_text(f"{key}: org/a")
    assert parse(argument, f"--config={path}")[0].checkpoint_path == "org/b"
