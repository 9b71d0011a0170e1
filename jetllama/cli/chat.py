"""`jetllama chat`: a conversation at the terminal, or completions for a script."""

from dataclasses import asdict, dataclass, replace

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


GROUPS = (EngineConfig, ChatFlags, SamplingFlags)


def run(engine: EngineConfig, chat: ChatFlags, sampling: SamplingFlags) -> None:
    from jetllama.api.generation_config import suggested_sampling
    from jetllama.cli.conversation import ChatSession, converse
    from jetllama.llm import LLM

    options = {"max_tokens": chat.max_tokens, "seed": chat.seed, "num_beams": chat.num_beams}
    params = sampling.params({}, **options)  # Refuses a bad value before anything is loaded.
    opening = [{"role": "system", "content": chat.system}] if chat.system else []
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
        if chat.num_beams == 1:
            params = sampling.params(suggested_sampling(llm.tokenizer.generation_config), **options)
        if not chat.prompt:
            llm.warm_up()
            converse(ChatSession(llm, params, lora), opening, raw=chat.raw)
            return
        if chat.raw:
            results = llm.generate(chat.prompt, params, lora=lora)
        else:
            conversations = [[*opening, {"role": "user", "content": text}] for text in chat.prompt]
            results = llm.chat(conversations, params, lora=lora)
        for result in results:
            print(result.text)
