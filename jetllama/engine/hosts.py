"""Finds the hosts of the TPU slice that this host belongs to, without starting libtpu.

libtpu joins the whole slice whether or not JAX knows of it, and waits for every host. So this looks
where libtpu will: in the environment, which GKE sets, and then in a TPU VM's instance metadata.
"""

import os
import re
from dataclasses import dataclass

from jetllama.errors import ConfigError, first_line

ONE_HOST = "TPU_PROCESS_BOUNDS=1,1,1 and TPU_CHIPS_PER_PROCESS_BOUNDS=2,2,1"
_METADATA_SECONDS = 5
_METADATA_TRIES = 3


@dataclass(frozen=True)
class Slice:
    hosts: tuple[str, ...]  # Names or addresses, in the order of the workers' numbers.
    worker: int  # This host's number.


def _metadata(key: str) -> str | None:
    """An attribute of this instance, or None if it has no such attribute."""
    import httpx

    if "TPU_SKIP_MDS_QUERY" in os.environ:
        return None
    server = os.environ.get("GCE_METADATA_IP", "metadata.google.internal")
    for _ in range(_METADATA_TRIES):
        try:
            reply = httpx.get(
                f"http://{server}/computeMetadata/v1/instance/attributes/{key}",
                headers={"Metadata-Flavor": "Google"},
                timeout=_METADATA_SECONDS,
                trust_env=False,  # A proxy would describe its own instance.
            )
            return None if reply.status_code == 404 else reply.raise_for_status().text.strip()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = first_line(error)
    raise ConfigError(
        f"cannot learn this TPU slice's hosts from the metadata server at {server} ({cause}); set "
        "TPU_WORKER_HOSTNAMES and TPU_WORKER_ID, with TPU_SKIP_MDS_QUERY=1"
    )


def _confined_to_one_host() -> bool:
    bounds = os.environ.get("TPU_PROCESS_BOUNDS") or os.environ.get("TPU_HOST_BOUNDS") or ""
    return all(size.strip() == "1" for size in bounds.split(","))


def _refuse_multislice(slices: str | None) -> None:
    """Refuses Multislice: slices have no fast links, and libtpu would wait for them all."""
    if slices not in (None, "", "1"):
        raise ConfigError(
            f"this host is in a Multislice job (MEGASCALE_NUM_SLICES is {slices}), and a model "
            "runs on one slice; create each slice on its own"
        )


def _slice_of(hosts: list[str], worker: str | None, origin: str) -> Slice:
    if worker is None or not worker.isdecimal() or int(worker) >= len(hosts):
        raise ConfigError(
            f"this TPU slice has {len(hosts)} hosts, but {origin} is {worker or 'not set'}; "
            f"it must be this host's number, from 0 to {len(hosts) - 1}"
        )
    return Slice(tuple(hosts), int(worker))


def _from_environment(addresses: str) -> Slice | None:
    """Parses comma-separated hosts or host:ports. Processes that share a host use task ids."""
    hosts = [address.strip().partition(":")[0] for address in addresses.strip(", ").split(",")]
    by_task = "TPU_PROCESS_ADDRESSES" in os.environ and "CLOUD_TPU_TASK_ID" in os.environ
    variable = "CLOUD_TPU_TASK_ID" if by_task else "TPU_WORKER_ID"
    return _slice_of(hosts, os.environ.get(variable), variable) if len(hosts) > 1 else None


def _from_metadata() -> Slice | None:
    """Reads the slice from instance metadata. An endpoint is a host, or name:id:address."""
    slices = re.search(r"^MEGASCALE_NUM_SLICES: *'?(\d+)", _metadata("tpu-env") or "", re.MULTILINE)
    _refuse_multislice(slices[1] if slices else None)
    endpoints = (_metadata("worker-network-endpoints") or "").split(",")
    if len(endpoints) == 1:
        return None
    hosts = [endpoint.strip().rpartition(":")[2] for endpoint in endpoints]
    return _slice_of(hosts, _metadata("agent-worker-number"), "its agent-worker-number")


def find_slice() -> Slice | None:
    """This host's slice, or None if libtpu will use this host alone. A TPU must be attached."""
    if _confined_to_one_host():
        return None
    _refuse_multislice(os.environ.get("MEGASCALE_NUM_SLICES"))
    addresses = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES")
    return _from_environment(addresses) if addresses else _from_metadata()
