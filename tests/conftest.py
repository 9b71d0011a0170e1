import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from jetllama.engine.devices import quiet_absent_accelerators
from jetllama.errors import spelling_flags

gc.set_threshold(50_000)  # Importing and tracing make millions of objects, and few cycles.
quiet_absent_accelerators()
# Spinning threads would take the other worker's core. Tests of threading ask for their own.
os.environ.setdefault("JETLLAMA_NUM_THREADS", "1")

import jax  # noqa: E402

from tests import checkpoints, compiling, loopback, lora_files, published  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    loopback.install(config)


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """Shared by this run's tests and the processes that they start, and by nothing else."""
    folder = tmp_path_factory.mktemp("xla")
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Workers share only jetllama's own programs, since JAX's entries can be read half written.
        shared = tmp_path_factory.getbasetemp().parent / "programs"
        shared.mkdir(exist_ok=True)
        (folder / "programs").symlink_to(shared)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A hook, since a fixture would come too late for the servers that a whole file shares."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if not item.get_closest_marker("optimized"):
            compiling.compile_quickly(monkeypatch)
        if item.get_closest_marker("one_size_of_step"):
            compiling.use_one_size_of_step(monkeypatch)
        return (yield)


@pytest.fixture
def as_a_command():
    """Messages spell options as flags, as they do under `jetllama`'s own entry point."""
    with spelling_flags():
        yield


@pytest.fixture(params=published.SOURCES)
def source(request):
    """Runs a test on our own files, and again on the published ones if their folder is given."""
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A seeded Llama with 8 heads over 2 KV heads, as a Hugging Face folder."""
    return checkpoints.write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def endless(tiny, tmp_path_factory):
    """No token ends its answers."""
    folder = tiny
    for file in ("config.json", "generation_config.json", "tokenizer_config.json"):
        target = tmp_path_factory.mktemp("endless")
        folder = checkpoints.edited_copy(folder, target, file, drop=("eos_token_id", "eos_token"))
    return folder


@pytest.fixture(scope="session")
def smol():
    return checkpoints.download()


@pytest.fixture(scope="session")
def adapters(tiny, tmp_path_factory):
    """One of each kind for the tiny model, by name."""
    return lora_files.write_each(tiny, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="session")
def last_jetstream():
    """The environment of a process that imports JetStream's last version."""
    if "JETLLAMA_TEST_JETSTREAM" not in os.environ:
        pytest.skip("JETLLAMA_TEST_JETSTREAM is not set; see docs/testing.md")
    paths = [os.environ["JETLLAMA_TEST_JETSTREAM"], os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def pytest_collection_modifyitems(items):
    for item in items:
        if "smol" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    gc.freeze()  # Or every collection walks all of JAX and torch.
