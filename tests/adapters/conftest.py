import os

import pytest

from tests.adapters import making


@pytest.fixture(scope="session")
def adapters(tiny, tmp_path_factory):
    """One of each kind for the tiny model, by name."""
    return making.write_each(tiny, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="session")
def last_jetstream():
    """The environment of a process that imports JetStream's last version."""
    if "JETLLAMA_TEST_JETSTREAM" not in os.environ:
        pytest.skip("JETLLAMA_TEST_JETSTREAM is not set; see docs/testing.md")
    paths = [os.environ["JETLLAMA_TEST_JETSTREAM"], os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
