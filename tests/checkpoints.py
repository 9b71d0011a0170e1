"""Checkpoints to test on, and `transformers` as the oracle for them."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import tokenizers

from jetllama import LLM, EngineConfig, SamplingParams
from jetllama.checkpoint_convert.readers.peft import PeftAdapter
from jetllama.engine.fixed_pages import fixed_tables
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.engine.runner import Runner
from jetllama.runtime.answers import Answers
from jetllama.runtime.input_processor import Query
from jetllama.runtime.local_client import LocalClient
from jetllama.step import NO_ADAPTER, LoadAdapter, Span, Step
from jetllama.util.files import open_folder
from tests.loopback import download_environment

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"tensor_parallel": 1, "batch_size": 4, "max_cache_length": 256, "max_batch_tokens": 32}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "assistant:"
)
QUESTIONS = [
    "Tell me a long story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Why is the sky blue?",
    "List ten cities in Europe, with one fact about each.",
    "Translate into French: 龘 is a rare character, and 🦙 is a llama.",
]
_DOWNLOAD = """
import sys
from jetllama.util.files import HubFolder
folder = HubFolder(sys.argv[1])
for name in sys.argv[2:]:
    print(folder.find(name))
"""


def download(model=SMOL):
    """In a process of its own, which is the only one that may reach beyond loopback."""
    names = ("config", "generation_config", "tokenizer", "tokenizer_config", "special_tokens_map")
    names += ("modules", "1_Pooling/config", "sentence_bert_config", "config_sentence_transformers")
    names += ("preprocessor_config", "processor_config", "chat_template")
    files = [f"{name}.json" for name in names] + ["chat_template.jinja", "model.safetensors"]
    paths = subprocess.check_output(
        [sys.executable, "-c", _DOWNLOAD, model, *files], env=download_environment(), text=True
    )
    return Path(paths.splitlines()[-1]).parent


def write_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(QUESTIONS, trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", None, [("<s>", 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_tiny(folder, shard_size="1GB", **changes):
    import torch
    import transformers

    shape = {
        "vocab_size": 301,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "max_position_embeddings": 16384,
        "initializer_range": 0.1,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**shape, **changes}))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return folder


def edited_copy(source, target, file="config.json", drop=(), **changes):
    shutil.copytree(source, target, dirs_exist_ok=True)
    content = {**json.loads((target / file).read_text()), **changes}
    (target / file).write_text(json.dumps({k: v for k, v in content.items() if k not in drop}))
    return target


@cache
def oracle(folder):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    return model_class(config).from_pretrained(folder, dtype=torch.float32)


def model_class(config):
    """A multimodal config gets its whole model, so that files are laid out as they are published."""
    import transformers

    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def oracle_logits(folder, ids):
    import torch

    with torch.no_grad():
        return oracle(folder)(torch.tensor([ids])).logits[0].numpy()


def oracle_choices(folder, ids, answer):
    """Its likeliest token at each place in `answer`: equal only if that is its greedy answer."""
    return oracle_logits(folder, ids + answer)[len(ids) - 1 : -1].argmax(1).tolist()


def oracle_greedy(folder, ids, count, **options):
    import torch

    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, **options}
    prompt = torch.tensor([ids])
    out = oracle(folder).generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, **options
    )
    return out[0, len(ids) :].tolist()


def small_config(folder, **flags):
    return EngineConfig(**{"checkpoint_path": str(folder), "dtype": "float32", **SMALL, **flags})


def small_llm(folder, **flags):
    return LLM(folder, **{"dtype": "float32", **SMALL, **flags})


def counts_of(llm):
    """What its scheduler has counted, as the metrics give it."""
    return llm.client.stats().counts


def is_idle(llm):
    """Whether no request is left, and no page is held."""
    stats = llm.client.stats()
    return stats.unfinished == stats.pages_used == 0


def before_each_step(monkeypatch, action):
    """Calls `action(runner, state, step)` on the engine's thread, as each step is launched."""
    usual = Runner.run

    def run(runner, state, step):
        action(runner, state, step)
        return usual(runner, state, step)

    monkeypatch.setattr(Runner, "run", run)


def admit(processor, prompt, params=None, **fields):
    """The request for one prompt."""
    (request,) = processor.admit(Query([prompt], params or SamplingParams(), **fields))
    return request


def greedy(count, **options):
    return SamplingParams(**{"max_tokens": count, "temperature": 0, "ignore_eos": True, **options})


def random_ids(count, seed=0, vocab=300):
    return np.random.default_rng(seed).integers(2, vocab, count).tolist()


def with_one_size_of_step(layout):
    """Every step is padded to the largest, so that there is one program to compile."""
    return replace(layout, min_token_bucket=layout.step_tokens)


def our_logits(folder, ids, adapter=None, **flags):
    """In chunks, so that later tokens see earlier ones through the cache."""
    if adapter:
        flags |= {"lora": {"it": adapter}, "max_loras": 2}
    loader = ModelLoader.open(small_config(folder, **flags))
    runner = loader.load(with_one_size_of_step(loader.layout()))
    state, chunk, logits = runner.new_state(), runner.layout.step_tokens, []
    lora_slot = 1 if adapter else NO_ADAPTER
    if adapter:
        loaded = PeftAdapter(open_folder(adapter)).read("it", runner.layout.model, "float32", None)
        runner.run(state, Step(preparations=[LoadAdapter(lora_slot, loaded)]))
    tables = fixed_tables(runner.layout, len(ids))
    is_long = len(ids) > (runner.layout.model.rope.long_after or len(ids))
    for start in range(0, len(ids), chunk):
        tokens = ids[start : start + chunk]
        runner.run(state, Step([Span(tokens, start + len(tokens), tables, lora_slot, is_long)]))
        logits.append(runner.logits(state, len(tokens)))
    return np.concatenate(logits)


def our_hidden_states(loader, ids):
    """Before the final norm, from one step."""
    runner = loader.load(loader.layout())
    state = runner.new_state()
    runner.run(state, Step([Span(ids, len(ids), fixed_tables(runner.layout, len(ids)))]))
    return np.asarray(state.hidden[: len(ids)])


def mean_kl(reference, logits):
    def log_softmax(x):
        x = x.astype(np.float64) - x.max(-1, keepdims=True)
        return x - np.log(np.exp(x).sum(-1, keepdims=True))

    p, q = log_softmax(reference), log_softmax(logits)
    return (np.exp(p) * (p - q)).sum(-1).mean()


def run_on(loop, prompts, params, lora=None, loras=None):
    """Each prompt's tokens, from a loop that is then closed."""
    with closing(LocalClient([loop], loras)) as client:
        answers = Answers(client.input_processor.admit(Query(prompts, params, lora)))
        completions = answers.new_completions()
        for delta in client.generate(answers):
            completions[delta.answer].add(delta)
    return [completion.token_ids for completion in completions]
