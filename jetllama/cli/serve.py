"""`jetllama serve`."""

from dataclasses import replace
from typing import Any

from jetllama.cli.flags import SamplingFlags
from jetllama.engine.config import EngineConfig
from jetllama.server.config import ServerConfig

GROUPS = (EngineConfig, ServerConfig, SamplingFlags)


_SUGGESTED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def _suggested_by_checkpoint(engine: EngineConfig) -> dict[str, Any]:
    from jetllama.engine.source import Source

    folder = Source.open(engine).checkpoint.side_files
    config = folder.json("generation_config.json") if folder else {}
    suggested = {name: config[name] for name in _SUGGESTED if config.get(name) is not None}
    if config.get("do_sample") is False:
        return suggested | {"temperature": 0.0}
    return {"temperature": 1.0} | suggested if config.get("do_sample") else suggested


def run(engine: EngineConfig, server: ServerConfig, sampling: SamplingFlags) -> int:
    from jetllama.server.link import Settings
    from jetllama.server.serve import serve

    defaults = _suggested_by_checkpoint(engine) if server.generation_config else {}
    defaults |= sampling.given()
    return serve(Settings(engine, server, replace(sampling.params(), **defaults), defaults))
