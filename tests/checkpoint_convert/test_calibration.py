"""`convert --calibration_text`."""

import json

import numpy as np
import pytest

from jetllama import ConfigError
from jetllama.checkpoint_convert import calibration
from jetllama.cli.calibration_text import calibration_windows
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.quantization.gptq import InputStatistics, quantize_gptq
from jetllama.quantization.rounding import quantize
from jetllama.quantization.schemes import SCHEMES
from tests import checkpoints as ck
from tests.converting import convert
from tests.models import families

INTEGERS = ["int8_per_channel", "int8_blockwise", "int4_blockwise"]
WORDS = " ".join(ck.QUESTIONS).split()


def prose(count, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS, count))


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_MIN_TOKENS", 512)
    monkeypatch.setattr(calibration, "_DEFAULT_TOKENS", 512)
    (path := tmp_path / "text.txt").write_text(prose(600))
    return str(path)


@pytest.mark.parametrize("scheme", INTEGERS)
def test_outputs_change_less_than_with_plain_rounding(scheme):
    random = np.random.default_rng(0)
    mixing = random.standard_normal((100, 100)) * np.geomspace(1, 0.03, 100)[:, None]
    seen, unseen = random.standard_normal((2, 2000, 100)) @ mixing
    seen[:, 7] = unseen[:, 7] = 0  # An input that is never used.
    weight = random.standard_normal((40, 100), np.float32)
    inputs = InputStatistics.from_hessian((seen.T @ seen).astype(np.float32))
    compensated, plain = (
        np.linalg.norm(unseen @ (np.asarray(each.dequantize()) - weight).T)
        for each in (
            quantize_gptq(weight, inputs, SCHEMES[scheme]),
            quantize(weight, SCHEMES[scheme]),
        )
    )
    # With no clipping, the best is the inputs' geometric mean over their root mean square: 0.46.
    assert compensated < 0.65 * plain


@pytest.mark.parametrize(
    "case",
    [
        "llama",
        "qwen3_moe",
        "gemma3_text",
        "granitemoe",
        "smollm3",
        "opt",
        "gptj",
        "gpt_neox",
        "gpt2",
        "olmo3",
        "llama4_text",
        "gpt_oss",
        "qwen3_5_moe_text",
        "gemma4_text",
        "gemma4",
    ],
)
def test_each_kind_of_layer_runs_as_served_and_loses_less(tmp_path, text, monkeypatch, case):
    folder = families.write(tmp_path / "hf", case)
    seen = []
    head_inputs = calibration.Calibration._head_inputs

    def spy(self, states):
        seen.append((self._windows[0].tolist(), np.asarray(states[0])))
        return head_inputs(self, states)

    monkeypatch.setattr(calibration.Calibration, "_head_inputs", spy)
    stored = convert(folder, tmp_path / "out", quantize_type=INTEGERS[2], calibration_text=text)
    loader = ModelLoader.open(ck.small_config(folder, max_batch_tokens=256))
    ((window, hidden),) = seen
    assert np.abs(hidden - ck.our_hidden_states(loader, window)).max() < 1e-4 * np.abs(hidden).max()

    ids = loader.tokenizer().encode(prose(100, seed=1))[:200]
    expected = families.oracle_logits(folder, ids)
    plain = ck.mean_kl(expected, ck.our_logits(folder, ids, quantize_type=INTEGERS[2]))
    assert ck.mean_kl(expected, ck.our_logits(stored, ids)) < 0.9 * plain


def test_conversations_go_through_the_chat_template(tiny, tmp_path, text):
    turns = [{"from": "human", "value": prose(9)}, {"from": "gpt", "value": prose(9, 1)}]
    (path := tmp_path / "chats.json").write_text(json.dumps([{"conversations": turns}] * 40))
    loader = ModelLoader.open(ck.small_config(tiny))
    first, *_ = calibration_windows(str(path), loader.tokenizer(), loader.checkpoint.config)
    assert f"user: {prose(9)}assistant:{prose(9, 1)}" in loader.tokenizer().decode(first)


def test_what_cannot_be_calibrated_is_refused(tiny, tmp_path):
    (short := tmp_path / "short.txt").write_text("Too short.")
    int8 = convert(tiny, tmp_path / "int8", quantize_weights=True)
    for source, flags, words in (
        (
            tiny,
            {"quantize_weights": True},
            r"has \d+ tokens, and calibrating this model needs 4,096",
        ),
        (tiny, {}, "needs a --quantize_type of int8"),
        (tiny, {"quantize_type": "fp8_e4m3"}, "needs a --quantize_type of int8"),
        (int8, {}, "already int8_per_channel"),
    ):
        with pytest.raises(ConfigError, match=words):
            convert(source, tmp_path / "out", calibration_text=str(short), **flags)
    assert not (tmp_path / "out").exists()
