import os
import signal
import socket
import subprocess
import sys

import pexpect
import pytest

from jetllama.cli import chat
from jetllama.errors import ConfigError
from jetllama.util.options import parse_flags
from tests import checkpoints as ck
from tests.processes import ROOT, SMALL, assert_refused, jetllama

slow = pytest.mark.slow


def test_jetstream_pytorchs_command_line_is_accepted():
    line = (
        "--size=8b --model=llama-3 --batch_size=128 --max_cache_length=2048 --quantize_weights=True "
        "--quantize_kv_cache=True --checkpoint_path=DIR --tokenizer_path=FILE"
    )
    engine, *_ = parse_flags(chat.GROUPS, line.split())
    assert (engine.model, engine.size, engine.batch_size, engine.scheme(None)) == (
        "llama-3", "8b", 128, "int8_per_channel",
    )  # fmt: skip
    assert parse_flags(chat.GROUPS, line.replace("--model", "--model_name").split())[0] == engine


@pytest.mark.parametrize(
    "line", ["--batch_size=0", "--batch_size=x", "--dtype=int3", "--nope=1", "stray"]
)
def test_a_bad_flag_is_named(line):
    with pytest.raises(ConfigError, match=line.strip("-").split("=")[0]):
        parse_flags(chat.GROUPS, [line])


def test_help_imports_nothing_heavy():
    script = "import sys, jetllama.cli.main as m\nfor c in m.COMMANDS: m._dispatch([c, '--help'])\n"
    script += "assert not {'jax', 'numpy', 'grpc'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "--checkpoint_path" in done.stdout, done.stderr


def test_prompts_put_only_completions_on_stdout(smol):
    prompts = ["--prompt=The capital of France is", "--prompt=1, 2, 3,"]
    done = jetllama(
        "chat", f"--checkpoint_path={smol}", *SMALL, *prompts, "--raw", "--max_tokens=2"
    )
    assert (done.returncode, done.stdout) == (0, " Paris.\n 4\n"), done.stderr


@slow
def test_text_that_the_locale_lacks_is_escaped(tiny):
    flags = [f"--checkpoint_path={tiny}", *SMALL, "--prompt=Why?", "--max_tokens=40"]
    done = jetllama("chat", *flags, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "\\ufffd" in done.stdout, done.stderr


def test_the_repl_remembers_and_survives_ctrl_c(smol, tmp_path):
    arguments = [str(ROOT / "run_interactive.py"), f"--checkpoint_path={smol}", *SMALL]
    repl = pexpect.spawn(
        sys.executable,
        [*arguments, "--max_cache_length=2048"],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        timeout=200,
        encoding="utf-8",
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        repl.expect(">")
        repl.sendline("My name is Marguerite. Say hi.")
        repl.expect(r"first token in [\d.]+ s, [\d.]+ tokens/s")
        repl.sendline("What is my name?")
        repl.expect(r"Marguerite[\s\S]*tokens/s")
        repl.sendline("/reset")
        repl.sendline("Write a very long story. Start with the words: once upon a time.")
        repl.expect("Once upon")
        repl.sendintr()
        repl.expect("interrupted")
        repl.sendline("What is the capital of France?")
        repl.expect(r"Paris[\s\S]*tokens/s")
        repl.sendline("/exit")
        repl.expect(pexpect.EOF)
    finally:
        repl.close(force=True)
    assert repl.exitstatus == 0


@slow
def test_the_repl_drops_old_turns_and_refuses_only_what_cannot_fit(tiny):
    lines = "\n".join(["x" * 60] * 4 + ["y" * 400, "z"])
    done = jetllama(
        "chat", f"--checkpoint_path={tiny}", *SMALL, "--max_tokens=8", input=lines, errors="replace"
    )
    assert done.returncode == 0 and "were dropped" in done.stderr
    assert (done.stderr.count("[8 tokens"), done.stderr.count("the limit is 256")) == (5, 1)


@slow
def test_a_model_with_no_template_is_refused_with_the_flag_that_helps(tiny, tmp_path):
    folder = ck.edited_copy(tiny, tmp_path, "tokenizer_config.json", drop=("chat_template",))
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    done = jetllama("chat", f"--checkpoint_path={folder}", *SMALL, input="Why?")
    assert_refused(done, "no chat template", "--raw")


@slow
def test_a_wrong_path_or_preset_is_one_line(tiny):
    assert_refused(jetllama("chat", "--checkpoint_path=/no/such/folder"), "/no/such/folder")
    assert_refused(
        jetllama("chat", f"--checkpoint_path={tiny}", "--model=llama-3", "--size=8b"), "llama-3 8b"
    )


@slow
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "falcon"}, ["falcon"]),
        ({"vocab_size": 200}, ["300", "200"]),
        ({"vocab_size": 999}, ["300", "999"]),
    ],
)
def test_another_architecture_or_another_models_tokenizer_is_one_line(
    tiny, tmp_path, changes, words
):
    assert_refused(
        jetllama("chat", f"--checkpoint_path={ck.edited_copy(tiny, tmp_path, **changes)}"), *words
    )


@slow
@pytest.mark.parametrize("flag", ["--port", "--http_port"])
def test_a_busy_port_is_one_line(tiny, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = jetllama(
            "serve", f"--checkpoint_path={tiny}", "--port=0", "--http_port=0", f"{flag}={port}"
        )
    assert_refused(done, str(port), flag)
