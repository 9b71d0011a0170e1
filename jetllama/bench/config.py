"""What a user can set about a benchmark. Each field is a flag."""

import math
from dataclasses import dataclass

from jetllama.api.config import DEFAULT_CHECKPOINT
from jetllama.errors import ConfigError
from jetllama.util.options import check_options, option


@dataclass(frozen=True)
class BenchConfig:
    server: str = option("127.0.0.1", "A host, host:port, or for the OpenAI API a URL.")
    port: int | None = option(None, "Default: 9000 for gRPC, 8000 for the OpenAI API.", least=1)
    protocol: str | None = option(
        None, "Default: openai for a URL, else grpc.", among=("grpc", "openai")
    )
    model: str | None = option(None, "The name sent to an OpenAI server. Default: its first.")
    api_key: str | None = option(None, "Default: $JETLLAMA_API_KEY.")
    tls_cert: str | None = option(None, "A PEM certificate to trust. It turns on TLS for gRPC.")
    tokenizer: str = option(DEFAULT_CHECKPOINT, "The served model's: a file, folder or Hub id.")
    dataset: str | None = option(
        None,
        "Default: told from --dataset_path, or random.",
        among=("sharegpt", "jsonl", "text", "random", "shared_prefix"),
    )
    dataset_path: str | None = option(None, "A file of prompts.")
    chat: bool = option(False, "Put a file's prompts in the tokenizer's chat template.")
    num_prompts: int = option(100, "Requests to send. A short file is gone through again.", least=1)
    input_length: int = option(
        128, "Random prompts' mean length in tokens, after any prefix.", least=1
    )
    output_length: int | None = option(None, "Default: as the file's answers, or 128.", least=1)
    length_spread: float = option(0.5, "Random lengths vary by this share either way.", least=0.0)
    prefix_length: int = option(512, "Of shared_prefix.", least=1)
    request_rate: float = option(0.0, "Poisson arrivals a second; 0 sends all at once.", least=0.0)
    concurrency: int | None = option(None, "The most requests in flight.", least=1)
    sweep: str | None = option(None, "Concurrencies to run in turn, such as 1,4,16.")
    warmup: int = option(2, "Requests that are sent first and not counted.", least=0)
    seed: int = option(0, "For prompts and arrivals.")
    timeout: float = option(600.0, "Seconds before a request counts as failed.", least=0.001)
    ignore_eos: bool = option(False, "OpenAI API only.")
    num_beams: int = option(1, "OpenAI API only. Beams are not streamed.", least=1)
    save_result: bool = option(False, "Write the report to --output_dir, as a sweep always does.")
    output_dir: str = option(".", "For the report.")

    def __post_init__(self) -> None:
        check_options(self)
        if self.length_spread > 1 or math.isinf(self.timeout):
            raise ConfigError("--length_spread must be at most 1, and --timeout finite")
        if not self.over_http and (self.ignore_eos or self.num_beams > 1):
            raise ConfigError("--ignore_eos and --num_beams need --protocol=openai")
        if self.sweep is not None and not all(
            n.strip().isdecimal() and int(n) for n in self.sweep.split(",")
        ):
            raise ConfigError(f"--sweep is {self.sweep!r}; give concurrencies such as 1,4,16")

    @property
    def over_http(self) -> bool:
        return self.protocol == "openai" or (self.protocol is None and "://" in self.server)

    @property
    def levels(self) -> list[int | None]:
        """The concurrencies to run in turn. None is no limit."""
        return [int(n) for n in self.sweep.split(",")] if self.sweep else [self.concurrency]
