"""Starts JAX: which devices there are, and how much memory they have."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import jax
from jax._src import hardware_utils  # JAX has no public way to ask without starting libtpu.

from jetllama.engine.hosts import ONE_HOST, Slice, find_slice
from jetllama.errors import ConfigError, UnavailableError, flag
from jetllama.kernels.cpu import limits

_ONLY_SERVE = "only `jetllama serve`, with its own orchestrator, runs on several"


def tpu_attached() -> bool:
    """Whether a TPU is attached, by PCI id as JAX decides. /dev/vfio lists network cards too."""
    chips, _ = hardware_utils.num_available_tpu_chips_and_device_id()
    return bool(chips)


def tpu_allowed() -> bool:
    """Whether JAX will start a TPU that is attached."""
    platforms = jax.config.values["jax_platforms"]
    return not platforms or "tpu" in platforms.split(",")


def attached_slice() -> Slice | None:
    """This host's TPU slice, or None unless it has a TPU in a slice of several hosts."""
    return find_slice() if tpu_attached() else None


def quiet_absent_accelerators() -> None:
    """Keeps an installed plugin quiet if its accelerator is not attached.

    libtpu would ask a cloud metadata server about a TPU, and wait. CUDA's would print a traceback.
    """
    if not hardware_utils.has_visible_nvidia_gpu():
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    if not tpu_attached():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        os.environ.setdefault("TPU_LOG_DIR", "disabled")
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # Its lock guards the chips.


def stay_on_cpu() -> None:
    """Leaves the accelerators alone, for work that needs none. Call it before JAX starts.

    One process holds a host's chips, and on a slice it waits for every other host.
    """
    quiet_absent_accelerators()
    jax.config.update("jax_platforms", "cpu")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # A server may hold libtpu's lock.


def refuse_other_hosts(devices: Sequence[Any]) -> None:
    """Refuses other hosts' devices: a step would wait for ever for those hosts to launch it."""
    if any(device.process_index != jax.process_index() for device in devices):
        raise ConfigError(
            f"JAX has devices on {jax.process_count()} hosts, and {_ONLY_SERVE}; run that on every "
            "host, or keep this process to one"
        )


@cache
def _jax_owner_pid() -> int:
    return os.getpid()


def refuse_forked_process() -> None:
    """Refuses to run in a fork of the first caller, which lacks JAX's threads and would hang."""
    if _jax_owner_pid() != os.getpid():
        raise UnavailableError(
            "this process was forked after an engine started, and JAX cannot run in it; use "
            "multiprocessing's `spawn` method, or share one LLM between threads"
        )


@contextmanager
def apart_from_callers_settings() -> Iterator[None]:
    """Lifts the mesh and the transfer guard that a trainer may have set on this thread."""
    with jax.set_mesh(None), jax.transfer_guard("allow"):
        yield


def find_devices() -> list[Any]:
    """The devices of a single-host process. Refuses a multi-host slice before libtpu waits."""
    refuse_forked_process()
    quiet_absent_accelerators()
    if tpu_allowed() and (tpu_slice := attached_slice()):
        raise ConfigError(
            f"this TPU slice has {len(tpu_slice.hosts)} hosts, and {_ONLY_SERVE}; run that on "
            f"every host, or use this host's chips alone by setting {ONE_HOST}"
        )
    devices = list(jax.devices())
    refuse_other_hosts(devices)
    return devices


def request_cpu_devices(count: int) -> None:
    """Has JAX split the CPU into this many devices, unless it has started or was told otherwise."""
    is_configured = jax.config.values["jax_num_cpu_devices"] > 0
    if count > 1 and not is_configured and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def replica_devices(devices: list[Any], replicas: int, each: int | None) -> list[list[Any]]:
    """Consecutive devices for each replica. JAX numbers a slice so that these are neighbours."""
    if replicas == 1:
        return [devices]
    size = each or len(devices) // replicas
    if not 0 < replicas * size <= len(devices):
        also = f" or {flag('tensor_parallel')}" if each else ""
        raise ConfigError(
            f"{flag('data_parallel', replicas)} needs {replicas * (each or 1)} devices, and "
            f"there are {len(devices)}; lower it{also}"
        )
    return [devices[start : start + size] for start in range(0, replicas * size, size)]


def idle_devices_advice(devices: int, replicas: int, each: int) -> str | None:
    """What to tell a user whose replicas, of `each` devices, leave some of `devices` unused."""
    idle = devices - replicas * each
    if not idle:
        return None
    if idle >= each:
        more = f"{flag('data_parallel', devices // each)} {flag('tensor_parallel', each)}"
    else:
        more = f"{flag('data_parallel', devices)} {flag('tensor_parallel', 1)}, if the model fits one device,"
    return f"{idle} of the {devices} devices are idle; {more} would use more of them"


def memory_per_device(devices: list[Any], replicas: int = 1) -> int | None:
    """Each device's total memory, in bytes.

    Free memory would vary between starts, and the KV cache's size is a compiled shape. None if the
    device does not report its memory, as with some of CUDA's allocators.
    """
    local = [d for d in devices if d.process_index == jax.process_index()] or jax.local_devices()
    if devices[0].platform == "cpu":
        return limits.memory_bytes() // (len(local) * replicas)
    return (local[0].memory_stats() or {}).get("bytes_limit") or None


def return_freed_memory() -> None:
    """Hands the host's freed arrays back to the system. glibc would keep those of up to 32 MiB."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
