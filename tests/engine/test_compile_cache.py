import logging

import jax
import pytest

from jetllama.engine import programs
from jetllama.engine.compile_cache import use_compile_cache
from tests import checkpoints as ck


@pytest.fixture(autouse=True)
def restored_cache():
    yield
    use_compile_cache(None)


def compile_afresh():
    jax.jit(lambda x: x * 3 + 1).lower(1.0).compile()


def test_a_folder_is_used_after_an_engine_that_had_none_or_another(tmp_path):
    given = jax.config.values["jax_compilation_cache_dir"]
    for name in ("first", "second"):
        use_compile_cache("")
        compile_afresh()
        use_compile_cache(str(tmp_path / name))
        compile_afresh()
        assert len(list((tmp_path / name).glob("*-cache"))) == 1
    use_compile_cache(None)
    assert jax.config.values["jax_compilation_cache_dir"] == given


def test_a_damaged_entry_is_replaced(tmp_path, caplog):
    use_compile_cache(str(tmp_path))
    compile_afresh()
    (entry,) = tmp_path.glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    with caplog.at_level(logging.WARNING):
        compile_afresh()
        compile_afresh()
    assert caplog.text.count("damaged entry") == 1
    assert entry.stat().st_size > 100


def test_a_warm_start_lowers_nothing_and_a_change_or_damage_is_noticed(tiny, tmp_path, monkeypatch):
    lowered = []
    lower = programs._lower
    monkeypatch.setattr(programs, "_lower", lambda *a: lowered.append(a) or lower(*a))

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
    assert start() <= 1  # The first program runs before the warm-up, and JAX's cache had it.
    assert start(ck.edited_copy(tiny, tmp_path / "other", rms_norm_eps=0.5)) == cold
