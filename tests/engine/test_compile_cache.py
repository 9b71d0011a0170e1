import logging
import os
import resource
import shutil
import subprocess
import sys
import time

import jax
import pytest

from jetllama.engine import cache_upkeep, page_programs, program_cache, programs
from jetllama.engine.compile_cache import load_or_compile, use_compile_cache
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.engine.operations import ONLY_SIZE
from tests import checkpoints as ck
from tests.processes import ROOT


@pytest.fixture(autouse=True)
def restored_cache():
    yield
    use_compile_cache(None)


@pytest.fixture
def compile_afresh(tiny):
    layout = ModelLoader.open(ck.small_config(tiny)).layout()
    return lambda: load_or_compile(layout, page_programs.lower_copy_page, ONLY_SIZE)


@pytest.fixture(params=["ours", "JAX's"])
def entries_in(request, monkeypatch):
    """A folder's entries, in the cache that serves. Ours cannot keep a family from elsewhere."""
    if request.param == "ours":
        return lambda folder: [*folder.glob("programs/*")] if not [*folder.glob("*-cache")] else []
    monkeypatch.setattr(program_cache, "is_ours", lambda *_: False)
    return lambda folder: [*folder.glob("*-cache")] if not [*folder.glob("programs/*")] else []


def test_a_folder_is_used_after_an_engine_that_had_none_or_another(
    tmp_path, compile_afresh, entries_in
):
    given = dict(jax.config.values)
    for name in ("first", "second"):
        use_compile_cache("")
        compile_afresh()
        use_compile_cache(str(tmp_path / name))
        compile_afresh()
        assert len(entries_in(tmp_path / name)) == 1
    assert jax.config.values == given


def test_a_transfer_guard_makes_no_second_entry(tmp_path, compile_afresh):
    use_compile_cache(str(tmp_path))
    compile_afresh()
    with jax.transfer_guard("allow"):
        compile_afresh()
    assert len([*tmp_path.glob("programs/*")]) == 1


def test_a_damaged_entry_is_replaced(tmp_path, caplog, compile_afresh, entries_in):
    use_compile_cache(str(tmp_path))
    compile_afresh()
    (entry,) = entries_in(tmp_path)
    entry.write_bytes(entry.read_bytes()[:100])
    with caplog.at_level(logging.WARNING):
        compile_afresh()
        compile_afresh()
    assert caplog.text.count("damaged entry") == 1
    assert entry.stat().st_size > 100


def test_a_warm_start_lowers_nothing_and_a_change_or_damage_is_noticed(tiny, tmp_path, monkeypatch):
    lowered = []
    lower = programs.lower
    monkeypatch.setattr(programs, "lower", lambda *a: lowered.append(a) or lower(*a))

    def start(folder=tiny):
        lowered.clear()
        flags = {"batch_size": 1, "max_batch_tokens": 1, "compile_cache_dir": str(tmp_path / "xla")}
        with ck.small_llm(folder, **flags) as llm:
            llm.warm_up()
            tokens = llm.generate([5, 6, 7], ck.greedy(4))[0].token_ids
        assert tokens == ck.oracle_greedy(folder, [5, 6, 7], 4)
        return len(lowered)

    cold = start()
    assert cold > 0 and start() == 0
    for entry in (tmp_path / "xla/programs").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert start() == cold
    assert start() == 0
    assert start(ck.edited_copy(tiny, tmp_path / "other", rms_norm_eps=0.5)) == cold


UPGRADED_WHILE_LOADING = """
import sys, pathlib, jetllama
from jetllama import LLM
with open(pathlib.Path(jetllama.__file__).parent / "models/layers.py", "a") as source:
    source.write("# The next release.")
LLM(sys.argv[1], batch_size=1, max_batch_tokens=1, compile_cache_dir="xla").generate([5])
"""


@pytest.mark.slow
def test_old_code_keeps_no_program_under_the_new_codes_name(tiny, tmp_path):
    shutil.copytree(ROOT / "jetllama", tmp_path / "jetllama")
    subprocess.run([sys.executable, "-c", UPGRADED_WHILE_LOADING, tiny], cwd=tmp_path, check=True)
    assert list(tmp_path.glob("xla/*-cache")) and not list(tmp_path.glob("xla/programs/*"))


def test_the_least_recently_used_and_what_crashes_left_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_upkeep, "MAX_BYTES", 250)
    (tmp_path / "programs").mkdir()
    days_old = {"jit_a-1-cache": 9, f"programs/{'a' * 40}": 8, f"programs/{'b' * 40}": 7}
    days_old |= {
        "jit_b-2-cache": 0,
        "programs/tmp12345678": 10,
        "notes.txt": 99,
        "programs/mine": 99,
    }
    for name, days in days_old.items():
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (0, time.time() - days * 86400))
    use_compile_cache(str(tmp_path))
    left = {name for name in days_old if (tmp_path / name).exists()}
    assert left == {f"programs/{'b' * 40}", "jit_b-2-cache", "notes.txt", "programs/mine"}


def test_a_full_disk_is_left_with_no_part_of_an_entry(tiny, tmp_path):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    script = "import sys, jetllama; jetllama.LLM(sys.argv[1], compile_cache_dir=sys.argv[2]).generate([5])"
    subprocess.run(
        [sys.executable, "-B", "-c", script, tiny, tmp_path],
        env={name: value for name, value in os.environ.items() if "CACHE_DIR" not in name},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, usual[1])),
        capture_output=True,
        check=True,
    )
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("exposed", [".", "programs"])
def test_a_folder_that_others_can_write_is_not_used(tmp_path, caplog, exposed, compile_afresh):
    (tmp_path / "programs").mkdir()
    (tmp_path / exposed).chmod(0o777)
    use_compile_cache(str(tmp_path))
    compile_afresh()
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    assert "other users can write" in caplog.text
