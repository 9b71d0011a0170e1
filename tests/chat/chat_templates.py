"""Published chat templates, and small ones of our own with the same quirks."""

from functools import cache
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from jetllama.runtime.input_processor import InputProcessor, RequestLimits
from jetllama.tokenization import markers
from jetllama.tokenization.tokenizer import ByteTokenizer
from tests import published

OWN = {  # Each one's format of calls.
    "reasoning": "hermes",
    "describes_parameters": "hermes",
    "tools_in_first_turn": "llama3_json",
    "system_in_last_turn": "mistral",
    "args_marker": "mistral_args",
    "parameter_tags": "qwen3_coder",
    "only_asks_for_calls": "granite3",
    "last_system_only": "deepseek_r1",
    "no_system": None,
    "pythonic": "pythonic",
    "empty_tags": "llama3_json",
    "channels": "harmony",
    "results_in_turn": "gemma4",
    "call_lines": "olmo3",
    "thinking_parts": "mistral_args",
}
LIKE = {  # For each published template, the one of our own that has its format of calls.
    "Mistral-Small-3.2-24B-Instruct-2506": "args_marker",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "describes_parameters",
    "Qwen-Qwen2.5-7B-Instruct": "reasoning",
    "Qwen-Qwen3-0.6B": "reasoning",
    "Qwen3-Coder": "parameter_tags",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "last_system_only",
    "google-gemma-2-2b-it": "no_system",
    "ibm-granite-granite-3.3-2B-Instruct": "only_asks_for_calls",
    "meta-llama-Llama-3.1-8B-Instruct": "tools_in_first_turn",
    "meta-llama-Llama-3.2-3B-Instruct": "tools_in_first_turn",
    "meta-llama-Llama-3.3-70B-Instruct": "tools_in_first_turn",
    "mistralai-Mistral-Nemo-Instruct-2407": "system_in_last_turn",
    "unsloth-mistral-Devstral-Small-2507": "args_marker",
    "Qwen3.5-4B": "parameter_tags",
    "allenai-Olmo-3-7B-Instruct-SFT": "call_lines",
    "google-gemma-4-31B-it": "results_in_turn",
    "meta-llama-Llama-4-transformers": "empty_tags",
    "microsoft-Phi-3.5-mini-instruct": "no_system",
    "microsoft-Phi-4-mini-instruct": "no_system",
    "mistralai-Ministral-3-14B-Reasoning-2512": "thinking_parts",
    "openai-gpt-oss-120b": "channels",
}
FORMATS = OWN | {  # Of every template that is at hand.
    name: OWN[own] for name, own in LIKE.items() if published.has(f"templates/{name}.jinja")
}
END_OF_TURN = ("</s>", "<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>")
END_OF_TURN += ("<|eot|>", "<|return|>", "<|call|>", "<turn|>", markers.GEMMA_RESPONSE)


def source_of(name):
    if name in OWN:
        return (Path(__file__).parent / f"templates/{name}.jinja").read_text()
    return published.path(f"templates/{name}.jinja").read_text()


def at_hand(*names):
    return [name for name in names if name in FORMATS]


@cache
def processor_with(source):
    """Text is bytes, and every marker is a special token."""
    tokenizer = ByteTokenizer(256)
    names = dict.fromkeys(["<s>", *END_OF_TURN, *markers.ALL])
    tokenizer.specials = {name: token for token, name in enumerate(names, 256)}
    tokenizer.pieces += [b""] * len(names)
    tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
    tokenizer.stop_ids = frozenset(map(tokenizer.specials.get, END_OF_TURN))
    tokenizer.chat_template = source
    length = 1 << 16
    return InputProcessor(
        tokenizer, RequestLimits(len(tokenizer.pieces), length, length, 1, 16, 4096, length)
    )


def processor_for(name):
    return processor_with(source_of(name))


def as_transformers_renders(name, messages, tools=None, **options):
    options = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"} | options
    (text,), _ = render_jinja_template([messages], tools, chat_template=source_of(name), **options)
    return text
