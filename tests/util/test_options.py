import numpy as np
import pytest

from jetllama import ConfigError, EngineConfig, RequestError, SamplingParams
from jetllama.cli import chat
from jetllama.errors import spelling_flags
from jetllama.util.options import parse_flags


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stop", 5),
        ("stop", [5]),
        ("stop_token_ids", 7),
        ("stop_token_ids", "7"),
        ("ignore_eos", "false"),
        ("logit_bias", 3),
        ("logit_bias", ["ab", "c"]),
        ("logit_bias", {1: 101}),
        ("logit_bias", {1: float("nan")}),
        ("max_tokens", True),
        ("max_tokens", 1.5),
        ("temperature", None),
        ("temperature", "1"),
        ("temperature", np.array([0.5, 1])),
        ("json_schema", "{}"),
        ("regex", b"a"),
    ],
)
def test_a_sampling_option_of_the_wrong_type_is_refused_by_name(name, value):
    with pytest.raises(RequestError, match=f"^`{name}` is .*; input should be") as caught:
        SamplingParams(**{name: value})
    assert caught.value.field == name


def test_sampling_options_are_given_by_name():
    with pytest.raises(TypeError, match="positional"):
        SamplingParams(2)


def test_an_option_is_spelt_as_its_caller_writes_it():
    def message():
        with pytest.raises(ConfigError) as caught:
            EngineConfig(quantize_weights=False).scheme("int4_blockwise")
        return str(caught.value)

    assert message().endswith("drop quantize_weights=False")
    with spelling_flags():
        assert message().endswith("drop --quantize_weights=False")


def test_numpy_values_and_any_collection_are_taken():
    params = SamplingParams(
        max_tokens=np.int64(3),
        temperature=np.float32(0.5),
        seed=np.uint64(2**63),
        ignore_eos=np.True_,
        stop={"a"},
        stop_token_ids=np.array([4, 5]),
        logit_bias={np.int32(1): np.float16(2)},
    )
    assert params == SamplingParams(
        max_tokens=3,
        temperature=0.5,
        seed=2**63,
        ignore_eos=True,
        stop="a",
        stop_token_ids=[4, 5],
        logit_bias={1: 2},
    )
    absent = dict.fromkeys(["stop", "stop_token_ids", "logit_bias", "ignore_eos"])
    assert SamplingParams(**absent) == SamplingParams()
    assert EngineConfig(quantize_weights=1).scheme(None) == "int8_per_channel"


@pytest.mark.parametrize("text", ["--dry-run is well-known", "--max-tokens", "--a-b=c-d"])
def test_a_flags_value_keeps_its_hyphens(text):
    arguments = ["--raw", "--max-tokens", "3", "--prompt", text, f"--system={text}"]
    _, flags, _ = parse_flags(chat.GROUPS, arguments)
    assert (flags.prompt, flags.system, flags.max_tokens) == ([text], text, 3)
