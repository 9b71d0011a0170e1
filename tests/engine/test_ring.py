"""The order of a mesh's devices, on slices as libtpu describes them, or as `plan` does without it."""

import pytest

from jetllama import EngineConfig
from jetllama.analysis.chips import TOPOLOGIES, find_topology
from jetllama.engine.layout import Layout
from jetllama.engine.ring import ring_order
from jetllama.models.presets import find_preset

SLICES = [name for name in TOPOLOGIES if name.startswith("v")]


def longest_step(ring):
    """The most links between one device of the ring and the next."""
    pairs = zip(ring, [*ring[1:], ring[0]])
    return max(sum(abs(p - q) for p, q in zip(a.coords, b.coords)) for a, b in pairs)


@pytest.mark.parametrize("topology", SLICES)
def test_every_device_is_wired_to_the_next_whichever_host_asks(topology):
    devices = find_topology(topology)[1]
    ring = ring_order(devices)
    assert sorted(ring, key=devices.index) == devices and longest_step(ring) <= 1
    assert ring_order(devices[::-1]) == ring


@pytest.mark.parametrize(
    ("topology", "first", "count"),
    [("v5e-8", 0, 8), ("v5e-8", 4, 4), ("v5e-8", 2, 2), ("v5e-16", 0, 8), ("v7x-16", 8, 4)],
)
def test_a_layout_makes_a_ring_of_the_first_devices_that_it_is_given(topology, first, count):
    devices = find_topology(topology)[1][first:]
    config = EngineConfig(tensor_parallel=count)
    ring = list(Layout.of(config, find_preset("llama-3", "8b"), None, devices).mesh.devices)
    assert set(ring) == set(devices[:count]) and longest_step(ring) == 1


def test_devices_that_do_not_fill_a_box_keep_their_order():
    scattered = find_topology("v5e-8")[1][1:5]
    assert ring_order(scattered) == scattered
