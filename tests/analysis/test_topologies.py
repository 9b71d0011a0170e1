"""What `jetllama plan` knows of a machine before it compiles anything."""

import os
import subprocess
import sys

import pytest

from jetllama import ConfigError, EngineConfig
from jetllama.analysis.chips import TOPOLOGIES, find_topology
from jetllama.analysis.plan import plan
from tests.processes import assert_refused, jetllama


def test_what_does_not_fit_comes_with_what_would(as_a_command):
    config = EngineConfig(model="llama-3", size="70b", batch_size=128, max_cache_length=2048)
    result = plan(config, "v5e-8")
    assert (result.fits, result.largest_batch) == (False, 0)
    assert (result.temp_bytes, result.cache_copies) == (None, None)
    assert result.would_fit_with[0].startswith("--quantize_weights")
    done = jetllama("plan", "--model=llama-3", "--size=70b", "--topology=v5e-8")
    assert (
        done.returncode == 0
        and "Does not fit" in done.stdout
        and "--quantize_weights" in done.stdout
    )


def test_topologies_have_the_chips_that_their_names_say():
    for name in TOPOLOGIES:
        chip, _, count = name.partition("-")
        assert len(find_topology(name)[1]) == int(count or 1) // (2 if chip in ("v4", "v5p") else 1)
    assert_refused(jetllama("plan", "--topology=v9-8"), "v5e-8")
    with pytest.raises(ConfigError, match="one of 1, 2, 4, 8"):
        plan(EngineConfig(model="llama-3", size="8b", tensor_parallel=3), "v5e-8")


def test_libtpu_is_told_not_to_ask_for_metadata_and_the_users_settings_stay():
    script = (
        "import os, jetllama.engine.devices as d; d.find_devices(); "
        "print(*map(os.environ.get, ('TPU_SKIP_MDS_QUERY', 'TPU_ACCELERATOR_TYPE', 'JAX_PLATFORMS')))"
    )
    # JAX is kept to the CPU, so that this asks nobody even if it fails.
    env = {k: v for k, v in os.environ.items() if not k.startswith("TPU_")}
    env |= {"JAX_PLATFORMS": "cpu", "TPU_ACCELERATOR_TYPE": "v6e-8"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["1", "v6e-8", "cpu"]
