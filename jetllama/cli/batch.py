"""`jetllama batch`."""

from dataclasses import dataclass

from jetllama.api.config import EngineConfig
from jetllama.errors import ConfigError
from jetllama.util.files import local_path
from jetllama.util.options import option


@dataclass(frozen=True)
class BatchFlags:
    input: str | None = option(None, "JSON Lines, each with a custom_id, a url and a body.")
    output: str | None = option(None, "For the replies. If it has some, the rest are added.")


GROUPS = (EngineConfig, BatchFlags)


def run(engine: EngineConfig, flags: BatchFlags) -> None:
    if not (flags.input and flags.output):
        raise ConfigError("give both --input and --output")
    from jetllama.batch.run import run_batch

    totals = run_batch(engine, local_path(flags.input), local_path(flags.output))
    earlier = f" ({totals.earlier} from an earlier run)" if totals.earlier else ""
    print(f"{flags.output} has {totals.lines} replies{earlier}; {totals.failed} of them are errors")
