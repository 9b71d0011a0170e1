"""What the settings files of sentence-transformers say that a model does. No weights are read."""

import json

import pytest

from jetllama import ConfigError
from jetllama.checkpoint_convert.readers.hugging_face import HuggingFaceCheckpoint
from jetllama.util.files import Folder
from tests.models import families

MODEL, TEXT = "config_sentence_transformers.json", "sentence_bert_config.json"


def modules(*kinds):
    return [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]


EMBEDDER = {
    "config.json": families.CASES["qwen3"] | {"model_type": "qwen3"},
    "modules.json": modules("Transformer", "Pooling"),
    "1_Pooling/config.json": {"pooling_mode": "lasttoken"},
}
WITH_DENSE = {"modules.json": modules("Transformer", "Pooling", "Dense")}


@pytest.fixture
def pooling_of(tmp_path):
    """The pooling of an embedder in which some files are changed."""

    def read(changes):
        for name, content in (EMBEDDER | changes).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(json.dumps(content))
        return HuggingFaceCheckpoint(Folder(str(tmp_path))).config.pooling

    return read


def test_a_reranker_that_answers_in_words_generates(pooling_of):
    assert pooling_of({"modules.json": modules("Transformer", "LogitScore")}) is None


@pytest.mark.parametrize(
    ("activation", "has_sigmoid"), [(None, True), ("torch.nn.Identity", False)]
)
def test_a_cross_encoder_that_is_made_of_modules_scores(pooling_of, activation, has_sigmoid):
    settings = {"model_type": "CrossEncoder", "activation_fn": activation}
    pooling = pooling_of(WITH_DENSE | {"2_Dense/config.json": {"out_features": 1}, MODEL: settings})
    assert (pooling.task, pooling.has_sigmoid, len(pooling.dense)) == ("score", has_sigmoid, 1)


def test_a_prompt_that_is_null_or_usual_and_absent_is_empty(pooling_of):
    settings = {"prompts": {"query": "Q: ", "title": None}, "default_prompt_name": "document"}
    prompts = pooling_of({MODEL: settings}).prompts
    assert dict(prompts) == {"query": "Q: ", "document": "", "title": ""}


def test_the_length_that_is_given_to_the_tokenizer_wins(pooling_of):
    settings = {"max_seq_length": 30, "processing_kwargs": {"text": {"max_length": 20}}}
    assert pooling_of({TEXT: settings}).max_length == 20


def test_a_saved_width_is_not_ignored_in_silence(pooling_of, caplog):
    pooling_of({MODEL: {"truncate_dim": 16}})
    assert "dimensions=16" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({TEXT: {"modality_config": {"text": {}, "message": {}}}}, "through its chat template"),
        ({TEXT: {"max_seq_length": -1}}, f"{TEXT}.* gives -1 for max_length"),
        ({MODEL: {"prompts": {"query": 3}}}, f"{MODEL} is malformed: it gives 3 for prompts"),
        ({MODEL: {"model_type": "CrossEncoder"}}, "a reranker has 1"),
        ({"modules.json": {}}, "modules.json is malformed: it must hold a list"),
        ({"modules.json": [{"path": ""}]}, "modules.json has no 'type'"),
        (WITH_DENSE, "2_Dense/config.json is missing"),
    ],
)
def test_a_refusal_names_its_cause(pooling_of, changes, message):
    with pytest.raises(ConfigError, match=message):
        pooling_of(changes)
