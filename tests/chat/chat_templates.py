"""Published chat templates, and small ones of our own with the same quirks."""

import os
from functools import cache
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from jetllama.runtime.input_processor import InputProcessor, RequestLimits
from jetllama.tokenization import markers
from jetllama.tokenization.tokenizer import ByteTokenizer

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
PUBLISHED = {
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral_args",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3-Coder": "qwen3_coder",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "deepseek_r1",
    "google-gemma-2-2b-it": None,
    "ibm-granite-granite-3.3-2B-Instruct": "granite3",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3_json",
    "meta-llama-Llama-3.2-3B-Instruct": "llama3_json",
    "meta-llama-Llama-3.3-70B-Instruct": "llama3_json",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
    "unsloth-mistral-Devstral-Small-2507": "mistral_args",
    "Qwen3.5-4B": "qwen3_coder",
    "allenai-Olmo-3-7B-Instruct-SFT": "olmo3",
    "google-gemma-4-31B-it": "gemma4",
    "meta-llama-Llama-4-transformers": "llama3_json",
    "microsoft-Phi-3.5-mini-instruct": None,
    "microsoft-Phi-4-mini-instruct": None,
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral_args",
    "openai-gpt-oss-120b": "harmony",
}
FORMATS = OWN | PUBLISHED
END_OF_TURN = ("</s>", "<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>")
END_OF_TURN += ("<|eot|>", "<|return|>", "<|call|>", "<turn|>", markers.GEMMA_RESPONSE)


def source_of(name):
    if name in OWN:
        return (Path(__file__).parent / f"templates/{name}.jinja").read_text()
    if "JETLLAMA_TEST_DATA" not in os.environ:
        pytest.skip("JETLLAMA_TEST_DATA is not set; see docs/testing.md for its files")
    path = Path(os.environ["JETLLAMA_TEST_DATA"]) / f"templates/{name}.jinja"
    if not path.exists():
        pytest.skip(f"JETLLAMA_TEST_DATA has no templates/{path.name}")
    return path.read_text()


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
