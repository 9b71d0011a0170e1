import logging

import jax
import pytest

from jetllama.engine.compile_cache import use_compile_cache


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
