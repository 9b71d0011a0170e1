"""One model on several hosts. Process 0 schedules, and the others launch what it launches.

Steps travel through `jax.distributed`'s key-value store, where a waiting host sleeps; waiting in
a collective would spin, and time out. If a host dies, JAX's heartbeat ends the rest.
Anyone who reaches that store can read and write it, so steps are encrypted, under a key that
travels over the devices' own links.
"""

import json
import logging
import os
import secrets
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from importlib.metadata import version
from itertools import count
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax._src.distributed import global_state  # JAX has no public name for the store.
from jax.experimental import multihost_utils

from jetllama.engine import new_weights
from jetllama.engine.devices import attached_slice, quiet_absent_accelerators, tpu_allowed
from jetllama.engine.distributed.step_messages import (
    KEY_BYTES,
    StepCipher,
    decode_step,
    encode_step,
)
from jetllama.engine.hosts import ONE_HOST, Slice
from jetllama.engine.layout import Layout
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.engine.operations import PackedOperation, State
from jetllama.engine.runner import Runner, warm_up
from jetllama.engine.self_test.run import Failures
from jetllama.errors import ConfigError, StepError, first_line
from jetllama.kernels.backend import Kernel
from jetllama.models.decoder import Decoder

logger = logging.getLogger(__name__)
_COORDINATOR_PORT = "8482"  # JAX's own choice on TPU.
_JOIN_SECONDS = 300
_HEARTBEAT_SECONDS = 20
_WAIT_MS = 3600 * 1000  # The slowest host may be downloading or compiling.
_STEPS_KEPT = 256  # Collectives keep a follower within a few steps of the leader.
_LARGE_STEP_BYTES = 1 << 20  # Larger steps, which carry an adapter or images, are deleted sooner.
_LARGE_STEPS_KEPT = 64
_STOP = b"stop"
_READ_WEIGHTS = b"read weights from "  # A path follows.
_SWAP_WEIGHTS = b"swap weights"
_LOCAL_SETTINGS = (
    "checkpoint_path",
    "tokenizer_path",
    "chat_template",
    "compile_cache_dir",
    "profile_dir",
    "lora",  # Process 0 alone reads adapters.
    "lora_dir",
    "allowed_media_domains",
    "default_chat_template_kwargs",
)


class Membership(NamedTuple):
    coordinator: str  # Process 0's host:port.
    processes: int
    process_id: int


def _membership_of_slice(
    tpu_slice: Slice, address: str | None, processes: int | None, process_id: int | None
) -> Membership:
    """Fills in what the user left out. libtpu joins every host, so all must take part."""
    hosts = len(tpu_slice.hosts)
    if processes not in (None, hosts) or (process_id or 0) >= hosts:
        raise ConfigError(
            f"this TPU slice has {hosts} hosts, and all must take part; drop --num_processes and "
            f"--process_id, or use this host's chips alone by setting {ONE_HOST}"
        )
    address = address or os.environ.get("JAX_COORDINATOR_ADDRESS")
    if address is None and process_id not in (None, tpu_slice.worker):
        raise ConfigError(
            f"--process_id={process_id} is given to worker {tpu_slice.worker}; to number the hosts "
            "yourself, also give process 0's --coordinator_address"
        )
    port = os.environ.get("JAX_COORDINATOR_PORT", _COORDINATOR_PORT)
    return Membership(
        coordinator=address or f"{tpu_slice.hosts[0]}:{port}",
        processes=hosts,
        process_id=tpu_slice.worker if process_id is None else process_id,
    )


def find_membership(
    address: str | None, processes: int | None, process_id: int | None
) -> Membership | None:
    """This process's membership, from the flags and any TPU slice. None if it runs alone."""
    if (tpu_allowed() or processes is None) and (tpu_slice := attached_slice()):
        return _membership_of_slice(tpu_slice, address, processes, process_id)
    if address is None and (processes or 1) == 1 and not process_id:
        return None
    if address is None or processes is None or process_id is None:
        raise ConfigError("give all of --coordinator_address, --num_processes and --process_id")
    return Membership(address, processes, process_id)


def join(address: str | None, processes: int | None, process_id: int | None) -> bool:
    """Joins the other hosts, if any, and waits for them all. Returns whether there are any."""
    quiet_absent_accelerators()
    member = find_membership(address, processes, process_id)
    if member is None:
        return False
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    # Hosts compile from different call stacks. If those are recorded, the hosts' programs differ,
    # and collectives then wait for ever.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    logger.info(
        "Process %d of %d, waiting up to %d s for the other hosts at %s",
        member.process_id,
        member.processes,
        _JOIN_SECONDS,
        member.coordinator,
    )
    loopback = member.coordinator.startswith(("127.", "localhost:"))
    jax.distributed.initialize(
        member.coordinator,
        member.processes,
        member.process_id,
        cluster_detection_method="deactivate",
        initialization_timeout=_JOIN_SECONDS,
        coordinator_bind_address=member.coordinator if loopback else None,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=_HEARTBEAT_SECONDS,
    )
    return member.processes > 1


def is_leader() -> bool:
    """Whether this is the user's process 0. `jax.process_index()` follows the slice's wiring."""
    return global_state.process_id == 0


def _store() -> Any:
    return global_state.client


def _exchange(topic: str, mine: Any) -> list[Any]:
    """Gives every host this one's JSON value, and returns each host's."""
    _store().key_value_set(f"jetllama/{topic}/{global_state.process_id}", json.dumps(mine))
    return [
        json.loads(_store().blocking_key_value_get(f"jetllama/{topic}/{host}", _WAIT_MS))
        for host in range(global_state.num_processes)
    ]


def _gather_failures(mine: Failures) -> Failures:
    """A kernel that fails on any host is replaced on all, since they must run the same programs."""
    return {
        Kernel(name): f"on process {host}, {fault}"
        for host, theirs in enumerate(_exchange("kernels", mine))
        for name, fault in theirs.items()
    }


def _check_same_settings(loader: ModelLoader, layout: Layout) -> None:
    """Refuses hosts whose settings differ. Each sees all the settings, so all refuse together."""
    mine = {f"--{k}": v for k, v in asdict(loader.config).items() if k not in _LOCAL_SETTINGS}
    mine |= {
        "the model": repr(loader.checkpoint.config),
        "the stored scheme": loader.checkpoint.scheme,
        "the dtype": layout.backend.dtype.name,
    }
    mine |= {name: version(name) for name in ("jetllama", "jax")}
    mine["the number of devices"] = jax.local_device_count()
    mine["the number of cache pages that fit (see --cache_tokens)"] = layout.pages
    mine["the room for adapters (see --max_loras)"] = layout.lora_slots
    mine["a checksum of the weights"] = loader.checkpoint.checksum()
    first, *others = _exchange("settings", mine)
    for host, theirs in enumerate(others, 1):
        for name in first:
            if theirs.get(name) != first[name]:
                raise ConfigError(
                    f"{name} is {first[name]} on process 0 but {theirs.get(name)} on process {host}; "
                    "start every host the same way"
                )


class _HostRunner(Runner):
    cipher: StepCipher  # Set once every host is ready.
    _reads = 0  # How many times new weights have been read.

    def _read_own_shards(self, path: str) -> tuple[Decoder, int]:
        if not new_weights.has_room_for_more_weights(self.layout):
            raise ConfigError(
                "there is no room for a second copy of the weights; lower --cache_tokens"
            )
        checkpoint = new_weights.open_source(path, self.layout)
        return new_weights.read_weights(checkpoint, self.layout), checkpoint.checksum()

    def read_with_other_hosts(self, path: str) -> Decoder:
        """Reads this host's shards of new weights. If any host cannot, all of them refuse."""
        self._reads += 1
        model, checksum, fault = None, None, None
        try:
            model, checksum = self._read_own_shards(path)
        except Exception as error:  # The others are waiting, whatever went wrong.
            fault = first_line(error)
        faults, checksums = zip(*_exchange(f"weights/{self._reads}", [fault, checksum]))
        for host, theirs in enumerate(faults):
            if theirs is not None:
                raise ConfigError(f"on process {host}, {theirs}")
        if len(set(checksums)) > 1:
            raise ConfigError(f"{path} holds different weights on different hosts")
        assert model is not None
        return model


HostRunnerT = TypeVar("HostRunnerT", bound=_HostRunner)


def _share_key() -> bytes:
    """Broadcasts process 0's random encryption key to every host."""
    own = np.frombuffer(secrets.token_bytes(KEY_BYTES), np.uint32)
    return np.asarray(multihost_utils.broadcast_one_to_all(own, is_source=is_leader())).tobytes()


def _load(runner_type: type[HostRunnerT], loader: ModelLoader) -> HostRunnerT:
    """Loads this host's shards and compiles its programs. Returns when every host is ready."""
    layout = loader.layout(list(jax.devices()))
    _check_same_settings(loader, layout)
    if len({device.process_index for device in layout.mesh.devices.flat}) < jax.process_count():
        raise ConfigError(
            f"the model splits over {layout.partition.devices} of {jax.device_count()} devices, which "
            "leaves a host idle; use fewer hosts, or change --tensor_parallel"
        )
    loaded = loader.load(layout, _gather_failures)
    runner = runner_type(loaded.layout, loaded.model, loaded.profiler)
    runner.load_seconds = loaded.load_seconds
    warm_up([(runner, *program) for program in runner.step_programs()])
    _store().wait_at_barrier("jetllama/ready", _WAIT_MS)
    runner.cipher = StepCipher(_share_key())
    return runner


def _step_key(number: int) -> str:
    """A step's key in the store. Keys are grouped in folders, to delete old steps in bulk."""
    return f"jetllama/steps/{number // _STEPS_KEPT}/{number}"


class Leader(_HostRunner):
    """Process 0's runner, which sends each step to the other hosts before launching it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._steps_sent = 0
        self._large_steps: set[int] = set()
        self._sending = threading.Lock()

    def _send(self, message: bytes) -> None:
        with self._sending:
            self._store_message(message)

    def _store_message(self, message: bytes) -> None:
        _store().key_value_set_bytes(
            _step_key(self._steps_sent), self.cipher.encrypt(self._steps_sent, message)
        )
        if len(message) > _LARGE_STEP_BYTES:
            self._large_steps.add(self._steps_sent)
        self._steps_sent += 1
        if (old := self._steps_sent - _LARGE_STEPS_KEPT) in self._large_steps:
            self._large_steps.remove(old)
            _store().key_value_delete(_step_key(old))
        if self._steps_sent % _STEPS_KEPT == 0 and self._steps_sent >= 2 * _STEPS_KEPT:
            _store().key_value_delete(f"jetllama/steps/{self._steps_sent // _STEPS_KEPT - 2}/")

    def new_state(self) -> State:
        if self._steps_sent:
            raise StepError("hosts cannot be brought back in step after a failure")
        return super().new_state()

    def launch(self, state: State, packed_step: list[PackedOperation]) -> list[jax.Array]:
        self._send(encode_step(packed_step))
        return super().launch(state, packed_step)

    def can_read_weights_while_serving(self) -> bool:
        """Hosts cannot give up their cache to make room, so one that has none refuses."""
        return True

    def read_weights(self, source: new_weights.WeightSource) -> Decoder:
        assert isinstance(source, str)
        self._send(_READ_WEIGHTS + source.encode())
        return self.read_with_other_hosts(source)

    def swap_weights(self, model: Decoder) -> None:
        self._send(_SWAP_WEIGHTS)
        super().swap_weights(model)

    def stop_followers(self) -> None:
        self._send(_STOP)


def _receive(number: int) -> bytes:
    while True:
        try:
            return bytes(_store().blocking_key_value_get_bytes(_step_key(number), _WAIT_MS))
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise


def load_leader(loader: ModelLoader) -> Leader:
    return _load(Leader, loader)


def load_follower(loader: ModelLoader) -> _HostRunner:
    return _load(_HostRunner, loader)


def _free_refused_weights(reading: Future[Decoder]) -> None:
    if error := reading.exception():
        error.__traceback__ = None  # Its frames hold them.


def follow(runner: _HostRunner) -> None:
    """Launches the leader's steps, until the leader has drained and sends the stop message."""
    state = runner.new_state()
    previous: list[jax.Array] = []
    reader = ThreadPoolExecutor(1)  # So that steps go on while new weights are read.
    reading: Future[Decoder] = Future()
    logger.info("Following process 0")
    for number in count():
        message = runner.cipher.decrypt(number, _receive(number))
        if message == _STOP:
            return
        if message.startswith(_READ_WEIGHTS):
            path = message.removeprefix(_READ_WEIGHTS).decode()
            reading = reader.submit(runner.read_with_other_hosts, path)
            reading.add_done_callback(_free_refused_weights)
        elif message == _SWAP_WEIGHTS:
            runner.use_weights(reading.result())
        else:
            outputs = runner.launch(state, decode_step(message))
            jax.block_until_ready(previous)  # A failure on this host must not go unnoticed.
            previous = outputs
