import json
from pathlib import Path

import pytest
import torch

from jetllama import ConfigError, EngineConfig
from jetllama.analysis.evaluate import evaluate
from jetllama.api.config import DEFAULT_CHECKPOINT
from jetllama.engine.loading.model_loader import ModelLoader
from tests import checkpoints as ck
from tests.checkpoint_convert import quantized_files
from tests.converting import convert
from tests.processes import assert_refused, jetllama

TEXT = " ".join(ck.QUESTIONS)


def test_the_figures_are_those_of_the_two_models_logits(tiny):
    config = ck.small_config(tiny, quantize_type="int4_blockwise")
    ids = ModelLoader.open(config).tokenizer().encode(TEXT)[:101]
    result = evaluate(config, TEXT, 100)
    before, after = (
        ck.oracle_logits(tiny, ids)[:-1],
        ck.our_logits(tiny, ids, quantize_type="int4_blockwise")[:-1],
    )
    for perplexity, logits in ((result.baseline_perplexity, before), (result.perplexity, after)):
        loss = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(ids[1:]))
        assert perplexity == pytest.approx(loss.exp().item(), rel=1e-4)
    assert result.mean_kl == pytest.approx(ck.mean_kl(before, after), rel=1e-3)
    assert result.top1_agreement == (before.argmax(1) == after.argmax(1)).mean() < 1
    assert result.tokens == 100 and any(
        each["answer"] != each["baseline"] for each in result.answers
    )


@pytest.mark.slow
def test_a_converted_checkpoint_is_compared_with_its_origin(tiny, tmp_path):
    source = ck.edited_copy(tiny, tmp_path / "in")
    config = ck.small_config(
        convert(source, tmp_path / "out", quantize_weights=True), max_cache_length=64
    )
    assert 0 < evaluate(config, TEXT, 150).mean_kl < 2e-3
    source.rename(tmp_path / "moved")
    with pytest.raises(ConfigError, match="--baseline_path"):
        evaluate(config, TEXT, 150)
    assert evaluate(config, TEXT, 150, str(tmp_path / "moved")).tokens == 150


@pytest.mark.slow
def test_the_command_prints_json_or_one_clear_line(tiny, tmp_path):
    file = tmp_path / "text.txt"
    flags = [str(tiny), f"--text={file}", "--quantize_kv_cache"]
    assert_refused(jetllama("eval", *flags), "text.txt")
    file.write_text(TEXT, "utf-16")
    report = json.loads(jetllama("eval", *flags, "--json").stdout)
    assert 0 < report["mean_kl"] < 1e-3 and report["top1_agreement"] > 0.9
    assert report["perplexity"] == pytest.approx(report["baseline_perplexity"], rel=0.01)


@pytest.mark.slow
@pytest.mark.optimized
def test_the_default_model_keeps_its_accuracy_in_int8():
    """The text is invented, so that the model cannot have learnt it."""
    text = Path(__file__).with_name("prose.txt").read_text()
    folder = str(ck.download(DEFAULT_CHECKPOINT))
    config = EngineConfig(folder, quantize_weights=True, quantize_kv_cache=True, tensor_parallel=1)
    result = evaluate(config, text, 2048)
    assert result.tokens > 2040
    assert result.mean_kl <= 0.010 and result.perplexity <= 1.01 * result.baseline_perplexity


def test_context_length_sets_the_window(tiny):
    config = ck.small_config(tiny, max_cache_length=None, context_length=2048)
    assert evaluate(config, TEXT, 20).window == 2048


def test_a_checkpoint_that_came_quantized_needs_to_be_told_its_baseline(tiny, tmp_path):
    settings = {"quant_method": "awq", "group_size": 64}
    quantized, _ = quantized_files.write(tiny, tmp_path, quantized_files.awq, settings)
    with pytest.raises(ConfigError, match="set --baseline_path"):
        evaluate(ck.small_config(quantized), "Why is the sky blue?", 8)
