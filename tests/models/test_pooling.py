"""Models that embed or score, against `transformers`."""

import asyncio
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file

from jetllama import LLM, AsyncLLM, ConfigError, RequestError
from tests import checkpoints as ck
from tests.converting import convert
from tests.models import families

pytestmark = pytest.mark.one_size_of_step
TEXTS = [" ".join(ck.QUESTIONS[:count]) for count in (3, 1, 2)] + ["Hi"]
POOLERS = {
    "cls_token": lambda states: states[0],
    "mean_tokens": lambda states: states.mean(0),
    "max_tokens": lambda states: states.max(0),
    "lasttoken": lambda states: states[-1],
}
WEIGHT, BIAS = (
    np.random.default_rng(0).normal(0, 0.1, size).astype("float32") for size in ((20, 72), 20)
)


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_embedder(folder, case, mode, kinds=("Transformer", "Pooling", "Dense", "Normalize")):
    """Laid out as sentence-transformers saves it."""
    families.write(folder, case, transformers.AutoModel)
    modules = [
        {"path": f"{n}_{kind}" if n else "", "type": f"models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", {f"pooling_mode_{mode}": True})
    write_json(
        folder / "2_Dense/config.json", {"out_features": 20, "activation_function": "nn.Tanh"}
    )
    save_file({"linear.weight": WEIGHT, "linear.bias": BIAS}, folder / "2_Dense/model.safetensors")
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 200})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "Q: "}})
    return folder


def run(model_class, folder, ids, **more):
    model = model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tensors = {name: torch.tensor([each]) for name, each in more.items()}
    with torch.no_grad():
        return model(torch.tensor([ids]), **tensors)[0][0].numpy()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("bert"), "bert", "mean_tokens")


@pytest.mark.parametrize(
    ("case", "mode", "flags"),
    [
        ("bert", "mean_tokens", {}),
        ("roberta", "cls_token", {"tensor_parallel": 2}),
        ("xlm-roberta", "max_tokens", {}),
        ("modernbert", "mean_tokens", {}),
        ("modernbert", "cls_token", {"tensor_parallel": 2, "portable_kernels": True}),
        ("qwen3", "lasttoken", {}),
        ("qwen3", "mean_tokens", {}),
    ],
    ids=str,
)
def test_embeddings_match_transformers(tmp_path, case, mode, flags, caplog):
    folder = write_embedder(tmp_path, case, mode)
    with ck.small_llm(folder, **flags) as llm:
        ours = llm.embed(TEXTS)
        inputs = [llm.tokenizer.encode_input(text, None)[0] for text in TEXTS]
    assert len(inputs[0]) > ck.SMALL["max_batch_tokens"] and "Ignoring" not in caplog.text
    for vector, ids in zip(ours, inputs):
        pooled = np.tanh(WEIGHT @ POOLERS[mode](run(transformers.AutoModel, folder, ids)) + BIAS)
        assert np.abs(vector - pooled / np.linalg.norm(pooled)).max() < 1e-4


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("bert", {}),
        ("roberta", {}),
        ("modernbert", {}),
        ("modernbert", {"hidden_activation": "silu", "classifier_activation": "silu"}),
        ("qwen3", {}),
    ],
    ids=str,
)
def test_scores_match_transformers(tmp_path, case, changes):
    model_class = transformers.AutoModelForSequenceClassification
    folder = families.write(tmp_path, case, model_class, num_labels=1, **changes)
    with ck.small_llm(folder) as llm:
        scores = llm.score(TEXTS[1], TEXTS)
        pairs = [llm.tokenizer.encode_input(TEXTS[1], text) for text in TEXTS]
    for score, (ids, types) in zip(scores, pairs):
        (logit,) = run(
            model_class, folder, ids, **({"token_type_ids": types} if case == "bert" else {})
        )
        assert 1 in types and score == pytest.approx(1 / (1 + np.exp(-logit)), abs=1e-4)


def test_a_vector_is_the_same_alone_in_a_batch_converted_and_awaited(bert, tmp_path):
    async def embed_later():
        async with AsyncLLM(convert(bert, tmp_path), dtype="float32", **ck.SMALL) as llm:
            return await llm.embed(TEXTS)

    with ck.small_llm(bert) as llm:
        alone = np.concatenate([llm.embed(text) for text in TEXTS])
        np.testing.assert_array_equal(llm.embed(TEXTS * 5), np.tile(alone, (5, 1)))
        assert ck.is_idle(llm) and not ck.counts_of(llm)["prefix_hit_tokens"]
    np.testing.assert_array_equal(asyncio.run(embed_later()), alone)


def test_prompts_dimensions_and_lengths(bert, caplog):
    with LLM(bert) as llm:
        assert "Sequences are cut" not in caplog.text
        np.testing.assert_array_equal(llm.embed("Hi", prompt_name="query"), llm.embed("Q: Hi"))
        (whole,), (part,) = llm.embed("Hi"), llm.embed("Hi", dimensions=5)
        np.testing.assert_allclose(part, whole[:5] / np.linalg.norm(whole[:5]), rtol=1e-5)
        long = TEXTS[0] * 20
        ids, _ = llm.tokenizer.encode_input(long, None)
        np.testing.assert_array_equal(llm.embed(long, truncate=True), llm.embed(ids[:200]))
        for call, message in (
            (lambda: llm.embed(["Hi", long]), r"200.*`truncate`.*index 1"),
            (lambda: llm.embed("Hi", dimensions=21), "use 1 to 20"),
            (lambda: llm.embed("Hi", prompt_name="other"), "use one of query"),
            (lambda: llm.embed("\ud800"), "not valid Unicode"),
            (lambda: llm.embed([]), "no texts"),
            (lambda: llm.generate("Hi"), "only gives embeddings: use /v1/embeddings"),
            (lambda: llm.score("Hi", ["there"]), "only gives embeddings"),
        ):
            with pytest.raises(RequestError, match=message):
                call()


def test_a_model_that_generates_says_so(tiny):
    with ck.small_llm(tiny) as llm, pytest.raises(RequestError, match="only generates text"):
        llm.embed("Hi")


def test_what_we_lack_is_refused_by_name(tmp_path, bert):
    with pytest.raises(ConfigError, match="pooling: weightedmean"):
        LLM(write_embedder(tmp_path / "a", "bert", "weightedmean_tokens"))
    with pytest.raises(ConfigError, match="has Transformer, SpladePooling"):
        LLM(write_embedder(tmp_path / "b", "bert", "max_tokens", ("Transformer", "SpladePooling")))
    with pytest.raises(ConfigError, match="into 3 labels"):
        LLM(
            families.write(
                tmp_path / "c",
                "bert",
                transformers.AutoModelForSequenceClassification,
                num_labels=3,
            )
        )
    with pytest.raises(ConfigError, match="speculation needs a model that generates"):
        LLM(bert, speculative_tokens=2)
