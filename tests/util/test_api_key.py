import pytest

from jetllama import ConfigError
from jetllama.util.api_key import bearer_headers


def test_the_flag_comes_before_the_environment_and_a_line_end_is_dropped(monkeypatch):
    monkeypatch.setenv("JETLLAMA_API_KEY", "from-a-file\r\n")
    assert bearer_headers("given") == {"authorization": "Bearer given"}
    assert bearer_headers(None) == {"authorization": "Bearer from-a-file"}
    monkeypatch.delenv("JETLLAMA_API_KEY")
    assert bearer_headers(None) == {}


@pytest.mark.parametrize("key", ["secret\nmore", "“secret”"])
def test_a_key_that_no_header_can_carry_is_refused_and_not_quoted(key):
    with pytest.raises(ConfigError, match="cannot carry") as caught:
        bearer_headers(key)
    assert "secret" not in str(caught.value)
