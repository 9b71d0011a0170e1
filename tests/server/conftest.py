import pytest

from tests import checkpoints as ck


@pytest.fixture(scope="session")
def endless(tiny, tmp_path_factory):
    """No token ends its answers."""
    folder = tiny
    for file in ("config.json", "generation_config.json", "tokenizer_config.json"):
        target = tmp_path_factory.mktemp("endless")
        folder = ck.edited_copy(folder, target, file, drop=("eos_token_id", "eos_token"))
    return folder
