"""`jetllama serve`."""

from jetllama.api.config import EngineConfig
from jetllama.cli.flags import SamplingFlags
from jetllama.server.config import ServerConfig

GROUPS = (EngineConfig, ServerConfig, SamplingFlags)


def run(engine: EngineConfig, server: ServerConfig, sampling: SamplingFlags) -> int:
    from jetllama.server.serve import serve
    from jetllama.server.settings import Settings

    sampling.check()
    return serve(Settings(engine, server, server.tenants(), sampling.given()))
