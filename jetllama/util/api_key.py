"""How jetllama's own clients present an API key to a server."""

import os

from jetllama.errors import ConfigError


def bearer_headers(key: str | None) -> dict[str, str]:
    """For `key`, or else the environment's. It is checked here, since a client's error quotes it."""
    key = (key or os.environ.get("JETLLAMA_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError("the API key has a character that a header cannot carry")
    return {"authorization": f"Bearer {key}"} if key else {}
