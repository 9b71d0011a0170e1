"""The commands on a host of a TPU slice, whose chips and metadata server are stand-ins."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests import checkpoints as ck
from tests.compiling import needs_libtpu
from tests.processes import SMALL, assert_refused, decode, free_port, launched
from tests.slices import AS_ON_A_TPU_VM, MAIN, WITH_A_TPU, metadata_server

pytestmark = pytest.mark.slow
TWO_HOSTS = "w-0:1:127.0.0.1,w-1:2:127.0.0.1"
# A slice numbers its processes by its wiring. Here that is the reverse of the workers' numbers.
WIRED_IN_REVERSE = """
make_client = xla_bridge.xla_client.make_cpu_client
def make_reversed_client(node_id, **options):
    print(f"process_index {1 - node_id}", flush=True)
    return make_client(node_id=1 - node_id, **options)
xla_bridge.xla_client.make_cpu_client = make_reversed_client
"""


@pytest.fixture
def worker_0():
    with metadata_server(0, TWO_HOSTS) as server:
        yield server


def run(script, *arguments, env):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("environment", ["TPU VM", "GKE"])
def test_hosts_find_each_other_and_worker_0_serves_whatever_its_index(endless, environment):
    script = WITH_A_TPU + WIRED_IN_REVERSE + MAIN
    flags = [f"--checkpoint_path={endless}", "--port=0", "--http_port=0", *SMALL]
    shared = {"JAX_COORDINATOR_PORT": str(free_port()), "JAX_NUM_CPU_DEVICES": "1"}
    with ExitStack() as stack:
        hosts = []
        for worker in (0, 1):
            metadata = stack.enter_context(metadata_server(worker, TWO_HOSTS))
            env = metadata.env | shared
            if environment == "GKE":
                metadata.attributes = {}
                env |= {"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1", "TPU_WORKER_ID": str(worker)}
            hosts.append(stack.enter_context(launched("-c", script, "serve", *flags, env=env)))
        leader, follower = hosts
        leader.wait()
        assert "process_index 1" in leader.log and "on 2 device(s)" in leader.log
        prompt = [0, *ck.random_ids(40)]
        assert decode(leader.stub(), prompt, 12)[0] == ck.oracle_greedy(endless, prompt, 12)
        assert "Following process 0" in follower.log and "Serving" not in follower.log
        leader.process.terminate()
        assert [host.process.wait(60) for host in hosts] == [0, 0], leader.log + follower.log


@pytest.mark.parametrize(
    "command",
    [
        "chat --checkpoint_path={tiny} --prompt=Why?",
        "eval --checkpoint_path={tiny} --text={tiny}/config.json",
        "check",
        "serve --checkpoint_path={tiny} --port=0 --orchestrator=jetstream",
        "serve --checkpoint_path={tiny} --port=0 --num_processes=1",
    ],
)
def test_a_command_for_one_host_refuses_before_libtpu_starts(tiny, worker_0, command):
    done = run(AS_ON_A_TPU_VM + MAIN, *command.format(tiny=tiny).split(), env=worker_0.env)
    assert_refused(done, "has 2 hosts", "TPU_PROCESS_BOUNDS=1,1,1")


ENGINES = """
from jetllama import LLM, ConfigError, EngineConfig
from jetllama.engine.jetstream_engine import JetStreamEngine
from jetllama.runtime.startup import start_engine
config = EngineConfig(sys.argv[1])
as_a_ray_replica = lambda: start_engine(config)
for start in (lambda: LLM(sys.argv[1]), lambda: JetStreamEngine.create(config), as_a_ray_replica):
    try:
        start()
    except ConfigError as error:
        print(error)
"""


def test_each_python_entry_point_refuses_before_libtpu_starts(tiny, worker_0):
    done = run(AS_ON_A_TPU_VM + ENGINES, tiny, env=worker_0.env)
    assert (done.returncode, done.stdout.count("this TPU slice has 2 hosts")) == (0, 3), done.stderr


def test_a_process_that_is_confined_to_one_host_goes_on_to_its_chips(tiny, worker_0):
    env = worker_0.env | {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1"}
    flags = [f"--checkpoint_path={tiny}", "--port=0", "--http_port=0"]
    done = run(AS_ON_A_TPU_VM + MAIN, "serve", *flags, env=env)
    assert "the TPU backend was started" in done.stderr and not worker_0.asked


def test_a_process_that_is_kept_to_the_cpu_runs_alone(tiny, worker_0):
    flags = [f"--checkpoint_path={tiny}", *SMALL, "--prompt=Why?", "--max_tokens=1"]
    done = run(WITH_A_TPU + MAIN, "chat", *flags, env=worker_0.env)
    assert (done.returncode, worker_0.asked) == (0, []), done.stderr


def test_convert_leaves_the_chips_alone(tiny, worker_0, tmp_path):
    flags = [f"--input_checkpoint_dir={tiny}", f"--output_checkpoint_dir={tmp_path}"]
    done = run(AS_ON_A_TPU_VM + MAIN, "convert", *flags, "--quantize_weights", env=worker_0.env)
    assert done.returncode == 0 and (tmp_path / "jetllama.json").exists(), done.stderr


@pytest.mark.optimized
@needs_libtpu
def test_plan_leaves_the_chips_alone(tiny, worker_0):
    # The compiler is the real libtpu, so it is told what a TPU VM's metadata would tell it.
    script = AS_ON_A_TPU_VM + "os.environ['TPU_SKIP_MDS_QUERY'] = '1'\n" + MAIN
    env = worker_0.env | {
        "TPU_ACCELERATOR_TYPE": "v5litepod-8",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_LOG_DIR": "disabled",
    }
    flags = [f"--checkpoint_path={tiny}", "--topology=v5e-1", "--max_batch_tokens=16", "--json"]
    done = run(script, "plan", *flags, env=env)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["pallas_calls"] > 0
