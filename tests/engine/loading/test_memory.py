from dataclasses import replace

import jax
import pytest

from jetllama import ConfigError, EngineConfig
from jetllama.cli import chat
from jetllama.engine import page_programs, programs
from jetllama.engine.loading import memory
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.util.options import parse_flags
from tests import checkpoints as ck
from tests.processes import SMALL, jetllama, serving

BIG = EngineConfig(
    model="llama-3", size="8b", random_weights=True, batch_size=128, max_cache_length=2048
)
PLAN = ModelLoader.open(BIG).planner(jax.devices("cpu")[:1])


@pytest.mark.usefixtures("as_a_command")
def test_the_scheduler_gets_a_capped_kv_cache_and_jetstream_a_refusal():
    layout = memory.fit(BIG, PLAN, 32 << 30, whole=False)
    assert not layout.has_full_cache and 0.79 * 32 < layout.total_bytes / 2**30 <= 0.8 * 32
    with pytest.raises(ConfigError, match="--batch_size=40;"):
        memory.fit(BIG, PLAN, 32 << 30, whole=True)


@pytest.mark.parametrize("gib", [8, 16, 32, 48])
@pytest.mark.usefixtures("as_a_command")
def test_every_remedy_works(gib):
    remedies = memory.remedies(BIG, PLAN, gib << 30)
    for remedy in remedies:
        changed = parse_flags(chat.GROUPS, remedy.split())[0]
        changes = {k: v for k, v in vars(changed).items() if f"--{k}" in remedy}
        assert memory.fits_full_batch(PLAN(replace(BIG, **changes)), gib << 30), remedy
    assert remedies


def test_a_model_that_cannot_fit_is_refused_before_anything_is_read():
    with pytest.raises(ConfigError, match="more devices, or a smaller model"):
        ModelLoader.open(replace(BIG, model="llama-3.1", size="405b", tensor_parallel=1)).layout()


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("changes", [{"dtype": "bfloat16"}, {"quantize_kv_cache": True}])
@pytest.mark.optimized
def test_no_program_copies_the_kv_cache_on_cpu(tiny, portable, changes):
    config = ck.small_config(
        tiny, batch_size=8, max_cache_length=16384, portable_kernels=portable, **changes
    )
    layout = ModelLoader.open(config).layout()
    for lowering, size in (
        (programs.lower_forward, 8),
        (page_programs.lower_insert, 2),
        (page_programs.lower_copy_page, 0),
        (page_programs.lower_read_page, 0),
        (page_programs.lower_write_page, 0),
    ):
        temporaries = lowering(layout, size).compile().memory_analysis().temp_size_in_bytes
        assert temporaries < layout.cache_bytes / layout.model.layers / 4, lowering


@pytest.mark.slow
def test_a_second_start_says_that_it_used_the_compile_cache(tiny, tmp_path):
    for hits in (0, 13):
        with serving(tiny, f"--compile_cache_dir={tmp_path}") as server:
            assert f"13 programs ready, {hits} of them from the compile cache" in server.log


@pytest.mark.slow
def test_profile_dir_gets_a_trace(tiny, tmp_path):
    flags = [
        f"--checkpoint_path={tiny}",
        f"--profile_dir={tmp_path}",
        "--prompt=x",
        "--max_tokens=3",
    ]
    assert jetllama("chat", *flags, *SMALL, errors="replace").returncode == 0
    assert next(tmp_path.rglob("*.xplane.pb")).stat().st_size > 0


@pytest.mark.parametrize("gib", [16, 32])
@pytest.mark.usefixtures("as_a_command")
def test_advice_to_shorten_sequences_shortens_the_prompt_limit_too(gib):
    config = replace(BIG, context_length=1024, quantize_weights=True)
    shorter = parse_flags(chat.GROUPS, memory.remedies(config, PLAN, gib << 30)[-1].split())[0]
    length = shorter.max_cache_length
    assert shorter.context_length == (length if length < 1024 else None)
    advised = replace(config, max_cache_length=length, context_length=min(length, 1024))
    assert memory.fits_full_batch(PLAN(advised), gib << 30)
    assert not memory.fits_full_batch(
        PLAN(replace(advised, max_cache_length=length + 16)), gib << 30
    )


def default_layout(size, gib, *, whole=False, **flags):
    config = EngineConfig(model=size[0], size=size[1], random_weights=True, **flags)
    plan = ModelLoader.open(config).planner(jax.devices("cpu")[:1])
    return memory.fit(config, plan, int(gib * 2**30), whole=whole)


@pytest.mark.parametrize(
    ("size", "flags", "length", "tokens"),
    [
        (("llama-3", "8b"), {}, 8192, 16 * 4096),
        (("llama-3.1", "8b"), {}, 16 * 4096, 16 * 4096),
        (("llama-3.1", "8b"), {"batch_size": 1}, 16 * 4096, 16 * 4096),
        (("llama-3.1", "8b"), {"batch_size": 64}, 131072, 64 * 4096),
        (("llama-3.1", "8b"), {"cache_tokens": 2048}, 2048, 2048),
        (("llama-3.1", "8b"), {"max_cache_length": 512}, 512, 16 * 512),
        (("llama-3.1", "8b"), {"whole": True}, 4096, 16 * 4096),
    ],
)
def test_the_default_length_is_the_model_s_as_far_as_the_cache_goes(size, flags, length, tokens):
    layout = default_layout(size, 128, **flags)
    assert (layout.length, layout.pages * layout.page_size) == (length, tokens)


@pytest.mark.usefixtures("as_a_command")
def test_the_default_length_is_cut_to_what_memory_allows():
    layout = default_layout(("llama-3.1", "8b"), 22)
    assert 4096 < layout.length == layout.pages * layout.page_size < 16 * 4096
    assert 0.799 * 22 < layout.total_bytes / 2**30 <= 0.8 * 22
    with pytest.raises(ConfigError, match="it would fit with --quantize_weights"):
        default_layout(("llama-3.1", "8b"), 16)


@pytest.mark.parametrize(("cache_tokens", "lines"), [(None, 0), (1024, 1)])
def test_one_line_says_when_the_default_length_is_cut(tiny, caplog, cache_tokens, lines):
    ModelLoader.open(EngineConfig(str(tiny), cache_tokens=cache_tokens)).layout()
    expected = "Sequences are cut to 1024 tokens, from the model's 16384"
    warnings = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert [each[: len(expected)] for each in warnings] == [expected] * lines
