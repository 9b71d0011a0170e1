import pytest

from jetllama.tokenization.loading import load_tokenizer
from jetllama.util.files import open_folder


@pytest.fixture(scope="session")
def llama2(data):
    return load_tokenizer(None, str(data / "llama2-tokenizer.model"))


@pytest.fixture(scope="session")
def llama3(data):
    return load_tokenizer(None, str(data / "llama3-tokenizer.model"))


@pytest.fixture(scope="session")
def llama2_json_folder(data, tmp_path_factory):
    """Llama 2's tokenizer as `transformers` converts it: byte fallback, and a space in front."""
    import transformers

    source, folder = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("json")
    (source / "tokenizer.model").symlink_to(data / "llama2-tokenizer.model")
    transformers.LlamaTokenizer.from_pretrained(source, add_bos_token=True).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def llama2_json(llama2_json_folder):
    return load_tokenizer(open_folder(llama2_json_folder))


@pytest.fixture(scope="session")
def byte_level(tiny):
    return load_tokenizer(open_folder(tiny))


@pytest.fixture(scope="session", params=["llama2", "llama3", "llama2_json", "byte_level"])
def tokenizer(request):
    return request.getfixturevalue(request.param)
