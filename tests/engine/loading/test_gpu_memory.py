"""The memory plan on a GPU, simulated with a CPU device's layout and fake memory statistics."""

from types import SimpleNamespace

import jax
import pytest

from jetllama import ConfigError, EngineConfig
from jetllama.engine.devices import memory_per_device
from jetllama.engine.loading import memory, model_loader

CONFIG = EngineConfig(model="llama-3", size="8b", random_weights=True, tensor_parallel=1)


@pytest.mark.parametrize(
    ("stats", "expected"), [(None, None), ({"bytes_in_use": 0}, None), ({"bytes_limit": 60}, 60)]
)
def test_a_gpu_may_not_report_its_memory(stats, expected):
    gpu = SimpleNamespace(platform="gpu", process_index=0, memory_stats=lambda: stats)
    assert memory_per_device([gpu]) == expected


def test_without_a_figure_the_cache_is_as_asked_for_and_the_log_says_so(monkeypatch, caplog):
    monkeypatch.setattr(model_loader, "memory_per_device", lambda *_: None)
    layout = model_loader.ModelLoader.open(CONFIG).layout()
    assert layout.pages * layout.page_size == 16 * 4096
    assert "does not report its memory" in caplog.text


def test_a_refusal_on_a_gpu_says_how_to_get_the_rest_of_the_card(monkeypatch):
    monkeypatch.setattr(memory, "_platform", lambda _: "gpu")
    plan = model_loader.ModelLoader.open(CONFIG).planner(jax.devices("cpu"))
    with pytest.raises(ConfigError, match="75% of a card, unless XLA_PYTHON_CLIENT_MEM_FRACTION"):
        memory.fit(CONFIG, plan, 12 << 30, whole=False)
