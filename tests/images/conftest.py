import pytest

from tests.images import pictures


@pytest.fixture(scope="session")
def idefics3(tmp_path_factory):
    return pictures.write_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="session")
def gemma3(tmp_path_factory):
    return pictures.write_gemma3(tmp_path_factory.mktemp("gemma3"))
