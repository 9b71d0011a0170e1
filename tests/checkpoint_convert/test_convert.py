import json
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import numpy as np
import pytest
import tensorstore

from jetllama import ConfigError
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.quantization.schemes import SCHEMES
from tests import checkpoints as ck
from tests.converting import convert
from tests.processes import assert_refused, jetllama

pytestmark = pytest.mark.one_size_of_step
IDS = ck.random_ids(32)
MESSAGES = [{"role": "user", "content": "Why?"}]
VERSION_1 = Path(__file__).parent / "version_1"


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_converting_is_the_same_as_quantizing_at_load(tiny, tmp_path, scheme):
    convert(tiny, tmp_path, quantize_type=scheme)
    expected = ck.our_logits(tiny, IDS, quantize_type=scheme)
    np.testing.assert_array_equal(ck.our_logits(tmp_path, IDS), expected)
    for flags in (
        {"tensor_parallel": 4},
        {"tensor_parallel": 2, "portable_kernels": True, "batch_size": 3},
    ):
        assert np.abs(ck.our_logits(tmp_path, IDS, **flags) - expected).max() < 1e-3


def test_the_tokenizer_template_and_stop_ids_come_along(tiny, tmp_path):
    source = ck.edited_copy(tiny, tmp_path / "in", "generation_config.json", eos_token_id=[7, 8])
    before, after = ck.small_llm(source), ck.small_llm(convert(source, tmp_path / "out"))
    assert after.tokenizer.stop_ids == {1, 7, 8}
    assert after.chat(MESSAGES, ck.greedy(8)) == before.chat(MESSAGES, ck.greedy(8))


def test_the_files_beside_the_tokenizer_are_kept_whole(tiny, tmp_path):
    templates = [
        {"name": "default", "template": ck.TEMPLATE},
        {"name": "tool_use", "template": "{{ tools }}"},
    ]
    settings = {"chat_template": templates, "pad_token": "</s>"}
    edited = ck.edited_copy(tiny, tmp_path / "a", "tokenizer_config.json", **settings)
    source = ck.edited_copy(edited, tmp_path / "b", "generation_config.json", temperature=0.6)
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/rag.jinja").write_text("{{ documents }}")
    (source / "special_tokens_map.json").write_text('{"pad_token": "</s>"}')
    twice = convert(convert(source, tmp_path / "once"), tmp_path / "twice")
    (data,) = twice.glob("data-*")
    for path, content in snapshot(source).items():
        if path.suffix != ".safetensors":
            assert (data / path.relative_to(source)).read_bytes() == content, path


def test_a_tokenizer_from_elsewhere_is_stored_with_the_settings_that_it_ran_with(tiny, tmp_path):
    other = ck.edited_copy(
        tiny, tmp_path / "other", "tokenizer_config.json", drop=["chat_template"]
    )
    (other / "generation_config.json").write_text('{"eos_token_id": 9, "top_k": 5}')
    stored = convert(tiny, tmp_path / "out", tokenizer_path=str(other))
    before = ModelLoader.open(ck.small_config(tiny, tokenizer_path=str(other))).tokenizer()
    after = ModelLoader.open(ck.small_config(stored)).tokenizer()
    assert (after.chat_template, after.stop_ids) == (ck.TEMPLATE, before.stop_ids)
    assert json.loads(next(stored.glob("data-*/generation_config.json")).read_text())["top_k"] == 5


def test_version_1_converts_to_the_current_format(tmp_path):
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    (result,) = ck.small_llm(convert(VERSION_1, tmp_path)).chat(MESSAGES, ck.greedy(12))
    assert result.token_ids == expected["answer"]
    assert json.loads((tmp_path / "jetllama.json").read_text())["format_version"] == 3


def test_orbax_itself_can_restore_the_weights(tiny, tmp_path):
    import orbax.checkpoint as orbax

    (group,) = convert(tiny, tmp_path).glob("data-*/weights-*")
    expected = ck.oracle(tiny).lm_head.weight.detach().numpy()
    np.testing.assert_array_equal(
        orbax.PyTreeCheckpointer().restore(group)["head_values"], expected
    )


def test_a_groups_index_is_read_once_and_not_for_every_chunk(tiny, tmp_path):
    def file_reads():
        (metric,) = tensorstore.experimental_collect_matching_metrics(
            "/tensorstore/kvstore/file/open_read", include_zero_metrics=True
        )
        return metric["values"][0]["value"]

    stored = ModelLoader.open(ck.small_config(convert(tiny, tmp_path))).checkpoint
    stored.read("0.up", stored.whole("0.up"))
    before = file_reads()
    stored.read("1.up", stored.whole("1.up"))
    assert file_reads() - before <= 2  # One to open the array, and one for its only chunk.


def test_real_weights_shrink_to_their_true_size_and_give_the_same_tokens(smol, tmp_path):
    done = jetllama(
        "convert",
        f"--input_checkpoint_dir={smol}",
        f"--output_checkpoint_dir={tmp_path}",
        "--quantize_weights",
    )
    assert "0.25 GiB before, 0.13 GiB after" in done.stdout, done.stderr
    assert sum(map(len, snapshot(tmp_path).values())) < 1.04 * 134.5e6
    engines = (
        ck.small_llm(tmp_path, dtype="bfloat16"),
        ck.small_llm(smol, dtype="bfloat16", quantize_weights=True),
    )
    stored, loaded = (llm.chat(MESSAGES, ck.greedy(32)) for llm in engines)
    assert stored == loaded


def test_a_flag_that_contradicts_the_stored_scheme_is_an_error(tiny, tmp_path):
    convert(tiny, tmp_path, quantize_type="int4_blockwise")
    assert (
        ModelLoader.open(ck.small_config(tmp_path, quantize_weights=True)).layout().scheme
        == "int4_blockwise"
    )
    for flags in ({"quantize_weights": False}, {"quantize_type": "fp8_e4m3"}):
        with pytest.raises(ConfigError, match="stored as int4_blockwise"):
            ck.small_llm(tmp_path, **flags)


def test_nothing_is_overwritten_unasked_and_other_files_are_kept(tiny, tmp_path):
    (convert(tiny, tmp_path) / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(ConfigError, match="--overwrite"):
        convert(tiny, tmp_path, quantize_weights=True)
    with pytest.raises(ConfigError, match="is the input"):
        convert(tiny, tiny, overwrite=True)
    assert snapshot(tmp_path) == before
    convert(tiny, tmp_path, quantize_weights=True, overwrite=True)
    assert (
        len(list(tmp_path.glob("data-*"))) == 1 and (tmp_path / "notes.txt").read_text() == "mine"
    )
    assert ModelLoader.open(ck.small_config(tmp_path)).checkpoint.scheme == "int8_per_channel"


KILLED = """
import os, sys
from jetllama.checkpoint_convert.stored.output import OutputFolder
from jetllama.cli.main import main
OutputFolder.commit = lambda *_: os.kill(os.getpid(), 9)
main(["convert", *sys.argv[1:]])
"""


@pytest.mark.slow
@pytest.mark.parametrize("had_one", [False, True])
def test_a_kill_or_a_full_disk_leaves_the_old_output_and_nothing_half_made(tiny, tmp_path, had_one):
    before = snapshot(convert(tiny, tmp_path)) if had_one else {}
    flags = [
        f"--input_checkpoint_dir={tiny}",
        f"--output_checkpoint_dir={tmp_path}",
        "--overwrite",
        "--quantize_weights",
    ]
    assert subprocess.run([sys.executable, "-c", KILLED, *flags]).returncode == -signal.SIGKILL
    if had_one:
        assert np.abs(ck.our_logits(tmp_path, IDS) - ck.oracle_logits(tiny, IDS)).max() < 1e-3
    else:
        with pytest.raises(ConfigError, match="not a checkpoint"):
            ck.our_logits(tmp_path, IDS)
    no_room = (
        "from resource import *; setrlimit(RLIMIT_FSIZE, (30000, 30000)); import jetllama.__main__"
    )
    done = subprocess.run(
        [sys.executable, "-c", no_room, "convert", *flags], capture_output=True, text=True
    )
    assert_refused(done, "cannot write", "unchanged", "File too large")
    assert snapshot(tmp_path) == before


def test_writes_that_come_after_a_failure_cannot_land(tiny, tmp_path, monkeypatch):
    under_way = []

    def fail(checkpointer, group, **_):
        under_way.extend(group / name for name in "abc")
        raise OSError("No space left on device")

    monkeypatch.setattr("orbax.checkpoint.Checkpointer.save", fail)
    with pytest.raises(ConfigError, match="No space left"):
        convert(tiny, tmp_path)
    for late in under_way:
        with pytest.raises(NotADirectoryError):
            late.mkdir(parents=True)
    assert under_way and not any(tmp_path.iterdir())


def cut_in_half(path):
    """Truncates by half, since a smaller cut may remove only an index that is never read."""
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("damage", [Path.unlink, cut_in_half])
def test_lost_data_is_an_error_and_never_zeros(tiny, tmp_path, damage):
    files = snapshot(convert(tiny, tmp_path))
    damage(max(files, key=lambda path: len(files[path])))
    with pytest.raises(ConfigError, match="missing or damaged"):
        ck.our_logits(tmp_path, IDS)


def test_format_version_1_keeps_loading():
    """Never regenerate these files: they stand for the checkpoints that users have."""
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    (result,) = ck.small_llm(VERSION_1).chat(MESSAGES, ck.greedy(12))
    assert (result.prompt_token_ids, result.token_ids) == (expected["prompt"], expected["answer"])


def test_a_newer_format_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"format version 4.*upgrade jetllama"):
        ck.small_llm(ck.edited_copy(VERSION_1, tmp_path, "jetllama.json", format_version=4))


# gs:// is a local folder for fsspec, and a loopback server over that folder for TensorStore.
IN_A_BUCKET = """
import sys, fsspec
from fsspec.implementations.local import LocalFileSystem
from jetllama.cli.main import _dispatch
class Bucket(LocalFileSystem):
    protocol = "gs"
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).replace("gs:/", sys.argv[1]))
Bucket.__init__ = lambda self, **_: LocalFileSystem.__init__(self, auto_mkdir=True)
fsspec.register_implementation("gs", Bucket, clobber=True)
_dispatch(["convert", "--input_checkpoint_dir=" + sys.argv[2],
           "--output_checkpoint_dir=gs://bucket/model%2 #1"])
for path in ("gs://bucket/model%2 #1", "gs://bucket/plain", sys.argv[2]):
    _dispatch(["chat", "--checkpoint_path=" + path, "--prompt=Why?", "--max_tokens=8"])
    print("END")
"""


@pytest.mark.slow
def test_a_bucket_can_be_written_and_served_from(tiny, tmp_path):
    class Storage(BaseHTTPRequestHandler):
        def do_GET(self):
            file = tmp_path / "bucket" / unquote(urlparse(self.path).path.split("/o/")[1])
            data, span = file.read_bytes() if file.is_file() else b"", self.headers.get("Range")
            first, last = map(int, span[6:].split("-")) if span else (0, len(data) - 1)
            self.send_response(404 if not data else 206 if span else 200)
            self.send_header("x-goog-generation", "1")
            self.send_header("Content-Length", str(len(data[first : last + 1])))
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
            self.end_headers()
            self.wfile.write(data[first : last + 1])

    shutil.copytree(tiny, tmp_path / "bucket/plain")
    with ThreadingHTTPServer(("127.0.0.1", 0), Storage) as storage:
        threading.Thread(target=storage.serve_forever, daemon=True).start()
        here = f"127.0.0.1:{storage.server_port}"
        env = {
            "TENSORSTORE_GCS_HTTP_URL": f"http://{here}",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        }
        env |= {"GCE_METADATA_ROOT": here, "HOME": str(tmp_path), "PYTHONUTF8": "1"}
        done = subprocess.run(
            [sys.executable, "-c", IN_A_BUCKET, tmp_path, tiny],
            env=env,
            capture_output=True,
            timeout=200,
        )
        storage.shutdown()
    assert done.returncode == 0, done.stderr.decode()
    converted, plain, local, _ = done.stdout.split(b" after\n")[1].split(b"END\n")
    assert converted == plain == local != b"\n"
