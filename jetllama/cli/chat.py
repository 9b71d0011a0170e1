"""`jetllama chat`: a conversation at the terminal, or completions for a script."""

import sys
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from jetllama.api.config import EngineConfig
from jetllama.cli.flags import SamplingFlags
from jetllama.errors import ConfigError
from jetllama.util.options import option


@dataclass(frozen=True)
class ChatFlags:
    prompt: list[str] | None = option(
        None, "Answer this and exit. May be repeated.", free_text=True
    )
    raw: bool = option(False, "Continue the text as it is, with no chat template.")
    system: str | None = option(None, "A system message.", free_text=True)
    max_tokens: int = option(1024, "The longest answer.")
    num_beams: int = option(1, "Above 1, search with beams. The answer then appears all at once.")
    seed: int | None = option(None, "Makes sampling repeatable.")
    server: str | None = option(
        None, "The URL of a running server to talk to. The model is then one of its names."
    )
    api_key: str | None = option(None, "That server's key. Default: $JETLLAMA_API_KEY.")


GROUPS = (EngineConfig, ChatFlags, SamplingFlags)


def _with_server(url: str, engine: EngineConfig, chat: ChatFlags, options: dict[str, Any]) -> None:
    from jetllama.cli.terminal.printing import write
    from jetllama.cli.terminal.reading import converse
    from jetllama.cli.terminal.session import Session
    from jetllama.cli.terminal.speakers import RemoteSpeaker

    for entry in fields(engine):
        names_the_model = entry.name in ("checkpoint_path", "model")
        if not names_the_model and getattr(engine, entry.name) != entry.default:
            raise ConfigError(f"--{entry.name} has no effect with --server; give it to the server")
    speaker = RemoteSpeaker(url, chat.api_key, engine.checkpoint_path or engine.model)
    session = Session(speaker, options, chat.system or "", chat.raw)
    if not chat.prompt:
        converse(session)
    for text in chat.prompt or ():
        for delta in speaker.answer(session.prompt_for(text), options):
            write(delta.text, sys.stdout)
        print()


def _in_this_process(engine: EngineConfig, chat: ChatFlags, options: dict[str, Any]) -> None:
    from jetllama.cli.terminal.printing import write
    from jetllama.cli.terminal.reading import converse
    from jetllama.cli.terminal.session import Session
    from jetllama.cli.terminal.speakers import LocalSpeaker
    from jetllama.llm import LLM

    adapters = engine.adapter_paths()
    lora = next(iter(adapters), None)
    if len(adapters) > 1 or engine.lora_dir:
        raise ConfigError("chat answers with one adapter; give one --lora, and no --lora_dir")
    # The cache is sized for the sequences that can run at once, which may be only one.
    prompts = len(chat.prompt) if chat.prompt else 1
    running = min(engine.batch_size, prompts * chat.num_beams)
    with LLM(**asdict(replace(engine, batch_size=running))) as llm:
        if not chat.raw and llm.tokenizer.chat_template is None:
            raise ConfigError(
                "this model has no chat template; give --chat_template, or add --raw to continue plain text"
            )
        speaker = LocalSpeaker(llm, lora)
        session = Session(speaker, options, chat.system or "", chat.raw)
        if not chat.prompt:
            llm.warm_up()
            converse(session)
            return
        for result in speaker.answer_all(list(map(session.prompt_for, chat.prompt)), options):
            write(f"{result.text}\n", sys.stdout)


def run(engine: EngineConfig, chat: ChatFlags, sampling: SamplingFlags) -> None:
    options: dict[str, Any] = {"max_tokens": chat.max_tokens}
    if chat.seed is not None:
        options["seed"] = chat.seed
    if chat.num_beams != 1:  # Another server may not know the field.
        options["num_beams"] = chat.num_beams
    sampling.check(**options)
    options |= sampling.given()
    if chat.server:
        _with_server(chat.server, engine, chat, options)
    else:
        _in_this_process(engine, chat, options)
