"""vLLM's flags, files and keywords, as they become ours."""

import os
import shlex
from dataclasses import asdict

import pytest

from jetllama import ConfigError, EngineConfig
from jetllama.api.vllm import table
from jetllama.api.vllm.translation import engine_config
from jetllama.cli import serve
from jetllama.cli.flags import CommonFlags
from jetllama.cli.help import describe
from tests.cli.test_arguments import parse
from tests.processes import ROOT


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


def flags_of(line):
    return {
        name: value for group in parse(*shlex.split(line)) for name, value in asdict(group).items()
    }


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-model-len 32k --max-num-seqs=1K", "--max_cache_length=32000 --batch_size=1024"),
        (
            "--max-model-len 25.6k --cache_tokens 1M",
            "--max_cache_length=25600 --cache_tokens=1048576",
        ),
        ("--max-model-len -1 -O3 -cc.mode=3 --no-enforce-eager --no-enable-prompt-embeds", ""),
        ("-tp 2 -dp=4 -pp 1 --dtype half", "--tensor_parallel=2 --data_parallel=4 --dtype=float16"),
        (
            "--served-model-name x y --api-key k l",
            "--served_model_name=x --served_model_name=y --api_key=k --api_key=l",
        ),
        ("--no-enable-prefix-caching --seed 42", "--enable_prefix_caching=false --default_seed=42"),
        ("--kv-cache-dtype fp8 -q fp8", "--quantize_kv_cache --quantize_type=fp8_e4m3"),
        ("--generation-config vllm", "--generation_config=false"),
        ("--generation-config=auto", ""),
        ("--limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video=0", "--max_images=2"),
        (
            """--override-generation-config '{"temperature": 0.5, "top_k": 4}'""",
            "--temperature=0.5 --top_k=4",
        ),
        ("""--allowed-origins '["https://a.example"]'""", "--cors_origins=https://a.example"),
        (
            """--enable-lora --lora-modules a=p '{"name": "b", "path": "q"}'""",
            "--max_loras=1 --lora=a=p --lora=b=q",
        ),
        ("--enable-lora --max-loras 3", "--max_loras=3"),
        ("-sc.method ngram -sc.num_speculative_tokens 4", "--speculative_tokens=4"),
        ("--max-num-seqs 8 --batch_size=8", "--batch_size=8"),
        ("--disable-prefix-caching", "--noenable_prefix_caching"),
        ("--disable-chunked-prefill --enable-sliding-window --disable-lora -dcp 1 -n 1", ""),
        ("--no-language-model-only=true --hf-token --max-model-len AUTO", ""),
        ("--tokenizer None --speculative-config None --hf-overrides {}", ""),
        ("-cc.custom_ops+ +rms_norm --compilation-config.custom_ops+=a,b", ""),
        ("-sc.num-speculative-tokens 4", "--speculative_tokens=4"),
        (
            "--default-chat-template-kwargs.enable_thinking false",
            """'--default_chat_template_kwargs={"enable_thinking": false}'""",
        ),
    ],
)
def test_a_line_of_theirs_means_one_of_ours(theirs, ours):
    assert flags_of(f"org/name {theirs}") == flags_of(f"org/name {ours}")


@pytest.mark.parametrize(
    ("line", "grpc", "http"),
    [
        ("a/b --port 8080", 0, 8080),
        ("--model a/b --port=8080 --host 0.0.0.0 --allow_anonymous --dtype auto", 0, 8080),
        ("a/b --port 9000 --max-num-seqs 4 --quantize_weights", 0, 9000),
        ("--port=8000 --batch_size=2", 0, 8000),
        ("a/b --max-num-seqs 4", 9000, 8000),
        ("a/b --port=9000", 9000, 8000),
        ("--port=9001", 9001, 8000),
        ("a/b --port=9001 --batch_size=2", 9001, 8000),
        ("--checkpoint_path=a/b --port=9001", 9001, 8000),
        ("--model_id=a/b --port=9001", 9001, 8000),
        ("a/b --port=9001 --http_port=8001 --max-num-seqs 4", 9001, 8001),
    ],
)
def test_whose_port_it_is(line, grpc, http):
    flags = flags_of(line)
    assert (flags["port"], flags["http_port"]) == (grpc, http)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "--max-model-len 8 --max_cache_length=9",
            "--max-model-len contradicts --max_cache_length",
        ),
        ("--kv-cache-dtype auto --quantize_kv_cache", "--kv-cache-dtype contradicts"),
        (
            "--language-model-only --limit-mm-per-prompt.image=1",
            "contradicts --language-model-only",
        ),
        ("-pp 2", "--pipeline-parallel-size is not supported: use `--tensor_parallel`"),
        ("--hf-overrides.rope_theta 5", "--hf-overrides is not supported"),
        ("--ssl-cert-reqs 2", "--ssl-cert-reqs is not supported"),
        ("-q bitsandbytes", "--quantization is 'bitsandbytes'"),
        ("-sc.method eagle -sc.model x -sc.num_speculative_tokens 2", "the method 'eagle'"),
        ("--override-generation-config.max_new_tokens 5", "has 'max_new_tokens'"),
        ("--speculative-config {", "--speculative-config must be JSON"),
        ("--max-num-seqs many", "--max-num-seqs must be a whole number"),
        ("--max-model-len --trust-remote-code", "--max-model-len has no value"),
        ("--api-key --trust-remote-code c/d", "has no value"),
        ("--default-chat-template-kwargs []", "must be a JSON object"),
        ("--generation-config /some/folder", "--generation-config is '/some/folder'"),
        ("--disable-sliding-window", "--disable-sliding-window is not supported"),
        ("--port.http 1", "unknown flag --port.http"),
        ("--noportable_kernels=1", "does not take an argument"),
        ("--config ~nobody-at-all/x.yaml", "cannot read"),
        (f"--override-generation-config.temperature {'9' * 400}", "must be a number"),
    ],
)
@pytest.mark.usefixtures("as_a_command")
def test_what_cannot_be_kept_is_refused_by_name(line, message):
    with pytest.raises(ConfigError, match=message):
        flags_of(f"a/b {line}")


def test_a_key_before_the_model_takes_one_value():
    assert flags_of("--api_key k a/b") == flags_of("a/b --api_key=k")
    assert flags_of("--api-key k l --model a/b")["api_key"] == ["k", "l"]
    with pytest.raises(ConfigError, match="a key or the model"):
        flags_of("--config=file --api_key k a/b")


@pytest.mark.parametrize(
    "line",
    [
        "--api-key k secret",
        "--api-key k secret a/b",
        "a/b --api-key=k secret",
        "a/b --api-key k -secret",
        "a/b '--api-key secret'",
        "a/b --served-model-name x '--api-key secret'",
        "a/b --api-key:secret",
    ],
)
def test_a_misplaced_key_is_neither_quoted_nor_taken_for_a_model(line):
    with pytest.raises(ConfigError) as caught:
        flags_of(line)
    assert "secret" not in str(caught.value)


def test_our_switch_may_still_come_before_the_model():
    assert flags_of("--generation_config a/b")["generation_config"] is True


@pytest.mark.usefixtures("as_a_command")
def test_one_line_names_what_has_no_effect_and_variables_are_set(caplog):
    flags_of(
        "a/b --trust-remote-code --block-size 256 --gpu-memory-utilization 0.4 --download-dir /d"
    )
    assert caplog.messages == [
        "These vLLM options have no effect here: --trust-remote-code, --block-size"
    ]
    assert (os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"], os.environ["HF_HUB_CACHE"]) == (
        "0.4",
        "/d",
    )


def test_vllms_variable_locks_the_server():
    os.environ["VLLM_API_KEY"] = "sesame"
    assert parse()[1].tenants().authenticate("sesame").name == "key-1"


FILE = """
model: org/name
host: "127.0.0.1"
port: 6379
uvicorn-log-level: "info"
served-model-name: [x, y]
max-model-len: 4k
max-num-seqs: 4
no-enable-prefix-caching: true
trust-remote-code: false
generation-config: vllm
default-chat-template-kwargs: {enable_thinking: false}
speculative-config:
  method: ngram
  num_speculative_tokens: 3
lora-modules:
  - a=p
  - b=q
"""


def test_a_config_file_of_theirs_and_a_line_that_overrides_it(tmp_path):
    (tmp_path / "config.yaml").write_text(FILE)
    assert flags_of(f"--config {tmp_path}/config.yaml --batch_size=2") == flags_of(
        "org/name --port=0 --http_port=6379 --served_model_name x y --max_cache_length=4000 --batch_size=2 "
        "--noenable_prefix_caching --nogeneration_config --speculative_tokens=3 --lora=a=p --lora=b=q "
        """'--default_chat_template_kwargs={"enable_thinking": false}'"""
    )


@pytest.mark.parametrize(
    ("text", "line", "ours"),
    [
        ("no-enable-prefix-caching: True", "", "--noenable_prefix_caching"),
        ("no-quantize-weights: yes", "", "--noquantize_weights"),
        ("no-enable-lora: false\nheadless: no", "", ""),
        ("disable-prefix-caching: on", "", "--noenable_prefix_caching"),
        ("generation_config: true", "", "--generation_config"),
        (
            "default-chat-template-kwargs: {a: 'off', b: off, c: [1, '1'], d: '!!bool x'}",
            "",
            """'--default_chat_template_kwargs={"a": "off", "b": false, "c": [1, "1"], """
            """"d": "!!bool x"}'""",
        ),
        ("load-format: dummy", "--load-format auto", ""),
        ("max-model-len: 4k", "--max-model-len auto", ""),
        ("quantization: fp8", "-q None", ""),
        ("generation-config: vllm", "--generation-config auto", ""),
        ("language-model-only: true", "--no-language-model-only", ""),
    ],
)
def test_a_file_and_a_line_of_theirs_mean_a_line_of_ours(tmp_path, text, line, ours):
    (tmp_path / "config.yaml").write_text(text)
    assert flags_of(f"a/b --config {tmp_path}/config.yaml {line}") == flags_of(f"a/b {ours}")


@pytest.mark.parametrize(("value", "token"), [("true", "saved"), ("hf_new", "hf_new")])
def test_a_hub_token_of_true_is_the_one_at_hand(tmp_path, value, token):
    os.environ["HF_TOKEN"] = "saved"
    (tmp_path / "config.yaml").write_text(f"hf-token: {value}")
    flags_of(f"--config {tmp_path}/config.yaml")
    assert os.environ["HF_TOKEN"] == token


def test_llm_takes_their_keywords():
    given = {"model": "a/b", "max_model_len": 512, "tensor_parallel_size": 2, "quantization": None}
    given |= {
        "speculative_config": {"model": "c/d", "num_speculative_tokens": 3},
        "enforce_eager": True,
    }
    assert engine_config(given) == EngineConfig(
        "a/b",
        max_cache_length=512,
        tensor_parallel=2,
        speculative_tokens=3,
        draft_checkpoint_path="c/d",
    )
    with pytest.raises(ConfigError, match="max_num_seqs contradicts batch_size"):
        engine_config({"max_num_seqs": 2, "batch_size": 3})
    with pytest.raises(ConfigError, match="only to a server"):
        engine_config({"override_generation_config": {"temperature": 0}})


def test_the_manuals_table_is_the_codes_and_no_name_has_two_rows():
    assert table.as_markdown() in (ROOT / "docs/from-vllm.md").read_text()
    names = [*table.SHARED, *(name for row in table.ROWS for name in row.names)]
    assert len(names) == len(set(names))


def test_help_has_every_flag_of_serve_in_a_section():
    text = describe([*serve.GROUPS, CommonFlags])
    assert (
        text.startswith("Most often needed:\n  --checkpoint_path") and "command's own" not in text
    )
