from functools import cache

import pytest

from jetllama.tokenization.loading import load_tokenizer
from jetllama.util.files import open_folder
from tests import published, tokenizer_files


def kinds(*names):
    """Parameters for `tokenizer`. Llama 2's kinds come from each source."""
    return [
        pytest.param((name, source), id=f"{name}-{source}")
        for name in names
        for source in (published.SOURCES if name.startswith("llama2") else ["own"])
    ]


@pytest.fixture(scope="session")
def folder_of(tiny, tmp_path_factory):
    """Gives the folder that holds a kind of tokenizer."""
    writers = {
        "llama2": tokenizer_files.write_llama2,
        "llama2_json": tokenizer_files.write_llama2_json,
        "llama3": lambda folder, _: (folder / "tokenizer.model").symlink_to(tokenizer_files.LLAMA3),
    }

    @cache
    def find(kind, source):
        if kind == "byte_level":
            return tiny
        writers[kind](folder := tmp_path_factory.mktemp(kind), source)
        return folder

    return find


@pytest.fixture(scope="session")
def load(folder_of):
    """Gives a kind of tokenizer. One that is a `tokenizer.model` is read with no checkpoint."""

    @cache
    def read(kind, source):
        folder = folder_of(kind, source)
        if (file := folder / "tokenizer.model").exists():
            return load_tokenizer(None, str(file))
        return load_tokenizer(open_folder(folder))

    return read


@pytest.fixture
def llama2(load, source):
    return load("llama2", source)


@pytest.fixture
def llama2_json(load, source):
    return load("llama2_json", source)


@pytest.fixture
def llama3(load):
    return load("llama3", "own")


@pytest.fixture
def byte_level(load):
    return load("byte_level", "own")


@pytest.fixture(params=kinds("llama2", "llama3", "llama2_json", "byte_level"))
def tokenizer(request, load):
    return load(*request.param)
