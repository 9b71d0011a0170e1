"""Two servers on loopback that hold one model between them."""

import os
from contextlib import contextmanager

from tests.processes import ROOT, SMALL, free_port, launched

SCRIPT = ROOT / "run_server.py"


def with_devices(count):
    return {
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(count),
    }


@contextmanager
def two_hosts(
    folder, *follower_flags, dump=None, both=(), leader=(), script=(SCRIPT,), follower_script=None
):
    env = [with_devices(2) | ({"JAX_DUMP_IR_TO": f"{dump}/{i}"} if dump else {}) for i in (0, 1)]
    command = [
        f"--checkpoint_path={folder}",
        "--port=0",
        "--http_port=0",
        *SMALL,
        *both,
    ]
    command += [
        "--max_cache_length=8192",
        f"--coordinator_address=127.0.0.1:{free_port()}",
        "--num_processes=2",
    ]
    with (
        launched(*script, *command, "--process_id=0", *leader, env=env[0]) as first,
        launched(
            *(follower_script or script), *command, "--process_id=1", *follower_flags, env=env[1]
        ) as second,
    ):
        yield first, second
