"""Finding a TPU and its slice. No libtpu starts, and the metadata server is a mock."""

import glob
import os
import socket
from types import SimpleNamespace

import pytest
from jax._src import hardware_utils
from jax._src.clusters.cloud_tpu_cluster import GceTpuCluster

from jetllama import ConfigError
from jetllama.engine import devices, hosts
from jetllama.engine.distributed import cluster
from jetllama.engine.distributed.cluster import Membership, find_membership
from jetllama.engine.hosts import Slice, find_slice
from tests.slices import metadata_server

FOUR = ("host-0", "host-1", "host-2", "host-3")  # Names that are only ever compared.
GOOGLE, V5E, NETWORK_CARD = "0x1ae0", "0x0063", "0x0042"


@pytest.fixture
def metadata(monkeypatch):
    """A mock metadata server for worker 2 of 4."""
    with metadata_server(2, ",".join(FOUR)) as server:
        for name in os.environ.keys() - server.env.keys():
            monkeypatch.delenv(name)
        monkeypatch.setenv("GCE_METADATA_IP", server.address)
        yield server


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """Adds a device to an empty PCI bus."""

    def on_the_bus(pattern):
        return glob.glob(pattern.replace("/sys/bus/pci/devices", str(tmp_path)))

    def plug_in(vendor, device):
        folder = tmp_path / f"{vendor}-{device}"
        folder.mkdir()
        (folder / "vendor").write_text(f"{vendor}\n")
        (folder / "device").write_text(f"{device}\n")

    monkeypatch.setattr(hardware_utils, "glob", SimpleNamespace(glob=on_the_bus))
    return plug_in


@pytest.fixture
def on_a_slice(metadata, plug_in, monkeypatch):
    plug_in(GOOGLE, V5E)
    monkeypatch.setattr(cluster, "tpu_allowed", lambda: True)


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def test_a_tpu_is_known_by_its_pci_id_and_without_one_nobody_is_asked(metadata, plug_in):
    plug_in(GOOGLE, NETWORK_CARD)
    plug_in("0x15b3", V5E)
    assert (devices.tpu_attached(), devices.attached_slice(), metadata.asked) == (False, None, [])
    plug_in(GOOGLE, V5E)
    assert devices.tpu_attached() and devices.attached_slice() == Slice(FOUR, worker=2)


@pytest.mark.parametrize("endpoint", ["{}", "t1v-n-w:1234:{}"], ids=["new", "old"])
def test_a_tpu_vm_finds_the_slice_that_jax_would(metadata, endpoint):
    metadata.attributes["worker-network-endpoints"] = ",".join(map(endpoint.format, FOUR))
    theirs = Slice(tuple(GceTpuCluster._get_worker_list_in_slice()), GceTpuCluster.get_process_id())
    assert find_slice() == theirs == Slice(FOUR, worker=2)


@pytest.mark.parametrize("attributes", [{}, {"worker-network-endpoints": "name:1:host-0"}])
def test_a_vm_with_no_other_workers_is_alone(metadata, attributes):
    metadata.attributes = attributes
    assert find_slice() is None


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1"}, Slice(("a", "b"), 1)),
        ({"TPU_PROCESS_ADDRESSES": "a:8471,b:8471", "TPU_WORKER_ID": "0"}, Slice(("a", "b"), 0)),
        (
            {"TPU_PROCESS_ADDRESSES": "a:1,a:2", "TPU_WORKER_ID": "0", "CLOUD_TPU_TASK_ID": "1"},
            Slice(("a", "a"), 1),
        ),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, None),
        ({"TPU_SKIP_MDS_QUERY": "1"}, None),
        ({"TPU_PROCESS_BOUNDS": "1,1,1"}, None),
        ({"TPU_HOST_BOUNDS": "1,1,1", "TPU_WORKER_HOSTNAMES": "a,b"}, None),
        (
            {"TPU_HOST_BOUNDS": "1,2,1", "TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1"},
            Slice(("a", "b"), 1),
        ),
    ],
)
def test_the_environment_comes_before_metadata(metadata, monkeypatch, variables, expected):
    set_all(monkeypatch, variables)
    assert (find_slice(), metadata.asked) == (expected, [])


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, "TPU_WORKER_ID is not set"),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "2"}, "from 0 to 1"),
        ({"MEGASCALE_NUM_SLICES": "2"}, "Multislice"),
    ],
)
def test_an_environment_that_cannot_work_is_named(metadata, monkeypatch, variables, words):
    set_all(monkeypatch, variables)
    with pytest.raises(ConfigError, match=words):
        find_slice()


def test_multislice_is_seen_in_metadata_too(metadata):
    metadata.attributes["tpu-env"] += "MEGASCALE_NUM_SLICES: '2'\n"
    with pytest.raises(ConfigError, match="Multislice"):
        find_slice()


def test_a_failing_metadata_server_is_not_taken_for_a_single_host(metadata):
    metadata.failure = 503
    with pytest.raises(ConfigError, match=r"503.*set TPU_WORKER_HOSTNAMES"):
        find_slice()
    assert len(metadata.asked) == 3


def test_a_silent_metadata_server_is_not_waited_for(metadata, monkeypatch):
    monkeypatch.setattr(hosts, "_METADATA_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("GCE_METADATA_IP", f"127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(ConfigError, match="timed out"):
            find_slice()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((None, None, None), Membership("host-0:8482", 4, 2)),
        ((None, 4, 2), Membership("host-0:8482", 4, 2)),
        (("host-2:7000", None, 0), Membership("host-2:7000", 4, 0)),
    ],
)
def test_the_slice_fills_in_the_flags_that_are_left_out(on_a_slice, flags, expected):
    assert find_membership(*flags) == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((None, 1, None), "all must take part"),
        (("host-0:7000", 2, 0), "all must take part"),
        (("host-0:7000", None, 4), "all must take part"),
        ((None, None, 0), "give process 0's --coordinator_address"),
    ],
)
def test_flags_that_would_leave_the_slice_waiting_are_refused(on_a_slice, flags, words):
    with pytest.raises(ConfigError, match=words):
        find_membership(*flags)


def test_another_hosts_devices_are_refused_however_jax_came_by_them():
    here, there = SimpleNamespace(process_index=0), SimpleNamespace(process_index=1)
    devices.refuse_other_hosts([here])
    with pytest.raises(ConfigError, match="only `jetllama serve`"):
        devices.refuse_other_hosts([here, there])
