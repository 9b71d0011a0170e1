"""With no compiler for a topology, `plan` still gives the memory plan and the floors."""

import pytest
from jax.experimental import topologies

from jetllama import EngineConfig
from jetllama.analysis import chips
from jetllama.analysis.plan import plan
from jetllama.cli import plan as command
from jetllama.cli.flags import OutputFlags

CONFIG = EngineConfig(model="llama-3.3", size="70b", max_cache_length=8192)


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("the plugin is not installed")

    monkeypatch.setattr(topologies, "get_topology_desc", refuse)
    monkeypatch.setattr(chips, "h100_devices", chips.h100_devices.__wrapped__)


@pytest.mark.parametrize(
    ("topology", "devices", "count", "largest_batch", "extra"),
    [
        ("v6e-8", 8, 8, 42, "tpu"),
        ("v5p-8", 4, 4, 93, "tpu"),
        ("v7x-8", 8, 4, 236, "tpu"),
        ("h100-8", 8, 8, 128, "gpu-compiler"),
    ],
)
def test_the_plan_has_all_but_the_compilers_figures(topology, devices, count, largest_batch, extra):
    """The TPUs' batches are those that docs/sizing.md has from the real compiler's devices."""
    found = plan(CONFIG, topology)
    assert (found.devices, found.chips, found.largest_batch) == (devices, count, largest_batch)
    assert found.fits and found.floors_ms["matmuls"] > 0 and found.temp_bytes is None
    assert f"pip install 'jetllama[{extra}]'" in found.missing


def test_the_table_says_what_is_missing(capsys, monkeypatch):
    monkeypatch.setattr("jetllama.engine.devices.stay_on_cpu", lambda: None)
    command.run(CONFIG, command.PlanFlags("h100-8"), OutputFlags())
    assert "Nothing was compiled. That needs the GPU compiler" in capsys.readouterr().out
